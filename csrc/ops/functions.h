// The module's functions, whose arguments and results fused_pool/_C.pyi describes. Each takes a
// list of records and reads their fields by name. To decline, it throws ValueError or IndexError
// before it has changed anything.
#pragma once

#include "ops/python.h"

namespace fp::functions {

using Arguments = PyObject* const*;

Owned pool(Arguments);  // pool.cpp
Owned dots(Arguments);
Owned scores(Arguments);
Owned check_bounds(Arguments);
Owned accumulate(Arguments);  // accumulate.cpp
Owned keep(Arguments);        // keep.cpp
Owned step(Arguments);        // step.cpp
Owned advance(Arguments);     // idle.cpp
Owned catch_up(Arguments);
Owned request(Arguments);  // requests.cpp
Owned reply(Arguments);    // replies.cpp
Owned combine(Arguments);  // combine.cpp
Owned spread(Arguments);
Owned map_build(Arguments);  // id_map.cpp
Owned map_counts(Arguments);
Owned map_is_current(Arguments);
Owned map_find(Arguments);
Owned map_plan(Arguments);
Owned map_claim(Arguments);
Owned map_apply(Arguments);
Owned map_older_than(Arguments);
Owned map_births(Arguments);
Owned map_departures(Arguments);
Owned ids_checksum(Arguments);
Owned add_candidates(Arguments);
Owned draw_rows(Arguments);

}  // namespace fp::functions
