#include "ops/tensors.h"

#include <memory>

#include "cpu/errors.h"
#include "cpu/matrix.h"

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

Indices integers_of(const View& view) {
  require(view.type == ScalarType::Long || view.type == ScalarType::Int,
          "indices must be int32 or int64");
  return {flat_data(view), view.size(), view.type == ScalarType::Long};
}

int32_t shim_type(ScalarType type) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
}

struct Layout {
  Layout(Shape shape, ScalarType type) : strides(shape.size()) {
    int64_t elements = 1;
    for (size_t axis = shape.size(); axis-- > 0;) {
      strides[axis] = std::max<int64_t>(elements, 1);
      require(shape[axis] >= 0 && shape[axis] <= kMaxElements / strides[axis],
              "the result is too large");
      elements *= shape[axis];
    }
    bytes = elements * aoti_torch_dtype_element_size(shim_type(type));
  }

  std::vector<int64_t> strides;
  size_t bytes;
};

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

Mode mode_of(int64_t mode, bool weighted) {
  require(mode >= 0 && mode <= static_cast<int64_t>(Mode::kMax), "unknown mode");
  require(!weighted || static_cast<Mode>(mode) != Mode::kMax, "max takes no weights");
  return static_cast<Mode>(mode);
}

int64_t View::size() const {
  uint64_t product = 1;  // may wrap on the way to a zero
  for (const int64_t length : shape) product *= length;
  return static_cast<int64_t>(product);
}

const void* flat_data(const View& view) {
  if (view.size() == 0) return nullptr;
  int64_t stride = 1;
  for (size_t axis = view.shape.size(); axis-- > 0; stride *= view.shape[axis]) {
    require(view.shape[axis] == 1 || view.strides[axis] == stride, "expected a contiguous tensor");
  }
  return view.data;
}

Matrix matrix_of(const View& view) {
  require(view.shape.size() == 2 && view.shape[1] > 0, "expected a matrix with a column or more");
  const int64_t rows = view.shape[0], dim = view.shape[1];
  require(rows == 0 || dim == 1 || view.strides[1] == 1, "expected contiguous rows");
  return {const_cast<void*>(view.data), dtype_of(view.type), rows, dim,
          rows > 1 ? view.strides[0] : dim};
}

Matrix packed_matrix_of(const View& view, int64_t bits, int64_t dim) {
  require(view.type == ScalarType::Byte && view.shape.size() == 2 && (bits == 8 || bits == 4) &&
              dim > 0 && dim <= kMaxElements && view.shape[1] == (dim * bits + 7) / 8 + bits,
          "expected packed rows");
  require(view.shape[0] == 0 || view.strides[1] == 1, "expected contiguous rows");
  return {const_cast<void*>(view.data), bits == 8 ? Dtype::kUInt8 : Dtype::kUInt4, view.shape[0],
          dim, view.strides[0]};
}

BagsInput bags_of(const View& ids, const OptionalView& offsets, const OptionalView& lengths,
                  bool open_end, int64_t padding, const OptionalView& weights, int64_t table_rows,
                  Dtype table_type) {
  using Bounds = BagsInput::Bounds;
  BagsInput in;
  const size_t axes = ids.shape.size();
  require(axes > 0 && (axes <= 2 || !(offsets || lengths)), "ids have the wrong number of axes");
  require(!(offsets && lengths), "give offsets or lengths, not both");
  in.ids = integers_of(ids);
  if (axes > 1) {
    in.is_matrix = true;
    in.width = ids.shape[axes - 1];
    in.lines = 1;
    for (size_t axis = 0; axis + 1 < axes; ++axis) {
      require(!__builtin_mul_overflow(in.lines, ids.shape[axis], &in.lines), "too many bags");
    }
  }
  if (const OptionalView& bounds = offsets ? offsets : lengths) {
    require(bounds->shape.size() == 1, "offsets and lengths must have one axis");
    in.bounds = integers_of(*bounds);
    in.kind = lengths ? Bounds::kLengths : open_end ? Bounds::kStarts : Bounds::kOffsets;
  }
  if (weights) {
    in.weight_type = dtype_of(weights->type);
    require(weights->shape.equals(ids.shape) && in.weight_type == sum_type(table_type),
            "per-id weights must match the ids, in the table's sum type");
    in.weights = flat_data(*weights);
  }
  in.table_rows = table_rows;
  in.padding = padding;
  return in;
}

Matrix read_matrix(Tensor& tensor) {
  require_cpu(tensor);
  require(tensor.dim() == 0 || tensor.size(0) <= kMaxRows, "too many rows");
  const bool has_gaps = tensor.dim() == 2 && tensor.size(1) > 1 && tensor.stride(1) != 1;
  return matrix_of(has_gaps ? read_flat(tensor) : view_of(tensor));
}

Matrix read_packed_matrix(Tensor& tensor, int64_t bits, int64_t dim) {
  require_cpu(tensor);
  require(tensor.dim() == 0 || tensor.size(0) <= kMaxRows, "too many rows");
  const bool has_gaps = tensor.dim() == 2 && tensor.stride(1) != 1;
  return packed_matrix_of(has_gaps ? read_flat(tensor) : view_of(tensor), bits, dim);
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

BagsInput read_bags(Tensor& ids, OptionalTensor& offsets, OptionalTensor& lengths, bool open_end,
                    int64_t padding, OptionalTensor& weights, int64_t table_rows, int64_t dim,
                    Dtype table_type) {
  // Every size is checked before anything is copied: an expanded tensor takes no memory till then.
  const int64_t count = ids.numel(), line = ids.dim() ? ids.size(ids.dim() - 1) : 0;
  const int64_t slots = offsets && ids.dim() > 1 ? std::max<int64_t>(line, 1) : 1;
  const int64_t bags = offsets   ? offsets->numel() - !open_end
                       : lengths ? lengths->numel()
                                 : count / std::max<int64_t>(line, 1);
  require(count <= kMaxIds && (!weights || weights->numel() == count), "too many ids or weights");
  require(!(offsets && lengths), "give offsets or lengths, not both");
  require(bags <= std::min(kMaxIds, kMaxElements / std::max<int64_t>(dim, 1)) / slots,
          "too many bags");
  const auto read = [](OptionalTensor& tensor) -> OptionalView {
    return tensor ? OptionalView(read_flat(*tensor)) : std::nullopt;
  };
  return bags_of(read_flat(ids), read(offsets), read(lengths), open_end, padding, read(weights),
                 table_rows, table_type);
}

const int32_t* read_argmax(OptionalTensor& argmax, Mode mode, const Matrix& grad) {
  if (mode != Mode::kMax) return nullptr;
  require(
      argmax && argmax->scalar_type() == ScalarType::Int && argmax->numel() == grad.rows * grad.dim,
      "max needs the argmax of its forward pass");
  return static_cast<const int32_t*>(read_flat(*argmax).data);
}

void advise_if_mapped(void* data, size_t bytes) {
  if (bytes >= kAlwaysMapped) advise_huge_pages(data, bytes);
}

Tensor empty(Shape shape, ScalarType type) {
  const Layout layout(shape, type);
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
  const Layout layout(shape, type);
  if (layout.bytes < kSmallestCached) return empty(shape, type);
  const auto buffer = std::make_shared<Buffer>(layout.bytes);
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return torch::stable::from_blob(buffer->data(), shape, layout.strides, cpu, type,
                                  [buffer](void*) {});
}

Coo::Coo(const Transpose& transpose, ScalarType type)
    : indices(empty_reused({1, transpose.counts().rows}, ScalarType::Long)),
      values(empty_reused({transpose.counts().rows, transpose.grad().dim}, type)) {}

Transpose::Output Coo::output(bool by_frequency) const {
  return {output_matrix(values), indices.mutable_data_ptr<int64_t>(), by_frequency};
}

}  // namespace fp
