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
 public:
  static constexpr int kWays = 12;

  struct alignas(64) Bucket {
    uint8_t tags[kWays];   // 0 in an empty slot
    uint32_t overflow;     // entries that passed this bucket because it was full
    uint32_t rows[kWays];  // no row in an empty slot

    // A bit for each slot with the tag, which is given as `tag_of` gives it.
    uint32_t match(uint32_t tag) const { return unmasked(tag) & ((1 << kWays) - 1); }
    // The first row with the tag, or else any slot's.
    uint32_t guess(uint32_t tag) const {
      return rows[__builtin_ctz(unmasked(tag) | 1 << (kWays - 1))];
    }
    bool may_hide_more(uint32_t tag) const { return (match(tag) & (match(tag) - 1)) | overflow; }

    uint32_t unmasked(uint32_t tag) const {
#if defined(__SSE2__)
      const __m128i head = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
      return _mm_movemask_epi8(_mm_cmpeq_epi8(head, _mm_set1_epi32(tag)));
#else
      uint32_t bits = 0;
      for (int i = 0; i < kWays; ++i) bits |= uint32_t{tags[i] == uint8_t(tag)} << i;
      return bits;
#endif
    }
  };

  // Half of the slots are taken, at most. The number of rows stands for no row.
  explicit Slots(int64_t rows)
      : none_(rows), count_(rows / 6 + 1), buckets_(count_ + 1, Lasting{}) {
    Bucket empty{};
    std::fill_n(empty.rows, kWays, none_);
    std::fill_n(buckets_.data(), count_ + 1, empty);
  }

  // An empty one follows the last, so that a guess may read any bucket's neighbour.
  const Bucket* buckets() const { return buckets_.data(); }
  uint32_t count() const { return count_; }
  void prefetch(uint64_t hash) const { fetch_ahead(&buckets_[home_of(hash, count_)]); }

  // The row that `is_owner` accepts, if any.
  template <class F>
  uint32_t find(uint64_t hash, const F& is_owner) const {
    for (uint32_t at = home_of(hash, count_), left = count_; left--; at = next(at)) {
      const Bucket& bucket = buckets_[at];
      for (uint32_t found = bucket.match(tag_of(hash)); found; found &= found - 1) {
        if (const uint32_t row = bucket.rows[std::countr_zero(found)]; is_owner(row)) return row;
      }
      if (!bucket.overflow) break;
    }
    return none_;
  }

  void insert(uint64_t hash, uint32_t row) {
    for (uint32_t at = home_of(hash, count_);; ++buckets_[at].overflow, at = next(at)) {
      if (const uint32_t empty = buckets_[at].match(0)) {
        buckets_[at].tags[std::countr_zero(empty)] = tag_of(hash);
        buckets_[at].rows[std::countr_zero(empty)] = row;
        return;
      }
    }
  }

  // The pair must be there. It leaves no tombstone, so the table never degrades.
  void erase(uint64_t hash, uint32_t row) {
    for (uint32_t at = home_of(hash, count_);; --buckets_[at].overflow, at = next(at)) {
      Bucket& bucket = buckets_[at];
      for (uint32_t found = bucket.match(tag_of(hash)); found; found &= found - 1) {
        if (bucket.rows[std::countr_zero(found)] != row) continue;
        bucket.tags[std::countr_zero(found)] = 0;
        bucket.rows[std::countr_zero(found)] = none_;
        return;
      }
    }
  }

 private:
  uint32_t next(uint32_t at) const { return at + 1 == count_ ? 0 : at + 1; }

  uint32_t none_, count_;
  Array<Bucket> buckets_;
};

}  // namespace fp
