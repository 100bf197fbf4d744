// The backward product, Aᵀ @ grad: group the entries by row, then pool the gradient's rows.
#pragma once

#include <optional>

#include "cpu/entries.h"

namespace fp {

// Consecutive groups that are ready to be summed.
struct Span {
  int64_t first;  // among all the groups
  const uint32_t* rows;
  const uint32_t* offsets;  // of their entries
  Reduction reduction;      // a segment each; it lacks only `out`
};

// The sum of several parts' gradients. They must outlive it.
class Transpose {
 public:
  explicit Transpose(std::vector<const Entries*> parts);

  int64_t work() const;
  // Its parts' gradients, in their sum type. Only the width and the type hold before grouping.
  const Matrix& grad() const { return whole_.table; }

  // Adds the stages after which the rest may be called.
  static void group(Stages& stages, const std::vector<Transpose*>& all);

  // The number of tasks, and of the rows that have entries.
  struct Counts {
    int64_t tasks, rows;
  };
  Counts counts() const { return counts_; }

  // The groups of one task. A long group's pieces are summed by a task each, and only the last of
  // them to finish gets the group. Allocates nothing.
  std::optional<Span> span(int64_t task, Reducer reduce);

  // Where the sums go. Without `rows`, `values` has all the table's rows.
  struct Output {
    Matrix values;
    int64_t* rows = nullptr;
    bool by_frequency = false;  // each sum is divided by its number of entries
    double divisor = 1;         // or else by this
  };
  void write(int64_t task, const Output& out, Reducer reduce);

 private:
  // The tasks of one range of rows.
  struct Range {
    Range(const Groups& groups, const Matrix& grad);
    Plan plan;
    Countdown countdown;
    Buffer buffer;
    Matrix piece_sums;
    std::vector<uint32_t> counting;
    std::vector<uint32_t> piece_offsets;
    int64_t first_task = 0, first_group = 0;
  };
  // Some of a part's bags and details, on their way to the joined ones.
  struct Copy {
    const Entries* part;
    int64_t first_bag, first_detail;
    int64_t index, of;
  };

  int64_t open_deal(int threads);
  void copy(const Copy& copy) const;
  void unpack_details(int64_t begin, int64_t end) const;
  void plan();

  std::vector<const Entries*> parts_;
  int64_t size_ = 0;  // at least the entries, and at least the bags
  Reduction whole_;
  const Detail* details_ = nullptr;
  std::vector<Copy> copies_;
  Buffer joined_grad_;
  Array<Detail> joined_details_;
  std::optional<Grouping> grouping_;
  Buffer extras_;  // the entries' weights or positions
  std::vector<Range> ranges_;
  Counts counts_{};
};

// Groups them, calls `outputs` on this thread for each one's output, and writes the sums there.
// `unread` are those of their parts that have yet to be read.
void multiply(const std::vector<Entries*>& unread, const std::vector<Transpose*>& transposes,
              const std::function<Transpose::Output(size_t)>& outputs, Reducer reduce);

void fill_zeros(void* data, int64_t bytes);

}  // namespace fp
