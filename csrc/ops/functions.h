// The module's functions, whose arguments and results fused_pool/_C.pyi describes. Each takes a
// list of records and reads their fields by name. To decline, it throws ValueError or IndexError
// before it has changed anything.
#pragma once

#include "ops/python.h"

namespace fp::functions {

using Arguments = PyObject* const*;

Owned pool(Arguments);  // pool.cpp
Owned dots(Arguments);
Owned check_bounds(Arguments);
Owned accumulate(Arguments);  // accumulate.cpp
Owned keep(Arguments);        // keep.cpp
Owned step(Arguments);        // step.cpp
Owned advance(Arguments);     // idle.cpp
Owned catch_up(Arguments);
Owned request(Arguments);  // requests.cpp
Owned reply(Arguments);    // replies.cpp
Owned collect(Arguments);
Owned combine(Arguments);  // combine.cpp
Owned spread(Arguments);

}  // namespace fp::functions
