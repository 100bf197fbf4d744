// Finds the task that finishes a long segment, and so may join its pieces without a stage between.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/tasks.h"

namespace fp {

class Countdown {
 public:
  explicit Countdown(const Plan& plan) : finished_(plan.long_segments.size()) {}

  // Counts a piece as finished. Returns its segment if it was the last, and else null.
  const LongSegment* finish(const Plan& plan, const Task& piece) {
    const std::vector<LongSegment>& all = plan.long_segments;
    const auto is_before = [&](const LongSegment& x) { return x.segment < piece.first; };
    const size_t i = std::partition_point(all.begin(), all.end(), is_before) - all.begin();
    return ++finished_[i] == all[i].pieces ? &all[i] : nullptr;
  }

 private:
  std::vector<std::atomic<int64_t>> finished_;
};

}  // namespace fp
