// Python's objects, as the module's functions read and make them. Tensors come and go through
// DLPack's C interface, which is a stable ABI.
#pragma once

#include <Python.h>

#include <memory>
#include <string_view>

#include "cpu/memory.h"
#include "ops/tensors.h"

// From Python 3.12's headers on, these add no reference, which an older Python then misses.
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED

namespace fp {

// Thrown when Python has set an exception, which the caller then gets.
struct PythonError {};

void set_up_python();

// For a catch block. Returns a ValueError's or an IndexError's message, which is how a call is
// declined, or null with any other exception set as Python's.
PyObject* outcome();

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// Takes over a new reference, and throws for null.
Owned owned(PyObject* object);
inline Owned shared(PyObject* object) { return Owned(Py_NewRef(object)); }
Owned tuple_of(const std::vector<Owned>& objects);
template <class... Objects>
Owned pack(const Objects&... objects) {
  return owned(PyTuple_Pack(sizeof...(objects), objects.get()...));
}

// A string literal as a template's argument.
template <size_t N>
struct Name {
  constexpr Name(const char (&from)[N]) { std::copy_n(from, N, text); }
  char text[N];
};

template <Name kName>
PyObject* interned() {
  static PyObject* const name = owned(PyUnicode_InternFromString(kName.text)).release();
  return name;
}

// Where a field lies in each kind of named tuple that has been seen to have it.
using Places = std::vector<std::pair<PyTypeObject*, Py_ssize_t>>;
PyObject* find_field(PyObject* record, PyObject* name, Places& places);

// An attribute that the record holds, and so keeps alive. A small call would notice Python's
// search.
template <Name kName>
PyObject* field(PyObject* record) {
  static Places places;
  for (const auto& [type, index] : places) {
    if (Py_TYPE(record) == type && index < Py_SIZE(record)) return PyTuple_GetItem(record, index);
  }
  return find_field(record, interned<kName>(), places);
}

std::string_view class_name(PyObject* object);
std::vector<PyObject*> items(PyObject* tuple_or_list);
int64_t integer(PyObject* object);
double real(PyObject* object);
bool truth(PyObject* object);
ScalarType float_type(PyObject* dtype);

bool is_tensor(PyObject* object);
// Any dense CPU tensor. Its `data` is null if its values do not simply lie there, as those of a
// negated view do not.
View view_of(PyObject* tensor);
// A contiguous copy, made by torch.
Owned cloned(PyObject* tensor);
// An ordinary tensor. It is of `like`'s dtype, or of float32 if that holds packed rows.
Owned new_empty(PyObject* like, bool is_packed, const std::vector<int64_t>& shape);

// A result in memory from the buffer cache. It is made and written without the GIL.
class Result {
 public:
  Result(std::vector<int64_t> shape, ScalarType type);

  template <class T = void>
  T* data() const {
    return static_cast<T*>(buffer_.data());
  }
  Matrix matrix() const { return {data(), dtype_of(type_), shape_[0], shape_[1], shape_[1]}; }
  // The tensor takes over the memory. Its storage cannot be resized.
  Owned tensor();

 private:
  std::vector<int64_t> shape_;
  ScalarType type_;
  Contiguous layout_;
  Buffer buffer_;
};

}  // namespace fp
