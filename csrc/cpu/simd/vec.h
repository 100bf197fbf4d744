// Vectors of L lanes, and loads and stores that convert between a stored type and its sum type.
//
// Everything under simd/ has internal linkage and calls no inline function of the standard
// library: the linker could otherwise hand one instruction set's copy to all the others.
#pragma once

#include <cstdint>

#include "cpu/types.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(FP_NEON)
#include <arm_neon.h>
#endif

#define FP_INLINE inline __attribute__((always_inline))
#define FP_UNROLL _Pragma("GCC unroll 32")

namespace fp {
namespace {

// The unmasked AVX-512 conversions set off false warnings in GCC 12; a full mask costs nothing.
[[maybe_unused]] constexpr uint16_t kAll = 0xffff;

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class T>
struct Traits {
  using Sum = float;
  using Mask = int32_t;
};
template <>
struct Traits<double> {
  using Sum = double;
  using Mask = int64_t;
};
template <class T>
using SumOf = typename Traits<T>::Sum;
template <class T>
using MaskOf = typename Traits<T>::Mask;

// GCC keeps a vector of one lane in memory, so that one has three more, which mean nothing.
template <class T, int L>
struct VecType {
  typedef T type __attribute__((vector_size((L == 1 ? 4 : L) * sizeof(T))));
};
template <class T, int L>
using Vec = typename VecType<T, L>::type;

template <class T>
constexpr int kLanes = FP_VECTOR_BYTES / sizeof(SumOf<T>);

// Calls f with a value of the C++ type that `dtype` names.
template <class F>
FP_INLINE auto with_type(Dtype dtype, F f) {
  switch (dtype) {
    case Dtype::kFloat32:
      return f(float{});
    case Dtype::kFloat64:
      return f(double{});
    case Dtype::kFloat16:
      return f(Half{});
    default:
      return f(BFloat{});
  }
}

template <class V>
FP_INLINE V load_raw(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
FP_INLINE void store_raw(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class T, int L>
FP_INLINE Vec<T, L> load_lanes(const void* from) {
  if constexpr (L == 1) return Vec<T, L>{load_raw<T>(from)};
  return load_raw<Vec<T, L>>(from);
}

template <int L, class V>
FP_INLINE void store_lanes(void* to, V v) {
  L == 1 ? store_raw(to, v[0]) : store_raw(to, v);
}

template <class V, class T>
FP_INLINE V splat(T value) {
  return value - V{};  // unlike an addition, folds away and keeps -0
}

template <int L>
FP_INLINE Vec<uint32_t, L> load_widened(const void* from) {
  if constexpr (L == 1) return Vec<uint32_t, L>{load_raw<uint16_t>(from)};
  return __builtin_convertvector(load_raw<Vec<uint16_t, L>>(from), Vec<uint32_t, L>);
}

template <int L>
FP_INLINE void store_narrowed(void* to, Vec<uint32_t, L> bits) {
  store_lanes<L>(to, __builtin_convertvector(bits, Vec<uint16_t, L>));
}

template <int L>
FP_INLINE Vec<float, L> load(const float* from) {
  return load_lanes<float, L>(from);
}

template <int L>
FP_INLINE Vec<double, L> load(const double* from) {
  return load_lanes<double, L>(from);
}

template <int L>
FP_INLINE Vec<float, L> load(const BFloat* from) {
  using F = Vec<float, L>;
#if defined(__AVX512F__)
  if constexpr (L == 16)
    return (F)((Vec<uint32_t, L>)_mm512_maskz_cvtepu16_epi32(kAll, load_raw<__m256i>(from)) << 16);
#endif
#if defined(__AVX2__)
  if constexpr (L == 8) {
    // One shuffle, where widening and shifting would be two operations.
    const __m256i spread = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1,
                                             0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    return (F)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_raw<__m128i>(from)), spread);
  }
  if constexpr (L == 4) return (F)_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from));
#elif defined(FP_NEON)
  if constexpr (L == 4) return (F)vshll_n_u16(load_raw<uint16x4_t>(from), 16);
#endif
  return (F)(load_widened<L>(from) << 16);
}

template <int L>
FP_INLINE Vec<float, L> load(const Half* from) {
  using F = Vec<float, L>;
  using U = Vec<uint32_t, L>;
#if defined(__AVX512F__)
  if constexpr (L == 16) return (F)_mm512_maskz_cvtph_ps(kAll, load_raw<__m256i>(from));
#endif
#if defined(__AVX2__)
  if constexpr (L == 8) return (F)_mm256_cvtph_ps(load_raw<__m128i>(from));
  if constexpr (L == 4) return (F)_mm_cvtph_ps(_mm_loadu_si64(from));
  if constexpr (L == 1) return (F)_mm_cvtph_ps(_mm_cvtsi32_si128(from->bits));
#elif defined(FP_NEON)
  if constexpr (L == 4) return (F)vcvt_f32_f16(load_raw<float16x4_t>(from));
#endif
  const U bits = load_widened<L>(from);
  const U size = bits & 0x7fff;
  const U subnormal = (U)(__builtin_convertvector((Vec<int32_t, L>)size, F) * 0x1p-24f);
  const U normal = (size << 13) + ((127 - 15) << 23);
  const U special = (size << 13) | 0x7f800000;
  return (F)((bits ^ size) << 16 | (size < 0x0400 ? subnormal : size < 0x7c00 ? normal : special));
}

template <int L>
FP_INLINE void store(float* to, Vec<float, L> v) {
  store_lanes<L>(to, v);
}

template <int L>
FP_INLINE void store(double* to, Vec<double, L> v) {
  store_lanes<L>(to, v);
}

// Both half types round to nearest, ties to even.
template <int L>
FP_INLINE void store(BFloat* to, Vec<float, L> v) {
  using U = Vec<uint32_t, L>;
  const U bits = (U)v;
  const U rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_narrowed<L>(to, v == v ? rounded : splat<U>(0x7fc0u));
}

template <int L>
FP_INLINE void store(Half* to, Vec<float, L> v) {
  using F = Vec<float, L>;
  using U = Vec<uint32_t, L>;
#if defined(__AVX512F__)
  if constexpr (L == 16)
    return store_raw(to, _mm512_maskz_cvtps_ph(kAll, (__m512)v, _MM_FROUND_TO_NEAREST_INT));
#endif
#if defined(__AVX2__)
  if constexpr (L == 8) return store_raw(to, _mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT));
  if constexpr (L == 4)
    return _mm_storeu_si64(to, _mm_cvtps_ph((__m128)v, _MM_FROUND_TO_NEAREST_INT));
  if constexpr (L == 1)
    return _mm_storeu_si16(to, _mm_cvtps_ph((__m128)v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FP_NEON)
  if constexpr (L == 4) return store_raw(to, vcvt_f16_f32((float32x4_t)v));
#endif
  const U size = (U)v & 0x7fffffff;
  // Next to 0.5 a float's last place is 2^-24, the spacing of subnormal halves.
  const U subnormal = (U)((F)size + 0.5f) - 0x3f000000;
  const U normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const U special = size > 0x7f800000 ? splat<U>(0x7e00u) : splat<U>(0x7c00u);
  const U bits = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : special;
  store_narrowed<L>(to, bits | ((U)v ^ size) >> 16);
}

template <int L, class V>
FP_INLINE auto sum_lanes(V v) {
  if constexpr (L <= 2) {
    return L == 1 ? v[0] : v[0] + v[L - 1];
  } else {
    using H = Vec<decltype(+v[0]), L / 2>;
    const char* bytes = reinterpret_cast<const char*>(&v);
    return sum_lanes<L / 2>(load_raw<H>(bytes) + load_raw<H>(bytes + sizeof(H)));
  }
}

// Of the lanes of a and then b, every other run of kRun, from kFirst on.
template <int L, int kRun, int kFirst, int... kChosen, class V>
FP_INLINE V halves(V a, V b) {
  if constexpr (constexpr int kNext = sizeof...(kChosen); kNext < L) {
    return halves<L, kRun, kFirst, kChosen..., kFirst + kNext / kRun * kRun + kNext>(a, b);
  } else {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kChosen...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){kChosen...});
#endif
  }
}

// Lane i is sum_lanes(all[i]), to the bit, for L vectors, which it overwrites. Each of the first
// kWidth of them holds L / kWidth sums in kWidth lanes each, and a round halves that width.
template <int L, int kWidth = L, class V>
FP_INLINE V sum_each(V* all) {
  if constexpr (kWidth == 1) {
    return all[0];
  } else {
    constexpr int kHalf = kWidth / 2;
    FP_UNROLL for (int i = 0; i < kHalf; ++i) {
      all[i] = halves<L, kHalf, 0>(all[2 * i], all[2 * i + 1]) +
               halves<L, kHalf, kHalf>(all[2 * i], all[2 * i + 1]);
    }
    return sum_each<L, kHalf>(all);
  }
}

template <class V>
FP_INLINE V square_root(V v) {
  constexpr bool kIsFloat = sizeof(v[0]) == 4;
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64 && kIsFloat) return (V)_mm512_maskz_sqrt_ps(kAll, (__m512)v);
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && kIsFloat) return (V)_mm256_sqrt_ps((__m256)v);
  if constexpr (sizeof(V) == 16 && kIsFloat) return (V)_mm_sqrt_ps((__m128)v);
#endif
  V root{};
  FP_UNROLL for (unsigned i = 0; i < sizeof(V) / sizeof(v[0]); ++i) {
    root[i] = kIsFloat ? __builtin_sqrtf(v[i]) : __builtin_sqrt(v[i]);
  }
  return root;
}

FP_INLINE void prefetch_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Only as far as the second level of cache, which can await more lines at once than the first.
FP_INLINE void prefetch_outer_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Touches every cache line of the range, wherever it starts.
FP_INLINE void prefetch(const void* from, int64_t bytes) {
  const char* p = static_cast<const char*>(from);
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(p + i);
  __builtin_prefetch(p + bytes - 1);
}

}  // namespace
}  // namespace fp
