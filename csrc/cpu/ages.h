// How many batches ago each place of an LRU queue was written. The queue is in that order already,
// so it takes one stamp a batch, and nothing for each row.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/memory.h"

namespace fp {

class Ages {
 public:
  // No stored age is greater, and the map's clock stops before so many more batches.
  static constexpr uint32_t kOldest = INT32_MAX - 1;

  size_t stamps() const { return stamps_.size(); }
  void reserve() { make_room(stamps_, 1); }
  void next_batch() { ++now_; }

  // The places from `start` on have this age, which is at most that of those before.
  void stamp(uint32_t start, uint32_t age = 0) {
    if (!stamps_.empty() && stamps_.back().start == start) stamps_.pop_back();
    if (stamps_.empty() || stamps_.back().batch != now_ - age) {
      stamps_.push_back({start, now_ - age});
    }
  }

  // The first place whose age is less, or `tail`.
  uint32_t first_younger(int64_t age, uint32_t tail) const {
    const auto is_old = [&](const Stamp& x) { return now_ - x.batch >= age; };
    const auto found = std::partition_point(stamps_.begin(), stamps_.end(), is_old);
    return found == stamps_.end() ? tail : found->start;
  }

  // Calls f(first, end, age) for the places from `head` to `tail`, the oldest first.
  template <class F>
  void each(uint32_t head, uint32_t tail, const F& f) const {
    for (size_t i = 0; i < stamps_.size(); ++i) {
      const uint32_t end = i + 1 < stamps_.size() ? stamps_[i + 1].start : tail;
      if (end > head) f(std::max(stamps_[i].start, head), end, now_ - stamps_[i].batch);
    }
  }

  // Follows the queue as it closes up. keep(first, end) returns how many of those places stay.
  template <class F>
  void close_up(uint32_t head, uint32_t tail, const F& keep) {
    uint32_t stamps = 0, start = 0;
    each(head, tail, [&](uint32_t first, uint32_t end, uint32_t age) {
      const uint32_t kept = keep(first, end);
      if (kept) stamps_[stamps++] = {std::exchange(start, start + kept), now_ - age};
    });
    stamps_.resize(stamps);
  }

 private:
  struct Stamp {
    uint32_t start, batch;
  };

  std::vector<Stamp> stamps_;
  uint32_t now_ = kOldest;
};

}  // namespace fp
