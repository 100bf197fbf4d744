#include "cpu/rows.h"

#include <algorithm>

#include "cpu/errors.h"

namespace fp {

bool check_rows(const SparseRows& sparse, int64_t table_rows) {
  const int64_t *rows = sparse.rows, count = sparse.values.rows;
  if (count == 0) return true;
  // Sign bits in place of comparisons, which SSE2 cannot vectorise.
  auto signs = static_cast<uint64_t>(rows[0]);
  for (int64_t i = 1; i < count; ++i) {
    const auto row = static_cast<uint64_t>(rows[i]);
    signs |= row | (row - static_cast<uint64_t>(rows[i - 1]) - 1);
  }
  if (signs >> 63 == 0 && rows[count - 1] < table_rows) return true;
  const auto [least, most] = std::minmax_element(rows, rows + count);
  if (*least < 0 || *most >= table_rows) throw IndexError("a row is outside the table");
  return false;
}

}  // namespace fp
