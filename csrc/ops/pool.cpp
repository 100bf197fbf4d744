// The three products as CPU operators. Autograd and shape functions are in Python.
#include "cpu/pool.h"

#include "cpu/accumulate.h"
#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "mkl/mkl.h"
#include "ops/tensors.h"

namespace fp {
namespace {

std::tuple<Tensor, OptionalTensor> pool(Tensor weight, OptionalTensor weights, Tensor ids,
                                        OptionalTensor offsets, OptionalTensor lengths,
                                        bool open_end, int64_t padding, int64_t mode_number,
                                        bool with_argmax, bool use_mkl) {
  const Matrix table = read_matrix(weight);
  const Mode mode = mode_of(mode_number, weights.has_value());
  const Bags bags(read_bags(ids, offsets, lengths, open_end, padding, weights, table.rows,
                            table.dim, table.dtype));
  Tensor out = empty({bags.count(), table.dim}, weight.scalar_type());
  OptionalTensor argmax;
  if (with_argmax && mode == Mode::kMax) {
    argmax = empty_reused({bags.count(), table.dim}, ScalarType::Int);
  }
  Pooling pooling(bags, mode, table, output_matrix(out),
                  argmax ? argmax->mutable_data_ptr<int32_t>() : nullptr);
  Pooling::run(&pooling, 1, use_mkl ? mkl::product : active_kernels().reduce);
  return {std::move(out), std::move(argmax)};
}

Tensor pool_packed(Tensor packed, int64_t bits, int64_t dim, OptionalTensor weights, Tensor ids,
                   OptionalTensor offsets, OptionalTensor lengths, bool open_end, int64_t padding,
                   int64_t mode) {
  const Matrix table = read_packed_matrix(packed, bits, dim);
  const Bags bags(read_bags(ids, offsets, lengths, open_end, padding, weights, table.rows,
                            table.dim, table.dtype));
  Tensor out = empty({bags.count(), dim}, ScalarType::Float);
  Pooling pooling(bags, mode_of(mode, weights.has_value()), table, output_matrix(out), nullptr);
  Pooling::run(&pooling, 1, active_kernels().reduce);
  return out;
}

// Returns the dense gradient, or with `sparse` the touched rows' values and their [1, n] indices.
std::tuple<Tensor, OptionalTensor> accumulate(Tensor grad_tensor, OptionalTensor weights,
                                              OptionalTensor argmax, Tensor ids,
                                              OptionalTensor offsets, OptionalTensor lengths,
                                              bool open_end, int64_t padding, int64_t mode_number,
                                              int64_t table_rows, ScalarType type, bool sparse,
                                              bool by_frequency, bool use_mkl) {
  const Matrix grad = read_matrix(grad_tensor);
  const Mode mode = mode_of(mode_number, weights.has_value());
  const Bags bags(read_bags(ids, offsets, lengths, open_end, padding, weights, table_rows, grad.dim,
                            grad.dtype));
  require(grad.rows == bags.count(), "the gradient must have one row a bag");
  require(sum_type(dtype_of(type)) == sum_type(grad.dtype), "the types do not go together");

  Entries entries(bags, mode, grad, read_argmax(argmax, mode, grad), false);
  Transpose transpose({&entries});
  std::optional<Coo> rows;
  OptionalTensor dense;
  const auto output = [&](size_t) -> Transpose::Output {
    if (sparse) return rows.emplace(transpose, type).output(by_frequency);
    dense = empty_reused({table_rows, grad.dim}, type);
    return {output_matrix(*dense), nullptr, by_frequency};
  };
  multiply({&entries}, {&transpose}, output, use_mkl ? mkl::axpy : active_kernels().reduce);
  if (!sparse) return {std::move(*dense), std::nullopt};
  return {std::move(rows->values), std::move(rows->indices)};
}

Tensor dots(Tensor grad_tensor, Tensor weight, Tensor ids, OptionalTensor offsets,
            OptionalTensor lengths, bool open_end, int64_t padding) {
  const Matrix table = read_matrix(weight), grad = read_matrix(grad_tensor);
  OptionalTensor no_weights;
  const Bags bags(read_bags(ids, offsets, lengths, open_end, padding, no_weights, table.rows,
                            table.dim, table.dtype));
  require(grad.rows == bags.count() && grad.dim == table.dim && grad.dtype == sum_type(table.dtype),
          "the gradient must be [bags, dim], in the table's sum type");
  Tensor out = empty(ids.sizes(), grad_tensor.scalar_type());
  fill_zeros(out.mutable_data_ptr(), out.numel() * size_of(grad.dtype));
  pool_dots(bags, table, grad, out.mutable_data_ptr());
  return out;
}

}  // namespace

#define FP_BAGS "Tensor ids, Tensor? offsets, Tensor? lengths, bool open_end, int padding"

STABLE_TORCH_LIBRARY_FRAGMENT(fused_pool, m) {
  m.def("_cpu_pool(Tensor weight, Tensor? weights, " FP_BAGS
        ", int mode, bool with_argmax, bool use_mkl) -> (Tensor, Tensor?)");
  m.def("_cpu_accumulate(Tensor grad, Tensor? weights, Tensor? argmax, " FP_BAGS
        ", int mode, int rows, ScalarType dtype, bool sparse, bool by_frequency, bool use_mkl)"
        " -> (Tensor, Tensor?)");
  m.def("_cpu_pool_packed(Tensor packed, int bits, int dim, Tensor? weights, " FP_BAGS
        ", int mode) -> Tensor");
  m.def("_cpu_dots(Tensor grad, Tensor weight, " FP_BAGS ") -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fused_pool, CPU, m) {
  m.impl("_cpu_pool", TORCH_BOX(&pool));
  m.impl("_cpu_accumulate", TORCH_BOX(&accumulate));
  m.impl("_cpu_pool_packed", TORCH_BOX(&pool_packed));
  m.impl("_cpu_dots", TORCH_BOX(&dots));
}

}  // namespace fp
