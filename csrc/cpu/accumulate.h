// The backward product, Aᵀ @ grad: group the entries by row, then pool the gradient's rows.
#pragma once

#include "cpu/bags.h"
#include "cpu/group.h"

namespace fp {

// Sums the rows of `r.table` that each group lists, in parallel even within one long group.
// `r.segments` gives the rows, weights and positions of the groups' entries. With `scatter`, a
// group goes to its own row of `r.out`; with `average`, it is divided by its number of entries.
void reduce_groups(const Groups& groups, Reduction r, bool scatter, bool average, Reducer reduce);

class Transpose {
 public:
  // `grad` has one row a bag. `argmax` is what the forward pass of a max wrote.
  Transpose(const Bags& bags, Mode mode, const Matrix& grad, const int32_t* argmax);

  const Groups& groups() const { return groups_; }

  // `out` has one row a group or, with `scatter`, the table's rows; untouched ones are left alone.
  void accumulate(const Matrix& out, bool scatter, bool by_frequency, Reducer reduce) const;

 private:
  // What the kernel needs of an entry, when its bag alone is not enough.
  struct Detail {
    uint32_t bag;
    int32_t position;
    double weight;
  };

  void scale_gradient(const double* divisors);
  void sort_details(const Detail* details);

  Groups groups_;
  Reduction reduction_;
  Buffer scaled_;
  Buffer extras_;  // the entries' weights or positions
};

void fill_zeros(void* data, int64_t bytes);

}  // namespace fp
