"""Fetches a batch's distinct rows from their owners, and returns those rows' gradients to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _merging, _owners, _ranks
from .._backends import default
from .._backends.base import row_sparse
from .._bags import sum_dtype
from .._derivatives import gradient_dtype
from .._extension import ops

Sizes = Sequence[Sequence[int]]  # by table, and then by rank


class Exchange(NamedTuple):
    """How many ids of each table this rank asks each rank for, and is asked for."""

    asking: Sizes
    asked: Sizes
    group: _ranks.Group
    call: int  # tells this call from all others

    def to_owners(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _all_to_all(tensors, self.asking, self.asked, self.group)

    def from_owners(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _all_to_all(tensors, self.asked, self.asking, self.group)

    def only(self, tables: Sequence[int]) -> "Exchange":
        asking, asked = ([sizes[t] for t in tables] for sizes in self[:2])
        return self._replace(asking=asking, asked=asked)


def _buffer(like: Tensor, size: int) -> Tensor:
    """Touching fresh memory would take longer than sending it."""
    return ops._cpu_empty(size, like.dtype) if like.is_cpu else like.new_empty(size)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts), out=_buffer(parts[0], sum(x.shape[0] for x in parts)))


def _gathered(table: Tensor, rows: Tensor) -> Tensor:
    return ops._cpu_gather(table, rows[:, None]) if table.is_cpu else table.index_select(0, rows)


def _every_row(grad: Tensor) -> Tensor:
    """The fetched rows' gradient as a matrix. It nearly always lists them all already."""
    if not grad.is_sparse:
        return grad
    _, values = default(grad).coalesce(grad._indices(), grad._values(), grad.shape[0])
    return values if values.shape == grad.shape else grad.to_dense()


def _all_to_all(
    tensors: Sequence[Tensor], sending: Sizes, receiving: Sizes, group: _ranks.Group
) -> list[Tensor]:
    """One collective for all the tables. Each tensor's rows are in the order of their ranks."""
    widths, ranks = [x.shape[1:].numel() for x in tensors], range(len(sending[0]))
    outgoing, incoming = (
        [[own[rank] * width for own, width in zip(sizes, widths, strict=True)] for rank in ranks]
        for sizes in (sending, receiving)
    )
    if len(tensors) == 1:
        buffer = tensors[0].contiguous().view(-1)
    else:
        parts = [x.split(list(sizes)) for x, sizes in zip(tensors, sending, strict=True)]
        buffer = _joined([own[rank].reshape(-1) for rank in ranks for own in parts])
    result = _buffer(buffer, sum(map(sum, incoming)))
    dist.all_to_all_single(
        result, buffer, list(map(sum, incoming)), list(map(sum, outgoing)), group
    )
    pieces = [result] if len(tensors) == 1 else result.split([n for own in incoming for n in own])
    return [
        _joined(pieces[t :: len(tensors)]).view(sum(receiving[t]), *x.shape[1:])
        for t, x in enumerate(tensors)
    ]


class Served(NamedTuple):
    rows: Tensor  # of the local table, one for each id asked for
    known: Tensor | None  # which of them are real; None for all
    sparse: bool


class Fetch(torch.autograd.Function):
    """Each table's fetched rows, in the sum dtype so that their gradient is rounded only once."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, served: list[Served], *tables: Tensor) -> Any:
        rows = [_gathered(table, x.rows) for table, x in zip(tables, served, strict=True)]
        fetched = [x.to(sum_dtype(x.dtype)) for x in exchange.from_owners(rows)]
        ctx.mark_non_differentiable(
            *(x for x, t in zip(fetched, tables, strict=True) if not t.requires_grad)
        )
        ctx.exchange, ctx.served, ctx.tables = exchange, served, {}
        for t, table in enumerate(tables):
            if table.requires_grad and ctx.next_functions:
                node = ctx.next_functions[t][0]
                uses = _merging.expect(table, ctx, node) if served[t].sparse else None
                ctx.tables[t] = table.shape, gradient_dtype(table), _owners.guard(table), uses
        return tuple(fetched)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        learners, results = list(ctx.tables), list[Tensor | None]([None] * len(grads))
        calls = _ranks.gather(
            torch.tensor([ctx.exchange.call], device=grads[0].device), ctx.exchange.group
        )
        if (torch.cat(calls) != ctx.exchange.call).any():
            raise RuntimeError("the ranks must run sharded tables' backward passes in one order")
        received = ctx.exchange.only(learners).to_owners([_every_row(grads[t]) for t in learners])
        for t, values in zip(learners, received, strict=True):
            (rows, known, sparse), (shape, dtype, guard, uses) = ctx.served[t], ctx.tables[t]
            if known is not None:
                rows, values = rows[known], values[known]
            indices, values = default(values).coalesce(rows[None], values, shape[0])
            grad = row_sparse(indices, values.div_(len(ctx.exchange.asked[t])).to(dtype), shape)
            grad = guard(grad) if guard else grad
            results[t] = (
                uses.deliver(ctx, t, grad, True) if uses else grad if sparse else grad.to_dense()
            )
        return None, None, *results
