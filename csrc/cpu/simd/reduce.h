// The inner loop of both directions: combine the rows of each segment in registers.
#pragma once

#include "cpu/simd/combiners.h"
#include "cpu/simd/prefetch.h"

namespace fp {
namespace {

template <class Out, int L, int N, class V>
FP_INLINE void store_row(const Matrix& out, int64_t start, Columns<L, N> at, const V (&value)[N]) {
  FP_UNROLL for (int v = 0; v < N; ++v) {
    store<L>(static_cast<Out*>(out.data) + start + at[v], value[v]);
  }
}

// Half-precision gradients of float32 sums. Out of line, to keep the float32 loops short.
template <int L, int N>
__attribute__((noinline)) void store_halves(Matrix out, int64_t start, Columns<L, N> at,
                                            const Vec<float, L> (&value)[N]) {
  if (out.dtype == Dtype::kFloat16) return store_row<Half>(out, start, at, value);
  store_row<BFloat>(out, start, at, value);
}

// Divides some columns of a segment's result, and stores them in any type and at any row.
template <class In, int L, int N, class V>
FP_INLINE void store_segment(const Reduction& r, int64_t s, int64_t column, Columns<L, N> at,
                             V (&value)[N]) {
  if (r.divisors) {
    const auto divisor = static_cast<SumOf<In>>(r.divisors[s]);
    if (divisor == 0) {
      FP_UNROLL for (int v = 0; v < N; ++v) value[v] = V{};
    } else if (divisor != 1) {
      FP_UNROLL for (int v = 0; v < N; ++v) value[v] /= divisor;
    }
  }
  const int64_t start = (r.out_rows ? r.out_rows[s] : s) * r.out.stride + column;
  if (kIsQuantised<In> || r.out.dtype == r.table.dtype) {
    store_row<typename Row<In>::Result>(r.out, start, at, value);
  } else if constexpr (kSame<In, float>) {
    V spilled[N];
    FP_UNROLL for (int v = 0; v < N; ++v) spilled[v] = value[v];
    store_halves(r.out, start, at, spilled);
  } else {
    store_row<SumOf<In>>(r.out, start, at, value);
  }
}

// A row that is too wide for the registers is taken in blocks of N vectors. A segment finishes all
// of them before the next begins, so that a row's memory is read at about one time.
template <template <class, int, int> class Combiner, class In, int L, int N>
__attribute__((noinline)) bool reduce_rows(const Reduction& task) {
  using Out = typename Row<In>::Result;
  constexpr bool kHasBlocks = L > 1 && 2 * N > Combiner<In, L, N>::kMostVectors;
  constexpr int64_t kPer = Row<In>::kPerElement, kWidth = N * L;
  constexpr int64_t kBytes = kWidth * sizeof(In) / kPer, kOutBytes = kWidth * sizeof(Out);

  Reduction r = task;  // a local copy, because the stores below could alias the caller's
  const int64_t dim = L == 1 ? N : r.table.dim, stride = r.table.stride;
  // In bytes, or the compiler would copy each loop for a step of 1.
  const int64_t step = r.segments.step * sizeof(uint32_t);
  const char* const ids = reinterpret_cast<const char*>(r.segments.rows);
  // The last block ends on the last column, but starts on a whole element.
  const int64_t last_block =
      kHasBlocks && dim > kWidth ? (dim - kWidth + kPer - 1) / kPer * kPer : 0;
  const int64_t elements = (dim + kPer - 1) / kPer;
  const int64_t block_bytes = last_block ? kBytes : elements * sizeof(In);
  const int64_t last_byte = block_bytes + Row<In>::kTrailerBytes - 1;
  const Prefetcher<In, L, kBytes> prefetcher(task, last_byte);
  int64_t entry = r.segments.offsets[0];
  const char* id = ids + entry * step;
  prefetcher.start(r.table.data, id);

  // Most segments of a backward pass have one entry, so the usual ending must be short.
  const bool is_out = kIsQuantised<In> || r.out.dtype == r.table.dtype;
  const bool is_plain = !r.divisors && !r.out_rows && is_out;
  Out* out_row = static_cast<Out*>(r.out.data);
  const uintptr_t out_ahead = (1024 / (dim * sizeof(Out)) + 1) * r.out.stride * sizeof(Out);
  int32_t* const argmax = r.argmax;
  uint32_t high_words = 0;
  for (int64_t s = 0; s < r.segments.count; ++s) {
    prefetcher.at_segment(id);
    const int64_t begin = entry, end = r.segments.offsets[s + 1];
    for (int64_t column = 0;;) {
      const In* table = static_cast<const In*>(r.table.data) + column / kPer;
      const Columns<L, N> at{(dim - column < kWidth || !kHasBlocks ? dim - column : kWidth) - L};
      if (argmax) r.argmax = argmax + column;
      Combiner<In, L, N> combiner;
      combiner.clear();
      for (; entry < end; ++entry, id += step) {
        prefetcher.at_entry(table, id);
        const auto row = load_raw<uint32_t>(id);
        if (__builtin_expect(row > r.segments.last_row, 0)) return false;
        high_words |= load_raw<uint32_t>(id + sizeof row);
        combiner.add(r, Row<In>(table + row * stride, elements - column / kPer), at, entry);
      }
      combiner.finish(r, at, s);
      if (__builtin_expect(is_plain, 1)) {
        Out* out = out_row + column;
        FP_UNROLL for (int v = 0; v < N; ++v) store<L>(out + at[v], combiner.value[v]);
        FP_UNROLL for (int64_t i = 0; i < kOutBytes; i += 64) {
          prefetch_line(reinterpret_cast<uintptr_t>(out) + out_ahead + i);
        }
      } else {
        store_segment<In>(r, s, column, at, combiner.value);
      }
      if (!kHasBlocks || column == last_block) break;
      column = column + kWidth < last_block ? column + kWidth : last_block;
      entry = begin;
      id = ids + entry * step;
    }
    if (is_plain) out_row += r.out.stride;
  }
  return r.segments.step == 1 || high_words == 0;
}

// Runs the loop that has the fewest vectors, N at most, but at least `vectors`.
template <template <class, int, int> class Combiner, class In, int L, int N>
bool reduce_fitted(const Reduction& r, int64_t vectors) {
  if constexpr (N > 1) {
    constexpr int kFewer = fewer_vectors(N);
    if (vectors <= kFewer) return reduce_fitted<Combiner, In, L, kFewer>(r, vectors);
  }
  return reduce_rows<Combiner, In, L, N>(r);
}

// Rows shorter than a full vector take narrower ones, down to single lanes.
template <template <class, int, int> class Combiner, class In, int L>
bool reduce_narrow(const Reduction& r) {
  if constexpr (L * sizeof(SumOf<In>) < 16) {
    return reduce_fitted<Combiner, In, 1, 16 / sizeof(SumOf<In>) - 1>(r, r.table.dim);
  } else if (r.table.dim < L) {
    return reduce_narrow<Combiner, In, L / 2>(r);
  } else {
    return reduce_fitted<Combiner, In, L, 2>(r, (r.table.dim + L - 1) / L);
  }
}

template <template <class, int, int> class Combiner, class In>
bool reduce_with(const Reduction& r) {
  constexpr int L = kLanes<In>;
  constexpr int kMost = Combiner<In, L, 1>::kMostVectors;
  if (r.table.dim < L) return reduce_narrow<Combiner, In, L / 2>(r);
  // The blocks are made about equal, so that they overlap little.
  const int64_t vectors = (r.table.dim + L - 1) / L;
  const int64_t blocks = (vectors + kMost - 1) / kMost;
  return reduce_fitted<Combiner, In, L, kMost>(r, (vectors + blocks - 1) / blocks);
}

bool reduce(const Reduction& r) {
  const auto run = [&](auto element) {
    using In = decltype(element);
    switch (r.combine) {
      case Combine::kSum:
        return reduce_with<Sum, In>(r);
      case Combine::kWeightedSum:
        return reduce_with<WeightedSum, In>(r);
      case Combine::kCopy:
        if constexpr (!kIsQuantised<In>) return reduce_with<Copy, In>(r);
        break;
      case Combine::kMax:
        return reduce_with<Max, In>(r);
      case Combine::kArgMax:
        if constexpr (!kIsQuantised<In>) return reduce_with<ArgMax, In>(r);
        break;
      case Combine::kArgMaxSum:
        // Its table is a gradient, which is widened first.
        if constexpr (kSame<In, SumOf<In>>) return reduce_with<ArgMaxSum, In>(r);
    }
    return false;
  };
  if (r.table.dtype == Dtype::kUInt8) return run(Byte{});
  if (r.table.dtype == Dtype::kUInt4) return run(Nibbles{});
  return with_type(r.table.dtype, run);
}

}  // namespace
}  // namespace fp
