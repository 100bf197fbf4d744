// Between torch's tensors and the kernels' plain views.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "cpu/errors.h"
#include "cpu/types.h"

namespace fp {

using Tensor = torch::stable::Tensor;
using ScalarType = torch::headeronly::ScalarType;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

constexpr int64_t kMaxElements = int64_t{1} << 40;

// Between the four float types' two names.
Dtype dtype_of(ScalarType type);
ScalarType scalar_type(Dtype dtype);
int64_t element_size(ScalarType type);

// A CPU tensor, however it was passed.
struct View {
  const void* data;
  ScalarType type;
  Shape shape;
  Shape strides;

  int64_t size() const;
  bool is_contiguous() const;
};

// The elements of a contiguous tensor, which must be int64.
const int64_t* longs_of(const View& view);

// Refuses rows that are not contiguous.
Matrix matrix_of(const View& view);

// The strides and the size of a contiguous tensor. Throws if that would be too large.
struct Contiguous {
  Contiguous(Shape shape, ScalarType type);

  std::vector<int64_t> strides;
  size_t bytes;
};

// Asks for huge pages under fresh memory that is too large to share its pages with anything else.
void advise_if_mapped(void* data, size_t bytes);

// The rest is for registered operators. Anyone can call those, so they too check everything.

// Never a copy: it refuses rows that are not contiguous.
Matrix output_matrix(const Tensor& tensor);

// Replaces `tensor` by a copy if it is not contiguous.
View read_flat(Tensor& tensor);

// An ordinary tensor, on huge pages if it is large.
Tensor empty(Shape shape, ScalarType type);

// A tensor whose memory returns to the buffer cache. Its storage cannot be resized.
Tensor empty_reused(Shape shape, ScalarType type);

}  // namespace fp
