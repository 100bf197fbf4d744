// Lists a table's rows in the order of eviction, from the stamps of their last use.
//
// Using a row only writes its stamp. The oldest sixteenth of the rows are found and sorted when the
// last such list has run out, so each eviction takes amortised constant time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "cpu/memory.h"
#include "cpu/scan.h"

namespace fp {

class Oldest {
 public:
  void forget() { rows_.clear(), head_ = 0; }

  // Calls f(row) from the oldest on, until it returns false. Returns false if it has had to list
  // the rows afresh, and the caller must start again; `attempt` counts that from 0.
  template <class F>
  bool walk(const int64_t* stamps, uint32_t extent, int attempt, const F& f) {
    if (attempt) list(stamps, extent, attempt);
    // A row that has been used since is younger than all that are listed, and a free one has -1.
    const auto is_listed = [&](size_t at) { return uint64_t(stamps[rows_[at]]) <= newest_; };
    const auto look_ahead = [&](size_t at) {
      fetch_ahead(stamps + rows_[std::min(at + 64, rows_.size() - 1)]);
    };
    while (head_ < rows_.size() && !is_listed(head_)) look_ahead(head_++);
    for (size_t at = head_; at < rows_.size(); look_ahead(at++)) {
      if (is_listed(at) && !f(rows_[at])) return true;
    }
    return attempt == kWhole;
  }

 private:
  static constexpr int kWhole = 5;  // each attempt lists twice as many rows, and this one all

  struct [[gnu::packed]] Entry {
    uint64_t stamp;
    uint32_t row;
  };

  // About so many sixteenths of the stamps are at most this. It only decides the list's length.
  static uint64_t quantile(const int64_t* stamps, uint32_t extent, int sixteenths) {
    std::vector<int64_t> some;
    for (size_t row = 0; row < extent; row += extent / 1024 + 1) {
      if (stamps[row] >= 0) some.push_back(stamps[row]);
    }
    if (some.empty() || sixteenths == 16) return INT64_MAX;
    const auto place = some.begin() + some.size() * sixteenths / 16;
    std::nth_element(some.begin(), place, some.end());
    return *place;
  }

  static void sort(std::vector<Entry>& entries) {
    uint64_t varying = 0;
    for (const Entry& x : entries) varying |= x.stamp ^ entries[0].stamp;
    std::vector<Entry> other(entries.size());
    for (constexpr uint32_t kDigits = 1 << 10; varying; entries.swap(other)) {
      const int shift = __builtin_ctzll(varying);
      varying &= ~(uint64_t{kDigits - 1} << shift);
      uint32_t starts[kDigits + 1] = {};
      for (const Entry& x : entries) ++starts[(x.stamp >> shift) % kDigits + 1];
      std::partial_sum(starts, starts + kDigits, starts);
      for (const Entry& x : entries) other[starts[(x.stamp >> shift) % kDigits]++] = x;
    }
  }

  void list(const int64_t* stamps, uint32_t extent, int attempt) {
    const uint64_t limit = quantile(stamps, extent, 1 << (attempt - 1));
    std::vector<Entry> entries;
    entries.reserve(extent / 14);
    // By signs, which any instruction set can take several at a time.
    const auto is_old = [=](int64_t row) { return ~(stamps[row] | (limit - stamps[row])) >> 63; };
    for_each_where(extent, is_old,
                   [&](uint32_t row) { entries.push_back({uint64_t(stamps[row]), row}); });
    sort(entries);
    std::vector<uint32_t> rows(entries.size());
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = entries[i].row;
    rows_.swap(rows), head_ = 0, newest_ = entries.empty() ? 0 : entries.back().stamp;
  }

  std::vector<uint32_t> rows_;
  size_t head_ = 0;
  uint64_t newest_ = 0;  // of the stamps that they had
};

}  // namespace fp
