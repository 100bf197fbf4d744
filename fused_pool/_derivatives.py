"""The derivatives of the operators in `_ops`, each written with the others."""

from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._backends.tensor_ops import widest_float
from ._bags import HALF_DTYPES, Bags, Options, sum_dtype

_PLAIN_SUM = Options("sum", False, False, None)


def gradient_dtype(table: Tensor) -> torch.dtype:
    dtype = table.dtype
    if dtype in HALF_DTYPES and table.is_leaf and table.grad_dtype is torch.float32:
        return torch.float32
    return dtype


def _pool(table: Tensor, weights: Tensor | None, bags: Bags, options: Options) -> Tensor:
    return _ops.pool(table, weights, *bags, *options)[0]


def _dots(grad: Tensor, table: Tensor, bags: Bags, options: Options) -> Tensor:
    return _ops.dots(grad.to(sum_dtype(table.dtype)), table, *bags, *options)


def _winning_elements(table: Tensor, winners: Tensor, bags: Bags) -> Tensor:
    """Max is linear once its winners are fixed; this is that linear map."""
    if bags.ids.numel() == 0:
        return table.new_zeros(winners.shape)
    rows = bags.ids.reshape(-1)[winners.clamp(min=0)].long().masked_fill(winners < 0, 0)
    return table.gather(0, rows).masked_fill(winners < 0, 0)


def _total(*terms: Tensor | None) -> Tensor:
    first, *rest = (term for term in terms if term is not None)
    return sum(rest, first)


def scaled_weights(weights: Tensor, rows: int, bags: Bags, mode: str) -> Tensor:
    """Weights whose plain sum is the mean or sqrtn, as a differentiable function of ``weights``.

    Pooling a column of ones sums the weights of each bag, and `dots` with it spreads a number a
    bag back over the ids. So this works for every form and device.
    """
    wide = weights.to(widest_float(weights.device))
    one = wide.new_ones((1, 1))
    ones = one.expand(rows, 1)
    # Ignored positions may hold NaN, which a zero gradient would not cancel.
    wide = wide.masked_fill(_dots(one.expand(bags.size(), 1), ones, bags, _PLAIN_SUM) == 0, 0)
    mass = _pool(ones, wide if mode == "mean" else wide * wide, bags, _PLAIN_SUM)
    safe = mass.masked_fill(mass == 0, 1)
    scale = (safe.reciprocal() if mode == "mean" else safe.rsqrt()).masked_fill(mass == 0, 0)
    return (wide * _dots(scale, ones, bags, _PLAIN_SUM)).to(weights.dtype)


# Each rule below takes the operator's two linear inputs `a` and `b`, and `ctx` with the rest of
# its call. `b` is only differentiated in mode "sum"; `scaled_weights` brings the others to that.


def pool_vjp(
    ctx: Any, grad: Tensor, table: Tensor, weights: Tensor | None, winners: Any, bags: Bags
) -> tuple[Tensor | None, Tensor | None]:
    of_table = of_weights = None
    if ctx.needs_input_grad[0]:
        of_table = _ops.accumulate(grad, weights, winners, ctx.rows, ctx.dtype, *bags, *ctx.options)
    if ctx.needs_input_grad[1]:
        of_weights = _dots(grad, table, bags, ctx.options)
    return of_table, of_weights


def pool_jvp(
    ctx: Any, d_table: Any, d_weights: Any, table: Tensor, weights: Any, winners: Any, bags: Bags
) -> Tensor:
    if winners is not None:
        return _winning_elements(d_table, winners, bags)
    return _total(
        None if d_table is None else _pool(d_table, weights, bags, ctx.options),
        None if d_weights is None else _pool(table, d_weights, bags, ctx.options),
    )


def accumulate_vjp(
    ctx: Any, upstream: Tensor, grad: Tensor, weights: Tensor | None, winners: Any, bags: Bags
) -> tuple[Tensor | None, Tensor | None]:
    if upstream.is_sparse:
        upstream = upstream.to_dense()
    options = ctx.options._replace(sparse=False, by_frequency=False)
    if ctx.options.by_frequency:
        ones = torch.ones((bags.size(), 1), device=upstream.device)
        counts = _ops.accumulate(ones, None, None, ctx.rows, ones.dtype, *bags, *_PLAIN_SUM)
        upstream = upstream / counts.clamp(min=1)
    of_grad = of_weights = None
    if ctx.needs_input_grad[0] and winners is not None:
        of_grad = _winning_elements(upstream, winners, bags)
    elif ctx.needs_input_grad[0]:
        of_grad = _pool(upstream, weights, bags, options)
    if ctx.needs_input_grad[1]:
        of_weights = _dots(grad, upstream, bags, options)
    return of_grad, of_weights


def accumulate_jvp(
    ctx: Any, d_grad: Any, d_weights: Any, grad: Tensor, weights: Any, winners: Any, bags: Bags
) -> Tensor:
    rest = (winners, ctx.rows, ctx.dtype, *bags, *ctx.options)
    return _total(
        None if d_grad is None else _ops.accumulate(d_grad, weights, *rest),
        None if d_weights is None else _ops.accumulate(grad, d_weights, *rest),
    )


def dots_vjp(
    ctx: Any, upstream: Tensor, grad: Tensor, table: Tensor, winners: None, bags: Bags
) -> tuple[Tensor | None, Tensor | None]:
    of_grad = of_table = None
    if ctx.needs_input_grad[0]:
        of_grad = _pool(table, upstream, bags, ctx.options)
    if ctx.needs_input_grad[1]:
        of_table = _ops.accumulate(grad, upstream, None, ctx.rows, ctx.dtype, *bags, *ctx.options)
    return of_grad, of_table


def dots_jvp(
    ctx: Any, d_grad: Any, d_table: Any, grad: Tensor, table: Tensor, winners: None, bags: Bags
) -> Tensor:
    return _total(
        None if d_grad is None else _dots(d_grad, table, bags, ctx.options),
        None if d_table is None else _dots(grad, d_table, bags, ctx.options),
    )
