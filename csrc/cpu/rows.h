// Row-sparse gradients: checking and adding them.
#pragma once

#include <vector>

#include "cpu/memory.h"
#include "cpu/types.h"

namespace fp {

// Row rows[i] of a table has the value values[i].
struct SparseRows {
  const int64_t* rows;
  Matrix values;
};

// Whether the rows are sorted and distinct. Throws if one is outside the table.
bool check_rows(const SparseRows& sparse, int64_t table_rows);

// The sum of two float32 or float64 gradients whose rows are sorted and distinct.
class Merge {
 public:
  Merge(const SparseRows& a, const SparseRows& b);

  int64_t count() const { return firsts_.back(); }
  void write(int64_t* rows, const Matrix& values) const;

 private:
  // Where a row of the result is in each input, or -1.
  struct Source {
    int32_t a, b;
  };

  template <class T>
  void write_part(size_t part, int64_t* rows, const Matrix& values) const;

  SparseRows a_, b_;
  Array<Source> sources_;
  std::vector<int64_t> starts_;  // of each part in sources_
  std::vector<int64_t> firsts_;  // of each part in the result, and then its length
};

}  // namespace fp
