"""The optimizers' rules, with the names and numbers of `fused_pool._backends.rules`."""

import functools

import torch
import triton
import triton.language as tl

from ..._core.bags import TABLE_DTYPES, sum_dtype
from ..._core.parts import Gradient
from ..rules import RULES, Update
from . import launch
from .launch import Variant, divide, kernel, pointer, root, whole, widen


@triton.jit
def _add_to(state: tl.tensor, mask: tl.tensor, keep: tl.tensor, x: tl.tensor) -> tl.tensor:
    new = keep * tl.load(state, mask, 0) + x
    tl.store(state, new, mask)
    return new


@triton.jit
def _rule(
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
    else:  # row-wise Adagrad is SGD too, once each row has its rate
        tl.static_assert(RULE == "Sgd" or RULE == "RowwiseAdagrad")
        w -= n[0] * g
    return w


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _round_at_random(x: tl.tensor, noise: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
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
def _read(at: tl.tuple, column: tl.tensor, mask: tl.tensor, factors: tl.tuple) -> tl.tuple:
    sign, weight_decay = factors
    w = widen(tl.load(at[0] + column, mask, 0))
    g = sign * tl.load(at[1] + column, mask, 0)
    return w, tl.where(weight_decay != 0, g + weight_decay * w, g)


@kernel
def _update(
    table: tl.int64,
    stride: tl.int64,
    dim: tl.int64,
    rows: tl.int64,  # 0 for a dense gradient
    grad: tl.int64,
    count: tl.int64,
    seed: tl.int64,
    state0: tl.int64,
    state1: tl.int64,
    state2: tl.int64,
    sign: tl.float64,
    weight_decay: tl.float64,
    n0: tl.float64,
    n1: tl.float64,
    n2: tl.float64,
    n3: tl.float64,
    n4: tl.float64,
    n5: tl.float64,
    n6: tl.float64,
    RULE: tl.constexpr,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    given, numbers = (n0, n1, n2, n3, n4, n5, n6, sign, weight_decay), ()
    for i in tl.static_range(9):
        numbers += (tl.full((1, 1), given[i], SUM),)
    n, factors, dim = numbers[:7], numbers[7:], whole(dim, LANES)

    entry = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    used = entry < count
    row = tl.where(
        rows != 0, tl.load(pointer(rows, tl.int64, 1) + entry, used & (rows != 0), 0), entry
    )
    weights = pointer(table, STORED, LANES) + row * whole(stride, LANES)
    at = weights, pointer(grad, SUM, LANES) + entry * dim

    if RULE == "RowwiseAdagrad":
        squares, done = tl.zeros((ROWS, WIDTH), SUM), tl.zeros((), tl.int64)
        while done * WIDTH < dim:
            column = done * WIDTH + tl.arange(0, WIDTH)[None, :]
            _, g = _read(at, column, used & (column < dim), factors)
            squares += g * g
            done += 1
        total = tl.load(pointer(state0, SUM, 1) + row, used, 0)
        total += divide(tl.sum(squares, 1, keep_dims=True), dim.to(SUM))
        tl.debug_barrier()  # several threads read each row's state, and one of them writes it
        tl.store(pointer(state0, SUM, 1) + row, total, used)
        n = (divide(n[0], root(total) + n[1]),)

    key = _mix(
        _mix(row.to(tl.uint32) ^ seed.to(tl.uint32)) + (seed.to(tl.int64) >> 32).to(tl.uint32)
    )
    done = tl.zeros((), tl.int64)
    while done * WIDTH < dim:
        column = done * WIDTH + tl.arange(0, WIDTH)[None, :]
        mask, element = used & (column < dim), row * dim + column
        states = (
            pointer(state0, SUM, LANES) + element,
            pointer(state1, SUM, LANES) + element,
            pointer(state2, SUM, LANES) + element,
        )
        w, g = _read(at, column, mask, factors)
        w = _rule(w, g, states, mask, n, RULE)
        if STORED != SUM:
            noise = _mix(key + column.to(tl.uint32) * 0x61C88647) >> 16
            tl.store(weights + column, _round_at_random(w, noise, STORED), mask)
        else:
            tl.store(weights + column, w, mask)
        done += 1


@functools.cache
def _variant(rule: str, dtype: torch.dtype, lanes: int) -> Variant:
    rows = 4 * max(lanes, 2)  # a vector a thread
    return Variant(
        _update, **launch.types(dtype, lanes), RULE=rule, ROWS=rows, WIDTH=32, num_warps=4
    )


VARIANTS = [_variant(rule.__name__, *types) for rule in RULES for types in launch.TYPES]


def can_update(job: Update, device: torch.device) -> bool:
    """Whether the kernel can walk the tensors as they are. It does not look at their values."""
    if isinstance(job.grad, Gradient):
        return False
    parameter, (indices, values) = job.parameter, job.written()
    rows = parameter.shape[:1] if indices is None else indices.shape[1:]
    has_gaps = parameter.dim() == 2 and parameter.stride(0) > parameter.shape[1]
    return (
        parameter.dtype in TABLE_DTYPES
        and parameter.device == values.device == device
        and parameter.dim() > 0
        and parameter.numel() > 0
        and (parameter[0] if has_gaps else parameter).is_contiguous()
        and not parameter.is_neg()
        and values.dtype is sum_dtype(parameter.dtype)
        and values.shape == (*rows, *parameter.shape[1:])
        and all(state is None or state.is_contiguous() for state in job.states)
    )


def update(job: Update) -> None:
    """Launch one update, whose rows are sorted, distinct and inside the parameter."""
    (indices, values), numbers = job.written(), vars(job.rule).values()
    if not (count := len(values)):
        return
    table = job.parameter.detach()
    table = table if table.dim() == 2 else table.view(len(table), -1)
    rows, grad = launch.flat(indices), values.resolve_neg().contiguous().view(count, -1)
    states = zip(job.states, job.rule.STATES, strict=True)
    matrices = [x.view(len(table), -1) for x, kind in states if x is not None and not kind.by_row]
    lanes = launch.lanes(table.dtype, table, grad, *matrices)
    run = _variant(type(job.rule).__name__, table.dtype, lanes)
    run(
        *(table.device, -(-count // run.settings["ROWS"]), 1),
        *(launch.address(table), table.stride(0), table.shape[1]),
        *(launch.address(rows), launch.address(grad), count, job.seed),
        *map(launch.address, (*job.states, None, None, None)[:3]),
        *map(float, (*numbers, *[0] * (9 - len(numbers)))),
    )
