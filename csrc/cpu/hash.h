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

// A hash's bucket among so many, and its tag there: a byte that is not 0, four times over.
[[maybe_unused]] inline uint32_t home_of(uint64_t hash, uint32_t count) {
  return scale_to(hash >> 32, count);
}
[[maybe_unused]] inline uint32_t tag_of(uint64_t hash) {
  const uint32_t low = hash & 255;
  return (low | !low) * 0x01010101;
}

}  // namespace
}  // namespace fp
