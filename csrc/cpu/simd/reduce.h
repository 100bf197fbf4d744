// The inner loop of both directions: combine the rows of each segment in registers.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/row.h"

namespace fp {
namespace {

// N vectors of L lanes over some columns of a row. The last vector ends on the last column and so
// may overlap the one before it, which spares odd widths any masks or scalar tail.
template <int L, int N>
struct Columns {
  int64_t last;
  FP_INLINE int64_t operator[](int v) const { return v == N - 1 ? last : v * L; }
};

// Combiners: clear(), then add() for each entry, leave the result in `value`.

template <class In, int L, int N>
struct Sum {
  using V = Vec<SumOf<In>, L>;
  static constexpr int kMostVectors = 16;
  V value[N];
  SumOf<In> offset;  // of quantised rows, which is added once at the end

  FP_INLINE void clear() {
    FP_UNROLL for (int v = 0; v < N; ++v) value[v] = V{};
    offset = 0;
  }
  FP_INLINE void add_times(SumOf<In> weight, Row<In> row, Columns<L, N> at) {
    if constexpr (kIsQuantised<In>) {
      const float scale = weight * row.scale;
      FP_UNROLL for (int v = 0; v < N; ++v) value[v] += scale * row.template levels<L>(at[v]);
      offset += weight * row.offset;
    } else {
      FP_UNROLL for (int v = 0; v < N; ++v) value[v] += weight * row.template values<L>(at[v]);
    }
  }
  FP_INLINE void add(const Reduction&, Row<In> row, Columns<L, N> at, int64_t) {
    add_times(1, row, at);
  }
  FP_INLINE void finish(const Reduction&, Columns<L, N>, int64_t) {
    if constexpr (kIsQuantised<In>) {
      FP_UNROLL for (int v = 0; v < N; ++v) value[v] += offset;
    }
  }
};

template <class In, int L, int N>
struct WeightedSum : Sum<In, L, N> {
  static constexpr int kMostVectors = 8;

  FP_INLINE void add(const Reduction& r, Row<In> row, Columns<L, N> at, int64_t entry) {
    this->add_times(static_cast<const SumOf<In>*>(r.segments.weights)[entry], row, at);
  }
};

template <class In, int L, int N>
struct WinnersSum : Sum<In, L, N> {
  using V = Vec<SumOf<In>, L>;
  static constexpr int kMostVectors = 4;

  FP_INLINE void add(const Reduction& r, Row<In> row, Columns<L, N> at, int64_t entry) {
    const int32_t* winners = r.winners + r.segments.rows[entry] * r.table.dim;
    const int32_t position = r.segments.positions[entry];
    FP_UNROLL for (int v = 0; v < N; ++v) {
      const auto won = load_raw<Vec<int32_t, L>>(winners + at[v]) == position;
      const V x = row.template values<L>(at[v]);
      this->value[v] += __builtin_convertvector(won, Vec<MaskOf<In>, L>) ? x : V{};
    }
  }
};

template <class In, int L, int N>
struct Max {
  using V = Vec<SumOf<In>, L>;
  static constexpr int kMostVectors = 8;
  V value[N];

  // True where x is greater, or is the first NaN.
  static FP_INLINE auto beats(V x, V best) { return ~(x <= best) & (best == best); }

  FP_INLINE void clear() {
    FP_UNROLL for (int v = 0; v < N; ++v) value[v] = splat<V>(SumOf<In>(-__builtin_inf()));
  }
  FP_INLINE void add(const Reduction&, Row<In> row, Columns<L, N> at, int64_t) {
    FP_UNROLL for (int v = 0; v < N; ++v) {
      const V x = row.template values<L>(at[v]);
      value[v] = beats(x, value[v]) ? x : value[v];
    }
  }
  FP_INLINE void finish(const Reduction& r, Columns<L, N>, int64_t s) {
    if (r.segments.offsets[s] != r.segments.offsets[s + 1]) return;
    FP_UNROLL for (int v = 0; v < N; ++v) value[v] = V{};
  }
};

template <class In, int L, int N>
struct ArgMax : Max<In, L, N> {
  using Base = Max<In, L, N>;
  using M = Vec<MaskOf<In>, L>;
  static constexpr int kMostVectors = 4;
  M winner[N];

  FP_INLINE void clear() {
    Base::clear();
    FP_UNROLL for (int v = 0; v < N; ++v) winner[v] = splat<M>(-1);
  }
  FP_INLINE void add(const Reduction& r, Row<In> row, Columns<L, N> at, int64_t entry) {
    const M position = splat<M>(r.segments.positions[entry]);
    FP_UNROLL for (int v = 0; v < N; ++v) {
      const auto x = row.template values<L>(at[v]);
      const auto wins = Base::beats(x, this->value[v]);
      this->value[v] = wins ? x : this->value[v];
      winner[v] = wins ? position : winner[v];
    }
  }
  FP_INLINE void finish(const Reduction& r, Columns<L, N> at, int64_t s) {
    Base::finish(r, at, s);
    // Nothing beats the starting value in a column of -inf; the first entry wins that tie.
    const uint32_t begin = r.segments.offsets[s];
    const M first = splat<M>(begin == r.segments.offsets[s + 1] ? -1 : r.segments.positions[begin]);
    FP_UNROLL for (int v = 0; v < N; ++v) {
      store_raw(r.winners + s * r.table.dim + at[v],
                __builtin_convertvector(winner[v] < 0 ? first : winner[v], Vec<int32_t, L>));
    }
  }
};

template <class Out, int L, int N, class V>
FP_INLINE void store_row(const Matrix& out, int64_t row, Columns<L, N> at, const V (&value)[N]) {
  Out* to = static_cast<Out*>(out.data) + row * out.stride;
  FP_UNROLL for (int v = 0; v < N; ++v) store<L>(to + at[v], value[v]);
}

// Half-precision gradients of float32 sums. Out of line, to keep the float32 loops short.
template <int L, int N>
__attribute__((noinline)) void store_halves(Matrix out, int64_t row, Columns<L, N> at,
                                            const Vec<float, L> (&value)[N]) {
  if (out.dtype == Dtype::kFloat16) return store_row<Half>(out, row, at, value);
  store_row<BFloat>(out, row, at, value);
}

template <template <class, int, int> class Combiner, class In, int L, int N>
bool reduce_columns(const Reduction& task, int64_t first, int64_t width) {
  using V = Vec<SumOf<In>, L>;
  using Out = typename Row<In>::Result;
  constexpr int64_t kPer = Row<In>::kPerElement;
  constexpr int64_t kBytes = N * L * sizeof(In) / kPer, kOutBytes = N * L * sizeof(Out);
  // Past its first four lines the processor follows a row by itself, and does so faster.
  constexpr bool kIsLong = kBytes > 256;
  constexpr int64_t kFetched = kIsLong ? 256 : kBytes;
  constexpr int64_t kAhead = kIsLong ? 20 : 28;

  // A local copy, because the stores below could alias the caller's.
  Reduction r = task;
  const In* table = static_cast<const In*>(r.table.data) + first / kPer;
  const int64_t trailer = (r.table.dim + kPer - 1) / kPer - first / kPer;
  const int64_t last_byte =
      (kIsQuantised<In> ? trailer + Row<In>::kTrailerBytes : width * sizeof(In)) - 1;
  r.out.data = static_cast<char*>(r.out.data) + first * (r.out.dtype == Dtype::kFloat64   ? 8
                                                         : r.out.dtype == Dtype::kFloat32 ? 4
                                                                                          : 2);
  if (r.winners) r.winners += first;
  const Columns<L, N> at{width - L};
  const int64_t stride = r.table.stride, step = r.segments.step;

  const auto fetch = [&](const uint32_t* id) __attribute__((always_inline)) {
    // As integers, because the id is still unchecked.
    const uintptr_t row =
        reinterpret_cast<uintptr_t>(table) + load_raw<uint32_t>(id) * (stride * sizeof(In));
    FP_UNROLL for (int64_t i = 0; i < kFetched; i += 64) prefetch_line(row + i);
    if constexpr (kFetched < 192) prefetch_line(row + last_byte);  // it may straddle
  };
  int64_t entry = r.segments.offsets[0];
  const uint32_t* id = r.segments.rows + entry * step;
  for (int64_t i = 0; i < kAhead; ++i) fetch(id + i * step);

  // Most segments of a backward pass have one entry, so the usual ending must be short.
  const bool is_out = kIsQuantised<In> || r.out.dtype == r.table.dtype;
  const bool is_plain = !r.divisors && !r.out_rows && is_out;
  Out* next_out = static_cast<Out*>(r.out.data);
  const uintptr_t out_ahead = (1024 / kOutBytes + 1) * r.out.stride * sizeof(Out);
  uint32_t high_words = 0;
  for (int64_t s = 0; s < r.segments.count; ++s) {
    Combiner<In, L, N> combiner;
    combiner.clear();
    prefetch_line(reinterpret_cast<uintptr_t>(id) + 2048);
    for (const int64_t end = r.segments.offsets[s + 1]; entry < end; ++entry, id += step) {
      fetch(id + kAhead * step);
      const auto row = load_raw<uint32_t>(id);
      if (__builtin_expect(row > r.segments.last_row, 0)) return false;
      high_words |= load_raw<uint32_t>(id + 1);
      combiner.add(r, Row<In>(table + row * stride, trailer), at, entry);
    }
    combiner.finish(r, at, s);

    auto& value = combiner.value;
    if (__builtin_expect(is_plain, 1)) {
      FP_UNROLL for (int v = 0; v < N; ++v) store<L>(next_out + at[v], value[v]);
      FP_UNROLL for (int64_t i = 0; i < kOutBytes; i += 64) {
        prefetch_line(reinterpret_cast<uintptr_t>(next_out) + out_ahead + i);
      }
      next_out += r.out.stride;
      continue;
    }
    if (r.divisors) {
      const auto divisor = static_cast<SumOf<In>>(r.divisors[s]);
      if (divisor == 0) {
        FP_UNROLL for (int v = 0; v < N; ++v) value[v] = V{};
      } else if (divisor != 1) {
        FP_UNROLL for (int v = 0; v < N; ++v) value[v] /= divisor;
      }
    }
    const int64_t row = r.out_rows ? r.out_rows[s] : s;
    if (is_out) {
      store_row<Out>(r.out, row, at, value);
    } else if constexpr (kSame<In, float>) {
      V spilled[N];
      FP_UNROLL for (int v = 0; v < N; ++v) spilled[v] = value[v];
      store_halves(r.out, row, at, spilled);
    } else {
      store_row<SumOf<In>>(r.out, row, at, value);
    }
  }
  return step == 1 || high_words == 0;
}

// Runs the loop that has the fewest vectors, N at most, that cover `width` columns.
template <template <class, int, int> class Combiner, class In, int L, int N>
bool reduce_fitted(const Reduction& r, int64_t first, int64_t width) {
  if constexpr (N > 1) {
    if (width <= (N - 1) * L) return reduce_fitted<Combiner, In, L, N - 1>(r, first, width);
  }
  return reduce_columns<Combiner, In, L, N>(r, first, width);
}

// Rows shorter than a full vector take narrower ones, down to single lanes.
template <template <class, int, int> class Combiner, class In, int L>
bool reduce_narrow(const Reduction& r) {
  if constexpr (L * sizeof(SumOf<In>) < 16) {
    return reduce_fitted<Combiner, In, 1, 16 / sizeof(SumOf<In>) - 1>(r, 0, r.table.dim);
  } else if (r.table.dim < L) {
    return reduce_narrow<Combiner, In, L / 2>(r);
  } else {
    return reduce_fitted<Combiner, In, L, 2>(r, 0, r.table.dim);
  }
}

// Rows too wide for the registers take one pass for each block of columns.
template <template <class, int, int> class Combiner, class In>
bool reduce_with(const Reduction& r) {
  constexpr int L = kLanes<In>;
  constexpr int kMost = Combiner<In, L, 1>::kMostVectors;
  constexpr int kFitted = kMost < 8 ? kMost : 8;
  const int64_t dim = r.table.dim;
  if (dim < L) return reduce_narrow<Combiner, In, L / 2>(r);
  int64_t first = 0;
  for (; dim - first >= kMost * L; first += kMost * L) {
    if (!reduce_columns<Combiner, In, L, kMost>(r, first, kMost * L)) return false;
  }
  for (; first < dim; first += kFitted * L) {
    const int64_t width = dim - first < kFitted * L ? dim - first : kFitted * L;
    if (!reduce_fitted<Combiner, In, L, kFitted>(r, first, width)) return false;
  }
  return true;
}

bool reduce(const Reduction& r) {
  const auto run = [&](auto element) {
    using In = decltype(element);
    switch (r.combine) {
      case Combine::kSum:
        return reduce_with<Sum, In>(r);
      case Combine::kWeightedSum:
        return reduce_with<WeightedSum, In>(r);
      case Combine::kMax:
        return reduce_with<Max, In>(r);
      case Combine::kArgMax:
        if constexpr (!kIsQuantised<In>) return reduce_with<ArgMax, In>(r);
        break;
      case Combine::kWinnersSum:
        // Its table is a gradient, which is widened first.
        if constexpr (kSame<In, SumOf<In>>) return reduce_with<WinnersSum, In>(r);
    }
    return false;
  };
  if (r.table.dtype == Dtype::kUInt8) return run(Byte{});
  if (r.table.dtype == Dtype::kUInt4) return run(Nibbles{});
  return with_type(r.table.dtype, run);
}

}  // namespace
}  // namespace fp
