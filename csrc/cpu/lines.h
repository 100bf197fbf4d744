// The lines that take an idle row through all the steps that it has missed. docs/idle-rows.md
// derives them. They are worked out here for every device, in double precision.
#pragma once

#include <optional>

#include "cpu/kernels.h"

namespace fp {

// These two are described in fused_pool/_backends/rules.py.
struct Quotient {
  double size, correction, eps;
};
struct Drift {
  double scales[3] = {1, 1, 1};
  double keep = 1, push = 0, pull = 0;
  std::optional<Quotient> quotient;
};

constexpr Line<double> kNoSteps = {1, 0, 0, {1, 1, 1}, 0, 0, {}};

// From the lines of `count` ages, writes those of one age more, one step later, and the same in the
// table's type T. Returns false if a series' error could then exceed T's epsilon of its sum.
template <class T>
bool advance_lines(const Line<double>* old, int64_t count, const Drift& drift, Line<double>* lines,
                   Line<T>* rounded);

}  // namespace fp
