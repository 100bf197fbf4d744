// Counts the ids that wait for a row, in bounded memory. When it is short of room it forgets the
// least recently seen, so an id may be admitted late but, unlike with a sketch, never early.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/hash.h"
#include "cpu/scan.h"

namespace fp {

// A view of a table's buffer of them.
class Candidates {
 public:
  static constexpr int kWays = 7;
  static constexpr int kMostCount = 255;

  struct Bucket {
    struct {
      int64_t id, count;  // a count of 0 is an empty place
    } places[kWays];      // the least recently seen first
  };
  // Buckets by their number, each to be exchanged with the buffer's.
  using Changes = std::vector<std::pair<uint32_t, Bucket>>;

  Candidates(int64_t* pairs, int64_t room)
      : buckets_(reinterpret_cast<Bucket*>(pairs)), count_(room / kWays) {}

  bool is_empty() const { return count_ == 0; }
  void prefetch(int64_t id) const {
    fetch_ahead(buckets_[index(id)].places);
    fetch_ahead(buckets_[index(id)].places + kWays - 1);
  }

  // Adds sightings. If they then reach the threshold, it forgets the id and returns true.
  bool add(int64_t id, int64_t count, int threshold, Changes* undo = nullptr) const {
    if (undo) undo->emplace_back(index(id), buckets_[index(id)]);
    auto* const places = buckets_[index(id)].places;
    int size = 0, at = 0;
    while (size < kWays && places[size].count) ++size;
    while (at < size && places[at].id != id) ++at;
    if (at < size) count += static_cast<uint8_t>(places[at].count);
    if (at == kWays && count < threshold) at = 0;
    if (at < size) {
      std::copy(places + at + 1, places + size, places + at);
      places[--size] = {};
    }
    if (count < threshold) places[size] = {id, count};
    return count >= threshold;
  }

  // Takes back what `add` has listed, and leaves the list that makes those changes again.
  void exchange(Changes& changes) const {
    std::reverse(changes.begin(), changes.end());
    for (auto& [at, bucket] : changes) {
      if (at < count_) std::swap(buckets_[at], bucket);
    }
  }

 private:
  uint32_t index(int64_t id) const { return scale_to(static_cast<uint32_t>(mix64(id)), count_); }

  Bucket* buckets_;
  uint32_t count_;
};

}  // namespace fp
