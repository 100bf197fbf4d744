// The optimizers' rules, each on one vector of one row. fused_pool/_backends/rules.py has the same
// rules in tensor operations, with the same names and the numbers in the same order.
#pragma once

#include "cpu/simd/vec.h"

namespace fp {
namespace {

// A rule's members are its numbers. It returns the new weights, and updates kStates vectors.

template <class T>
struct Sgd {
  static constexpr int kStates = 0;
  T lr;

  template <class V>
  FP_INLINE V operator()(V w, V g, V*) const {
    return w - lr * g;
  }
};

template <class T>
struct Momentum {
  static constexpr int kStates = 1;
  T lr, momentum, gain, nesterov;

  template <class V>
  FP_INLINE V operator()(V w, V g, V* state) const {
    const V velocity = state[0] = momentum * state[0] + gain * g;
    return w - lr * (nesterov != 0 ? g + momentum * velocity : velocity);
  }
};

template <class T>
struct Adagrad {
  static constexpr int kStates = 1;
  T lr, eps;

  template <class V>
  FP_INLINE V operator()(V w, V g, V* state) const {
    state[0] += g * g;
    return w - lr * g / (square_root(state[0]) + eps);
  }
};

// Its state is one number a row, from which it makes that row's rate for Sgd. A lane is a row.
template <class T>
struct RowwiseAdagrad {
  static constexpr int kStates = 1;
  static constexpr bool kRowwise = true;
  T lr, eps;

  template <class V>
  FP_INLINE V rates(V mean_squares, V& state) const {
    return lr / (square_root(state += mean_squares) + eps);
  }
};

template <class T, bool kAmsGrad>
struct AdamFamily {
  static constexpr int kStates = kAmsGrad ? 3 : 2;
  T step_size, gain1, beta2, gain2, correction, eps, keep;

  template <class V>
  FP_INLINE V operator()(V w, V g, V* state) const {
    state[0] += gain1 * (g - state[0]);
    V square = state[1] = beta2 * state[1] + gain2 * g * g;
    if constexpr (kAmsGrad) square = state[2] = state[2] > square ? state[2] : square;
    return keep * w - step_size * state[0] / (square_root(square) * correction + eps);
  }
};
template <class T>
using Adam = AdamFamily<T, false>;
template <class T>
using AmsGrad = AdamFamily<T, true>;

template <class T>
struct RmsProp {
  static constexpr int kStates = 3, kNeeded = 1;
  T lr, alpha, gain, eps, momentum, centered;

  template <class V>
  FP_INLINE V operator()(V w, V g, V* state) const {
    V square = state[0] = alpha * state[0] + gain * g * g;
    const V mean = state[2] += gain * (g - state[2]);
    if (centered != 0) square -= mean * mean;
    return w - lr * (state[1] = momentum * state[1] + g / (square_root(square) + eps));
  }
};

template <class T>
struct Ftrl {
  static constexpr int kStates = 2;
  T inverse_lr, l1, l2, beta;

  template <class V>
  FP_INLINE V operator()(V w, V g, V* state) const {
    const V old_root = square_root(state[1]);
    const V root = square_root(state[1] += g * g);
    // The difference of the roots, in a form that does not cancel.
    const V growth = root == 0 ? V{} : g * g / (root + old_root);
    const V z = state[0] += g - growth * inverse_lr * w;
    const V divisor = (beta + root) * inverse_lr + l2;
    const V shrunk = z > 0 ? l1 - z : -l1 - z;
    return (((z <= l1) & (z >= -l1)) | (divisor == 0)) ? V{} : shrunk / divisor;
  }
};

}  // namespace
}  // namespace fp
