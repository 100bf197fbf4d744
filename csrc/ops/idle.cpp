// Idle rows: the lines of one more step, and catching up by them.
#include "cpu/idle.h"

#include "cpu/lines.h"
#include "ops/functions.h"
#include "ops/reader.h"

namespace fp::functions {
namespace {

Drift read_drift(PyObject* record) {
  Drift drift;
  const std::vector<PyObject*> scales = items(field<"scales">(record));
  require(scales.size() <= std::size(drift.scales), "expected three states at most");
  std::transform(scales.begin(), scales.end(), drift.scales, real);
  drift.keep = real(field<"keep">(record));
  drift.push = real(field<"push">(record));
  drift.pull = real(field<"pull">(record));
  if (PyObject* own = field<"quotient">(record); own != Py_None) {
    drift.quotient = {real(field<"size">(own)), real(field<"correction">(own)),
                      real(field<"eps">(own))};
  }
  return drift;
}

template <class T>
Owned advance_as(const Sums* old, int64_t count, const Drift& drift, ScalarType type) {
  Result sums({count + 1, kSumsWidth}, ScalarType::Double), lines({count + 1, kLineWidth}, type);
  const bool holds = advance_lines(old, count, drift, sums.data<Sums>(), lines.data<Line<T>>());
  return holds ? pack(sums.tensor(), lines.tensor()) : shared(Py_None);
}

}  // namespace

Owned advance(Arguments arguments) {
  Reader in;
  const Sums* old = &kNoSteps;
  int64_t count = 1;
  if (arguments[0] != Py_None) {
    const Matrix given = matrix_of(in.flat(arguments[0]));
    require(given.dtype == Dtype::kFloat64 && given.dim == kSumsWidth, "expected float64 sums");
    old = static_cast<const Sums*>(given.data);
    count = std::clamp<int64_t>(integer(arguments[2]), 0, given.rows);
  }
  const ScalarType type = float_type(arguments[3]);
  require(type == ScalarType::Float || type == ScalarType::Double, "expected float32 or float64");
  const auto advance = type == ScalarType::Float ? advance_as<float> : advance_as<double>;
  return advance(old, count, read_drift(arguments[1]), type);
}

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
