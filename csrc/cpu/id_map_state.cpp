// An id map's stored form.
//
// A free row's recency is -1. Otherwise its low half is the row's place in the order of eviction,
// and its high half 2³¹ - 1 less its age, so that sorting the whole gives that order too. A high
// half of 0, which format 1 always has, stands for an age of 0.
#include "cpu/errors.h"
#include "cpu/id_map.h"

namespace fp {

void IdMap::save_recency(int64_t* recency) const {
  std::fill_n(recency, capacity_, -1);
  int64_t rank = 0;
  ages_.each(head_, tail_, [&](uint32_t first, uint32_t end, uint32_t age) {
    const int64_t high = int64_t{INT32_MAX - std::min(age, Ages::kOldest)} << 32;
    for (uint32_t at = first; at < end; ++at) {
      if (queue_[at] != kNone) recency[queue_[at]] = high | rank++;
    }
  });
}

void IdMap::load(Ids ids, Ids recency, Ids candidate_pairs, Counts counts) {
  require(extent_ == 0 && ids.size() == recency.size() && ids.size() <= capacity_,
          "the ids do not fit the table");
  constexpr int64_t kMost = int64_t{1} << 62;
  for (const int64_t count : {counts.hits, counts.insertions, counts.evictions}) {
    require(count >= 0 && count < kMost, "a count is out of range");
  }
  constexpr char kNoOrder[] = "the recency is not an order of the rows";
  for (uint32_t row = 0; row < ids.size(); ++row) {
    if (recency[row] != -1) extent_ = row + 1, ++tail_;
  }
  std::fill_n(queue_.data(), tail_, kNone);
  for (uint32_t row = 0; row < extent_; ++row) {
    constexpr uint32_t kAhead = 16;
    if (extent_ - row > kAhead) slots_.prefetch(mix64(ids[row + kAhead]));
    const auto rank = static_cast<uint32_t>(recency[row]);
    owners_[row] = {ids[row], rank, 0};
    if (recency[row] == -1) {
      free_.push_back(row);  // in order, and so a heap
      continue;
    }
    require(recency[row] >= 0 && rank < tail_ && queue_[rank] == kNone, kNoOrder);
    require(probe(ids[row]) == capacity_, "an id has two rows");
    slots_.insert(mix64(ids[row]), row);
    queue_[rank] = row;
  }
  for (uint32_t at = 0, before = Ages::kOldest; at < tail_; ++at) {
    const auto high = static_cast<uint32_t>(recency[queue_[at]] >> 32);
    const uint32_t age = high ? INT32_MAX - high : 0;
    require(age <= std::exchange(before, age), kNoOrder);
    ages_.stamp(at, age);
  }
  for (size_t i = 0; i + 1 < candidate_pairs.size(); i += 2) {
    const int64_t id = candidate_pairs[i], count = candidate_pairs[i + 1];
    require(count >= 0 && count < Candidates::kMostCount, "a candidate's count is out of range");
    if (count && threshold_ > 1) candidates_.add(id, count, Candidates::kMostCount);
  }
  counts_ = counts;
}

}  // namespace fp
