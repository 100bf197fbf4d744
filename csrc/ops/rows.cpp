// Coalesces a row-sparse gradient. Its indices are [1, n] and values [n, dim].
#include "cpu/rows.h"

#include "cpu/accumulate.h"
#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "ops/tensors.h"

namespace fp {
namespace {

// Sorts the rows and sums repeats. Returns nothing if there was nothing to do.
std::tuple<OptionalTensor, OptionalTensor> coalesce(Tensor indices, Tensor values,
                                                    int64_t table_rows) {
  const Matrix matrix = matrix_of(read_flat(values));
  require(indices.scalar_type() == ScalarType::Long && indices.numel() == matrix.rows &&
              matrix.rows <= kMaxIds,
          "expected one int64 index for each row of values");
  require(matrix.dtype == sum_type(matrix.dtype), "values must be float32 or float64");
  require(table_rows <= kMaxRows, "the table has too many rows");
  const SparseRows sparse{static_cast<const int64_t*>(read_flat(indices).data), matrix};
  if (check_rows(sparse, table_rows)) return {};

  const Entries entries(sparse, table_rows);
  Transpose transpose({&entries});
  OptionalTensor rows, sums;
  const auto output = [&](size_t) -> Transpose::Output {
    rows = empty_reused({1, transpose.counts().rows}, ScalarType::Long);
    sums = empty_reused({transpose.counts().rows, matrix.dim}, values.scalar_type());
    return {output_matrix(*sums), rows->mutable_data_ptr<int64_t>()};
  };
  multiply({}, {&transpose}, output, active_kernels().reduce);
  return {std::move(rows), std::move(sums)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def("_cpu_coalesce(Tensor indices, Tensor values, int rows) -> (Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CPU, m) { m.impl("_cpu_coalesce", TORCH_BOX(&coalesce)); }

}  // namespace fp
