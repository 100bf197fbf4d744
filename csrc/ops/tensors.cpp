#include "ops/tensors.h"

#include <memory>

#include "cpu/errors.h"
#include "cpu/matrix.h"
#include "cpu/pages.h"

namespace fp {
namespace {

// malloc maps anything this large afresh, and may serve anything smaller from its own heap.
constexpr size_t kAlwaysMapped = size_t{32} << 20;

void require_cpu(const Tensor& tensor) {
  require(tensor.is_cpu() && tensor.layout() == torch::headeronly::Layout::Strided,
          "expected a dense CPU tensor");
}

View view_of(const Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor.scalar_type(), tensor.sizes(), tensor.strides()};
}

int32_t shim_type(ScalarType type) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
}

}  // namespace

Dtype dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Float:
      return Dtype::kFloat32;
    case ScalarType::Double:
      return Dtype::kFloat64;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
    default:
      throw ValueError("expected float32, float64, float16 or bfloat16");
  }
}

ScalarType scalar_type(Dtype dtype) {
  if (dtype == Dtype::kFloat16) return ScalarType::Half;
  if (dtype == Dtype::kBFloat16) return ScalarType::BFloat16;
  return dtype == Dtype::kFloat64 ? ScalarType::Double : ScalarType::Float;
}

int64_t element_size(ScalarType type) { return aoti_torch_dtype_element_size(shim_type(type)); }

int64_t View::size() const {
  uint64_t product = 1;  // may wrap on the way to a zero
  for (const int64_t length : shape) product *= length;
  return static_cast<int64_t>(product);
}

bool View::is_contiguous() const {
  if (size() == 0) return true;
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != stride) return false;
  }
  return true;
}

const int64_t* longs_of(const View& view) {
  require(view.type == ScalarType::Long, "expected int64");
  return static_cast<const int64_t*>(view.data);
}

Matrix matrix_of(const View& view) {
  require(view.shape.size() == 2 && view.shape[1] > 0, "expected a matrix with a column or more");
  const int64_t rows = view.shape[0], dim = view.shape[1];
  require(rows == 0 || dim == 1 || view.strides[1] == 1, "expected contiguous rows");
  return {const_cast<void*>(view.data), dtype_of(view.type), rows, dim,
          rows > 1 ? view.strides[0] : dim};
}

Contiguous::Contiguous(Shape shape, ScalarType type) : strides(shape.size()) {
  int64_t elements = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = std::max<int64_t>(elements, 1);
    require(shape[axis] >= 0 && shape[axis] <= kMaxElements / strides[axis],
            "the result is too large");
    elements *= shape[axis];
  }
  bytes = elements * element_size(type);
}

Matrix output_matrix(const Tensor& tensor) {
  require_cpu(tensor);
  tensor.mutable_data_ptr();  // ends any sharing by copy-on-write
  return matrix_of(view_of(tensor));
}

View read_flat(Tensor& tensor) {
  require_cpu(tensor);
  if (!tensor.is_contiguous()) {
    require(tensor.numel() <= kMaxElements, "too many elements");
    tensor = torch::stable::contiguous(tensor);
  }
  return view_of(tensor);
}

void advise_if_mapped(void* data, size_t bytes) {
  if (bytes >= kAlwaysMapped) advise_huge_pages(data, bytes);
}

Tensor empty(Shape shape, ScalarType type) {
  const Contiguous layout(shape, type);
  AtenTensorHandle handle;
  const auto allocate = [&] {
    return aoti_torch_empty_strided(shape.size(), shape.data(), layout.strides.data(),
                                    shim_type(type), aoti_torch_device_type_cpu(), 0,
                                    &handle) == AOTI_TORCH_SUCCESS;
  };
  if (!allocate()) {
    empty_cache();
    if (!allocate()) throw std::bad_alloc();
  }
  Tensor tensor(handle);
  advise_if_mapped(tensor.mutable_data_ptr(), layout.bytes);
  return tensor;
}

Tensor empty_reused(Shape shape, ScalarType type) {
  const Contiguous layout(shape, type);
  if (layout.bytes < kSmallestCached) return empty(shape, type);
  const auto buffer = std::make_shared<Buffer>(layout.bytes);
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return torch::stable::from_blob(buffer->data(), shape, layout.strides, cpu, type,
                                  [buffer](void*) {});
}

}  // namespace fp
