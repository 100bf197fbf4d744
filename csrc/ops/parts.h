// The parts of a deferred gradient, as Python holds them.
#pragma once

#include <deque>

#include "ops/python.h"

namespace fp {

// The result points into `parts` and into `made`, which takes the entries of written rows.
Transpose read_parts(PyObject* parts, int64_t table_rows, std::deque<Entries>& made);

}  // namespace fp
