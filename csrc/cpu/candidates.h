// Counts the ids that wait for a row, in bounded memory. When it is short of room it forgets the
// least recently seen, so an id may be admitted late but, unlike with a sketch, never early.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/hash.h"

namespace fp {

class Candidates {
 public:
  static constexpr int kWays = 7;
  static constexpr int kMostCount = 255;

  explicit Candidates(int64_t room) : buckets_((room + kWays - 1) / kWays) {}

  int64_t room() const { return static_cast<int64_t>(buckets_.size()) * kWays; }
  void prefetch(int64_t id) const { __builtin_prefetch(&buckets_[index(id)]); }

  // Adds sightings. If they then reach the threshold, it forgets the id and returns true.
  bool add(int64_t id, int64_t count, int threshold) {
    Bucket& b = buckets_[index(id)];
    int at = static_cast<int>(std::find(b.ids, b.ids + b.size, id) - b.ids);
    if (at < b.size) count += b.counts[at];
    if (at == kWays && count < threshold) at = 0;
    if (at < b.size) {
      std::copy(b.ids + at + 1, b.ids + b.size, b.ids + at);
      std::copy(b.counts + at + 1, b.counts + b.size, b.counts + at);
      --b.size;
    }
    if (count >= threshold) return true;
    b.ids[b.size] = id;
    b.counts[b.size++] = static_cast<uint8_t>(count);
    return false;
  }

  // Writes room() pairs of an id and its count, or of zeros. Adding them in order restores them.
  void save(int64_t* pairs) const {
    for (const Bucket& b : buckets_) {
      for (int i = 0; i < kWays; ++i) {
        *pairs++ = i < b.size ? b.ids[i] : 0;
        *pairs++ = i < b.size ? b.counts[i] : 0;
      }
    }
  }

 private:
  struct alignas(64) Bucket {
    int64_t ids[kWays] = {};  // the least recently seen first
    uint8_t counts[kWays] = {};
    uint8_t size = 0;
  };

  size_t index(int64_t id) const {
    return scale_to(static_cast<uint32_t>(mix64(id)), buckets_.size());
  }

  std::vector<Bucket> buckets_;
};

}  // namespace fp
