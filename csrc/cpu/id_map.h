// Gives raw 64-bit ids rows of their own, and takes them from the least recently used.
//
// The table's buffers are the truth, and the map is a cache of them that finds an id's row. It
// holds 23 bytes a row: 11 of hash slots, the id again, and when the row last changed owners.
//
// A change is first planned, which may fail and alters nothing, and then applied, which cannot
// fail. A new id takes the lowest free row, so a table that is saved and loaded goes on in the same
// way.
//
// `find` may run during any other call. Its answer is then of no use, but it stays within its
// memory.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cpu/candidates.h"
#include "cpu/oldest.h"
#include "cpu/slots.h"

namespace fp {

// A table's buffers, which fused_pool/_index/stored.py describes.
struct Buffers {
  struct Counts {
    int64_t hits, insertions;
    uint32_t batches, checksum;
  };

  int64_t *ids, *recency;
  Counts* counts;
  Candidates candidates;
};

// Of which id has which row.
uint32_t checksum_of(const int64_t* ids, const int64_t* recency, int64_t rows);

class IdMap {
 public:
  using Ids = std::span<const int64_t>;
  using Padding = std::optional<int64_t>;

  struct Summary {
    int64_t absent = 0;        // positions without a row, which are given the capacity instead
    int64_t padded = 0;        // those of them that hold the padding id
    uint64_t fingerprint = 0;  // of the ids and their order
  };
  enum class Kind {
    kBatch,  // ages all the ids, and evicts for the new ones
    kFill,   // only gives free rows to new ids
    kEdit,   // removes some ids, and starts others afresh as if they had been in the last batch
  };
  struct Request {
    Kind kind;
    Ids ids, gone;
    Padding padding;
    int threshold;  // an id takes a row once it has been seen so often
  };
  struct Plan {
    int64_t number = 0;
    std::vector<int64_t> freed, taken, owners;  // owners: the new ids of the taken rows
    int64_t reused = 0, evicted = 0, hits = 0, positions = 0, first_stamp = 0;
    Kind kind = Kind::kFill;
    Candidates::Changes candidates;
  };

  // Throws if the buffers are damaged. Rows whose owners differ from `old`'s change at `clock`.
  IdMap(int64_t capacity, const Buffers&, const IdMap* old, int64_t clock);

  // Whether the buffers have its very ids. If so, it takes their order of use and their counts.
  bool adopt(const Buffers&);
  // Whether the counts are those of its ids. It is quick, and sees a whole state that was copied
  // in.
  bool is_current(const Buffers::Counts&) const;

  Summary find(Ids ids, Padding padding, int32_t* rows) const;

  // Takes what `find` gave for the request's ids, and fills in the rows that new ids will have.
  const Plan& plan(const Buffers&, const Request&, Summary&, int32_t* rows, int64_t clock);
  // Marks the buffers as damaged until `apply`, so that no other process uses or changes them.
  void claim(const Buffers&, int64_t number);
  void apply(const Buffers&, int64_t number, std::span<const int32_t> rows, int64_t clock);

  // The rows that none of the last so many batches has used.
  std::vector<int64_t> older_than(const Buffers&, int64_t batches);

  // The ids that had a row at the last `restart_departures` and have lost it. Some may be back.
  const std::vector<int64_t>& departures() const { return departures_; }
  void restart_departures() { departures_.clear(), departures_since_ = last_change_; }

  int64_t capacity() const { return capacity_; }
  int64_t size() const { return extent_ - free_.size(); }
  int64_t insertions() const { return insertions_; }
  // When the row was last taken or freed.
  int64_t birth(int64_t row) const { return births_[row] & ~kTaken; }

 private:
  static constexpr uint32_t kTaken = 1u << 31;

  bool is_taken(int64_t row) const { return births_[row] & kTaken; }
  uint32_t probe(int64_t id) const;
  Summary find_block(Ids ids, int64_t first, Padding padding, int32_t* rows) const;
  void take_order(const Buffers&);
  bool hold(uint32_t row);
  void choose_rows(const Buffers&);
  void stamp(const Buffers&, std::span<const int32_t> rows);
  void move_ids(const Buffers&, uint32_t clock);
  void depart(uint32_t row, uint32_t birth);

  uint32_t capacity_, extent_ = 0;  // no row from the extent on has been taken
  Slots slots_;
  Array<int64_t> ids_;
  Array<uint32_t> births_;      // with kTaken
  std::vector<uint32_t> free_;  // the free rows below the extent, as a heap with the lowest on top
  Oldest oldest_;
  int64_t insertions_ = 0, next_stamp_ = 0;
  uint32_t checksum_ = 0;
  Plan plan_;
  int64_t claimed_ = -1;        // the number of a plan
  std::vector<uint64_t> held_;  // while planning, a bit for each row that must not be evicted
  std::vector<int64_t> departures_;
  int64_t departures_since_ = -1, last_change_ = 0;
};

}  // namespace fp
