"""Fetches a batch's distinct rows from their owners, and returns those rows' gradients to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._backends import default
from .._core import ranks
from .._core.bags import row_sparse, sum_dtype
from .._extension import ops
from .._grad.attach import attach
from .._torch import coo_parts

Sizes = Sequence[Sequence[int]]  # by table, and then by rank


class Exchange(NamedTuple):
    """How many ids of each table this rank asks each rank for, and is asked for."""

    asking: Sizes
    asked: Sizes
    group: ranks.Group
    call: int  # tells this call from all others

    def to_owners(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _all_to_all(tensors, self.asking, self.asked, self.group)

    def from_owners(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _all_to_all(tensors, self.asked, self.asking, self.group)

    def only(self, tables: Sequence[int]) -> "Exchange":
        asking, asked = ([sizes[t] for t in tables] for sizes in self[:2])
        return self._replace(asking=asking, asked=asked)


def _buffer(like: Tensor, size: int) -> Tensor:
    """Memory from the buffer cache: touching fresh pages would take longer than sending them."""
    return ops._cpu_empty([size], like.dtype) if like.is_cpu else like.new_empty(size)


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
    _, values = default(grad).coalesce(*coo_parts(grad), grad.shape[0])
    return values if values.shape == grad.shape else grad.to_dense()


def _all_to_all(
    tensors: Sequence[Tensor], sending: Sizes, receiving: Sizes, group: ranks.Group
) -> list[Tensor]:
    """One collective for all the tables. Each tensor's rows are in the order of their ranks."""
    widths, world = [x.shape[1:].numel() for x in tensors], range(len(sending[0]))
    outgoing, incoming = (
        [[own[rank] * width for own, width in zip(sizes, widths, strict=True)] for rank in world]
        for sizes in (sending, receiving)
    )
    if len(tensors) == 1:
        buffer = tensors[0].contiguous().view(-1)
    else:
        parts = [x.split(list(sizes)) for x, sizes in zip(tensors, sending, strict=True)]
        buffer = _joined([own[rank].reshape(-1) for rank in world for own in parts])
    splits = list(map(sum, incoming)), list(map(sum, outgoing))
    dist.all_to_all_single(result := _buffer(buffer, sum(splits[0])), buffer, *splits, group)
    pieces = [result] if len(tensors) == 1 else result.split([n for own in incoming for n in own])
    joined = (_joined(pieces[t :: len(tensors)]) for t in range(len(tensors)))
    return [x.view(sum(receiving[t]), *tensors[t].shape[1:]) for t, x in enumerate(joined)]


class Served(NamedTuple):
    """What the other ranks asked of one shard."""

    table: Tensor
    rows: Tensor  # one for each id asked for
    known: Tensor | None  # which of them get a gradient; None for all
    sparse: bool


def fetch(exchange: Exchange, served: list[Served]) -> list[Tensor]:
    """Each table's fetched rows, in the sum dtype so that their gradient is rounded only once."""
    rows = exchange.from_owners([_gathered(x.table.detach(), x.rows) for x in served])
    fetched = [x.to(sum_dtype(x.dtype)) for x in rows]
    learners = [t for t, x in enumerate(served) if x.table.requires_grad]
    if not (learners and torch.is_grad_enabled()):
        return fetched
    tables, all_rows, known, sparse = zip(*(served[t] for t in learners), strict=True)

    def backward(_: Any, edges: Any, is_plain: bool, *grads: Tensor) -> list[Tensor]:
        sent = _to_owners(exchange.only(learners), all_rows, known, edges, *grads)
        sent = [sent] if isinstance(sent, Tensor) else sent  # torch unwraps one
        return [edge.send([x], is_plain) for edge, x in zip(edges, sent, strict=True)]

    attached = iter(attach(tuple(fetched[t] for t in learners), tables, sparse, (), backward))
    return [next(attached) if t in learners else x for t, x in enumerate(fetched)]


@once_differentiable
def _to_owners(
    exchange: Exchange, all_rows: Any, all_known: Any, edges: Any, *grads: Tensor
) -> Any:
    """Each shard's gradient: the mean over ranks of its fetched rows' gradients."""
    calls = ranks.gather(torch.tensor([exchange.call], device=grads[0].device), exchange.group)
    if (torch.cat(calls) != exchange.call).any():
        raise RuntimeError("the ranks must run sharded tables' backward passes in one order")
    results, received = [], exchange.to_owners(list(map(_every_row, grads)))
    for rows, known, edge, values in zip(all_rows, all_known, edges, received, strict=True):
        if known is not None:
            rows, values = rows[known], values[known]
        indices, values = default(values).coalesce(rows[None], values, edge.shape[0])
        results.append(row_sparse(indices, values.div_(len(calls)).to(edge.dtype), edge.shape))
    return tuple(results)
