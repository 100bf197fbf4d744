"""The one autograd node of lookups, collections and shards, and its way to each table's gradient.

A node returns its own call's gradient and no more. Adding those of several calls, and to ``.grad``,
is autograd's work: only so do its hooks, its lock and ``requires_grad`` keep their meaning.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import attrgetter, not_
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._backends import Backend, default
from .._core import pages
from .._core.bags import HALF_DTYPES, new, row_sparse, sum_dtype
from .._core.changes import commit, setting
from .._core.parts import Gradient, Part, Product
from .._weight.record import nobody, records
from .._weight.shard_tensor import ShardTensor, retyped
from . import eviction
from .deferred import stand_in, unmultiplied
from .pending import Pending

_has_process_group = getattr(torch.distributed, "is_initialized", bool)
_record_of = attrgetter("record")


def gradient_dtype(table: Tensor) -> torch.dtype:
    dtype = table.dtype
    if dtype in HALF_DTYPES and table.is_leaf and table.grad_dtype is torch.float32:
        return torch.float32
    return dtype


def widen_gradient(table: Any) -> None:
    """Give a half-precision table a float32 gradient: torch cannot add sparse float16 ones."""
    wanted = torch.float64 if table.dtype is torch.float64 else torch.float32
    if table.is_leaf and table.grad_dtype is not wanted and table.is_floating_point():
        grad = None if table.grad is None else table.grad.to(wanted)
        commit(setting(table, grad=None, grad_dtype=wanted) + setting(table, grad=grad))
        for optimizer in list(eviction.optimizers):
            getattr(optimizer, "_allocate_if_widened", tuple)()


class Edge:
    """The way from one call's node to one of its tables."""

    __slots__ = "claimed", "dtype", "guard", "record", "shape", "shard", "sparse"

    def __init__(self, table: Tensor, sparse: bool) -> None:
        self.shape, self.dtype, self.sparse = table.shape, table.dtype, sparse  # of its gradient
        if self.dtype in HALF_DTYPES:
            self.dtype = gradient_dtype(table)
        self.claimed: Tensor | None = None  # the table, if an optimizer wants its gradient deferred
        self.guard: Any = None  # a hashed table's index, its generation now, and whether it is idle
        self.record: Any = records.get(id(table), nobody)()
        self.shard = table._shard if type(table) is ShardTensor else None
        if record := self.record:
            record.shard = self.shard
            record.is_sparse_due |= sparse
            if record.claim():
                self.claimed = table
            if (index := record.index()) is not None:
                self.guard = index, index.generation, index.is_idle

    def defers(self) -> bool:
        """Whether a plain backward pass is to keep the gradient as parts."""
        if (table := self.claimed) is None or not (self.record.claim() and table.is_contiguous()):
            return False
        # Unlike Triton's, the CPU step's float32 sums would not overflow as a float16 .grad does.
        if (not table.is_cpu or self.dtype is torch.float16) and not default(table).is_queued:
            return False
        # To native code it is strided, so it must meet no hook's result, and no sparse one DDP.
        if _torch.tensor_hooks(table):
            return False
        if self.sparse and _has_process_group() and _torch.is_held(table):
            return False
        if self.guard and self.guard[0].generation != self.guard[1]:
            return False
        return bool(_torch.make_wrapper and ((grad := table.grad) is None or unmultiplied(grad)))


# From the saved tensors and the results' gradients, to each table's parts.
PartsOf = Callable[..., Sequence[tuple[Part, ...]]]


def attach(
    results: Any,
    tables: Iterable[Tensor],
    sparse: Iterable[bool],
    saved: Sequence[Tensor | None],
    parts_of: PartsOf,
    backend: Backend,
) -> Any:
    """Put a tensor or a tuple of them, computed without autograd, into the graph.

    The tables are distinct and need gradients. Autograd refuses ``saved`` tensors that change.
    """
    call = results, sparse, saved, parts_of, backend
    return FusedLookup.apply(call, *map(_torch.outside_transforms, tables))


class FusedLookup(_torch.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tables: Tensor) -> Any:
        results, sparse, saved, ctx.parts_of, ctx.backend = call
        ctx.save_for_backward(*saved)
        ctx.edges = list(map(Edge, tables, sparse))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # backward() was called in a compiled function
            return _untraced_backward(ctx, *grads)
        # A plain pass is not differentiated, traced or batched.
        is_plain = not torch.is_grad_enabled() and _torch.is_eager()
        is_plain = is_plain and type(grads[0]) is Tensor and not _torch.is_batched(grads[0])
        if pages.are_split and is_plain:
            pages.restore()
        edges, backend, gradients = ctx.edges, ctx.backend, []
        for number, parts in enumerate(ctx.parts_of(ctx.saved_tensors, *grads)):
            if (edge := edges[number]).claimed is not None:
                edge.record.is_looked_up = True
            if edge.guard:
                eviction.note_gradient(edge.guard[0], edge.guard[2])
            gradients.append(new(Gradient, (parts, edge.shape, edge.dtype, edge.sparse)))
        if not backend.deterministic:
            backend.alert_if_nondeterministic()
        with _torch.without_subclasses():  # a guarded weight would answer each question in Python
            defers = list(map(Edge.defers, edges)) if is_plain else [False] * len(edges)
        if all(defers):
            pendings = map(Pending, backend.keep(gradients), map(_record_of, edges))
            return None, *map(stand_in, pendings)
        kept = iter(backend.keep(list(compress(gradients, defers))) if any(defers) else ())
        rest = list(compress(gradients, map(not_, defers)))
        written = iter(backend.accumulate(rest) if is_plain else map(_by_operator, rest))
        sent = []
        for edge, is_deferred in zip(edges, defers, strict=True):
            if is_deferred:
                sent.append(stand_in(Pending(next(kept), edge.record)))
                continue
            grad = next(written)
            grad = eviction.without_evicted(grad, *edge.guard[:2]) if edge.guard else grad
            sent.append(retyped(grad, edge.shard) if edge.shard else grad)
        return None, *sent


def _by_operator(gradient: Gradient) -> Tensor:
    """`Backend.accumulate` in operations that can be differentiated, traced and batched."""
    parts, shape, dtype, sparse = gradient
    wide = dtype if len(parts) == 1 else sum_dtype(dtype)  # so that it is rounded once

    def term(part: Any) -> Tensor:
        if not isinstance(part, Product):
            return row_sparse(part.indices, part.values, shape)
        grad, bags, weights, argmax, (mode, _, by_frequency, backend), rows = part
        options = mode.name, sparse, by_frequency, backend
        return torch.ops.fused_pool.accumulate(grad, weights, argmax, rows, wide, *bags, *options)

    total = functools.reduce(Tensor.add, map(term, parts)).to(dtype)
    return total if sparse or not total.is_sparse else total.to_dense()


def _stop_deferring(node: Any) -> None:
    """Autograd would refuse a sparse tensor that a hook returned in a stand-in's place."""
    for edge in node.edges:
        edge.claimed = None


_untraced_backward = _torch.untraced(FusedLookup.backward)
_torch.before_node_hooks(FusedLookup, _stop_deferring)
