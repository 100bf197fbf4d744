// Gives raw 64-bit ids rows of their own, and takes them from the least recently used.
//
// It holds 35 bytes a row: 11 of hash slots, 16 about the row's owner, and 8 of queue. The queue
// lists rows in the order of their last use. Using a row leaves a hole and appends it, so that,
// unlike with a linked list, no step has to wait for the memory access of the one before.
//
// A new id takes the lowest free row, so a map that is saved and loaded goes on in the same way.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cpu/ages.h"
#include "cpu/candidates.h"
#include "cpu/slots.h"

namespace fp {

class IdMap {
 public:
  using Ids = std::span<const int64_t>;
  using Padding = std::optional<int64_t>;

  struct Summary {
    int64_t absent = 0;        // positions without a row, which are given the capacity instead
    int64_t padded = 0;        // those of them that hold the padding id
    uint64_t fingerprint = 0;  // of the ids and their order
  };
  struct Counts {
    int64_t hits = 0, insertions = 0, evictions = 0;
  };

  // An id takes a row once it has been seen `threshold` times.
  IdMap(int64_t capacity, int64_t threshold);

  Summary find(Ids ids, Padding padding, int32_t* rows) const;

  // If one of the next three throws, nothing has changed.

  // One batch. `taken` gets the rows that have new owners. If any ids lack a row, `claim` is first
  // told how many, and may refuse.
  Summary assign(Ids ids, Padding padding, int32_t* rows, std::vector<int64_t>& taken,
                 const std::function<void(int64_t)>& claim);

  // Admits every id at once, as if it had been in the last batch. A row that it had is born again.
  void insert(Ids ids);

  // Frees the ids' rows, which count as evicted, and forgets those that wait for one.
  void remove(Ids ids);

  // The ids that none of the last so many batches has used.
  std::vector<int64_t> older_than(int64_t batches) const;

  // The ids that had a row at the last `restart_departures` and have lost it. Some may be back.
  const std::vector<int64_t>& departures() const { return departures_; }
  void restart_departures() { departures_.clear(), departures_since_ = clock_; }

  // Waiting ids keep their counts, unless the threshold becomes 1.
  void set_threshold(int64_t threshold);

  // Throws if `assign` would.
  void check_room(Ids ids, Padding padding) const;

  int64_t capacity() const { return capacity_; }
  int64_t size() const { return extent_ - free_.size(); }
  int64_t extent() const { return extent_; }  // no row from here on has been taken
  Counts counts() const { return counts_; }
  int64_t clock() const { return clock_; }  // the batches, insertions and removals so far
  bool is_taken(int64_t row) const { return row < extent_ && owners_[row].place != kNone; }
  int64_t owner(int64_t row) const { return owners_[row].id; }
  int64_t birth(int64_t row) const { return owners_[row].birth; }  // when it was taken or freed
  const Candidates& candidates() const { return candidates_; }

  // The stored form is in id_map_state.cpp.
  void save_recency(int64_t* recency) const;
  // Fills a new map. If it throws, the map must be discarded.
  void load(Ids ids, Ids recency, Ids candidate_pairs, Counts counts);

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  struct Owner {
    int64_t id;
    uint32_t place;  // in the queue; kNone if the row is free
    uint32_t birth;
  };
  struct Misses;

  uint32_t probe(int64_t id) const;
  Summary find_block(Ids ids, int64_t first, Padding padding, int32_t* rows) const;
  Misses list_misses(Ids ids, Padding padding, const int32_t* rows) const;
  void reserve(size_t departures);
  void open_queue(uint64_t rows);
  void refresh(const int32_t* rows, int64_t count);
  void close_holes();
  void take_rows(Ids ids, std::vector<int64_t>& taken);
  void depart(Owner& owner);
  void stop_waiting(Ids ids);

  uint32_t capacity_, queue_length_;
  int threshold_ = 1;
  Slots slots_;
  Array<Owner> owners_;
  Array<uint32_t> queue_;
  Ages ages_;
  Candidates candidates_{0};
  std::vector<uint32_t> free_;  // the free rows below the extent, as a heap with the lowest on top
  std::vector<int64_t> departures_;
  int64_t departures_since_ = -1;
  uint32_t extent_ = 0, head_ = 0, tail_ = 0, clock_ = 0;
  Counts counts_;
};

}  // namespace fp
