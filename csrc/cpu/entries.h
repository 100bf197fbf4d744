// A table's gradient before it is multiplied out: the entries of a batch's matrix A, unsorted, and
// the gradient of each of its bags. The table's is Aᵀ @ grad.
#pragma once

#include "cpu/bags.h"
#include "cpu/group.h"
#include "cpu/pieces.h"
#include "cpu/rows.h"
#include "cpu/stages.h"

namespace fp {

// What the kernel needs of an entry, when its bag alone is not enough.
struct Detail {
  uint32_t bag;
  int32_t position;
  double weight;
};

class Entries {
 public:
  // `grad` has one row a bag, and `argmax` is what the forward pass of a max wrote. The entries are
  // there after read().
  Entries(const Bags& bags, Mode mode, const Matrix& grad, const int32_t* argmax);

  // Rows in any order, whose values stay the caller's. Throws if one is outside the table.
  Entries(const SparseRows& sparse, int64_t table_rows);

  // Rows that lose whatever the entries listed before these gave them.
  static Entries erasing(const int64_t* rows, int64_t count, int64_t table_rows);

  static void read(Stages& stages, const std::vector<Entries*>& all);

  int64_t work() const;  // in bytes, to sum them
  int64_t bytes() const;

  int64_t table_rows = 0;
  int64_t count = 0;  // at most, since padding is left out
  std::vector<Slab> slabs;
  Combine combine = Combine::kSum;  // with any other, a payload is not a bag but one of `details`
  Array<Detail> details;
  Matrix grad;  // in its sum type, and divided as the mode says
  const int32_t* argmax = nullptr;
  bool erases = false;

 private:
  // What only reading needs.
  struct Source {
    const Bags& bags;
    Mode mode;
    Matrix grad;
    Plan plan;
    Countdown countdown{plan};
    std::vector<double> piece_weight_sums = std::vector<double>(plan.pieces);
  };

  Entries(const int64_t* rows, int64_t count, int64_t table_rows, bool erases);
  void read_task(int64_t index);
  void copy_gradient(int64_t first, int64_t count, double* weight_sums) const;

  std::unique_ptr<Source> source_;
  Array<Key> keys_;
  Buffer own_grad_;
};

}  // namespace fp
