// Reads one row of a table as vectors of its sum type. A row's values are offset + scale * levels,
// and a plain row's levels are its values.
#pragma once

#include "cpu/simd/vec.h"

namespace fp {
namespace {

// Quantised rows: the levels, and then the scale and the minimum.
struct Byte {
  uint8_t level;
};
struct Nibbles {
  uint8_t levels;  // the first in the low half
};

template <class In>
constexpr bool kIsQuantised = kSame<In, Byte> || kSame<In, Nibbles>;

template <class In>
struct Row {
  using Result = In;
  static constexpr int64_t kPerElement = 1, kTrailerBytes = 0;
  const In* data;

  FP_INLINE Row(const In* start, int64_t) : data(start) {}
  template <int L>
  FP_INLINE auto values(int64_t column) const {
    return load<L>(data + column);
  }
};

template <class Self>
struct QuantisedRow {
  using Result = float;
  float scale, offset;

  template <int L>
  FP_INLINE auto values(int64_t column) const {
    return scale * static_cast<const Self*>(this)->template levels<L>(column) + offset;
  }
};

template <>
struct Row<Byte> : QuantisedRow<Row<Byte>> {
  static constexpr int64_t kPerElement = 1, kTrailerBytes = 8;
  const Byte* data;

  FP_INLINE Row(const Byte* start, int64_t trailer)
      : QuantisedRow{load_raw<float>(start + trailer), load_raw<float>(start + trailer + 4)},
        data(start) {}

  template <int L>
  FP_INLINE Vec<float, L> levels(int64_t column) const {
    using I = Vec<int32_t, L>;
    const Byte* from = data + column;
    const auto widened = [&]() __attribute__((always_inline)) {
#if defined(__AVX512F__)
      if constexpr (L == 16) return (I)_mm512_maskz_cvtepu8_epi32(kAll, load_raw<__m128i>(from));
#endif
#if defined(__AVX2__)
      if constexpr (L == 8) return (I)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
      if constexpr (L == 4) return (I)_mm_cvtepu8_epi32(_mm_cvtsi32_si128(load_raw<int>(from)));
#endif
      if constexpr (L == 1) return I{from->level};
      return __builtin_convertvector(load_raw<Vec<uint8_t, L>>(from), I);
    };
    return __builtin_convertvector(widened(), Vec<float, L>);
  }
};

template <>
struct Row<Nibbles> : QuantisedRow<Row<Nibbles>> {
  static constexpr int64_t kPerElement = 2, kTrailerBytes = 4;
  const Nibbles* data;

  FP_INLINE Row(const Nibbles* start, int64_t trailer) : data(start) {
    const Vec<uint32_t, 2> pair = {load_raw<uint32_t>(start + trailer), 0};
    const auto numbers = load<4>(reinterpret_cast<const Half*>(&pair));
    scale = numbers[0];
    offset = numbers[1];
  }

  // Eight levels. The trailer makes it safe to read a little past the last.
  template <class Word>
  FP_INLINE uint32_t word(int64_t column) const {
    if (__builtin_constant_p(column & 1) && !(column & 1)) {
      return load_raw<uint32_t>(data + (column >> 1));
    }
    return static_cast<uint32_t>(load_raw<Word>(data + (column >> 1)) >> (column & 1) * 4);
  }

  template <int L>
  FP_INLINE Vec<float, L> levels(int64_t column) const {
    using U = Vec<uint32_t, L>;
    using F = Vec<float, L>;
    U lane{};
    FP_UNROLL for (int i = 0; i < L; ++i) lane[i] = i;
    const auto to_floats = [](U x) { return __builtin_convertvector((Vec<int32_t, L>)x, F); };
    if constexpr (L < 8) {  // SSE2 has no shift by lanes
      const U unit = splat<U>(1u) << 4 * lane;
      return to_floats(splat<U>(word<uint32_t>(column)) & 15 * unit) * (1 / to_floats(unit));
    } else {
      U words = splat<U>(word<uint64_t>(column));
      if constexpr (L == 16) words = lane < 8 ? words : splat<U>(word<uint64_t>(column + 8));
      return to_floats(words >> 4 * (lane & 7) & 15);
    }
  }
};

}  // namespace
}  // namespace fp
