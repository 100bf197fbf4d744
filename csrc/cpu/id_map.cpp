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
  int64_t absent = 0, padded = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = ids[i];
    uint32_t row = guesses[i];
    const bool is_hit = (owners[row].id == id) & (row != capacity);
    row ^= (row ^ capacity) & (is_hit - 1u);
    if (__builtin_expect(is_hit + is_last[i] == 0, 0)) row = probe(id);
    if (padding == id) row = capacity, ++padded;
    absent += row == capacity;
    rows[i] = static_cast<int32_t>(row);
  }
  return {absent, padded, fingerprint};
}

IdMap::Summary IdMap::find(Ids ids, Padding padding, int32_t* rows) const {
  require(ids.size() <= kMaxIds, "too many ids");
  std::atomic<int64_t> absent = 0, padded = 0;
  std::atomic<uint64_t> fingerprint = 0;
  for_each_block(ids.size(), kBlock, [&](int64_t first, int64_t count) {
    const Summary part = find_block(ids.subspan(first, count), first, padding, rows + first);
    absent += part.absent;
    padded += part.padded;
    fingerprint += part.fingerprint;
  });
  return {absent, padded, fingerprint};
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
  Summary summary = find(ids, padding, rows);
  Misses misses = list_misses(ids, padding, rows);
  const size_t count = misses.ids.size();
  std::vector<uint32_t> ranks(count);  // among the admitted
  taken.reserve(count);
  reserve(count);
  if (count) claim(count);

  // Nothing allocates from here on.
  ++clock_;
  ages_.next_batch();
  counts_.hits += misses.hits;
  open_queue(misses.hits + count);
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

void IdMap::insert(Ids ids) {
  const Array<int32_t> rows(ids.size());
  find(ids, {}, rows.data());
  const Misses misses = list_misses(ids, {}, rows.data());
  std::vector<int64_t> taken;
  taken.reserve(misses.ids.size());
  reserve(ids.size());

  ++clock_;
  open_queue(ids.size());
  refresh(rows.data(), ids.size());
  for (const uint32_t row : std::span(rows.data(), ids.size())) {
    if (row != capacity_) depart(owners_[row]);
  }
  stop_waiting(misses.ids);
  take_rows(misses.ids, taken);
}

void IdMap::remove(Ids ids) {
  const Array<int32_t> rows(ids.size());
  const size_t most = ids.size() - find(ids, {}, rows.data()).absent;
  make_room(free_, most);
  reserve(most);

  ++clock_;
  stop_waiting(ids);
  for (const uint32_t row : std::span(rows.data(), ids.size())) {
    if (!is_taken(row)) continue;
    Owner& owner = owners_[row];
    slots_.erase(mix64(owner.id), row);
    depart(owner);
    queue_[std::exchange(owner.place, kNone)] = kNone;
    free_.push_back(row);
    std::push_heap(free_.begin(), free_.end(), std::greater());
    ++counts_.evictions;
  }
  while (head_ < tail_ && queue_[head_] == kNone) ++head_;  // so that expiry scans a hole once
}

std::vector<int64_t> IdMap::older_than(int64_t batches) const {
  std::vector<int64_t> ids;
  for (uint32_t at = head_, end = ages_.first_younger(batches, tail_); at < end; ++at) {
    if (queue_[at] != kNone) ids.push_back(owner(queue_[at]));
  }
  return ids;
}

// Every change begins here.
void IdMap::reserve(size_t departures) {
  require(clock_ != INT32_MAX, "the clock has run out");
  ages_.reserve();
  if (departures_since_ >= 0) make_room(departures_, departures);
}

// Each row is listed once at most, so the list is bounded however long nobody reads it.
void IdMap::depart(Owner& owner) {
  if (std::exchange(owner.birth, clock_) <= departures_since_) departures_.push_back(owner.id);
}

void IdMap::stop_waiting(Ids ids) {
  for (size_t i = 0; threshold_ > 1 && i < ids.size(); ++i) {
    candidates_.add(ids[i], threshold_, threshold_);
  }
}

// Makes room to append so many rows, which will be of age 0.
void IdMap::open_queue(uint64_t rows) {
  const bool is_full = std::min<uint64_t>(rows, capacity_) > queue_length_ - tail_;
  if (is_full || ages_.stamps() > capacity_ + capacity_ / 8) close_holes();
  ages_.stamp(tail_);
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
  ages_.close_up(head_, tail_, [&](uint32_t first, uint32_t end) {
    uint32_t to = kept;
    for (uint32_t at = first; at < end; ++at) {
      const uint32_t row = queue[to] = queue[at];
      to += row != kNone;
    }
    return to - std::exchange(kept, to);
  });
  for (uint32_t at = 0; at < kept; ++at) {
    if (kept - at > kAhead) __builtin_prefetch(&owners_[queue[at + kAhead]], 1);
    owners_[queue[at]].place = at;
  }
  head_ = 0;
  tail_ = kept;
}

void IdMap::take_rows(Ids ids, std::vector<int64_t>& taken) {
  const size_t count = ids.size(), free = std::min<size_t>(count, capacity_ - size());
  taken.resize(count);
  const size_t reused = std::min(count, free_.size());
  for (size_t i = 0; i < reused; ++i) {
    std::pop_heap(free_.begin(), free_.end(), std::greater());
    taken[i] = free_.back();
    free_.pop_back();
  }
  for (size_t i = reused; i < free; ++i) taken[i] = extent_++;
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
    if (i >= free) {
      slots_.erase(mix64(owner(row)), row);
      depart(owners_[row]);
    }
    slots_.insert(mix64(ids[i]), row);
    owners_[row] = {ids[i], tail_, clock_};
    queue_[tail_++] = row;
  }
  counts_.insertions += count;
  counts_.evictions += count - free;
}

}  // namespace fp
