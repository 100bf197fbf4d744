// The functions that Python calls without torch's dispatcher, which costs more than a small batch
// does. They read tensors through DLPack's C interface, itself a stable ABI.
#include "ops/direct.h"

#include <memory>

#include "cpu/isa.h"
#include "cpu/matrix.h"
#include "cpu/pool.h"
#include "cpu/rows.h"
#include "ops/dlpack.h"
#include "ops/tensors.h"

namespace fp {
namespace {

// Set once, and kept for the life of the process.
const dlpack::Exchange* exchange;
PyObject *tensor_type, *new_empty_name, *class_name;

struct NotPlain {};

ScalarType type_of(const dlpack::Tensor& t) {
  switch (t.type_code << 8 | t.type_bits) {
    case dlpack::kUInt << 8 | 8:
      return ScalarType::Byte;
    case dlpack::kInt << 8 | 32:
      return ScalarType::Int;
    case dlpack::kInt << 8 | 64:
      return ScalarType::Long;
    case dlpack::kFloat << 8 | 16:
      return ScalarType::Half;
    case dlpack::kFloat << 8 | 32:
      return ScalarType::Float;
    case dlpack::kFloat << 8 | 64:
      return ScalarType::Double;
    case dlpack::kBFloat << 8 | 16:
      return ScalarType::BFloat16;
    default:
      throw NotPlain();
  }
}

View view_of(PyObject* tensor) {
  dlpack::Tensor t;
  if (!PyObject_TypeCheck(tensor, reinterpret_cast<PyTypeObject*>(tensor_type)) ||
      exchange->describe(tensor, &t) != 0 || t.device_type != dlpack::kCpu) {
    throw NotPlain();
  }
  const View view{static_cast<char*>(t.data) + t.byte_offset, type_of(t), Shape(t.shape, t.axes),
                  Shape(t.strides, t.axes)};
  if (!t.data && view.size() > 0) throw NotPlain();
  return view;
}

OptionalView optional_view(PyObject* tensor) {
  if (tensor == Py_None) return std::nullopt;
  if (Py_TYPE(tensor) != reinterpret_cast<PyTypeObject*>(tensor_type)) throw NotPlain();
  return view_of(tensor);
}

int64_t integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw NotPlain();
  return value;
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

Owned new_empty(PyObject* like, int64_t rows, int64_t dim) {
  require(rows <= kMaxElements / dim, "the result is too large");
  const Owned a(PyLong_FromLongLong(rows)), b(PyLong_FromLongLong(dim));
  Owned out(a && b ? PyObject_CallMethodObjArgs(like, new_empty_name, a.get(), b.get(), nullptr)
                   : nullptr);
  if (!out) throw NotPlain();
  return out;
}

double real(PyObject* object) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred()) throw NotPlain();
  return value;
}

PyObject* item(PyObject* tuple, Py_ssize_t index) {
  PyObject* object = PyTuple_GetItem(tuple, index);
  if (!object) throw NotPlain();
  return object;
}

// A contiguous tensor of any shape is a matrix whose rows are its first axis.
Matrix rows_of(const View& view) {
  if (view.shape.size() == 2) return matrix_of(view);
  const int64_t rows = view.shape.empty() ? 1 : view.shape[0];
  int64_t dim = 1;
  for (size_t axis = 1; axis < view.shape.size(); ++axis) dim *= view.shape[axis];
  require(view.size() > 0, "expected a tensor with elements");
  return {const_cast<void*>(flat_data(view)), dtype_of(view.type), rows, dim, dim};
}

// From an Update of fused_pool/_backends/rules.py.
Step read_step(PyObject* job) {
  PyObject *states = item(job, 1), *numbers = item(job, 4);
  const Owned kind(PyObject_GetAttr(reinterpret_cast<PyObject*>(Py_TYPE(numbers)), class_name));
  const char* name = kind ? PyUnicode_AsUTF8AndSize(kind.get(), nullptr) : nullptr;
  if (!name) throw NotPlain();
  const UpdateRule& rule = find_rule(name);
  Update u{.weight = rows_of(view_of(item(job, 0))),
           .grad = rows_of(view_of(item(job, 3))),
           .sign = real(item(job, 5)),
           .weight_decay = real(item(job, 6)),
           .seed = static_cast<uint64_t>(integer(item(job, 7)))};
  require(u.weight.stride >= u.weight.dim && u.grad.dim == u.weight.dim &&
              u.grad.dtype == sum_type(u.weight.dtype),
          "the gradient must have the table's width and its sum type");
  if (const OptionalView indices = optional_view(item(job, 2))) {
    require(indices->type == ScalarType::Long && indices->size() == u.grad.rows, "bad indices");
    u.rows = static_cast<const int64_t*>(flat_data(*indices));
    require(check_rows({u.rows, u.grad}, u.weight.rows), "the rows must be sorted and distinct");
  } else {
    require(u.grad.rows == u.weight.rows, "a dense gradient must have every row");
  }
  for (int i = 0; i < rule.numbers; ++i) u.numbers[i] = real(item(numbers, i));
  for (int s = 0; s < rule.states; ++s) {
    const View state = view_of(item(states, s));
    require(dtype_of(state.type) == u.grad.dtype &&
                state.size() == u.weight.rows * (rule.rowwise ? 1 : u.weight.dim),
            "the state does not match the table");
    u.states[s] = const_cast<void*>(flat_data(state));
  }
  return {&rule, u};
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

// For a catch block. An error such as KeyboardInterrupt is passed on.
PyObject* declined() {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  Py_RETURN_NONE;
}

}  // namespace

PyObject* direct_update(PyObject*, PyObject* jobs) {
  try {
    if (!exchange || !PyTuple_Check(jobs)) throw NotPlain();
    std::vector<Step> steps;
    for (Py_ssize_t i = 0; i < PyTuple_Size(jobs); ++i) steps.push_back(read_step(item(jobs, i)));
    if (share_memory(steps)) throw NotPlain();
    const WithoutGil released;
    take_steps(steps);
  } catch (...) {
    return declined();
  }
  Py_RETURN_TRUE;
}

PyObject* direct_pool(PyObject*, PyObject* const* args, Py_ssize_t count) {
  try {
    if (!exchange || (count != 8 && count != 10)) throw NotPlain();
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

bool set_up_direct_calls() {
  const Owned torch(PyImport_ImportModule("torch"));
  if (!torch || !(tensor_type = PyObject_GetAttrString(torch.get(), "Tensor")) ||
      !(new_empty_name = PyUnicode_InternFromString("new_empty")) ||
      !(class_name = PyUnicode_InternFromString("__name__"))) {
    return false;
  }
  // Without the interface, every call is declined and takes a slower path.
  const Owned capsule(PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__"));
  const auto* api = static_cast<const dlpack::Exchange*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  if (api && api->major_version == dlpack::kMajorVersion && api->describe) {
    exchange = api;
  }
  return true;
}

}  // namespace fp
