// The forward call that Python makes without torch's dispatcher.
#include "ops/direct.h"

#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "cpu/pool.h"
#include "ops/python.h"

namespace fp {
namespace {

Owned new_empty(PyObject* like, int64_t rows, int64_t dim) {
  static PyObject* const new_empty_name = owned(PyUnicode_InternFromString("new_empty")).release();
  require(rows <= kMaxElements / dim, "the result is too large");
  const Owned a(PyLong_FromLongLong(rows)), b(PyLong_FromLongLong(dim));
  Owned out(a && b ? PyObject_CallMethodObjArgs(like, new_empty_name, a.get(), b.get(), nullptr)
                   : nullptr);
  if (!out) throw NotPlain();
  return out;
}

}  // namespace

PyObject* direct_pool(PyObject*, PyObject* const* args, Py_ssize_t count) {
  try {
    if (count != 8 && count != 10) throw NotPlain();
    PyObject* like = args[count == 10 ? 9 : 0];
    const Matrix kind = matrix_of(view_of(like));
    require(count == 8 || kind.dtype == Dtype::kFloat32, "packed rows give float32");
    const Matrix table =
        count == 10 ? packed_matrix_of(view_of(args[0]), integer(args[8]), kind.dim) : kind;
    const Mode mode = mode_of(integer(args[7]), args[1] != Py_None);
    const Bags bags(bags_of(view_of(args[2]), optional_view(args[3]), optional_view(args[4]),
                            integer(args[5]), integer(args[6]), optional_view(args[1]), table.rows,
                            table.dtype));
    Owned result = new_empty(like, bags.count(), table.dim);
    const Matrix out = matrix_of(view_of(result.get()));
    require(out.dtype == kind.dtype && out.rows == bags.count() && out.dim == table.dim,
            "new_empty was overridden");
    {
      const WithoutGil released;
      advise_if_mapped(out.data, out.rows * row_bytes(out));
      Pooling pooling(bags, mode, table, out, nullptr);
      Pooling::run(&pooling, 1, active_kernels().reduce);
    }
    return result.release();
  } catch (...) {
    return declined();
  }
}

}  // namespace fp
