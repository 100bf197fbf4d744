// The hashes of raw ids, in a loop that the compiler vectorises where 64-bit products allow it.
#pragma once

#include "cpu/hash.h"
#include "cpu/kernels.h"

namespace fp {
namespace {

uint64_t hash(const Hashing& given) {
  const Hashing h = given;
  uint64_t fingerprint = 0;
  for (int64_t i = 0; i < h.count; ++i) {
    const uint64_t bits = mix64(h.ids[i]);
    h.homes[i] = home_of(bits, h.buckets), h.tags[i] = tag_of(bits);
    fingerprint += (bits + 1) * static_cast<uint64_t>(2 * (h.first + i) + 1);
  }
  return fingerprint;
}

}  // namespace
}  // namespace fp
