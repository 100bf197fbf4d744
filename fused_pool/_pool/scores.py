"""The product of some queries with every row of a quantised table, without a float copy of it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.bags import NO_PADDING, Bags, Lookup, Options
from .._core.checks import MAX_ELEMENTS, check_count
from .._core.modes import UNPOOLED
from .._core.packed import Packed
from .._extension import accepted, kernels
from . import route

_BLOCK = 1 << 22  # elements dequantised at once, where there is no kernel for the whole product


def dequantised(table: Packed, ids: Tensor | None = None) -> Tensor:
    """The float32 rows of these ids or of the whole table, in operators that can be traced."""
    ids = torch.arange(table.shape[0], device=table.device) if ids is None else ids
    bags = Bags(ids.reshape(-1, 1), None, None, False, NO_PADDING)
    return route.pool(Lookup(table, None, bags, Options(UNPOOLED))).view(*ids.shape, table.dim)


def scores(queries: Tensor, table: Packed) -> Tensor:
    """``queries @ table.T`` for float32 ``[n, dim]`` queries, which get a gradient. It is eager."""
    check_count(len(queries) * table.shape[0], "elements in the result", MAX_ELEMENTS)
    return _Scores.apply(queries, table.data, table.bits)


def _blocks(table: Packed) -> Iterator[tuple[slice, Tensor]]:
    step = max(_BLOCK // table.dim, 1)
    for start in range(0, table.shape[0], step):
        rows = slice(start, start + step)
        yield rows, dequantised(table._replace(data=table.data[rows]))


def by_blocks(queries: Tensor, table: Packed) -> Tensor:
    """The product on any device, by torch's own on one block of float rows at a time."""
    out = queries.new_empty((len(queries), table.shape[0]))
    for rows, values in _blocks(table):
        torch.mm(queries, values.T, out=out[:, rows])
    return out


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, data: Tensor, bits: int) -> Tensor:
        if ctx.needs_input_grad[0]:
            # A table that was made in inference mode cannot be saved, and has no version to check.
            ctx.save_for_backward(None if data.is_inference() else data)
        ctx.table = table = Packed(data, bits, queries.shape[1])
        if data.is_cpu:
            return accepted(kernels.scores(queries, table))
        return by_blocks(queries, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors  # which raises if the rows have been written since
        total = grad.new_zeros((len(grad), ctx.table.dim))
        for rows, values in _blocks(ctx.table):
            total = total + grad[:, rows] @ values
        return total, None, None
