#include "cpu/id_map.h"

#include <string>

#include "cpu/distinct.h"
#include "cpu/errors.h"
#include "cpu/threads.h"
#include "cpu/types.h"

namespace fp {
namespace {

constexpr int64_t kBlock = 2048;  // ids in a task
constexpr int64_t kAhead = 32;    // of a prefetch

uint32_t checked_capacity(int64_t capacity) {
  require(capacity >= 1 && capacity <= kMaxIds, "the capacity is out of range");
  return static_cast<uint32_t>(capacity);
}

}  // namespace

// The distinct ids that have no row, in the order of their first appearance.
struct IdMap::Misses : Distinct {
  using Distinct::Distinct;
  std::vector<uint32_t> positions, numbers;  // of each appearance, and of its id in `ids`
  int64_t hits = 0;
};

IdMap::IdMap(int64_t capacity, int64_t threshold)
    : capacity_(checked_capacity(capacity)),
      queue_length_(2 * capacity_),
      slots_(capacity_),
      owners_(capacity_ + 1),
      queue_(queue_length_) {
  set_threshold(threshold);
  owners_[capacity_] = {0, kNone, 0};  // of absent ids, so that reading it needs no branch
}

void IdMap::set_threshold(int64_t threshold) {
  require(threshold >= 1 && threshold <= Candidates::kMostCount, "the threshold is out of range");
  if ((threshold > 1) != (threshold_ > 1)) {
    candidates_ = Candidates(threshold > 1 ? std::max<int64_t>(capacity_, 4096) : 0);
  }
  threshold_ = static_cast<int>(threshold);
}

uint32_t IdMap::probe(int64_t id) const {
  return slots_.find(mix64(id), capacity_, [&](uint32_t row) { return owner(row) == id; });
}

// A lookup has two cache misses, the bucket and then the owner, so each gets a pass of its own.
IdMap::Summary IdMap::find_block(Ids ids, int64_t first, Padding padding, int32_t* rows) const {
  const auto count = static_cast<int64_t>(ids.size());
  const Owner* owners = owners_.data();
  const uint32_t capacity = capacity_;
  uint64_t hashes[kBlock + kAhead], fingerprint = 0;
  uint32_t guesses[kBlock];
  bool is_last[kBlock];
  for (int64_t i = 0; i < count; ++i) {
    hashes[i] = mix64(ids[i]);
    fingerprint += (hashes[i] + 1) * static_cast<uint64_t>(2 * (first + i) + 1);
    if (i < kAhead) slots_.prefetch(hashes[i]);
  }
  std::fill_n(hashes + count, kAhead, 0);
  for (int64_t i = 0; i < count; ++i) {
    slots_.prefetch(hashes[i + kAhead]);
    guesses[i] = slots_.guess(hashes[i], capacity, is_last[i]);
    __builtin_prefetch(owners + guesses[i]);
  }
  int64_t absent = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = ids[i];
    uint32_t row = guesses[i];
    const bool is_hit = (owners[row].id == id) & (row != capacity);
    row ^= (row ^ capacity) & (is_hit - 1u);
    if (__builtin_expect(is_hit + is_last[i] == 0, 0)) row = probe(id);
    if (padding == id) row = capacity;
    absent += row == capacity;
    rows[i] = static_cast<int32_t>(row);
  }
  return {absent, fingerprint};
}

IdMap::Summary IdMap::find(Ids ids, Padding padding, int32_t* rows) const {
  require(ids.size() <= kMaxIds, "too many ids");
  std::atomic<int64_t> absent = 0;
  std::atomic<uint64_t> fingerprint = 0;
  for_each_block(ids.size(), kBlock, [&](int64_t first, int64_t count) {
    const Summary part = find_block(ids.subspan(first, count), first, padding, rows + first);
    absent += part.absent;
    fingerprint += part.fingerprint;
  });
  return {absent, fingerprint};
}

IdMap::Misses IdMap::list_misses(Ids ids, Padding padding, const int32_t* rows) const {
  const Array<uint32_t> absent(ids.size() + 1);
  uint64_t count = 0;
  for (uint32_t i = 0; i < ids.size(); ++i) {
    absent[count] = i;
    count += static_cast<uint32_t>(rows[i]) == capacity_;
  }
  Misses misses(count);
  misses.hits = ids.size() - count;
  for (const uint32_t position : std::span(absent.data(), count)) {
    if (padding == ids[position]) continue;
    misses.positions.push_back(position);
    misses.numbers.push_back(misses.add(ids[position]));
  }

  if (misses.hits + misses.ids.size() <= capacity_) return misses;
  std::vector<bool> is_hit(capacity_ + size_t{1});
  for (size_t i = 0; i < ids.size(); ++i) is_hit[rows[i]] = true;
  const size_t distinct = std::count(is_hit.begin(), is_hit.end() - 1, true) + misses.ids.size();
  if (distinct <= capacity_) return misses;
  throw ValueError("the batch has " + std::to_string(distinct) +
                   " distinct ids, more than the table's capacity of " + std::to_string(capacity_));
}

void IdMap::check_room(Ids ids, Padding padding) const {
  if (ids.size() <= capacity_) return;
  const Array<int32_t> rows(ids.size());
  find(ids, padding, rows.data());
  list_misses(ids, padding, rows.data());
}

IdMap::Summary IdMap::assign(Ids ids, Padding padding, int32_t* rows, std::vector<int64_t>& taken,
                             const std::function<void(int64_t)>& claim) {
  require(clock_ != UINT32_MAX, "the clock has run out");
  Summary summary = find(ids, padding, rows);
  Misses misses = list_misses(ids, padding, rows);
  const size_t count = misses.ids.size();
  std::vector<uint32_t> ranks(count);  // among the admitted
  taken.reserve(count);
  if (count) claim(count);

  // Nothing allocates from here on.
  ++clock_;
  counts_.hits += misses.hits;
  if (std::min<uint64_t>(misses.hits + count, capacity_) > queue_length_ - tail_) close_holes();
  refresh(rows, ids.size());
  uint32_t admitted = 0;
  for (size_t i = 0; i < count; ++i) {
    if (threshold_ > 1 && i + kAhead < count) candidates_.prefetch(misses.ids[i + kAhead]);
    const bool is_in =
        threshold_ == 1 || candidates_.add(misses.ids[i], misses.counts[i], threshold_);
    ranks[i] = is_in ? admitted : kNone;
    if (is_in) misses.ids[admitted++] = misses.ids[i];
  }
  take_rows(Ids(misses.ids.data(), admitted), taken);
  for (size_t i = 0; i < misses.positions.size(); ++i) {
    if (const uint32_t rank = ranks[misses.numbers[i]]; rank != kNone) {
      rows[misses.positions[i]] = static_cast<int32_t>(taken[rank]);
      --summary.absent;
    }
  }
  return summary;
}

// Moves each row to the back of the queue, at its first appearance.
void IdMap::refresh(const int32_t* rows, int64_t count) {
  Owner* owners = owners_.data();
  uint32_t* queue = queue_.data();
  const uint32_t start = tail_;
  uint32_t tail = tail_;
  // Whether a row appears for the first time is a coin toss, so a first pass without that branch
  // lists those that had not appeared before their block.
  constexpr int64_t kSome = 256;
  for (int64_t first = 0; first < count; first += kSome) {
    uint32_t listed[kSome];
    int64_t n = 0;
    for (int64_t i = first; i < std::min(first + kSome, count); ++i) {
      __builtin_prefetch(owners + rows[std::min(i + 2 * kAhead, count - 1)]);
      const auto row = static_cast<uint32_t>(rows[i]);
      listed[n] = row;
      n += owners[row].place < start;
    }
    for (int64_t i = 0; i < n; ++i) __builtin_prefetch(queue + owners[listed[i]].place, 1);
    for (int64_t i = 0; i < n; ++i) {
      uint32_t& place = owners[listed[i]].place;
      if (place >= start) continue;
      queue[place] = kNone;
      queue[place = tail++] = listed[i];
    }
  }
  tail_ = tail;
}

// It takes O(capacity), but only after as many rows have been appended.
void IdMap::close_holes() {
  uint32_t* queue = queue_.data();
  uint32_t kept = 0;
  for (uint32_t at = head_; at < tail_; ++at) {
    const uint32_t row = queue[kept] = queue[at];
    kept += row != kNone;
  }
  for (uint32_t at = 0; at < kept; ++at) {
    if (kept - at > kAhead) __builtin_prefetch(&owners_[queue[at + kAhead]], 1);
    owners_[queue[at]].place = at;
  }
  head_ = 0;
  tail_ = kept;
}

void IdMap::take_rows(Ids ids, std::vector<int64_t>& taken) {
  const size_t count = ids.size(), free = std::min<size_t>(count, capacity_ - size_);
  taken.resize(count);
  for (size_t i = 0; i < free; ++i) taken[i] = size_++;
  for (size_t i = free; i < count; ++head_) {
    taken[i] = queue_[head_];
    i += queue_[head_] != kNone;
  }
  for (size_t i = 0; i < count; ++i) {
    if (i + 2 * kAhead < count) __builtin_prefetch(&owners_[taken[i + 2 * kAhead]], 1);
    if (const size_t soon = i + kAhead; soon < count) {
      slots_.prefetch(mix64(ids[soon]));
      if (soon >= free) slots_.prefetch(mix64(owner(taken[soon])));
    }
    const auto row = static_cast<uint32_t>(taken[i]);
    if (i >= free) slots_.erase(mix64(owner(row)), row);
    slots_.insert(mix64(ids[i]), row);
    owners_[row] = {ids[i], tail_, clock_};
    queue_[tail_++] = row;
  }
  counts_.insertions += count;
  counts_.evictions += count - free;
}

void IdMap::save_recency(int64_t* ranks) const {
  int64_t rank = 0;
  for (uint32_t at = head_; at < tail_; ++at) {
    if (queue_[at] != kNone) ranks[queue_[at]] = rank++;
  }
}

void IdMap::load(Ids ids, Ids ranks, Ids candidate_pairs, Counts counts) {
  require(size_ == 0 && ids.size() == ranks.size() && ids.size() <= capacity_,
          "the ids do not fit the table");
  constexpr int64_t kMost = int64_t{1} << 62;
  for (const int64_t count : {counts.hits, counts.insertions, counts.evictions}) {
    require(count >= 0 && count < kMost, "a count is out of range");
  }
  std::fill_n(queue_.data(), ids.size(), kNone);
  for (uint32_t row = 0; row < ids.size(); ++row) {
    const int64_t id = ids[row];
    const uint64_t rank = ranks[row];
    require(rank < ids.size() && queue_[rank] == kNone, "the recency is not an order of the rows");
    require(probe(id) == capacity_, "an id has two rows");
    slots_.insert(mix64(id), row);
    owners_[row] = {id, static_cast<uint32_t>(rank), 0};
    queue_[rank] = row;
  }
  for (size_t i = 0; i + 1 < candidate_pairs.size(); i += 2) {
    const int64_t id = candidate_pairs[i], count = candidate_pairs[i + 1];
    require(count >= 0 && count < Candidates::kMostCount, "a candidate's count is out of range");
    if (count && threshold_ > 1) candidates_.add(id, count, Candidates::kMostCount);
  }
  size_ = tail_ = static_cast<uint32_t>(ids.size());
  counts_ = counts;
}

}  // namespace fp
