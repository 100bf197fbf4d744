#include "ops/python.h"

#include "ops/dlpack.h"

namespace fp {
namespace {

struct Kind {
  ScalarType type;
  uint8_t code, bits;
  const char* name;
  PyObject* dtype;
};

constexpr size_t kMostPlaces = 8;

// Set once, and kept for the life of the process.
Kind kinds[] = {{ScalarType::Float, dlpack::kFloat, 32, "float32", nullptr},
                {ScalarType::Long, dlpack::kInt, 64, "int64", nullptr},
                {ScalarType::Int, dlpack::kInt, 32, "int32", nullptr},
                {ScalarType::Double, dlpack::kFloat, 64, "float64", nullptr},
                {ScalarType::Half, dlpack::kFloat, 16, "float16", nullptr},
                {ScalarType::BFloat16, dlpack::kBFloat, 16, "bfloat16", nullptr},
                {ScalarType::Byte, dlpack::kUInt, 8, "uint8", nullptr}};
const dlpack::Exchange* exchange;
PyObject *tensor_type, *empty_function;
PyObject *as_contiguous, *as_float32;  // keyword arguments

template <class Test>
const Kind& find_kind(Test test) {
  const Kind* kind = std::find_if(std::begin(kinds), std::end(kinds), test);
  require(kind != std::end(kinds), "the kernels do not take this dtype");
  return *kind;
}

bool is_negated(PyObject* tensor) {
  return truth(owned(PyObject_CallMethodObjArgs(tensor, interned<"is_neg">(), nullptr)).get());
}

Owned sizes_of(const std::vector<int64_t>& shape) {
  Owned sizes = owned(PyTuple_New(shape.size()));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    PyTuple_SetItem(sizes.get(), axis, owned(PyLong_FromLongLong(shape[axis])).release());
  }
  return sizes;
}

// Calls a method that allocates. torch cannot ask our cache to give way, so that is done here.
Owned allocating(PyObject* tensor, PyObject* name, PyObject* keywords) {
  const Owned method = owned(PyObject_GetAttr(tensor, name)), arguments = pack();
  PyObject* result = PyObject_Call(method.get(), arguments.get(), keywords);
  if (!result && PyErr_ExceptionMatches(PyExc_RuntimeError) && cached_bytes()) {
    PyErr_Clear();
    empty_cache();
    result = PyObject_Call(method.get(), arguments.get(), keywords);
  }
  return owned(result);
}

}  // namespace

void set_up_python() {
  const Owned torch = owned(PyImport_ImportModule("torch"));
  const auto find = [&](const char* name) {
    return owned(PyObject_GetAttrString(torch.get(), name)).release();
  };
  for (Kind& kind : kinds) kind.dtype = find(kind.name);
  tensor_type = find("Tensor");
  empty_function = find("empty");
  as_float32 = owned(Py_BuildValue("{sN}", "dtype", find("float32"))).release();
  as_contiguous =
      owned(Py_BuildValue("{sN}", "memory_format", find("contiguous_format"))).release();
  const Owned capsule(PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__"));
  exchange = static_cast<const dlpack::Exchange*>(
      capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  if (!exchange || exchange->major_version != dlpack::kMajorVersion || !exchange->describe) {
    PyErr_SetString(PyExc_ImportError, "torch.Tensor lacks version 1 of DLPack's C interface");
    throw PythonError();
  }
}

PyObject* outcome() {
  try {
    throw;
  } catch (const ValueError& reason) {
    return PyUnicode_FromString(reason.what());
  } catch (const IndexError& reason) {
    return PyUnicode_FromString(reason.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  } catch (const PythonError&) {
  }
  return nullptr;
}

Owned owned(PyObject* object) {
  if (!object) throw PythonError();
  return Owned(object);
}

Owned tuple_of(const std::vector<Owned>& objects) {
  Owned tuple = owned(PyTuple_New(objects.size()));
  for (size_t i = 0; i < objects.size(); ++i) {
    PyTuple_SetItem(tuple.get(), i, Py_NewRef(objects[i].get()));
  }
  return tuple;
}

PyObject* find_field(PyObject* record, PyObject* name, Places& places) {
  PyObject* const value = PyObject_GetAttr(record, name);
  const Owned reference = owned(value);
  require(Py_REFCNT(value) > 1, "expected a record");  // which keeps the value alive
  if (PyTuple_Check(record) && places.size() < kMostPlaces) {
    const Owned names(PyObject_GetAttr(record, interned<"_fields">()));
    const Py_ssize_t index = names ? PySequence_Index(names.get(), name) : -1;
    if (index < 0) PyErr_Clear();
    if (index >= 0) Py_INCREF(places.emplace_back(Py_TYPE(record), index).first);
  }
  return value;
}

std::string_view class_name(PyObject* object) {
  PyObject* name = field<"__name__">(reinterpret_cast<PyObject*>(Py_TYPE(object)));
  const char* text = PyUnicode_AsUTF8AndSize(name, nullptr);
  if (!text) throw PythonError();
  return text;
}

std::vector<PyObject*> items(PyObject* sequence) {
  const bool is_list = PyList_Check(sequence);
  require(is_list || PyTuple_Check(sequence), "expected a tuple or a list");
  std::vector<PyObject*> all(is_list ? PyList_Size(sequence) : PyTuple_Size(sequence));
  for (size_t i = 0; i < all.size(); ++i) {
    all[i] = is_list ? PyList_GetItem(sequence, i) : PyTuple_GetItem(sequence, i);
  }
  return all;
}

int64_t integer(PyObject* object) {
  int overflows = !PyLong_Check(object);
  const int64_t value = overflows ? 0 : PyLong_AsLongLongAndOverflow(object, &overflows);
  require(!overflows, "expected a 64-bit integer");
  return value;
}

double real(PyObject* object) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError();
  return value;
}

bool truth(PyObject* object) {
  const int value = PyObject_IsTrue(object);
  if (value < 0) throw PythonError();
  return value;
}

ScalarType float_type(PyObject* dtype) {
  const ScalarType type = find_kind([&](const Kind& x) { return x.dtype == dtype; }).type;
  return dtype_of(type), type;
}

bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type));
}

View view_of(PyObject* tensor) {
  require(is_tensor(tensor), "expected a tensor");
  dlpack::Tensor t;
  const bool is_dense = exchange->describe(tensor, &t) == 0;
  if (!is_dense) PyErr_Clear();  // which is DLPack's only way to say so
  require(is_dense && t.device_type == dlpack::kCpu, "expected a dense CPU tensor");
  const Kind& kind =
      find_kind([&](const Kind& x) { return x.code == t.type_code && x.bits == t.type_bits; });
  const bool is_float = kind.code == dlpack::kFloat || kind.code == dlpack::kBFloat;
  const bool lies_there = t.data && !(is_float && is_negated(tensor));
  return {lies_there ? static_cast<char*>(t.data) + t.byte_offset : nullptr, kind.type,
          Shape(t.shape, t.axes), Shape(t.strides, t.axes)};
}

Owned cloned(PyObject* tensor) { return allocating(tensor, interned<"clone">(), as_contiguous); }

Owned new_empty(PyObject* like, bool is_packed, const std::vector<int64_t>& shape) {
  // By keyword, the size takes torch half as long to parse.
  const Owned keywords = owned(is_packed ? PyDict_Copy(as_float32) : PyDict_New());
  if (PyDict_SetItem(keywords.get(), interned<"size">(), sizes_of(shape).get()))
    throw PythonError();
  return allocating(like, interned<"new_empty">(), keywords.get());
}

Result::Result(std::vector<int64_t> shape, ScalarType type)
    : shape_(std::move(shape)), type_(type), layout_(shape_, type), buffer_(layout_.bytes) {}

Owned Result::tensor() {
  struct Owner {
    Result result;
    dlpack::Managed managed;
  };
  const Kind& kind = find_kind([&](const Kind& x) { return x.type == type_; });
  if (layout_.bytes == 0) {  // torch resizes an empty sparse gradient to add to it
    const Owned keywords = owned(Py_BuildValue("{sOss}", "dtype", kind.dtype, "device", "cpu"));
    return owned(PyObject_Call(empty_function, pack(sizes_of(shape_)).get(), keywords.get()));
  }
  auto* owner = new Owner{std::move(*this), {}};
  Result& x = owner->result;
  const auto release = [](dlpack::Managed* managed) { delete static_cast<Owner*>(managed->owner); };
  const auto axes = static_cast<int32_t>(x.shape_.size());
  const dlpack::Tensor described{x.data(), dlpack::kCpu,    0,
                                 axes,     kind.code,       kind.bits,
                                 1,        x.shape_.data(), x.layout_.strides.data(),
                                 0};
  owner->managed = {dlpack::kMajorVersion, 0, owner, release, 0, described};
  void* tensor = nullptr;
  if (exchange->adopt(&owner->managed, &tensor) != 0) throw PythonError();
  return owned(static_cast<PyObject*>(tensor));
}

}  // namespace fp
