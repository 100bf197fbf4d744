// Row-sparse gradients, and the check of their rows.
#pragma once

#include "cpu/types.h"

namespace fp {

// Row rows[i] of a table has the value values[i].
struct SparseRows {
  const int64_t* rows;
  Matrix values;
};

// Whether the rows are sorted and distinct. Throws if one is outside the table.
bool check_rows(const SparseRows& sparse, int64_t table_rows);

}  // namespace fp
