#include "cpu/lines.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fp {
namespace {

constexpr double kNegligible = 0x1p-10;  // the share of a line's slack that a move may be left out for
constexpr double kNothing = 0x1p-64;     // the share of the first term that no sum would notice

// A value of e that is near those of the coming steps, for as long as those matter.
double centre_for(const Drift& drift) {
  const auto [size, correction, eps] = *drift.quotient;
  const double memory = 1 / (1 - drift.scales[0]), decay = drift.scales[1];
  const double bias = 1 - (1 - 1 / (correction * correction)) * std::pow(decay, memory / 2);
  return eps * std::sqrt(bias / std::pow(decay, 2.5 * memory));
}

// Adds this step's u / (r + e) to a line's Chebyshev series, and takes its error from the slack.
void add_move(Line<double>& line, const Quotient& quotient, double tolerance) {
  const double e = quotient.eps / (quotient.correction * std::sqrt(line.scales[1]));
  const double u = quotient.size * line.scales[0] * e / quotient.eps, ratio = line.centre / e;
  if (const double most = std::abs(u) * std::max(ratio, 1.0); most <= kNegligible * line.slack) {
    line.slack -= most;
    return;
  }
  const double root = std::sqrt(ratio), rho = (1 - root) / (1 + root);
  double power = rho;
  line.terms[0] += u * root;
  for (int p = 1; p < kTerms && std::abs(power) > kNothing; ++p, power *= rho) {
    line.terms[p] += 2 * u * root * power;
  }
  const double error = 2 * root * std::abs(power) / (1 - std::abs(rho));
  line.slack += std::abs(u) * (tolerance * std::min(ratio, 1.0) - error);
}

template <class T>
Line<double> aged(const Line<double>& old, const Drift& drift) {
  Line<double> line;
  line.keep = drift.keep * old.keep + drift.push * old.pull;
  line.push = drift.keep * old.push + drift.push * old.scales[0];
  line.pull = drift.pull * old.keep + drift.scales[0] * old.pull;
  line.scales[0] = drift.pull * old.push + drift.scales[0] * old.scales[0];
  for (int s = 1; s < 3; ++s) {  // never 0, so that an infinite square stays so
    line.scales[s] = std::max<double>(drift.scales[s] * old.scales[s], std::numeric_limits<T>::min());
  }
  line.centre = old.centre;
  line.slack = std::abs(drift.keep) * old.slack;
  for (int p = 0; p < kTerms; ++p) line.terms[p] = drift.keep * old.terms[p];
  return line;
}

template <class T>
Line<T> as(const Line<double>& line) {
  Line<T> own{T(line.keep),   T(line.push), T(line.pull), {},
              T(line.centre), T(line.slack), {}};
  std::copy_n(line.scales, 3, own.scales);
  std::copy_n(line.terms, kTerms, own.terms);
  return own;
}

}  // namespace

template <class T>
bool advance_lines(const Line<double>* old, int64_t count, const Drift& drift, Line<double>* lines,
                   Line<T>* rounded) {
  rounded[0] = as<T>(lines[0] = kNoSteps);
  for (int64_t age = 1; age <= count; ++age) {
    Line<double> line = aged<T>(old[age - 1], drift);
    if (drift.quotient) {
      if (age == 1) line.centre = static_cast<T>(centre_for(drift));
      add_move(line, *drift.quotient, std::numeric_limits<T>::epsilon());
      if (!(line.slack >= 0)) return false;  // which NaN is not
    }
    rounded[age] = as<T>(lines[age] = line);
  }
  return true;
}

template bool advance_lines(const Line<double>*, int64_t, const Drift&, Line<double>*, Line<float>*);
template bool advance_lines(const Line<double>*, int64_t, const Drift&, Line<double>*, Line<double>*);

}  // namespace fp
