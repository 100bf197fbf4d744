#include "ops/reader.h"

#include "cpu/matrix.h"

namespace fp {
namespace {

bool lies_there(const View& view) { return view.data || view.size() == 0; }

Matrix by_first_axis(const View& view) {
  if (view.shape.size() == 2) return matrix_of(view);
  require(view.size() > 0, "expected a tensor with elements");
  const int64_t rows = view.shape.empty() ? 1 : view.shape[0], dim = view.size() / rows;
  return {const_cast<void*>(view.data), dtype_of(view.type), rows, dim, dim};
}

Indices integers_of(const View& view) {
  require(view.type == ScalarType::Long || view.type == ScalarType::Int,
          "indices must be int32 or int64");
  return {view.data, view.size(), view.type == ScalarType::Long};
}

}  // namespace

bool has_whole_rows(const View& view) {
  if (view.shape.size() != 2) return lies_there(view) && view.is_contiguous();
  return lies_there(view) && (view.shape[0] == 0 || view.shape[1] <= 1 || view.strides[1] == 1);
}

Matrix rows_in_place(PyObject* tensor) {
  const View view = view_of(tensor);
  require(has_whole_rows(view), "expected contiguous rows");
  const Matrix matrix = by_first_axis(view);
  require(matrix.stride >= matrix.dim, "the rows overlap");
  return matrix;
}

void* flat_in_place(PyObject* tensor, ScalarType type, int64_t size) {
  const View view = view_of(tensor);
  require(view.type == type && view.size() == size && view.is_contiguous() && lies_there(view),
          "a tensor that goes with a table does not match it");
  return const_cast<void*>(view.data);
}

Lag read_lag(PyObject* record) {
  require(class_name(record) == "Lag", "expected a Lag");
  Lag lag;
  const Matrix& w = lag.weight = rows_in_place(field<"weight">(record));
  require(w.dtype == Dtype::kFloat32 || w.dtype == Dtype::kFloat64, "expected float32 or float64");
  require(w.stride == w.dim, "expected a contiguous table");
  const ScalarType type = scalar_type(w.dtype);
  const std::vector<PyObject*> states = items(field<"states">(record));
  lag.is_series = truth(field<"is_series">(record));
  require(states.size() == std::size(lag.states), "expected three states");
  for (size_t s = 0; s < states.size(); ++s) {
    if (states[s] == Py_None && !(lag.is_series && s < 2)) continue;
    lag.states[s] = flat_in_place(states[s], type, w.rows * w.dim);
  }
  const Matrix lines = rows_in_place(field<"lines">(record));
  require(lines.dtype == w.dtype && lines.dim == kLineWidth && lines.stride == lines.dim,
          "the lines do not match the table");
  lag.lines = lines.data, lag.ages = lines.rows;
  void* const stamps = flat_in_place(field<"stamps">(record), ScalarType::Int, (w.rows + 1) / 2);
  lag.stamps = static_cast<uint16_t*>(stamps);
  lag.now = integer(field<"now">(record)) & kStampMask;
  lag.flushes = truth(field<"flushes">(record));
  return lag;
}

Mode mode_of(PyObject* record) {
  const int64_t code = integer(field<"code">(field<"mode">(field<"options">(record))));
  require(code >= 0 && code <= static_cast<int64_t>(Mode::kUnpooled), "unknown mode");
  const auto mode = static_cast<Mode>(code);
  require(mode < Mode::kMax || field<"weights">(record) == Py_None, "the mode takes no weights");
  return mode;
}

bool is_by_frequency(PyObject* part) {
  return class_name(part) == "Product" && truth(field<"by_frequency">(field<"options">(part)));
}

View Reader::copy_of(PyObject* tensor, const View& view) {
  require(view.size() <= kMaxElements, "too many elements");
  const View copy = view_of(copies_.emplace_back(cloned(tensor)).get());
  require(lies_there(copy) && copy.is_contiguous() && copy.shape.equals(view.shape),
          "expected a tensor that holds its values");
  return copy;
}

View Reader::flat(PyObject* tensor, const View& view) {
  return lies_there(view) && view.is_contiguous() ? view : copy_of(tensor, view);
}

Indices Reader::indices(PyObject* tensor) { return integers_of(flat(tensor)); }

Matrix Reader::rows(PyObject* tensor) {
  const View view = view_of(tensor);
  return by_first_axis(has_whole_rows(view) ? view : copy_of(tensor, view));
}

Matrix Reader::matrix(PyObject* tensor) {
  const View view = view_of(tensor);
  require(view.shape.size() == 2 && view.shape[0] <= kMaxRows, "expected a matrix, of fewer rows");
  return matrix_of(has_whole_rows(view) ? view : copy_of(tensor, view));
}

Matrix Reader::table(PyObject* table) {
  if (!PyTuple_Check(table)) return matrix(table);
  const int64_t bits = integer(field<"bits">(table)), dim = integer(field<"dim">(table));
  View view = view_of(field<"data">(table));
  require(view.type == ScalarType::Byte && view.shape.size() == 2 && view.shape[0] <= kMaxRows &&
              (bits == 8 || bits == 4) && dim > 0 && dim <= kMaxElements &&
              view.shape[1] == (dim * bits + 7) / 8 + bits,
          "expected packed rows");
  if (!has_whole_rows(view)) view = copy_of(field<"data">(table), view);
  return {const_cast<void*>(view.data), bits == 8 ? Dtype::kUInt8 : Dtype::kUInt4, view.shape[0],
          dim, view.strides[0]};
}

Bags& Reader::bags(PyObject* record, PyObject* weights, const Matrix& table, int64_t padding) {
  using Bounds = BagsInput::Bounds;
  PyObject *ids = field<"ids">(record), *offsets = field<"offsets">(record);
  PyObject *lengths = field<"lengths">(record), *bounds = offsets != Py_None ? offsets : lengths;
  require(offsets == Py_None || lengths == Py_None, "give offsets or lengths, not both");
  BagsInput in{.table_rows = table.rows, .padding = padding};

  // Every size is checked before anything is copied: an expanded tensor takes no memory till then.
  const View given = view_of(ids);
  const size_t axes = given.shape.size();
  require(axes > 0 && (axes <= 2 || bounds == Py_None), "ids have the wrong number of axes");
  require(given.size() <= kMaxIds, "too many ids");
  if ((in.is_matrix = axes > 1)) in.width = given.shape[axes - 1], in.lines = 1;
  for (size_t axis = 0; axis + 1 < axes; ++axis) {
    require(!__builtin_mul_overflow(in.lines, given.shape[axis], &in.lines), "too many bags");
  }
  int64_t most = std::min(kMaxIds, kMaxElements / std::max<int64_t>(table.dim, 1));
  if (bounds == Py_None) {
    require(in.lines <= most, "too many bags");
  } else {
    const View view = view_of(bounds);
    in.kind = bounds == lengths                  ? Bounds::kLengths
              : truth(field<"open_end">(record)) ? Bounds::kStarts
                                                 : Bounds::kOffsets;
    if (bounds == offsets) most /= std::max<int64_t>(in.width, 1);
    require(view.shape.size() == 1, "offsets and lengths must have one axis");
    require(view.size() - (in.kind == Bounds::kOffsets) <= most, "too many bags");
    in.bounds = integers_of(flat(bounds, view));
  }
  if (weights != Py_None) {
    const View view = view_of(weights);
    in.weight_type = dtype_of(view.type);
    require(view.shape.equals(given.shape) && in.weight_type == sum_type(table.dtype),
            "per-id weights must match the ids, in the table's sum type");
    in.weights = flat(weights, view).data;
  }
  in.ids = integers_of(flat(ids, given));
  return bags_.emplace_back(in);
}

Bags& Reader::bags_of(PyObject* record, const Matrix& table) {
  PyObject* own = field<"bags">(record);
  return bags(own, field<"weights">(record), table, integer(field<"padding">(own)));
}

SparseRows Reader::sparse_rows(PyObject* part) {
  const View indices = flat(field<"indices">(part));
  const Matrix values = rows(field<"values">(part));
  require(values.rows == indices.size() && values.dtype == sum_type(values.dtype),
          "expected a float32 or float64 row for each index");
  return {longs_of(indices), values};
}

Entries& Reader::product(PyObject* part, int64_t table_rows) {
  const Matrix grad = matrix(field<"grad">(part));
  const Mode mode = mode_of(part);
  const Bags& own = bags_of(part, {nullptr, grad.dtype, table_rows, grad.dim, 0});
  require(grad.rows == own.count(), "the gradient must have one row a bag");
  const int32_t* argmax = nullptr;
  if (mode == Mode::kMax) {
    const View view = flat(field<"argmax">(part));
    require(view.type == ScalarType::Int && view.size() == grad.rows * grad.dim,
            "max needs the argmax of its forward pass");
    argmax = static_cast<const int32_t*>(view.data);
  }
  return *unread.emplace_back(&entries_.emplace_back(own, mode, grad, argmax));
}

Transpose Reader::sum_of(const std::vector<PyObject*>& parts, int64_t table_rows) {
  std::vector<const Entries*> all;
  for (PyObject* part : parts) {
    if (const std::string_view kind = class_name(part); kind == "Product") {
      require(parts.size() == 1 || !is_by_frequency(part), "counts cannot be joined");
      all.push_back(&product(part, table_rows));
    } else if (kind == "Rows") {
      all.push_back(&entries_.emplace_back(sparse_rows(part), table_rows));
    } else {
      const View rows = flat(field<"indices">(part));
      all.push_back(
          &entries_.emplace_back(Entries::erasing(longs_of(rows), rows.size(), table_rows)));
    }
  }
  return Transpose(std::move(all));
}

}  // namespace fp
