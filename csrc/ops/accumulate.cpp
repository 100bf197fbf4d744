// Writes out a list of gradients, each of which is a sum of parts.
#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "mkl/mkl.h"
#include "ops/functions.h"
#include "ops/reader.h"

namespace fp::functions {
namespace {

struct Gradient {
  Gradient(Reader& in, PyObject* record)
      : parts(items(field<"parts">(record))),
        shape(items(field<"shape">(record))),
        rows(shape.size() == 2 ? integer(shape[0]) : -1),
        type(float_type(field<"dtype">(record))),
        is_sparse(truth(field<"sparse">(record))),
        transpose(in.sum_of(parts, rows)),
        by_frequency(is_by_frequency(parts[0])) {
    require(rows >= 0 && integer(shape[1]) == transpose.grad().dim &&
                sum_type(dtype_of(type)) == transpose.grad().dtype,
            "the parts do not have the gradient's shape or type");
  }

  Transpose::Output allocate() {
    Transpose::Output out =
        is_sparse ? sparse.emplace(transpose, type).output()
                  : Transpose::Output{
                        dense.emplace(std::vector{rows, transpose.grad().dim}, type).matrix()};
    out.by_frequency = by_frequency;
    return out;
  }

  std::vector<PyObject*> parts, shape;
  int64_t rows;
  ScalarType type;
  bool is_sparse;
  Transpose transpose;
  bool by_frequency;
  std::optional<SparseResult> sparse;
  std::optional<Result> dense;
};

}  // namespace

Owned accumulate(Arguments arguments) {
  const Reducer reduce = truth(arguments[1]) ? mkl::axpy : active_kernels().reduce;
  Reader in;
  std::list<Gradient> gradients;
  std::vector<Gradient*> listed;
  std::vector<Transpose*> transposes;
  for (PyObject* record : items(arguments[0])) {
    listed.push_back(&gradients.emplace_back(in, record));
    transposes.push_back(&listed.back()->transpose);
  }
  {
    const WithoutGil released;
    multiply(in.unread, transposes, [&](size_t i) { return listed[i]->allocate(); }, reduce);
  }
  std::vector<Owned> results;
  for (Gradient& x : gradients) results.push_back(x.sparse ? x.sparse->pair() : x.dense->tensor());
  return tuple_of(results);
}

}  // namespace fp::functions
