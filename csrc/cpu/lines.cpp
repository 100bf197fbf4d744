#include "cpu/lines.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fp {
namespace {

constexpr double kNegligible =
    0x1p-10;                          // the share of a line's slack that a move may be left out for
constexpr double kNothing = 0x1p-64;  // the share of the first term that no sum would notice

// A value of e that is near those of the coming steps, for as long as those matter. It is never so
// far from this step's that its series alone would miss the bound.
double centre_for(const Drift& drift, double tolerance) {
  const auto [size, correction, eps] = *drift.quotient;
  const double memory = 1 / (1 - drift.scales[0]), decay = drift.scales[1];
  const double bias = 1 - (1 - 1 / (correction * correction)) * std::pow(decay, memory / 2);
  const double rho = std::pow(tolerance / 16, 1.0 / kTerms), most = (1 + rho) / (1 - rho);
  return eps * std::min(std::sqrt(bias / std::pow(decay, 2.5 * memory)),
                        most * most / (correction * std::sqrt(decay)));
}

// Adds this step's u / (r + e) to a line's Chebyshev series, and takes its error from the slack.
void add_move(Sums& sums, const Quotient& quotient, double tolerance) {
  auto& [line, slack] = sums;
  const double e = quotient.eps / (quotient.correction * std::sqrt(line.scales[1]));
  const double u = quotient.size * line.scales[0] * e / quotient.eps, ratio = line.centre / e;
  if (const double most = std::abs(u) * std::max(ratio, 1.0); most <= kNegligible * slack) {
    slack -= most;
    return;
  }
  const double root = std::sqrt(ratio), rho = (1 - root) / (1 + root);
  double power = rho;
  line.terms[0] += u * root;
  for (int p = 1; p < kTerms && std::abs(power) > kNothing; ++p, power *= rho) {
    line.terms[p] += 2 * u * root * power;
  }
  const double error = 2 * root * std::abs(power) / (1 - std::abs(rho));
  slack += std::abs(u) * (tolerance * std::min(ratio, 1.0) - error);
}

template <class T>
Line<double> aged(const Line<double>& old, const Drift& drift) {
  Line<double> line;
  line.keep = drift.keep * old.keep + drift.push * old.pull;
  line.push = drift.keep * old.push + drift.push * old.scales[0];
  line.pull = drift.pull * old.keep + drift.scales[0] * old.pull;
  line.scales[0] = drift.pull * old.push + drift.scales[0] * old.scales[0];
  for (int s = 1; s < 3; ++s) {  // never 0, so that an infinite square stays so
    line.scales[s] =
        std::max<double>(drift.scales[s] * old.scales[s], std::numeric_limits<T>::min());
  }
  line.centre = old.centre;
  line.loss = 1 - line.scales[drift.quotient ? 0 : 2];
  for (int p = 0; p < kTerms; ++p) line.terms[p] = drift.keep * old.terms[p];
  return line;
}

template <class T>
Line<T> as(const Line<double>& line) {
  Line<T> own{T(line.keep), T(line.push), T(line.pull), {}, T(line.loss), T(line.centre), {}};
  std::copy_n(line.scales, 3, own.scales);
  std::copy_n(line.terms, kTerms, own.terms);
  return own;
}

}  // namespace

template <class T>
bool advance_lines(const Sums* old, int64_t count, const Drift& drift, Sums* sums, Line<T>* lines) {
  constexpr double tolerance = std::numeric_limits<T>::epsilon();
  lines[0] = as<T>((sums[0] = kNoSteps).line);
  for (int64_t age = 1; age <= count; ++age) {
    Sums own{aged<T>(old[age - 1].line, drift), std::abs(drift.keep) * old[age - 1].slack};
    if (drift.quotient) {
      if (age == 1) own.line.centre = static_cast<T>(centre_for(drift, tolerance));
      add_move(own, *drift.quotient, tolerance);
      if (!(own.slack >= 0)) return false;  // which NaN is not
    }
    lines[age] = as<T>((sums[age] = own).line);
  }
  return true;
}

template bool advance_lines(const Sums*, int64_t, const Drift&, Sums*, Line<float>*);
template bool advance_lines(const Sums*, int64_t, const Drift&, Sums*, Line<double>*);

}  // namespace fp
