// Applies a rule to the listed rows of a table.
#pragma once

#include "cpu/hash.h"
#include "cpu/kernels.h"
#include "cpu/simd/rules.h"

namespace fp {
namespace {

template <int L>
struct Lanes {
  static constexpr int kCount = L;
};

// Calls f(column, Lanes<n>) on vectors that cover each column once: an update cannot overlap.
template <int L, class F>
FP_INLINE void for_columns(int64_t dim, F f, int64_t column = 0) {
  for (; column + L <= dim; column += L) f(column, Lanes<L>{});
  if constexpr (L > 1) {
    if (column < dim) for_columns<(L > 4 ? L / 2 : 1)>(dim, f, column);
  }
}

// 16 random bits a lane, which depend on the row's key and the column alone.
template <int L>
FP_INLINE Vec<uint32_t, L> random_bits(uint64_t key, int64_t column) {
  constexpr uint32_t kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  auto x = load_lanes<uint32_t, L>(kCounting) + static_cast<uint32_t>(key + column);
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13 ^ static_cast<uint32_t>(key >> 32)) * 0xc2b2ae35;
  return x >> 16;
}

// Rounds to one of the two nearest values of W, with the odds that keep the mean exact.
template <class W, int L>
FP_INLINE Vec<float, L> round_at_random(Vec<float, L> x, Vec<uint32_t, L> random) {
  using F = Vec<float, L>;
  using U = Vec<uint32_t, L>;
  if constexpr (kSame<W, BFloat>) {
    return x == x ? (F)(((U)x + random) & 0xffff0000) : x;
  } else {
    // Subnormal halves are lifted into the lowest normal range, which has the same spacing.
    const F size = (F)((U)x & 0x7fffffff);
    const F lift = size < 0x1p-14f ? splat<F>(0x1p-14f) : F{};
    const F rounded = (F)(((U)(size + lift) + (random >> 3)) & 0xffffe000) - lift;
    return x == x ? (F)((U)rounded | ((U)x & 0x80000000)) : x;
  }
}

// Touches every cache line of the range, wherever it starts.
FP_INLINE void prefetch_outer(const void* from, int64_t bytes) {
  const auto start = reinterpret_cast<uintptr_t>(from);
  for (int64_t i = 0; i < bytes; i += 64) prefetch_outer_line(start + i);
  if (bytes > 1 && ((start | bytes) & 63)) prefetch_outer_line(start + bytes - 1);
}

template <class Rule>
constexpr bool kIsRowwise = requires { Rule::kRowwise; };

template <class Rule>
constexpr int kNeeded = [] {
  if constexpr (requires { Rule::kNeeded; }) return Rule::kNeeded;
  return Rule::kStates;
}();

// A kDim other than 0 is the width, which lets the compiler unroll the short loops of one row.
template <class W, class Rule, int64_t kDim>
void update_rows(const Update& task) {
  using T = SumOf<W>;
  constexpr int kWide = kLanes<W>;
  const Update u = task;  // a local copy, because the stores below could alias the caller's
  const int64_t dim = kDim ? kDim : u.weight.dim, state_dim = kIsRowwise<Rule> ? 1 : dim;
  const T sign = static_cast<T>(u.sign), decay = static_cast<T>(u.weight_decay);
  [[maybe_unused]] const T share = T{1} / dim;
  T numbers[sizeof(Rule) / sizeof(T)];
  for (unsigned i = 0; i < sizeof(Rule) / sizeof(T); ++i) numbers[i] = static_cast<T>(u.numbers[i]);
  const auto rule = load_raw<Rule>(numbers);

  const auto row_of = [&](int64_t i) { return u.rows ? u.rows[u.first + i] : u.first + i; };
  const auto weights_of = [&](int64_t row) {
    return static_cast<W*>(u.weight.data) + row * u.weight.stride;
  };
  const auto state_of = [&](int s, int64_t row) {
    return static_cast<T*>(u.states[s]) + row * state_dim;
  };
  const auto has = [&](int s) { return s < kNeeded<Rule> || u.states[s]; };
  const auto grad_of = [&](int64_t i) {
    return static_cast<const T*>(u.grad.data) + i * u.grad.stride;
  };
  // The processor follows a long row by itself.
  const auto at_most_512 = [](int64_t bytes) { return bytes < 512 ? bytes : 512; };
  const int64_t weight_bytes = at_most_512(dim * sizeof(W));
  const int64_t state_bytes = at_most_512(state_dim * sizeof(T));
  // Only as far as the second level of cache, which has room for far more misses than the first.
  const auto fetch = [&](int64_t i) __attribute__((always_inline)) {
    if (u.first + i >= u.known) return;
    if (i < u.grad.rows && !u.is_tile) prefetch_outer(grad_of(i), at_most_512(dim * sizeof(T)));
    prefetch_outer(weights_of(row_of(i)), weight_bytes);
    for (int s = 0; s < Rule::kStates; ++s) {
      if (has(s)) prefetch_outer(state_of(s, row_of(i)), kIsRowwise<Rule> ? 1 : state_bytes);
    }
  };
  const int64_t bytes = weight_bytes + Rule::kStates * state_bytes;
  const int ahead = bytes <= 128 ? 72 : bytes <= 400 ? 48 : 24;
  for (int i = 0; i < ahead && !u.is_continued; ++i) fetch(i);

  const auto gradient = [&]<int L>(const T* grad, const W* weights, int64_t at, Lanes<L>)
                            __attribute__((always_inline)) {
                              const auto g = sign * load<L>(grad + at);
                              return decay == 0 ? g : g + decay * load<L>(weights + at);
                            };
  const auto apply = [&]<class R>(int64_t i, const R& row_rule) __attribute__((always_inline)) {
    const int64_t row = row_of(i);
    W* weights = weights_of(row);
    const T* grad = grad_of(i);
    const uint64_t key = kSame<W, T> ? 0 : mix64(u.seed + row * 0x9e3779b97f4a7c15);
    const auto columns = [&]<int L>(int64_t at, Lanes<L> lanes) __attribute__((always_inline)) {
      Vec<T, L> state[R::kStates + 1] = {};
      for (int s = 0; s < R::kStates; ++s) {
        if (has(s)) state[s] = load<L>(state_of(s, row) + at);
      }
      auto w = row_rule(load<L>(weights + at), gradient(grad, weights, at, lanes), state);
      for (int s = 0; s < R::kStates; ++s) {
        if (has(s)) store<L>(state_of(s, row) + at, state[s]);
      }
      if constexpr (!kSame<W, T>) w = round_at_random<W, L>(w, random_bits<L>(key, at));
      store<L>(weights + at, w);
    };
    for_columns<kWide>(dim, columns);
  };

  if constexpr (kIsRowwise<Rule>) {
    // A row's rate ends a long chain of operations, so several rows take a lane each.
    for (int64_t first = 0; first < u.grad.rows; first += kWide) {
      const int64_t count = u.grad.rows - first < kWide ? u.grad.rows - first : kWide;
      Vec<T, kWide> all_squares[kWide];
      T rests[kWide] = {}, states[kWide] = {}, rates[kWide];
      for (int64_t j = count; j < kWide; ++j) all_squares[j] = Vec<T, kWide>{};
      for (int64_t j = 0; j < count; ++j) {
        if (j % 2 == 0) fetch(first + j / 2 + ahead);  // half of them here, and half below
        const int64_t row = row_of(first + j);
        const T* grad = grad_of(first + j);
        Vec<T, kWide> squares{};
        T rest = 0;
        const auto add = [&]<int L>(int64_t at, Lanes<L> lanes) __attribute__((always_inline)) {
          const auto g = gradient(grad, weights_of(row), at, lanes);
          if constexpr (L == kWide) {
            squares += g * g;
          } else {
            rest += sum_lanes<L>(g * g);
          }
        };
        for_columns<kWide>(dim, add);
        all_squares[j] = squares, rests[j] = rest, states[j] = *state_of(0, row);
      }
      auto state = load<kWide>(states);
      const auto mean_squares = (sum_each<kWide>(all_squares) + load<kWide>(rests)) * share;
      store<kWide>(rates, rule.rates(mean_squares, state));
      store<kWide>(states, state);
      for (int64_t j = 0; j < count; ++j) {
        if (j % 2 == 0) fetch(first + (count + 1) / 2 + j / 2 + ahead);
        *state_of(0, row_of(first + j)) = states[j];
        apply(first + j, Sgd<T>{rates[j]});
      }
    }
  } else {
    for (int64_t i = 0; i < u.grad.rows; ++i) {
      fetch(i + ahead);
      apply(i, rule);
    }
  }
}

template <class W, class Rule>
void update_any_width(const Update& u) {
  if constexpr (kSame<W, float>) {
    if (u.weight.dim == 16) return update_rows<W, Rule, 16>(u);
    if (u.weight.dim == 32) return update_rows<W, Rule, 32>(u);
    if (u.weight.dim == 64) return update_rows<W, Rule, 64>(u);
  }
  update_rows<W, Rule, 0>(u);
}

template <template <class> class Rule>
constexpr UpdateRule entry(const char* name) {
  using R = Rule<float>;
  return {
      name, sizeof(R) / sizeof(float), R::kStates, kNeeded<R>, kIsRowwise<R>, [](const Update& u) {
        with_type(u.weight.dtype, [&]<class W>(W) { update_any_width<W, Rule<SumOf<W>>>(u); });
      }};
}

constexpr UpdateRule kRules[] = {
    entry<Sgd>("Sgd"),
    entry<Momentum>("Momentum"),
    entry<Adagrad>("Adagrad"),
    entry<RowwiseAdagrad>("RowwiseAdagrad"),
    entry<Adam>("Adam"),
    entry<AmsGrad>("AmsGrad"),
    entry<RmsProp>("RmsProp"),
    entry<Ftrl>("Ftrl"),
    {},
};

}  // namespace
}  // namespace fp
