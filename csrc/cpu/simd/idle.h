// Takes all the steps that some idle rows have missed, at once. docs/idle-rows.md has the formula.
#pragma once

#include "cpu/simd/update.h"

namespace fp {
namespace {

// The sum of u / (root + e) over the missed steps, by Clenshaw's recurrence.
template <class T, class V>
FP_INLINE V sum_series(const Line<T>& line, V root) {
  const V inverse = 1 / (root + line.centre), q = 1 - 2 * line.centre * inverse, twice = q + q;
  V near = splat<V>(line.terms[kTerms - 1]), far{};
  FP_UNROLL for (int p = kTerms - 2; p > 0; --p) {
    const V next = twice * near + (line.terms[p] - far);
    far = near, near = next;
  }
  return (q * near + (line.terms[0] - far)) * inverse;
}

// A mean loses a share of itself, as in torch: a rounded scale near 1 would always err one way.
template <int kState, bool kIsMean, class T, class V>
FP_INLINE V scaled(const Line<T>& line, V x) {
  if (kIsMean && line.loss < T{0.5}) return x - line.loss * x;
  return line.scales[kState] * x;
}

template <class T, bool kIsSeries>
void catch_up_runs(const Lag& task, const Run* runs, int64_t count) {
  constexpr int kAhead = 24;
  T* const weights = static_cast<T*>(task.weight.data);
  T* const states[] = {static_cast<T*>(task.states[0]), static_cast<T*>(task.states[1]),
                       static_cast<T*>(task.states[2])};
  const auto* const lines = static_cast<const Line<T>*>(task.lines);
  const auto fetch = [&](const Run& run) __attribute__((always_inline)) {
    const int64_t bytes = run.count * sizeof(T) < 512 ? run.count * sizeof(T) : 512;
    prefetch_outer(weights + run.first, bytes);
    for (T* state : states) {
      if (state) prefetch_outer(state + run.first, bytes);
    }
  };
  for (int64_t i = 0; i < kAhead && i < count; ++i) fetch(runs[i]);
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count) fetch(runs[i + kAhead]);
    const Line<T>& line = lines[runs[i].age];
    const auto columns = [&]<int L>(int64_t at, Lanes<L>) __attribute__((always_inline)) {
      const auto w = load<L>(weights + at);
      const auto m = kIsSeries || states[0] ? load<L>(states[0] + at) : Vec<T, L>{};
      auto moved = line.keep * w, shrunk = scaled<0, kIsSeries>(line, m);
      if constexpr (kIsSeries) {
        moved -= m * sum_series(line, square_root(load<L>(states[1] + at)));
      } else {
        // Two small changes are added up first, as in torch. Rounding each into w would err more.
        const bool is_slight = line.keep > T{0.5} && line.keep < 1;
        moved = is_slight ? w + ((line.keep - 1) * w + line.push * m) : moved + line.push * m;
        if (line.pull != 0) shrunk += line.pull * w;  // an infinite weight must not spread
      }
      store<L>(weights + at, moved);
      if (states[0]) store<L>(states[0] + at, shrunk);
      if (states[1]) store<L>(states[1] + at, scaled<1, false>(line, load<L>(states[1] + at)));
      if (states[2]) store<L>(states[2] + at, scaled<2, !kIsSeries>(line, load<L>(states[2] + at)));
    };
    for_columns<kLanes<T>>(runs[i].first + runs[i].count, columns, runs[i].first);
  }
}

template <class T>
void catch_up_as(const Lag& lag, const Run* runs, int64_t count) {
  (lag.is_series ? catch_up_runs<T, true> : catch_up_runs<T, false>)(lag, runs, count);
}

void catch_up(const Lag& lag, const Run* runs, int64_t count) {
  const bool is_double = lag.weight.dtype == Dtype::kFloat64;
  (is_double ? catch_up_as<double> : catch_up_as<float>)(lag, runs, count);
}

}  // namespace
}  // namespace fp
