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

// A line in full, and by how much its series' error is still below the bound.
struct Sums {
  Line<double> line;
  double slack;
};
constexpr int64_t kSumsWidth = sizeof(Sums) / sizeof(double);
constexpr Sums kNoSteps = {{1, 0, 0, {1, 1, 1}, 0, 0, {}}, 0};

// From the sums of `count` ages, writes those of one age more, one step later, and their lines in
// the table's type T. Returns false if a series' error could then exceed T's epsilon of its value.
template <class T>
bool advance_lines(const Sums* old, int64_t count, const Drift& drift, Sums* sums, Line<T>* lines);

}  // namespace fp
