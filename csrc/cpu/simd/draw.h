// New rows from a normal distribution, by Box and Muller's method. torch's generator would take as
// long as the rest of a training step.
#pragma once

#include "cpu/hash.h"
#include "cpu/kernels.h"
#include "cpu/simd/vec.h"

namespace fp {
namespace {

// Each eight lanes make 16 columns, so that a row's values do not depend on the instruction set.
constexpr int kPairs = FP_VECTOR_BYTES == 64 ? 16 : 8;
using Words = Vec<uint32_t, kPairs>;
using Floats = Vec<float, kPairs>;

FP_INLINE Words mix32(Words x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

FP_INLINE Floats to_floats(Words x) {
  return __builtin_convertvector((Vec<int32_t, kPairs>)x, Floats);
}

// sqrt(-2 ln u) for a uniform u in (0, 1].
FP_INLINE Floats radius(Words bits) {
  const Words u = (Words)(to_floats((bits >> 8) + 1) * 0x1p-24f);
  const Words halvings = (0x3fb504f3 - u) >> 23;  // that take u into about [1/√2, √2]
  const Floats m = (Floats)(u + (halvings << 23));
  const Floats s = (m - 1) / (m + 1), t = s * s;
  const Floats atanh = s * (1 + t * (1.f / 3 + t * (1.f / 5 + t * (1.f / 7))));
  return square_root(1.3862944f * to_floats(halvings) - 4 * atanh);
}

// A uniform point of the unit circle: an angle in [-π/2, π/2), and a sign for its cosine.
FP_INLINE void direction(Words bits, Floats& x, Floats& y) {
  const Floats a = to_floats(bits) * (1.5707963f * 0x1p-31f), t = a * a;
  y = a * (1 + t * (-1.f / 6 + t * (1.f / 120 + t * (-1.f / 5040 + t * (1.f / 362880)))));
  x = 1 + t * (-0.5f + t * (1.f / 24 + t * (-1.f / 720 + t * (1.f / 40320 - t * (1.f / 3628800)))));
  x = (Floats)((Words)x ^ bits << 31);
}

template <class T>
FP_INLINE void store_eight(T* to, const Floats& x, int first) {
  Vec<float, 8> eight;
  __builtin_memcpy(&eight, reinterpret_cast<const float*>(&x) + first, sizeof eight);
  store<8>(to, __builtin_convertvector(eight, Vec<SumOf<T>, 8>));
}

template <class T>
void draw_rows(const Draw& d) {
  constexpr int64_t kAhead = 16, kColumns = 2 * kPairs;
  const int64_t dim = d.table.dim, stride = d.table.stride;
  T* table = static_cast<T*>(d.table.data);
  const uint64_t salt = mix64(d.seed);
  const auto deviation = static_cast<float>(d.deviation);
  Words lanes;
  for (int i = 0; i < kPairs; ++i) lanes[i] = i;
  for (int64_t i = 0; i < d.count; ++i) {
    if (i + kAhead < d.count)
      prefetch(table + d.rows[i + kAhead] * stride, (dim < 128 ? dim : 128) * sizeof(T));
    T* row = table + d.rows[i] * stride;
    const uint64_t key = mix64(mix64(d.ids[i] + salt) ^ d.seed);
    const auto low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
    Words pair = lanes;
    for (int64_t column = 0; column < dim; column += kColumns, pair += kPairs) {
      const Words shared = mix32(pair + low);
      const Floats size = deviation * radius(mix32(shared ^ high));
      Floats x, y;
      direction(mix32(shared + high * 0x9e3779b9 + 0x7f4a7c15), x, y);
      T last[kColumns];
      T* to = dim - column < kColumns ? last : row + column;
      FP_UNROLL for (int lane = 0; lane < kPairs; lane += 8) {
        store_eight(to + 2 * lane, size * x, lane);
        store_eight(to + 2 * lane + 8, size * y, lane);
      }
      if (to == last) __builtin_memcpy(row + column, last, (dim - column) * sizeof(T));
    }
  }
}

void draw(const Draw& d) {
  with_type(d.table.dtype, [&](auto element) { draw_rows<decltype(element)>(d); });
}

}  // namespace
}  // namespace fp
