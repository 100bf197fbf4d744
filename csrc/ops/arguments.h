#pragma once

#include "ops/tensors.h"

namespace fp {

// A list of jobs, flattened into two lists that are each read in order. An optional tensor has an
// integer that says whether it is there.
class Arguments {
 public:
  Arguments(const std::vector<Tensor>& tensors, const std::vector<int64_t>& integers)
      : tensors_(tensors), integers_(integers) {}

  bool done() const { return next_tensor_ == tensors_.size(); }
  Tensor tensor() { return tensors_.at(next_tensor_++); }
  int64_t integer() { return integers_.at(next_integer_++); }
  OptionalTensor optional_tensor() { return integer() ? OptionalTensor(tensor()) : std::nullopt; }

 private:
  const std::vector<Tensor>& tensors_;
  const std::vector<int64_t>& integers_;
  size_t next_tensor_ = 0, next_integer_ = 0;
};

}  // namespace fp
