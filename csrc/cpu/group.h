// Groups entries by table row: the transpose of a CSR matrix, with its empty rows left out.
//
// It is a sample sort. The table's rows are cut into ranges with about equal numbers of entries,
// each thread deals its own entries out by range, and each range is then radix-sorted by one
// thread. So no two threads write to one place, and each does 1/threads of the work. A row that
// would outweigh a range is one by itself, which needs no sorting and is shared by position.
#pragma once

#include <span>
#include <vector>

#include "cpu/memory.h"

namespace fp {

// A row and a payload, which is whatever the caller needs to know of the entry.
using Key = uint64_t;

inline Key make_key(uint32_t row, uint32_t payload) { return Key{row} << 32 | payload; }
inline uint32_t row_of(Key key) { return static_cast<uint32_t>(key >> 32); }
inline uint32_t payload_of(Key key) { return static_cast<uint32_t>(key); }

// The payload of a key that removes its row's keys before it, and itself.
constexpr uint32_t kErase = UINT32_MAX;

// Some keys. `shift` is added to their payloads.
struct Slab {
  const Key* keys;
  int64_t count;
  uint32_t shift = 0;
};

// Group g is table row rows[g], with payloads offsets[g] to offsets[g + 1] in their first order.
struct Groups {
  int64_t count = 0;
  uint32_t* rows = nullptr;
  uint32_t* offsets = nullptr;
};

// Its two stages, deal and sort, each have an open method that returns the number of their tasks.
// The groups, taken range after range, do not depend on the number of threads.
class Grouping {
 public:
  Grouping(std::vector<Slab> slabs, int64_t table_rows, bool has_erasures, int threads);

  int64_t open_deal();
  void deal(int64_t block);
  int64_t open_sort();
  // Returns the first payload that it wrote, and the one after the last. `scratch` is the thread's.
  std::pair<int64_t, int64_t> sort(int64_t task, std::span<Key> scratch);
  // How much of that suits most ranges of so many keys in all.
  static int64_t scratch_keys(int64_t total);

  int64_t total() const { return total_; }
  const std::vector<Groups>& ranges() const { return groups_; }
  uint32_t* payloads() const { return payloads_.data(); }  // with kLookahead more to read

 private:
  struct SortTask {
    int64_t range;
    int64_t block;  // of a hot row; else -1
    int64_t start;  // among the payloads
  };

  void choose_ranges(int64_t wanted);
  template <int kLevels>
  void deal_by(int64_t block);
  Slab dealt(int64_t block, int64_t range) const;

  std::vector<Slab> slabs_;
  int64_t total_ = 0;
  bool has_erasures_;
  int threads_;
  std::vector<int64_t> bounds_;   // range r is rows bounds_[r] to bounds_[r + 1]
  std::vector<uint32_t> search_;  // their last rows, filled up to a power of two
  std::vector<size_t> blocks_;    // block b is slabs blocks_[b] to blocks_[b + 1]
  std::vector<int64_t> block_starts_;
  std::vector<Array<uint32_t>> cuts_;  // where each block's keys of each range start in dealt_
  Array<Key> dealt_;
  std::vector<SortTask> tasks_;
  std::vector<Groups> groups_;
  Array<uint32_t> rows_, offsets_, payloads_;
};

}  // namespace fp
