// Row-sparse gradients as CPU operators. Indices are [1, n] and values [n, dim].
#include "cpu/rows.h"

#include "cpu/accumulate.h"
#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "ops/tensors.h"

namespace fp {
namespace {

using Parts = std::tuple<OptionalTensor, OptionalTensor>;

SparseRows read_rows(Tensor& indices, Tensor& values) {
  const Matrix matrix = read_matrix(values);
  require(indices.scalar_type() == ScalarType::Long && indices.numel() == matrix.rows &&
              matrix.rows <= kMaxIds,
          "expected one int64 index for each row of values");
  require(matrix.dtype == sum_type(matrix.dtype), "values must be float32 or float64");
  return {static_cast<const int64_t*>(read_flat(indices).data), matrix};
}

// Sorts the rows and sums repeats. Returns nothing if there was nothing to do.
Parts coalesce(Tensor indices, Tensor values, int64_t table_rows) {
  const SparseRows sparse = read_rows(indices, values);
  require(table_rows <= kMaxRows, "the table has too many rows");
  if (check_rows(sparse, table_rows)) return {};
  const Entries entries(sparse, table_rows);
  Transpose transpose({&entries});
  std::optional<Coo> sums;
  const auto output = [&](size_t) {
    return sums.emplace(transpose, values.scalar_type()).output(false);
  };
  multiply({}, {&transpose}, output, active_kernels().reduce);
  return {std::move(sums->indices), std::move(sums->values)};
}

// Adds two gradients. Returns nothing unless the rows of each are sorted and distinct.
Parts merge(Tensor a_indices, Tensor a_values, Tensor b_indices, Tensor b_values,
            int64_t table_rows) {
  const SparseRows a = read_rows(a_indices, a_values), b = read_rows(b_indices, b_values);
  require(a.values.dim == b.values.dim && a.values.dtype == b.values.dtype, "the values differ");
  if (!check_rows(a, table_rows) || !check_rows(b, table_rows)) return {};
  const Merge merged(a, b);
  Tensor indices = empty_reused({1, merged.count()}, ScalarType::Long);
  Tensor values = empty_reused({merged.count(), a.values.dim}, a_values.scalar_type());
  merged.write(indices.mutable_data_ptr<int64_t>(), output_matrix(values));
  return {std::move(indices), std::move(values)};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def("_cpu_coalesce(Tensor indices, Tensor values, int rows) -> (Tensor?, Tensor?)");
  m.def(
      "_cpu_merge(Tensor a_indices, Tensor a_values, Tensor b_indices, Tensor b_values, int rows)"
      " -> (Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CPU, m) {
  m.impl("_cpu_coalesce", TORCH_BOX(&coalesce));
  m.impl("_cpu_merge", TORCH_BOX(&merge));
}

}  // namespace fp
