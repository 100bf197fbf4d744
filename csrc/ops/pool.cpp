// The forward product for a list of lookups, the gradient of a lookup's per-id weights, and the
// scores of all of a quantised table's rows.
#include "cpu/pool.h"

#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "mkl/mkl.h"
#include "ops/functions.h"
#include "ops/reader.h"

namespace fp::functions {
namespace {

struct Lookup {
  Lookup(Reader& in, PyObject* record, bool use_mkl)
      : table(in.table(field<"table">(record))), mode(mode_of(record)) {
    // MKL refuses rows that overlap.
    if (use_mkl && !is_packed(table) && table.stride < table.dim) {
      table = matrix_of(in.flat(field<"table">(record)));
    }
    PyObject* own = field<"bags">(record);
    int64_t padding = integer(field<"padding">(own));
    if (mode == Mode::kUnpooled && padding != table.rows) padding = -1;  // its row is read
    bags = &in.bags(own, field<"weights">(record), table, padding);
  }

  Dtype result_type() const { return is_packed(table) ? Dtype::kFloat32 : table.dtype; }

  Matrix table;
  Mode mode;
  const Bags* bags;
  std::optional<Result> argmax;
};

// An ordinary tensor, on huge pages if it is large, and its elements as a matrix.
std::pair<Owned, Matrix> new_result(PyObject* table, const std::vector<int64_t>& shape,
                                    Matrix out) {
  const bool is_packed = PyTuple_Check(table);
  Owned result = new_empty(is_packed ? field<"data">(table) : table, is_packed, shape);
  const View view = view_of(result.get());
  require(view.is_contiguous() && view.size() == out.rows * out.dim && has_whole_rows(view) &&
              dtype_of(view.type) == out.dtype,
          "new_empty was overridden");
  advise_if_mapped(out.data = const_cast<void*>(view.data), out.rows * row_bytes(out));
  return {std::move(result), out};
}

}  // namespace

Owned pool(Arguments arguments) {
  const std::vector<PyObject*> records = items(arguments[0]);
  const bool with_argmax = truth(arguments[1]), use_mkl = truth(arguments[2]);
  require(!records.empty(), "there are no lookups");
  Reader in;
  std::vector<Lookup> lookups;
  lookups.reserve(records.size());
  int64_t width = 0;
  for (PyObject* record : records) {
    const Lookup &x = lookups.emplace_back(in, record, use_mkl), &first = lookups[0];
    require(x.result_type() == first.result_type(), "the tables differ in dtype");
    require(x.bags->count() == first.bags->count(), "the batch sizes differ");
    require(x.table.dim <= kMaxElements / std::max<int64_t>(x.bags->count(), 1) - width,
            "the result is too large");
    width += x.table.dim;
  }

  Matrix out{nullptr, lookups[0].result_type(), lookups[0].bags->count(), width, width};
  std::vector<int64_t> shape{out.rows, width};
  PyObject *table = field<"table">(records[0]), *bags = field<"bags">(records[0]);
  if (truth(arguments[3]) && field<"offsets">(bags) == Py_None) {
    if (const Shape own = view_of(field<"ids">(bags)).shape; own.size() > 2) {
      shape.assign(own.begin(), own.end());
      shape.back() = width;
    }
  }
  Owned result;
  if (lookups.size() > 1 && out.rows * row_bytes(out) >= int64_t{kSmallestCached}) {
    Result reused(shape, scalar_type(out.dtype));
    out.data = reused.data();
    result = reused.tensor();
  } else {
    std::tie(result, out) = new_result(table, shape, out);
  }

  {
    const WithoutGil released;
    std::vector<Pooling> poolings;
    poolings.reserve(lookups.size());
    int64_t column = 0;
    for (Lookup& x : lookups) {
      if (with_argmax && x.mode == Mode::kMax && !is_packed(x.table)) {
        x.argmax.emplace(std::vector{out.rows, x.table.dim}, ScalarType::Int);
      }
      poolings.emplace_back(*x.bags, x.mode, x.table, slice_columns(out, column, x.table.dim),
                            x.argmax ? x.argmax->data<int32_t>() : nullptr);
      column += x.table.dim;
    }
    const bool is_for_mkl = use_mkl && lookups[0].mode != Mode::kUnpooled;
    Pooling::run(poolings.data(), poolings.size(),
                 is_for_mkl ? mkl::product : active_kernels().reduce);
  }
  std::vector<Owned> all_argmax;
  for (Lookup& x : lookups) all_argmax.push_back(x.argmax ? x.argmax->tensor() : shared(Py_None));
  return pack(result, tuple_of(all_argmax));
}

Owned dots(Arguments arguments) {
  Reader in;
  const Matrix grad = in.matrix(arguments[0]), table = in.matrix(arguments[1]);
  const Bags& bags = in.bags(arguments[2], Py_None, table, integer(field<"padding">(arguments[2])));
  require(grad.rows == bags.count() && grad.dim == table.dim && grad.dtype == sum_type(table.dtype),
          "the gradient must be [bags, dim], in the table's sum type");
  const Shape shape = view_of(field<"ids">(arguments[2])).shape;
  auto [result, out] = new_result(arguments[0], {shape.begin(), shape.end()},
                                  {nullptr, grad.dtype, bags.ids().size, 1, 1});
  const WithoutGil released;
  fill_zeros(out.data, out.rows * row_bytes(out));
  pool_dots(bags, table, grad, out.data);
  return std::move(result);
}

Owned scores(Arguments arguments) {
  Reader in;
  const Matrix queries = in.matrix(arguments[0]), table = in.table(arguments[1]);
  require(is_packed(table) && queries.dtype == Dtype::kFloat32 && queries.dim == table.dim,
          "expected a quantised table, and float32 queries of its width");
  require(table.rows <= kMaxElements / std::max<int64_t>(queries.rows, 1),
          "the result is too large");
  auto [result, out] = new_result(arguments[1], {queries.rows, table.rows},
                                  {nullptr, queries.dtype, queries.rows, table.rows, table.rows});
  const WithoutGil released;
  if (queries.rows) score_rows(table, queries, out);
  return std::move(result);
}

Owned check_bounds(Arguments arguments) {
  Reader().bags(arguments[0], Py_None, {}, -1);
  return shared(Py_None);
}

}  // namespace fp::functions
