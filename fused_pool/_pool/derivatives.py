"""The vector-Jacobian products of the operators in `library`, each written with the others."""

from typing import Any

import torch
from torch import Tensor

from .._backends.base import widest_float
from .._core.bags import Bags, Options, sum_dtype
from .._core.modes import SUM, UNPOOLED, Denominator
from . import library
from .library import accumulate

_PLAIN_SUM = Options(SUM)


def _pool(table: Tensor, weights: Tensor | None, bags: Bags, options: Options) -> Tensor:
    return library.pool(table, weights, bags, options)[0]


def _dots(grad: Tensor, table: Tensor, bags: Bags, options: Options) -> Tensor:
    return library.dots(grad.to(sum_dtype(table.dtype)), table, bags, options)


def at_argmax(table: Tensor, argmax: Tensor, bags: Bags) -> Tensor:
    """The elements that max chose. With its argmax fixed, max is this linear map."""
    if bags.ids.numel() == 0:
        return table.new_zeros(argmax.shape)
    rows = bags.ids.reshape(-1)[argmax.clamp(min=0)].long().masked_fill(argmax < 0, 0)
    return table.gather(0, rows).masked_fill(argmax < 0, 0)


def scaled_weights(weights: Tensor, rows: int, bags: Bags, denominator: Denominator) -> Tensor:
    """Weights whose plain sum includes the denominator, differentiable in ``weights``.

    Pooling a column of ones sums the weights of each bag, and `dots` with it spreads a number a
    bag back over the ids. So this works for every form and device.
    """
    wide = weights.to(widest_float(weights.device))
    one = wide.new_ones((1, 1))
    ones = one.expand(rows, 1)
    # Ignored positions may hold NaN, which a zero gradient would not cancel.
    wide = wide.masked_fill(_dots(one.expand(bags.size(), 1), ones, bags, _PLAIN_SUM) == 0, 0)
    totals = _pool(ones, denominator.term(wide), bags, _PLAIN_SUM)
    scale = denominator.inverse_root(totals.masked_fill(totals == 0, 1)).masked_fill(totals == 0, 0)
    return (wide * _dots(scale, ones, bags, _PLAIN_SUM)).to(weights.dtype)


# Each rule below takes the operator's two linear inputs `a` and `b`, and `ctx` with the rest of
# its call. `b` is only differentiated in mode "sum"; `scaled_weights` brings the others to that.


def pool_vjp(
    ctx: Any, grad: Tensor, table: Tensor, weights: Tensor | None, argmax: Any, bags: Bags
) -> tuple[Tensor | None, Tensor | None]:
    of_table = of_weights = None
    if ctx.needs_input_grad[0]:
        of_table = accumulate(grad, weights, argmax, ctx.rows, ctx.dtype, bags, ctx.options)
    if ctx.needs_input_grad[1]:
        of_weights = _dots(grad, table, bags, ctx.options)
    return of_table, of_weights


def accumulate_vjp(
    ctx: Any, upstream: Tensor, grad: Tensor, weights: Tensor | None, argmax: Any, bags: Bags
) -> tuple[Tensor | None, Tensor | None]:
    if upstream.is_sparse:
        upstream = upstream.to_dense()
    mode = SUM if ctx.options.mode is UNPOOLED else ctx.options.mode  # which leaves padding out
    options = ctx.options._replace(mode=mode, sparse=False, by_frequency=False)
    if ctx.options.by_frequency:
        ones = torch.ones((bags.size(), 1), device=upstream.device)
        counts = accumulate(ones, None, None, ctx.rows, ones.dtype, bags, _PLAIN_SUM)
        upstream = upstream / counts.clamp(min=1)
    of_grad = of_weights = None
    if ctx.needs_input_grad[0] and argmax is not None:
        of_grad = at_argmax(upstream, argmax, bags)
    elif ctx.needs_input_grad[0]:
        of_grad = _pool(upstream, weights, bags, options)
    if ctx.needs_input_grad[1]:
        of_weights = _dots(grad, upstream, bags, options)
    return of_grad, of_weights


def dots_vjp(
    ctx: Any, upstream: Tensor, grad: Tensor, table: Tensor, argmax: None, bags: Bags
) -> tuple[Tensor | None, Tensor | None]:
    of_grad = of_table = None
    if ctx.needs_input_grad[0]:
        of_grad = _pool(table, upstream, bags, ctx.options)
    if ctx.needs_input_grad[1]:
        of_table = accumulate(grad, upstream, None, ctx.rows, ctx.dtype, bags, ctx.options)
    return of_grad, of_table
