// Between torch's tensors and the kernels' plain views. Anyone can call torch.ops, so everything
// that memory safety rests on is checked here or in cpu/bags.cpp.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "cpu/accumulate.h"
#include "cpu/bags.h"
#include "cpu/errors.h"

namespace fp {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using ScalarType = torch::headeronly::ScalarType;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

constexpr int64_t kMaxElements = int64_t{1} << 40;

Dtype dtype_of(ScalarType type);
Mode mode_of(int64_t mode, bool weighted);

// A CPU tensor, however it was passed.
struct View {
  const void* data;
  ScalarType type;
  Shape shape;
  Shape strides;

  int64_t size() const;
};
using OptionalView = std::optional<View>;

// These four refuse what they cannot read in place.
const void* flat_data(const View& view);
Matrix matrix_of(const View& view);
Matrix packed_matrix_of(const View& view, int64_t bits, int64_t dim);
BagsInput bags_of(const View& ids, const OptionalView& offsets, const OptionalView& lengths,
                  bool open_end, int64_t padding, const OptionalView& weights, int64_t table_rows,
                  Dtype table_type);

// Replaces `tensor` by a copy if its rows are not contiguous.
Matrix read_matrix(Tensor& tensor);

Matrix read_packed_matrix(Tensor& tensor, int64_t bits, int64_t dim);

// Never a copy: it refuses rows that are not contiguous.
Matrix output_matrix(const Tensor& tensor);

// Replaces `tensor` by a copy if it is not contiguous.
View read_flat(Tensor& tensor);

// Replaces the tensors by contiguous copies where needed; the result points into them.
BagsInput read_bags(Tensor& ids, OptionalTensor& offsets, OptionalTensor& lengths, bool open_end,
                    int64_t padding, OptionalTensor& weights, int64_t table_rows, int64_t dim,
                    Dtype table_type);

// What the forward pass of a max wrote for these bags; null in the other modes.
const int32_t* read_argmax(OptionalTensor& argmax, Mode mode, const Matrix& grad);

// Asks for huge pages under fresh memory that is too large to share its pages with anything else.
void advise_if_mapped(void* data, size_t bytes);

// An ordinary tensor, on huge pages if it is large.
Tensor empty(Shape shape, ScalarType type);

// A tensor whose memory returns to the buffer cache. Its storage cannot be resized.
Tensor empty_reused(Shape shape, ScalarType type);

// The [1, n] indices and the values of a COO tensor, for a grouped transpose to write.
struct Coo {
  Coo(const Transpose& transpose, ScalarType type);
  Transpose::Output output(bool by_frequency) const;

  Tensor indices, values;
};

}  // namespace fp
