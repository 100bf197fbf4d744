"""The autograd node of eager and sharded calls, and what it does with each table's gradient.

A node returns its own call's gradient and no more. Adding those of several calls, and to ``.grad``,
is autograd's work: only so do its hooks, its lock and ``requires_grad`` keep their meaning.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._backends.native import merge
from .._core.bags import HALF_DTYPES, sum_dtype
from .._core.changes import complete
from . import eviction, notes
from .deferred import stand_in, unmultiplied
from .pending import Part, Pending


def gradient_dtype(table: Tensor) -> torch.dtype:
    dtype = table.dtype
    if dtype in HALF_DTYPES and table.is_leaf and table.grad_dtype is torch.float32:
        return torch.float32
    return dtype


def widen_gradient(table: Any) -> None:
    """Give a half-precision table a float32 gradient: torch cannot add sparse float16 ones."""
    wanted = sum_dtype(table.dtype)
    if table.is_leaf and table.grad_dtype is not wanted and table.is_floating_point():
        grad = None if table.grad is None else table.grad.to(wanted)

        def widen() -> None:
            table.grad = None
            table.grad_dtype = wanted
            table.grad = grad

        complete(widen)
        for optimizer in list(notes.optimizers):
            getattr(optimizer, "_allocate_if_widened", tuple)()


def _merged(a: Tensor, b: Tensor) -> Tensor:
    if (total := merge(a, b)) is None:
        total = a + b  # off the CPU, this only joins the two lists of rows
    return total.coalesce() if total.is_sparse and not total.is_cpu else total


_has_process_group = getattr(torch.distributed, "is_initialized", bool)


class Edge:
    """The way from one call's node to one of its tables."""

    __slots__ = "claimed", "dtype", "guard", "shape", "sparse"

    def __init__(self, table: Tensor, sparse: bool) -> None:
        self.shape: Any = table.shape
        dtype, own = table.dtype, notes.read(table)
        self.dtype, self.sparse = gradient_dtype(table) if dtype in HALF_DTYPES else dtype, sparse
        id_map = own.id_map() if own.is_hashed else None
        self.guard = None if id_map is None else (id_map, id_map.clock)
        self.claimed = table if id(table) in notes.claims else None
        if sparse:
            notes.expect_sparse(table)

    def defers(self) -> bool:
        """Whether a plain backward pass is to keep the gradient as parts."""
        if (table := self.claimed) is None or not (table.is_cpu and table.is_contiguous()):
            return False
        if self.dtype is torch.float16:  # the step's float32 sums would not overflow as .grad does
            return False
        # To native code it is strided, so it must meet no hook's result, and no sparse one DDP.
        if _torch.has_tensor_hooks(table) or (self.sparse and _has_process_group()):
            return False
        if self.guard and (self.guard[0].is_retired or self.guard[0].last_change > self.guard[1]):
            return False
        return bool(_torch.make_wrapper and ((grad := table.grad) is None or unmultiplied(grad)))

    def defer(self, parts: Sequence[Part]) -> Tensor:
        return stand_in(Pending(tuple(parts), self.shape, self.dtype, self.sparse))

    def send(self, terms: Sequence[Tensor], is_plain: bool) -> Tensor:
        """Add the terms of the table's features, round once, and drop evicted rows."""
        grad = functools.reduce(_merged if is_plain else Tensor.add, terms)
        if grad.dtype is not self.dtype:
            grad = grad.to(self.dtype)
        if self.guard:
            grad = eviction.without_evicted(grad, *self.guard)
        return grad if self.sparse or not grad.is_sparse else grad.to_dense()


# From the saved tensors, the edges, whether the pass is plain, and the results' gradients, to what
# each edge sends. A plain pass is not differentiated, traced or batched.
Backward = Callable[..., Sequence[Tensor]]


def attach(
    results: Any,
    tables: Sequence[Tensor],
    sparse: Sequence[bool],
    saved: Sequence[Tensor | None],
    backward: Backward,
) -> Any:
    """Put a tensor or a tuple of them, computed without autograd, into the graph.

    The tables are distinct and need gradients. Autograd refuses ``saved`` tensors that change.
    """
    call = results, sparse, saved, backward
    return FusedLookup.apply(call, *map(_torch.outside_transforms, tables))


class FusedLookup(_torch.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *tables: Tensor) -> Any:
        results, sparse, saved, ctx.gradients_of = call
        ctx.save_for_backward(*saved)
        ctx.edges = list(map(Edge, tables, sparse))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # backward() was called in a compiled function
            return _untraced_backward(ctx, *grads)
        is_plain = not torch.is_grad_enabled() and _torch.is_eager()
        is_plain = is_plain and type(grads[0]) is Tensor and not _torch.is_batched(grads[0])
        return None, *ctx.gradients_of(ctx.saved_tensors, ctx.edges, is_plain, *grads)


def _stop_deferring(node: Any) -> None:
    """Autograd would refuse a sparse tensor that a hook returned in a stand-in's place."""
    for edge in node.edges:
        edge.claimed = None


_untraced_backward = _torch.untraced(FusedLookup.backward)
_torch.before_node_hooks(FusedLookup, _stop_deferring)
