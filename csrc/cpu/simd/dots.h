// The gradient of the per-id weights: one dot product for each entry.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vec.h"

namespace fp {
namespace {

template <class In>
FP_INLINE SumOf<In> dot(const SumOf<In>* a, const In* b, int64_t dim) {
  constexpr int L = kLanes<In>;
  Vec<SumOf<In>, L> lanes{};
  int64_t i = 0;
  for (; i + L <= dim; i += L) lanes += load<L>(a + i) * load<L>(b + i);
  SumOf<In> total = sum_lanes<L>(lanes);
  for (; i < dim; ++i) total += a[i] * load<1>(b + i)[0];
  return total;
}

void dots(const Dots& d) {
  with_type(d.table.dtype, [&](auto element) {
    using In = decltype(element);
    const Segments& segments = d.segments;
    const auto row = [&](int64_t entry) {
      return static_cast<const In*>(d.table.data) + segments.rows[entry] * d.table.stride;
    };
    auto* out = static_cast<SumOf<In>*>(d.out);
    for (int64_t s = 0; s < segments.count; ++s) {
      const auto* grad = static_cast<const SumOf<In>*>(d.grad.data) + s * d.grad.stride;
      for (int64_t entry = segments.offsets[s]; entry < segments.offsets[s + 1]; ++entry) {
        prefetch(row(entry + 8), d.table.dim * sizeof(In));
        out[segments.positions[entry]] = dot(grad, row(entry), d.table.dim);
      }
    }
  });
}

}  // namespace
}  // namespace fp
