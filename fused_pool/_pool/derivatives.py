"""The derivatives of the operators in `library`, each written with the others."""

from typing import Any

import torch
from torch import Tensor

from .._backends.tensor_ops import widest_float
from .._core.bags import Bags, Options, sum_dtype
from .._core.modes import SUM, Denominator
from . import library
from .library import accumulate

_PLAIN_SUM = Options(SUM)


def _pool(table: Tensor, weights: Tensor | None, bags: Bags, options: Options) -> Tensor:
    return library.pool(table, weights, bags, options)[0]


def _dots(grad: Tensor, table: Tensor, bags: Bags, options: Options) -> Tensor:
    return library.dots(grad.to(sum_dtype(table.dtype)), table, bags, options)


def _at_argmax(table: Tensor, argmax: Tensor, bags: Bags) -> Tensor:
    """The elements that max chose. With its argmax fixed, max is this linear map."""
    if bags.ids.numel() == 0:
        return table.new_zeros(argmax.shape)
    rows = bags.ids.reshape(-1)[argmax.clamp(min=0)].long().masked_fill(argmax < 0, 0)
    return table.gather(0, rows).masked_fill(argmax < 0, 0)


def _total(*terms: Tensor | None) -> Tensor:
    first, *rest = (term for term in terms if term is not None)
    return sum(rest, first)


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


def pool_jvp(
    ctx: Any, d_table: Any, d_weights: Any, table: Tensor, weights: Any, argmax: Any, bags: Bags
) -> Tensor:
    if argmax is not None:
        return _at_argmax(d_table, argmax, bags)
    return _total(
        None if d_table is None else _pool(d_table, weights, bags, ctx.options),
        None if d_weights is None else _pool(table, d_weights, bags, ctx.options),
    )


def accumulate_vjp(
    ctx: Any, upstream: Tensor, grad: Tensor, weights: Tensor | None, argmax: Any, bags: Bags
) -> tuple[Tensor | None, Tensor | None]:
    if upstream.is_sparse:
        upstream = upstream.to_dense()
    options = ctx.options._replace(sparse=False, by_frequency=False)
    if ctx.options.by_frequency:
        ones = torch.ones((bags.size(), 1), device=upstream.device)
        counts = accumulate(ones, None, None, ctx.rows, ones.dtype, bags, _PLAIN_SUM)
        upstream = upstream / counts.clamp(min=1)
    of_grad = of_weights = None
    if ctx.needs_input_grad[0] and argmax is not None:
        of_grad = _at_argmax(upstream, argmax, bags)
    elif ctx.needs_input_grad[0]:
        of_grad = _pool(upstream, weights, bags, options)
    if ctx.needs_input_grad[1]:
        of_weights = _dots(grad, upstream, bags, options)
    return of_grad, of_weights


def accumulate_jvp(
    ctx: Any, d_grad: Any, d_weights: Any, grad: Tensor, weights: Any, argmax: Any, bags: Bags
) -> Tensor:
    rest = (argmax, ctx.rows, ctx.dtype, bags, ctx.options)
    return _total(
        None if d_grad is None else accumulate(d_grad, weights, *rest),
        None if d_weights is None else accumulate(grad, d_weights, *rest),
    )


def dots_vjp(
    ctx: Any, upstream: Tensor, grad: Tensor, table: Tensor, argmax: None, bags: Bags
) -> tuple[Tensor | None, Tensor | None]:
    of_grad = of_table = None
    if ctx.needs_input_grad[0]:
        of_grad = _pool(table, upstream, bags, ctx.options)
    if ctx.needs_input_grad[1]:
        of_table = accumulate(grad, upstream, None, ctx.rows, ctx.dtype, bags, ctx.options)
    return of_grad, of_table


def dots_jvp(
    ctx: Any, d_grad: Any, d_table: Any, grad: Tensor, table: Tensor, argmax: None, bags: Bags
) -> Tensor:
    return _total(
        None if d_grad is None else _dots(d_grad, table, bags, ctx.options),
        None if d_table is None else _dots(grad, d_table, bags, ctx.options),
    )
