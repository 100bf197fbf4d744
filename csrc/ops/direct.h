#pragma once

#include <Python.h>

namespace fp {

// Returns false with a Python error set.
bool set_up_direct_calls();

// pool(table, weights, ids, offsets, lengths, open_end, padding, mode) returns the result, or None
// for bad input and for anything but plain CPU tensors that can be read where they lie. A packed
// table adds its bits, and a float32 tensor as wide as its result.
PyObject* direct_pool(PyObject* module, PyObject* const* args, Py_ssize_t count);

// update(updates) applies a tuple of fused_pool._rules.Update and returns True, or changes nothing
// and returns None. It declines rows that are not sorted, distinct and inside their table.
PyObject* direct_update(PyObject* module, PyObject* updates);

}  // namespace fp
