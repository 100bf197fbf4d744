"""Chooses how a checked lookup is computed: eagerly, in ONNX's operators, or in ours."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from .._core.bags import Lookup, Matrix, stored
from .._weight import record
from .._weight.guard import GuardedWeight, guard_of
from . import autograd, eager, library, onnx

autograd.register()

# Why a call runs outside torch.compile's graph, which is the error under fullgraph=True.
SPARSE = (
    "with sparse=True the table gets a sparse gradient, which torch.compile cannot trace; drop "
    "fullgraph=True, or use sparse=False"
)
DEFERRED = "an optimizer defers the table's gradient, which torch.compile's graph would write out"


def is_eager(table: Tensor, ids: Tensor, weights: Tensor | None = None) -> bool:
    return _torch.is_eager() and eager.is_plain(table, ids, weights) and not table.is_meta


def why_untraced(table: Matrix, sparse: bool) -> str | None:
    """Why torch.compile must leave a lookup out of its graph, if it is tracing one."""
    is_traced = torch.compiler.is_dynamo_compiling() and not _torch.is_exporting()
    if is_traced and type(table) is GuardedWeight and _torch.may_break_graph():
        return DEFERRED  # also without a gradient, since its rows may be behind
    if not (is_traced and table.requires_grad and torch.is_grad_enabled()):
        return None
    if sparse:
        return SPARSE
    may_defer = table.dtype is not torch.float16 if table.is_cpu else table.device.type == "cuda"
    return DEFERRED if record.is_any_claimed and may_defer and _torch.may_break_graph() else None


def pool(lookup: Lookup) -> Tensor:
    """``A @ table``, as ``[bags, dim]``, with every kind of derivative."""
    table, weights, bags, options = lookup
    if is_eager(stored(table), bags.ids, weights):
        return eager.pool([lookup])
    if type(table) is GuardedWeight and _torch.is_eager() and (guard := guard_of(table)):
        rows = guard.rows(bags.ids)
        if is_eager(rows, bags.ids, weights):
            return eager.pool_guarded(lookup, rows)
    if why := why_untraced(table, options.sparse):
        return _untraced_pools[why](lookup)
    if options.sparse and not torch.compiler.is_compiling():
        record.hold(stored(table)).is_sparse_due = True
    is_onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    return onnx.pool(lookup) if is_onnx else library.pool_lookup(lookup)


_untraced_pools = {why: _torch.untraced_because(why, pool) for why in (SPARSE, DEFERRED)}


def pool_many(lookups: Sequence[Lookup], dtype: torch.dtype) -> Tensor:
    """The results side by side. The lookups share a device and their number of bags."""
    if all(isinstance(x[0], Tensor) and is_eager(x[0], x.bags.ids, x.weights) for x in lookups):
        return cast(eager.pool(lookups), dtype)
    return cast(torch.cat([pool(lookup) for lookup in lookups], 1), dtype)


def cast(out: Tensor, dtype: torch.dtype) -> Tensor:
    return out if out.dtype is dtype else out.to(dtype)


def renormalise(lookup: Lookup, max_norm: float, norm_type: float) -> None:
    """Scale down, in place, the rows of the lookup whose norm is above ``max_norm``."""
    table = stored(lookup.table)
    library.renorm_(table.detach(), float(max_norm), float(norm_type), lookup.bags, lookup.options)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(table)
