// The optimizers' step, from a list of fused_pool._backends.rules.Update.
#include "cpu/step.h"

#include "cpu/matrix.h"
#include "ops/functions.h"
#include "ops/reader.h"

namespace fp::functions {
namespace {

void read_rule(PyObject* rule, Step& step) {
  step.rule = &find_rule(class_name(rule));
  const Owned values = owned(PyDict_Values(field<"__dict__">(rule)));
  const std::vector<PyObject*> numbers = items(values.get());
  require(std::ssize(numbers) == 2 + step.rule->numbers, "the rule has other numbers");
  step.update.sign = real(numbers[0]);
  step.update.weight_decay = real(numbers[1]);
  std::transform(numbers.begin() + 2, numbers.end(), step.update.numbers, real);
}

void read_gradient(Reader& in, PyObject* grad, Step& step) {
  Update& u = step.update;
  if (is_tensor(grad)) {
    u.grad = in.rows(grad);
    return require(u.grad.rows == u.weight.rows && !step.sweeps, "expected every row");
  }
  const auto parts = class_name(grad) == "Rows" ? std::vector{grad} : items(field<"parts">(grad));
  if (parts.size() == 1 && !step.sweeps && class_name(parts[0]) == "Rows") {
    // Sorted, distinct rows need no grouping.
    if (const SparseRows rows = in.sparse_rows(parts[0]); check_rows(rows, u.weight.rows)) {
      u.rows = rows.rows, u.grad = rows.values;
      return;
    }
  }
  u.grad = step.deferred.emplace(in.sum_of(parts, u.weight.rows)).grad();
  u.grad.rows = 0;
  require(!is_by_frequency(parts[0]), "a step takes no counts");
}

void read_step(Reader& in, PyObject* record, Step& step) {
  Update& u = step.update;
  u.weight = rows_in_place(field<"parameter">(record));
  u.seed = integer(field<"seed">(record));
  step.sweeps = truth(field<"sweeps">(record));
  step.flushes = truth(field<"flushes">(record));
  read_rule(field<"rule">(record), step);
  read_gradient(in, field<"grad">(record), step);
  require(u.grad.dim == u.weight.dim && u.grad.dtype == sum_type(u.weight.dtype),
          "the gradient must have the table's width and its sum type");
  if (PyObject* marks = field<"marks">(record); marks != Py_None) {
    step.marks = static_cast<uint8_t*>(flat_in_place(marks, ScalarType::Byte, u.weight.rows));
  }
  if (PyObject* lag = field<"lag">(record); lag != Py_None) {
    const Matrix& own = step.lag.emplace(read_lag(lag)).weight;
    require(own.data == u.weight.data && own.rows == u.weight.rows, "the lag is another table's");
  }
  const std::vector<PyObject*> states = items(field<"states">(record));
  require(std::ssize(states) == step.rule->states, "the rule has other states");
  const int64_t size = u.weight.rows * (step.rule->rowwise ? 1 : u.weight.dim);
  for (int s = 0; s < step.rule->states; ++s) {
    if (states[s] == Py_None && s >= step.rule->needed) continue;
    u.states[s] = flat_in_place(states[s], scalar_type(u.grad.dtype), size);
  }
}

bool share_memory(const std::vector<Step>& steps) {
  std::vector<std::pair<uintptr_t, uintptr_t>> spans;
  for (const Step& step : steps) {
    const Matrix& m = step.update.weight;
    const auto begin = reinterpret_cast<uintptr_t>(m.data);
    spans.emplace_back(begin, begin + ((m.rows - 1) * m.stride + m.dim) * size_of(m.dtype));
  }
  std::sort(spans.begin(), spans.end());
  const auto overlap = [](const auto& a, const auto& b) { return b.first < a.second; };
  return std::adjacent_find(spans.begin(), spans.end(), overlap) != spans.end();
}

}  // namespace

Owned step(Arguments arguments) {
  const std::vector<PyObject*> records = items(arguments[0]);
  Reader in;
  std::vector<Step> steps(records.size());
  for (size_t i = 0; i < records.size(); ++i) read_step(in, records[i], steps[i]);
  require(!share_memory(steps), "the parameters share memory");
  {
    const WithoutGil released;
    take_steps(steps, in.unread);
  }
  return shared(Py_None);
}

}  // namespace fp::functions
