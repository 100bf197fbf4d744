// Finds the rows that are behind among those that a caller wants, and brings them up to date.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace fp {

// Some unchecked ids or, without `data`, the rows from `first` on.
struct Wanted {
  const void* data = nullptr;
  bool is_64 = false;
  int64_t first = 0;
  int64_t count = 0;
};

// Ids may repeat, and those outside the table are passed over. No other call may have the table.
// If it throws, each row is either up to date or as it was.
void catch_up_rows(const Lag& lag, const std::vector<Wanted>& wanted);

// Readies some distinct, checked rows for the next step, which the caller must then take for them.
// Few are behind, since their lookups have caught them up.
void stamp_for_step(const Lag& lag, const int64_t* rows, int64_t count);

}  // namespace fp
