#include "ops/parts.h"

#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "ops/direct.h"

namespace fp {
namespace {

constexpr char kCapsule[] = "fused_pool.entries";

Entries* entries_in(PyObject* capsule) {
  auto* entries = static_cast<Entries*>(PyCapsule_GetPointer(capsule, kCapsule));
  if (!entries) throw NotPlain();
  return entries;
}

const int64_t* indices_of(const View& view) {
  require(view.type == ScalarType::Long, "indices must be int64");
  return static_cast<const int64_t*>(flat_data(view));
}

Entries of_rows(PyObject* pair, int64_t table_rows) {
  const View indices = view_of(item(pair, 0));
  const OptionalView values = optional_view(item(pair, 1));
  if (!values) return Entries::erasing(indices_of(indices), indices.size(), table_rows);
  const Matrix matrix = matrix_of(*values);
  require(matrix.rows == indices.size() && matrix.dtype == sum_type(matrix.dtype),
          "expected a float32 or float64 row for each index");
  return {{indices_of(indices), matrix}, table_rows};
}

}  // namespace

Transpose read_parts(PyObject* parts, int64_t table_rows, std::deque<Entries>& made) {
  if (!PyTuple_Check(parts)) throw NotPlain();
  std::vector<const Entries*> all;
  for (Py_ssize_t i = 0; i < PyTuple_Size(parts); ++i) {
    PyObject* part = item(parts, i);
    all.push_back(PyCapsule_CheckExact(part) ? entries_in(part)
                                             : &made.emplace_back(of_rows(part, table_rows)));
    require(all.back()->table_rows == table_rows, "a part is of another table");
  }
  return Transpose(std::move(all));
}

PyObject* direct_capture(PyObject*, PyObject* const* args, Py_ssize_t count) {
  try {
    if (count != 2 || !PyTuple_Check(args[1])) throw NotPlain();
    const Matrix all = matrix_of(view_of(args[0]));
    Owned parts = owned(PyList_New(0));
    std::deque<Bags> bags;
    std::vector<Entries*> entries;
    int64_t bytes = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(args[1]); ++i) {
      const auto field = [call = item(args[1], i)](int index) { return item(call, index); };
      const Mode mode = mode_of(integer(field(6)), field(0) != Py_None);
      const Matrix grad = slice_columns(all, integer(field(9)), integer(field(8)));
      bags.emplace_back(bags_of(view_of(field(1)), optional_view(field(2)), optional_view(field(3)),
                                integer(field(4)), integer(field(5)), optional_view(field(0)),
                                integer(field(7)), grad.dtype));
      require(mode != Mode::kMax && grad.rows == bags.back().count(), "it cannot be deferred");
      auto part = std::make_unique<Entries>(bags.back(), mode, grad, nullptr, true);
      const Owned capsule =
          owned(PyCapsule_New(part.get(), kCapsule, [](PyObject* x) { delete entries_in(x); }));
      entries.push_back(part.release());
      bytes += entries.back()->bytes();
      if (PyList_Append(parts.get(), capsule.get()) != 0) throw NotPlain();
    }
    {
      const WithoutGil released;
      Stages stages(bytes / 4);  // a plain copy is worth fewer threads
      Entries::read(stages, entries);
      stages.run();
    }
    return parts.release();
  } catch (...) {
    return declined();
  }
}

PyObject* direct_measure(PyObject*, PyObject* part) {
  const auto* entries = static_cast<Entries*>(PyCapsule_GetPointer(part, kCapsule));
  if (!entries) return nullptr;
  return Py_BuildValue("LL", static_cast<long long>(entries->count),
                       static_cast<long long>(entries->bytes()));
}

PyObject* direct_multiply(PyObject*, PyObject* const* args, Py_ssize_t count) {
  try {
    if (count != 3) throw NotPlain();
    std::deque<Entries> made;
    Transpose transpose = read_parts(args[0], integer(args[1]), made);
    Owned pair;
    std::optional<WithoutGil> released(std::in_place);
    const auto output = [&](size_t) -> Transpose::Output {
      released.reset();
      const int64_t rows = transpose.counts().rows;
      pair = owned(PyObject_CallFunction(args[2], "L", static_cast<long long>(rows)));
      const View indices = view_of(item(pair.get(), 0));
      const Matrix values = matrix_of(view_of(item(pair.get(), 1)));
      require(indices.size() == rows && values.rows == rows && values.dim == transpose.grad().dim &&
                  values.stride == values.dim && values.dtype == transpose.grad().dtype,
              "the result has the wrong shape or type");
      int64_t* to = const_cast<int64_t*>(indices_of(indices));
      released.emplace();
      return {values, to};
    };
    multiply({}, {&transpose}, output, active_kernels().reduce);
    return pair.release();
  } catch (...) {
    return raised();
  }
}

}  // namespace fp
