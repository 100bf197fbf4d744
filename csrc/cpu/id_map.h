// Gives raw 64-bit ids rows of their own, and takes them from the least recently used.
//
// It holds 35 bytes a row: 11 of hash slots, 16 about the row's owner, and 8 of queue. The queue
// lists rows in the order of their last use. Using a row leaves a hole and appends it, so that,
// unlike with a linked list, no step has to wait for the memory access of the one before.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cpu/candidates.h"
#include "cpu/slots.h"

namespace fp {

class IdMap {
 public:
  using Ids = std::span<const int64_t>;
  using Padding = std::optional<int64_t>;

  struct Summary {
    int64_t absent = 0;        // positions without a row, which are given the capacity instead
    uint64_t fingerprint = 0;  // of the ids and their order
  };
  struct Counts {
    int64_t hits = 0, insertions = 0, evictions = 0;
  };

  // An id takes a row once it has been seen `threshold` times.
  IdMap(int64_t capacity, int64_t threshold);

  Summary find(Ids ids, Padding padding, int32_t* rows) const;

  // One batch. `taken` gets the rows that have new owners. If any ids lack a row, `claim` is first
  // told how many, and may refuse. If it throws, nothing has changed.
  Summary assign(Ids ids, Padding padding, int32_t* rows, std::vector<int64_t>& taken,
                 const std::function<void(int64_t)>& claim);

  // Waiting ids keep their counts, unless the threshold becomes 1.
  void set_threshold(int64_t threshold);

  // Throws if `assign` would.
  void check_room(Ids ids, Padding padding) const;

  int64_t capacity() const { return capacity_; }
  int64_t size() const { return size_; }  // rows are taken in order, and never given back
  Counts counts() const { return counts_; }
  int64_t clock() const { return clock_; }  // the batches so far
  int64_t owner(int64_t row) const { return owners_[row].id; }
  int64_t birth(int64_t row) const { return owners_[row].birth; }  // the batch that took it
  const Candidates& candidates() const { return candidates_; }

  // Each taken row's rank, from 0 for the next to be evicted.
  void save_recency(int64_t* ranks) const;
  // Fills a new map. If it throws, the map must be discarded.
  void load(Ids ids, Ids ranks, Ids candidate_pairs, Counts counts);

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  struct Owner {
    int64_t id;
    uint32_t place;  // in the queue
    uint32_t birth;
  };
  struct Misses;

  uint32_t probe(int64_t id) const;
  Summary find_block(Ids ids, int64_t first, Padding padding, int32_t* rows) const;
  Misses list_misses(Ids ids, Padding padding, const int32_t* rows) const;
  void refresh(const int32_t* rows, int64_t count);
  void close_holes();
  void take_rows(Ids ids, std::vector<int64_t>& taken);

  uint32_t capacity_, queue_length_;
  int threshold_ = 1;
  Slots slots_;
  Array<Owner> owners_;
  Array<uint32_t> queue_;
  Candidates candidates_{0};
  uint32_t size_ = 0, head_ = 0, tail_ = 0, clock_ = 0;
  Counts counts_;
};

}  // namespace fp
