"""The optimizers' rules, with the names and numbers of `fused_pool._backends.rules`."""

import triton
import triton.language as tl

from .launch import divide, root


@triton.jit
def _add_to(state: tl.tensor, mask: tl.tensor, keep: tl.tensor, x: tl.tensor) -> tl.tensor:
    new = keep * tl.load(state, mask, 0) + x
    tl.store(state, new, mask)
    return new


@triton.jit
def apply_rule(
    w: tl.tensor, g: tl.tensor, states: tl.tuple, mask: tl.tensor, n: tl.tuple, RULE: tl.constexpr
) -> tl.tensor:
    if RULE == "Momentum":
        lr, momentum, gain, nesterov = n[:4]
        velocity = _add_to(states[0], mask, momentum, gain * g)
        w -= lr * tl.where(nesterov != 0, g + momentum * velocity, velocity)
    elif RULE == "Adagrad":
        lr, eps = n[:2]
        w -= divide(lr * g, root(_add_to(states[0], mask, 1, g * g)) + eps)
    elif RULE == "RmsProp":
        lr, alpha, gain, eps, momentum, centered = n[:6]
        square = _add_to(states[0], mask, alpha, gain * g * g)
        mean = _add_to(states[2], mask & (centered != 0), alpha, gain * g)
        spread = root(tl.where(centered != 0, square - mean * mean, square))
        w -= lr * _add_to(states[1], mask & (momentum != 0), momentum, divide(g, spread + eps))
    elif RULE == "Adam" or RULE == "AmsGrad":
        step_size, gain1, beta2, gain2, correction, eps, keep = n
        mean = tl.load(states[0], mask, 0)
        mean += gain1 * (g - mean)
        tl.store(states[0], mean, mask)
        square = _add_to(states[1], mask, beta2, gain2 * g * g)
        if RULE == "AmsGrad":
            most = tl.load(states[2], mask, 0)
            square = tl.where(most > square, most, square)
            tl.store(states[2], square, mask)
        w = keep * w - divide(step_size * mean, root(square) * correction + eps)
    elif RULE == "Ftrl":
        inverse_lr, l1, l2, beta = n[:4]
        old = tl.load(states[1], mask, 0)
        tl.store(states[1], old + g * g, mask)
        new_root = root(old + g * g)
        growth = tl.where(new_root == 0, 0, divide(g * g, new_root + root(old)))
        z = _add_to(states[0], mask, 1, g - growth * inverse_lr * w)
        divisor = (beta + new_root) * inverse_lr + l2
        shrunk = divide(tl.where(z > 0, l1, -l1) - z, divisor)
        w = tl.where((tl.abs(z) <= l1) | (divisor == 0), 0, shrunk)
    else:  # row-wise Adagrad, which needs its neighbours' numbers, is in `update`
        tl.static_assert(RULE == "Sgd")
        w -= n[0] * g
    return w


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def round_at_random(x: tl.tensor, noise: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Stochastic rounding to a half type. ``noise`` has 16 random bits."""
    bits = x.to(tl.uint32, bitcast=True)
    if tl.uint16 == STORED:
        result = tl.where(x == x, (bits + noise) >> 16, 0x7FC0).to(tl.uint16)
    else:
        size = tl.abs(x)
        near = size.to(tl.float16)
        near_bits = near.to(tl.uint16, bitcast=True).to(tl.uint32)
        down = near_bits - (near.to(tl.float32) > size).to(tl.uint32)
        low = down.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        high = (down + 1).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        goes_up = (noise.to(tl.float32) + 0.5) * (high - low) < (size - low) * 65536
        chosen = tl.where(near_bits < 0x7C00, down + goes_up.to(tl.uint32), near_bits)
        result = (chosen | (bits >> 31 << 15)).to(tl.uint16).to(tl.float16, bitcast=True)
    return result


@triton.jit
def at_step(
    n: tl.tuple, lr: tl.tensor, t: tl.tensor, lr_decay: tl.tensor, RULE: tl.constexpr
) -> tl.tuple:
    """A rule's seven numbers at step ``t``, counted from 1, from those for a rate of 1."""
    if RULE == "Adam" or RULE == "AmsGrad":
        _, gain1, beta2, gain2, _correction, eps, keep = n
        step_size = lr / (1 - tl.exp(t * tl.log(1 - gain1)))
        correction = 1 / tl.sqrt(1 - tl.exp(t * tl.log(beta2)))
        result = step_size, gain1, beta2, gain2, correction, eps, 1 - lr * (1 - keep)
    elif RULE == "Momentum":  # the gradient that starts a buffer is not dampened
        result = (lr, n[1], tl.where(t == 1, 1, n[2])) + n[3:]
    elif RULE == "Ftrl":
        result = (1 / lr,) + n[1:]
    else:
        result = (lr / (1 + (t - 1) * lr_decay),) + n[1:]
    return result
