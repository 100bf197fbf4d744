// Helpers for loops that would otherwise wait on memory or on mispredicted branches.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace fp {

// GCC drops the call of a function that only prefetches, unless that has some other effect.
inline void fetch_ahead(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");
}

// Calls f(i) for each i below `count` that is wanted, which few are.
template <class P, class F>
void for_each_where(int64_t count, const P& is_wanted, const F& f) {
  int64_t first = 0;
  for (; first + 64 <= count; first += 64) {
    uint8_t flags[64];
    for (int i = 0; i < 64; ++i) flags[i] = is_wanted(first + i);
    uint64_t bits = 0, eight;
    for (int i = 0; i < 64; i += 8) {
      std::memcpy(&eight, flags + i, 8);
      bits |= eight * 0x0102040810204080 >> 56 << i;  // the lowest bit of each byte
    }
    for (; bits; bits &= bits - 1) f(first + std::countr_zero(bits));
  }
  for (; first < count; ++first) {
    if (is_wanted(first)) f(first);
  }
}

}  // namespace fp
