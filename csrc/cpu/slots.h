// A hash table from an id's hash to the rows that may be its own. A bucket is one cache line and is
// searched without a branch, so a lookup rarely has a second miss or a misprediction.
#pragma once

#include <algorithm>
#include <bit>

#include "cpu/hash.h"
#include "cpu/memory.h"
#include "cpu/scan.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace fp {

class Slots {
  struct Bucket;

 public:
  // Six of a bucket's twelve slots are taken on average, at most.
  explicit Slots(int64_t rows) : count_(rows / 6 + 1), buckets_(count_ + 1, Lasting{}) {
    std::fill_n(buckets_.data(), count_ + 1, Bucket{});
  }

  // A value, so that a loop keeps it in registers.
  struct Reader {
    const Bucket* buckets;
    uint32_t count;

    uint32_t home(uint64_t hash) const { return scale_to(hash >> 32, count); }
    // The bucket after the last is empty, and only there so that a guess may read it.
    void prefetch(uint64_t hash, int skip = 0) const { fetch_ahead(buckets + home(hash) + skip); }

    // The likeliest row, or `none`. Sets `is_open` to whether there may be another.
    uint32_t guess(uint64_t hash, uint32_t none, uint8_t& is_open, int skip = 0) const {
      const Bucket& bucket = buckets[home(hash) + skip];
      const uint32_t found = bucket.match(tag(hash));
      is_open = ((found & (found - 1)) | bucket.overflow) != 0;
      const uint32_t row = bucket.rows[__builtin_ctz(found | 1u << (kWays - 1))];
      return row ^ ((row ^ none) & -static_cast<uint32_t>(!found));
    }

    // Calls f with each row that may be the hash's, until it returns true.
    template <class F>
    void each(uint64_t hash, const F& f) const {
      for (uint32_t at = home(hash), left = count; left--; at = at + 1 == count ? 0 : at + 1) {
        const Bucket& bucket = buckets[at];
        for (uint32_t found = bucket.match(tag(hash)); found; found &= found - 1) {
          if (f(bucket.rows[std::countr_zero(found)])) return;
        }
        if (!bucket.overflow) return;
      }
    }
  };
  Reader reader() const { return {buckets_.data(), count_}; }

  void insert(uint64_t hash, uint32_t row) {
    for (uint32_t at = home(hash);; ++buckets_[at].overflow, at = next(at)) {
      if (const uint32_t empty = buckets_[at].match(0)) {
        buckets_[at].tags[std::countr_zero(empty)] = tag(hash);
        buckets_[at].rows[std::countr_zero(empty)] = row;
        return;
      }
    }
  }

  // The pair must be there. It leaves no tombstone, so the table never degrades.
  void erase(uint64_t hash, uint32_t row) {
    for (uint32_t at = home(hash);; --buckets_[at].overflow, at = next(at)) {
      Bucket& bucket = buckets_[at];
      for (uint32_t found = bucket.match(tag(hash)); found; found &= found - 1) {
        if (bucket.rows[std::countr_zero(found)] != row) continue;
        bucket.tags[std::countr_zero(found)] = 0;
        return;
      }
    }
  }

 private:
  static constexpr int kWays = 12;

  struct alignas(64) Bucket {
    uint8_t tags[kWays];  // 0 in an empty slot
    uint32_t overflow;    // entries that passed this bucket because it was full
    uint32_t rows[kWays];

    // A bit for each slot with the tag.
    uint32_t match(uint8_t tag) const {
#if defined(__SSE2__)
      const __m128i head = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
      return _mm_movemask_epi8(_mm_cmpeq_epi8(head, _mm_set1_epi8(tag))) & ((1 << kWays) - 1);
#else
      uint32_t bits = 0;
      for (int i = 0; i < kWays; ++i) bits |= uint32_t{tags[i] == tag} << i;
      return bits;
#endif
    }
  };

  static uint8_t tag(uint64_t hash) { return std::max<uint8_t>(hash, 1); }
  uint32_t home(uint64_t hash) const { return scale_to(hash >> 32, count_); }
  uint32_t next(uint32_t at) const { return at + 1 == count_ ? 0 : at + 1; }

  uint32_t count_;
  Array<Bucket> buckets_;
};

}  // namespace fp
