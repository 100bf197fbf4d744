// The ways to combine some columns of a segment's rows, in registers.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/row.h"

namespace fp {
namespace {

// Past 8 vectors, only every third number of them has a loop of its own.
constexpr int fewer_vectors(int count) {
  return count > 10 ? count - 3 : count > 8 ? 8 : count - 1;
}

// N vectors of L lanes over some columns of a row. None starts past `last`, so the last few may
// overlap, which spares odd widths any masks or scalar tail.
template <int L, int N>
struct Columns {
  int64_t last;
  FP_INLINE int64_t operator[](int v) const {
    return v < fewer_vectors(N) || (v < N - 1 && v * L < last) ? v * L : last;
  }
};

// clear(), add() for each entry, and finish() leave the result in `value`. kMostVectors is as many
// as stay in registers.

template <class In, int L, int N>
struct Sum {
  using V = Vec<SumOf<In>, L>;
  // AVX2 has 16 registers, and widening bfloat16 takes some.
  static constexpr int kMostVectors = FP_VECTOR_BYTES == 32 && kSame<In, BFloat> ? 8 : 16;
  // Two or three halves are widened and added as one vector, which finish() takes apart.
  static constexpr bool kIsPacked = L == 1 && N > 1 && sizeof(In) == 2;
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
    } else if constexpr (kIsPacked) {
      auto halves = (Vec<uint16_t, 8>)Vec<uint32_t, 4>{load_raw<uint32_t>(row.data)};
      if constexpr (N == 3) halves[2] = row.data[2].bits;
      value[0] += weight * load<4>(reinterpret_cast<const In*>(&halves));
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
    } else if constexpr (kIsPacked) {
      FP_UNROLL for (int v = 1; v < N; ++v) value[v] = splat<V>(value[0][v]);
    }
  }
};

template <class In, int L, int N>
struct WeightedSum : Sum<In, L, N> {
  FP_INLINE void add(const Reduction& r, Row<In> row, Columns<L, N> at, int64_t entry) {
    this->add_times(static_cast<const SumOf<In>*>(r.segments.weights)[entry], row, at);
  }
};

template <class In, int L, int N>
struct Copy : Sum<In, L, N> {
  FP_INLINE void add(const Reduction&, Row<In> row, Columns<L, N> at, int64_t) {
    FP_UNROLL for (int v = 0; v < N; ++v) this->value[v] = row.template values<L>(at[v]);
  }
  FP_INLINE void finish(const Reduction&, Columns<L, N>, int64_t) {}
};

template <class In, int L, int N>
struct ArgMaxSum : Sum<In, L, N> {
  using V = Vec<SumOf<In>, L>;
  static constexpr int kMostVectors = 4;

  FP_INLINE void add(const Reduction& r, Row<In> row, Columns<L, N> at, int64_t entry) {
    const int32_t* argmax = r.argmax + r.segments.rows[entry] * r.table.dim;
    const int32_t position = r.segments.positions[entry];
    FP_UNROLL for (int v = 0; v < N; ++v) {
      const auto won = load_lanes<int32_t, L>(argmax + at[v]) == position;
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
  M chosen[N];

  FP_INLINE void clear() {
    Base::clear();
    FP_UNROLL for (int v = 0; v < N; ++v) chosen[v] = splat<M>(-1);
  }
  FP_INLINE void add(const Reduction& r, Row<In> row, Columns<L, N> at, int64_t entry) {
    const M position = splat<M>(r.segments.positions[entry]);
    FP_UNROLL for (int v = 0; v < N; ++v) {
      const auto x = row.template values<L>(at[v]);
      const auto wins = Base::beats(x, this->value[v]);
      this->value[v] = wins ? x : this->value[v];
      chosen[v] = wins ? position : chosen[v];
    }
  }
  FP_INLINE void finish(const Reduction& r, Columns<L, N> at, int64_t s) {
    Base::finish(r, at, s);
    // Nothing beats the starting value in a column of -inf; the first entry wins that tie.
    const uint32_t begin = r.segments.offsets[s];
    const M first = splat<M>(begin == r.segments.offsets[s + 1] ? -1 : r.segments.positions[begin]);
    FP_UNROLL for (int v = 0; v < N; ++v) {
      store_lanes<L>(r.argmax + s * r.table.dim + at[v],
                     __builtin_convertvector(chosen[v] < 0 ? first : chosen[v], Vec<int32_t, L>));
    }
  }
};

}  // namespace
}  // namespace fp
