// Reads the records of fused_pool/_core as the kernels take them. With cpu/bags.cpp, it checks
// everything that memory safety rests on.
#pragma once

#include <list>

#include "cpu/accumulate.h"
#include "ops/python.h"

namespace fp {

// A tensor that is to be written, as a matrix whose rows are its first axis. It is never copied.
Matrix rows_in_place(PyObject* tensor);

// The elements of a contiguous tensor that is to be written, which must have this type and size.
void* flat_in_place(PyObject* tensor, ScalarType type, int64_t size);

Lag read_lag(PyObject* record);

// Whether a matrix has contiguous rows, or any other tensor is contiguous, where it lies.
bool has_whole_rows(const View& view);

// The mode of a record that has `options` and `weights`.
Mode mode_of(PyObject* record);

// What its methods return lasts as long as it does. They copy a tensor that the kernels cannot
// walk.
class Reader {
 public:
  View flat(PyObject* tensor) { return flat(tensor, view_of(tensor)); }
  Indices indices(PyObject* tensor);
  Matrix matrix(PyObject* tensor);
  Matrix rows(PyObject* tensor);  // of any shape, by its first axis
  Matrix table(PyObject* tensor_or_packed);
  // Only the shape and the type of `table` count. `weights` may be None.
  Bags& bags(PyObject* bags, PyObject* weights, const Matrix& table, int64_t padding);
  // The bags of a record that has `bags` and `weights`.
  Bags& bags_of(PyObject* record, const Matrix& table);

  SparseRows sparse_rows(PyObject* rows);
  // The sum of a gradient's parts. Those that are products join `unread`.
  Transpose sum_of(const std::vector<PyObject*>& parts, int64_t table_rows);
  std::vector<Entries*> unread;

 private:
  View flat(PyObject* tensor, const View& view);
  View copy_of(PyObject* tensor, const View& view);
  Entries& product(PyObject* part, int64_t table_rows);

  std::vector<Owned> copies_;
  std::list<Bags> bags_;
  std::list<Entries> entries_;
};

// Whether a part is a product that is divided by each row's number of entries.
bool is_by_frequency(PyObject* part);

// The (indices, values) of a row-sparse gradient, for a grouped transpose to write.
struct SparseResult {
  SparseResult(const Transpose& transpose, ScalarType type)
      : indices({1, transpose.counts().rows}, ScalarType::Long),
        values({transpose.counts().rows, transpose.grad().dim}, type) {}

  Transpose::Output output() const { return {values.matrix(), indices.data<int64_t>()}; }
  Owned pair() { return pack(indices.tensor(), values.tensor()); }

  Result indices, values;
};

}  // namespace fp
