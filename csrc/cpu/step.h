// An optimizer's step on many parameters, in one parallel region.
#pragma once

#include <string_view>

#include "cpu/accumulate.h"

namespace fp {

const UpdateRule& find_rule(std::string_view name);

struct Step {
  const UpdateRule* rule = nullptr;
  Update update;  // its `grad` and checked `rows` are the whole gradient, unless it is deferred
  std::optional<Transpose> deferred;
  bool sweeps = false;       // the rows that a deferred gradient does not list take a zero one
  bool flushes = false;      // denormal numbers may count as zero
  uint8_t* marks = nullptr;  // if set, each row that a gradient lists gets a 1 once it is written
  std::optional<Lag> lag;    // the rows may be behind, and those that are not listed stay so
};

// No two may share memory. `unread` are those of their parts that have yet to be read. If it
// throws, nothing has been written.
void take_steps(std::vector<Step>& steps, const std::vector<Entries*>& unread);

}  // namespace fp
