"""Routes each call. Ordinary eager ones skip the registered operators, which cost more than a small
batch does, and join autograd through the two Functions here.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor, unwrap_if_dead
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from . import _merging, _onnx, _ops, _owners
from ._autograd import save, saved
from ._backends import choose, default
from ._bags import Bags, Lookup, Options, Part, sum_dtype
from ._derivatives import gradient_dtype
from ._packed import Packed

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_compiling = torch.compiler.is_compiling
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_transforming = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing


def pool(table: Tensor, weights: Tensor | None, bags: Bags, options: Options) -> Tensor:
    """``A @ table`` with every kind of derivative."""
    learns = torch.is_grad_enabled() and table.requires_grad
    if not is_eager(table, bags.ids, weights):
        if _onnx.is_exporting():
            return _onnx.pool(table, weights, bags, options.mode)
        return _ops.pool(table, weights, *bags, *options)[0]
    backend = choose(options.backend, table, options.mode)
    if not learns:
        return backend.pool(table, weights, bags, options.mode, False)[0]
    out, winners = backend.pool(table.detach(), weights, bags, options.mode, True)
    return record(table, (out, winners, weights, bags, options))


def pool_packed(table: Packed, weights: Tensor | None, bags: Bags, options: Options) -> Tensor:
    weights = None if weights is None else weights.detach()
    if is_eager(table.data, bags.ids, weights):
        return default(table.data).pool_packed(table, weights, bags, options.mode)
    if _onnx.is_exporting():
        return _onnx.pool(table, weights, bags, options.mode)
    return _ops.pool_packed(*table, weights, *bags, *options)


# A finished eager call: its result, winners, weights, bags and options.
Pooled = tuple[Tensor, Tensor | None, Tensor | None, Bags, Options]


def record(table: Tensor, pooled: Pooled) -> Tensor:
    """Put a result that was computed without autograd into the graph."""
    return _EagerPool.apply(unwrap_if_dead(table), pooled)  # type: ignore[attr-defined]


def is_eager(table: Tensor, ids: Tensor, weights: Tensor | None) -> bool:
    """Whether nothing traces or transforms the call, and at most the table needs a gradient."""
    return (
        not _is_compiling()
        and is_plain(table, ids, weights)
        and not table.is_meta
        and forward_ad._current_level < 0
        and not _is_transforming()
        and not _dispatch_modes()
        and not _is_tracing()
    )


def is_exporting() -> bool:
    """Called and not traced, since torch 2.11 would trace it as True under torch.compile too."""
    return torch.compiler.is_exporting()


# What torch.compiler.assume_constant_result does, without importing the compiler.
vars(is_exporting)["_dynamo_marked_constant"] = True


def is_plain(table: Tensor, ids: Tensor, weights: Tensor | None) -> bool:
    return (
        type(table) in _PLAIN_TYPES
        and type(ids) is Tensor
        and (weights is None or (type(weights) is Tensor and not weights.requires_grad))
    )


def is_plain_backward(grad: Tensor, ids: Tensor) -> bool:
    """Whether nothing differentiates, traces or batches the backward pass."""
    return (
        not torch.is_grad_enabled()
        and is_eager(grad, ids, None)
        and not is_legacy_batchedtensor(grad)
    )


@torch._disable_dynamo
def _untraced(backward: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For ``backward()`` inside a compiled function, where dynamo would follow it in here."""
    return backward(ctx, grad)


def _accumulator(plain: bool) -> Any:
    if plain:
        return _ops.accumulate_kernel
    return lambda *args: _ops.accumulate(*args[:-2], *args[-2], *args[-1])


class _EagerPool(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, table: Tensor, pooled: Pooled) -> Tensor:
        out, winners, weights, bags, options = pooled
        save(ctx, None, weights, winners, bags, options)
        ctx.rows, ctx.dtype = table.shape[0], gradient_dtype(table)
        ctx.guard = _owners.guard(table)
        ctx.uses = _merging.expect(table, ctx, ctx.next_functions[0][0]) if options.sparse else None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if _is_dynamo_compiling():
            return _untraced(_EagerPool.backward, ctx, grad)
        _, weights, winners, bags = saved(ctx)
        plain = is_plain_backward(grad, bags.ids)
        result = _accumulator(plain)(grad, weights, winners, ctx.rows, ctx.dtype, bags, ctx.options)
        if ctx.guard:
            result = ctx.guard(result)
        return ctx.uses.deliver(ctx, 0, result, plain) if ctx.uses else result, None


def pool_many(lookups: Sequence[Lookup]) -> Tensor:
    """The lookups' results side by side. They share a dtype, a device and their number of bags."""
    if all(is_eager(table, bags.ids, weights) for table, weights, bags, _ in lookups):
        return eager_pool_many(lookups)
    return torch.cat([pool(*lookup) for lookup in lookups], 1)


def eager_pool_many(lookups: Sequence[Lookup]) -> Tensor:
    learners = [unwrap_if_dead(x.table) for x in lookups if x.table.requires_grad]
    if not (learners and torch.is_grad_enabled()):
        return default(lookups[0].table).pool_many(lookups, False)[0]
    return _EagerPoolMany.apply(lookups, *dict.fromkeys(learners))  # type: ignore[attr-defined]


class _EagerPoolMany(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, lookups: Sequence[Lookup], *tables: Tensor) -> Tensor:
        out, all_winners = default(tables[0]).pool_many(lookups, True)
        edges = {id(table): edge for edge, table in enumerate(tables)}
        tensors: list[Tensor | None] = []
        ctx.features, end = [], 0
        sparse = [True] * len(tables)
        for (table, weights, bags, options), winners in zip(lookups, all_winners, strict=True):
            rows, dim = table.shape
            end += dim
            if table.requires_grad:
                edge = edges[id(unwrap_if_dead(table))]
                sparse[edge] &= options.sparse
                tensors += weights, winners, *bags[:3]
                ctx.features.append((edge, slice(end - dim, end), rows, bags.padding, options))
        ctx.save_for_backward(*tensors)
        nodes, ctx.guards = ctx.next_functions, list(map(_owners.guard, tables))
        ctx.tables = [
            (gradient_dtype(t), is_sparse, _merging.expect(t, ctx, node) if is_sparse else None)
            for t, is_sparse, (node, _) in zip(tables, sparse, nodes, strict=True)
        ]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if _is_dynamo_compiling():
            return _untraced(_EagerPoolMany.backward, ctx, grad)
        tensors = ctx.saved_tensors
        plain = is_plain_backward(grad, tensors[2])
        counts = Counter(feature[0] for feature in ctx.features)
        parts = []
        for i, (edge, columns, rows, padding, options) in enumerate(ctx.features):
            weights, winners, ids, offsets, lengths = tensors[5 * i : 5 * i + 5]
            dtype, sparse, _ = ctx.tables[edge]
            if counts[edge] > 1:
                # The features of a shared table are added as rows, and rounded once.
                dtype, options = sum_dtype(dtype), options._replace(sparse=sparse or plain)
            bags = Bags(ids, offsets, lengths, False, padding)
            parts.append(Part(columns, weights, winners, rows, dtype, bags, options))
        if plain:
            grads = default(grad).accumulate_many(grad, parts)
        else:
            grads = [_accumulator(False)(grad[:, part[0]], *part[1:]) for part in parts]

        by_table: list[list[Tensor]] = [[] for _ in ctx.tables]
        for feature, result in zip(ctx.features, grads, strict=True):
            by_table[feature[0]].append(result)
        results = []
        for edge, ((dtype, sparse, uses), own) in enumerate(zip(ctx.tables, by_table, strict=True)):
            total = own[0]
            if len(own) > 1:
                total = (_merging.add(*own) if plain else sum(own[1:], total)).to(dtype)
                total = total if sparse else total.to_dense()
            if guard := ctx.guards[edge]:
                total = guard(total)
            results.append(uses.deliver(ctx, edge, total, plain) if uses else total)
        return None, *results
