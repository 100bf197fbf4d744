#pragma once

#include <cstdint>

namespace fp {
namespace {  // internal linkage, since the SIMD sources use it too

// SplitMix64's finaliser. Every bit of the result depends on every bit of x, so that no pattern in
// the ids shows in it. Stored tables draw their new rows from it: it must not change.
[[maybe_unused]] inline uint64_t mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Maps 32 random bits evenly to [0, count).
[[maybe_unused]] inline uint32_t scale_to(uint32_t bits, uint64_t count) {
  return static_cast<uint32_t>(bits * count >> 32);
}

}  // namespace
}  // namespace fp
