// The forward product, out = A @ table, and the gradient of A's values.
#pragma once

#include "cpu/bags.h"

namespace fp {

// One pooling, cut into tasks. `out` has the table's type and one row a bag. For max, `argmax`
// may be [bags, dim]; it receives each maximum's position among the ids, or -1 in an empty bag.
class Pooling {
 public:
  Pooling(const Bags& bags, Mode mode, const Matrix& table, const Matrix& out, int32_t* argmax);

  // Runs all the poolings' tasks in one parallel region.
  static void run(Pooling* poolings, int64_t count, Reducer reduce);

 private:
  void run_task(const Task& task, Reducer reduce);
  void join_pieces(const LongSegment& bag, Reducer reduce);

  const Bags& bags_;
  Mode mode_;
  Reduction whole_;
  Plan plan_;

  // The results of the pieces of long bags.
  struct Piece {
    double weight_sum;
    bool empty;
  };
  std::vector<Piece> pieces_;
  Buffer sums_buffer_;
  Matrix sums_;
  Array<int32_t> piece_argmax_;
};

// out[p] = <grad[bag of p], table[id at p]> for each position p that takes part in a bag.
void pool_dots(const Bags& bags, const Matrix& table, const Matrix& grad, void* out);

// out = queries @ table.T, for a quantised table and float32 queries.
void score_rows(const Matrix& table, const Matrix& queries, const Matrix& out);

}  // namespace fp
