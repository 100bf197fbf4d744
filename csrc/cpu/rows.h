// Row-sparse gradients: checking, summing and applying them.
#pragma once

#include <string>
#include <vector>

#include "cpu/group.h"
#include "cpu/kernels.h"

namespace fp {

// Row rows[i] of a table has the value values[i].
struct SparseRows {
  const int64_t* rows;
  Matrix values;
};

// Whether the rows are sorted and distinct. Throws if one is outside the table.
bool check_rows(const SparseRows& sparse, int64_t table_rows);

// Groups checked rows, for reduce_groups to sum the values of repeats.
Groups group_rows(const SparseRows& sparse, int64_t table_rows);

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

const UpdateRule& find_rule(const std::string& name);

struct Step {
  const UpdateRule* rule;
  Update update;
};

// Applies each rule to every row of its gradient, in parallel. No two may share memory.
void take_steps(const std::vector<Step>& steps);

}  // namespace fp
