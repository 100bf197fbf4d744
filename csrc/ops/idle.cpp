// Catches up idle rows, from a fused_pool._backends.idle.Lag.
#include "cpu/idle.h"

#include "ops/functions.h"
#include "ops/reader.h"

namespace fp::functions {
namespace {

Lag read_lag(PyObject* record) {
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
  require(lines.dtype == w.dtype && lines.dim == sizeof(Line<char>) && lines.stride == lines.dim,
          "the lines do not match the table");
  lag.lines = lines.data, lag.ages = lines.rows;
  PyObject* const stamp = field<"stamp">(record);
  lag.stamps = stamps_in_place(field<"stamps">(stamp), w.rows);
  lag.now = integer(field<"now">(stamp)) & kStampMask;
  lag.flushes = truth(field<"flushes">(record));
  return lag;
}

}  // namespace

Owned catch_up(Arguments arguments) {
  const Lag lag = read_lag(arguments[0]);
  Reader in;
  const int64_t first = integer(arguments[2]), end = integer(arguments[3]);
  require(0 <= first && first <= end && end <= lag.weight.rows, "the range is outside the table");
  std::vector<Wanted> wanted{{nullptr, false, first, end - first}};
  for (PyObject* tensor : items(arguments[1])) {
    const auto [data, count, is_64] = in.indices(tensor);
    wanted.push_back({data, is_64, 0, count});
  }
  {
    const WithoutGil released;
    catch_up_rows(lag, wanted);
  }
  return shared(Py_None);
}

}  // namespace fp::functions
