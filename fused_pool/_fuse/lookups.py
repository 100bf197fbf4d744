"""The handlers for lookups in a guarded weight: embedding, embedding_bag and indexing by row.

torch computes the result from the plain rows, so its checks and its errors are torch's, and a GPU
is not waited for. The usual calls on the CPU take our faster kernels, and go to torch if those
refuse them. Either way the result joins the graph at the node that defers the gradient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .._backends import default, faults
from .._core.bags import (
    HALF_DTYPES,
    NO_PADDING,
    TABLE_DTYPES,
    Bags,
    Lookup,
    Options,
    new,
    sum_dtype,
)
from .._core.forms import padding_row, read_options, unpooled_options
from .._pool import direct, eager
from .._weight.guard import Guard, guard_of

_ID_DTYPES = torch.int64, torch.int32
_WEIGHT_TYPES = type(None), *_torch.PLAIN_TYPES  # of per-id weights


def eager_guard(weight: Any) -> Guard | None:
    """A weight's guard, or None unless it is a float matrix and nothing traces or captures it."""
    if not ((guard := guard_of(weight)) and _torch.is_eager()):
        return None
    with _torch.without_subclasses():
        is_table = weight.dim() == 2 and weight.dtype in TABLE_DTYPES and weight.numel() > 0
        return guard if is_table and not faults.is_capturing(weight.device) else None


def _are_ids(ids: Any) -> bool:
    is_plain = type(ids) is Tensor and ids.layout is torch.strided and not ids.is_nested
    return is_plain and ids.dtype in _ID_DTYPES


def _learns(weight: Tensor) -> bool:
    return torch.is_grad_enabled() and weight.requires_grad


def _rows(guard: Guard, ids: Tensor, max_norm: float | None = None) -> Tensor:
    if max_norm is None:
        return guard.rows(ids)
    guard.before_write()
    return guard.rows(ids.remainder(len(guard.weight)))  # torch rescales before it checks the ids


def _recorded(out: Tensor, lookup: Lookup, argmax: Tensor | None = None) -> Tensor:
    """Attach a result computed from the plain rows to the node that defers its gradient."""
    with _torch.without_subclasses():
        table: Any = lookup.table
        # With learnt per-id weights, `out` already has their graph, so the table's node adds zeros.
        own = torch.zeros_like(out) if out.requires_grad else out
        own = eager.record_guarded(own, [argmax], lookup, default(table))
        return own if own is out else out + own


def _copy_of(rows: Tensor, ids: Tensor, padding: Any = None) -> Tensor | None:
    """Gather the ids' rows with the CPU kernel, or return None if it does not take this call."""
    if not (rows.is_cpu and ids.is_cpu and ids.dim()) or default(rows).is_queued:
        return None
    return direct.pool([(rows, ids, None, None, None, False, padding, unpooled_options(False))])


def _gathered(out: Tensor, weight: Tensor, ids: Tensor, padding: int, options: Options) -> Tensor:
    if not _learns(weight):
        return out
    bags = new(
        Bags, (ids.unsqueeze(-1) if ids.dim() else ids.view(1, 1), None, None, False, padding)
    )
    return _recorded(out, new(Lookup, (weight, None, bags, options)))


def _embedding(func: Any, ids: Any, weight: Any, **options: Any) -> Any:
    if not (_are_ids(ids) and (guard := eager_guard(weight))):
        return NotImplemented
    by_frequency, sparse = options["scale_grad_by_freq"], options["sparse"]
    if by_frequency and sparse:  # which torch refuses in backward
        return NotImplemented
    rows = _rows(guard, ids, max_norm := options["max_norm"])
    if max_norm is not None or (out := _copy_of(rows, ids, options["padding_idx"])) is None:
        out = func(ids, rows, **options)
    padding = padding_row(options["padding_idx"], len(rows))
    return _gathered(out, weight, ids, padding, unpooled_options(sparse, by_frequency))


def _index_select(func: Any, *args: Any, **kwargs: Any) -> Any:
    given: Any = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    weight, dim, ids = map(given.get, ("input", "dim", "index"))
    is_by_row = len(args) + len(kwargs) == 3 and type(dim) is int and dim in (0, -2)
    if not (is_by_row and _are_ids(ids) and (guard := eager_guard(weight))):
        return NotImplemented
    rows = guard.rows(ids)
    if ids.dim() != 1 or (out := _copy_of(rows, ids)) is None:
        out = torch.index_select(rows, 0, ids)
    return _gathered(out, weight, ids, NO_PADDING, unpooled_options(False))


def _ids_in(index: Any) -> Tensor | None:
    """The ids of ``weight[index]``, or None unless that copies whole rows into a new tensor."""
    if type(index) is tuple and len(index) == 2:
        is_all = index[1] is Ellipsis or (type(index[1]) is slice and index[1] == slice(None))
        index = index[0] if is_all else None
    is_array = type(index) is np.ndarray and index.dtype in (np.int64, np.int32)
    if is_array or (type(index) is list and index and all(type(x) is int for x in index)):
        index = torch.from_numpy(np.array(index))
    return index if _are_ids(index) and index.dim() else None  # one number gives a view


def _getitem(func: Any, weight: Any, index: Any) -> Any:
    if (ids := _ids_in(index)) is None or not (guard := eager_guard(weight)):
        return NotImplemented
    wrapped = ids.remainder(len(weight)).to(weight.device)  # negative ids count from the end
    if (out := _copy_of(rows := guard.rows(wrapped), ids)) is None:
        out = rows[ids]
    return _gathered(out, weight, wrapped, NO_PADDING, unpooled_options(False))


def _embedding_bag(func: Any, ids: Any, weight: Any, **call: Any) -> Any:
    offsets, weights = call["offsets"], call["per_sample_weights"]
    is_plain = (offsets is None or _are_ids(offsets)) and type(weights) in _WEIGHT_TYPES
    if not (is_plain and _are_ids(ids) and (guard := eager_guard(weight))):
        return NotImplemented
    # For scale_grad_by_freq torch miscounts the ids and our kernels do not, so torch must serve it.
    if call["scale_grad_by_freq"] or _is_irregular(ids, offsets, call["include_last_offset"]):
        return NotImplemented
    backend = default(rows := _rows(guard, ids, call["max_norm"]))
    if not backend.is_queued and _is_usual(ids, rows, **call):
        try:  # with padding or max, our kernel is many times as fast as torch's
            return eager.pool_guarded(_bag_lookup(ids, rows, **call)._replace(table=weight), rows)
        except (IndexError, ValueError):
            return NotImplemented
    out = func(ids, rows, **call)
    if not _learns(weight):
        return out
    lookup = _bag_lookup(ids, rows, **call)
    # torch gives the rows of the maxima, and not their places.
    argmax = backend.pool([lookup], True)[1][0] if lookup.options.mode.is_max else None
    return _recorded(out, lookup._replace(table=weight), argmax)


def _is_irregular(ids: Tensor, offsets: Tensor | None, has_last: bool) -> bool:
    """Whether torch may take these offsets, though they leave ids out or make no bags."""
    if offsets is None:
        return False
    if offsets.dim() != 1 or len(offsets) <= bool(has_last):
        return True
    return offsets.is_cpu and has_last and int(offsets[-1]) != ids.numel()


def _is_usual(ids: Tensor, rows: Tensor, offsets: Tensor | None, mode: Any, **call: Any) -> bool:
    """Whether torch takes this form of call on the CPU, and would sum as our kernel does."""
    if (weights := call["per_sample_weights"]) is not None:
        is_alike = (weights.shape, weights.dtype) == (ids.shape, rows.dtype)
        if weights.requires_grad or not (mode == "sum" and is_alike and weights.is_cpu):
            return False
    if mode not in ("sum", "mean", "max") or (mode == "max" and call["sparse"]):
        return False
    is_shaped = ids.dim() == (2 if offsets is None else 1) and ids.numel() > 0
    is_here = rows.is_cpu and ids.is_cpu and (offsets is None or offsets.is_cpu)
    is_padded = call["padding_idx"] is None or type(call["padding_idx"]) is int
    is_wide = rows.dtype not in HALF_DTYPES
    return is_shaped and is_here and is_padded and is_wide and call["max_norm"] is None


def _bag_lookup(ids: Tensor, rows: Tensor, offsets: Tensor | None, **call: Any) -> Lookup:
    """The `Lookup` for a call of ``F.embedding_bag`` that torch accepts."""
    open_end, weights = not call["include_last_offset"], call["per_sample_weights"]
    if offsets is not None and not rows.is_cpu:
        # There torch's first bag starts at 0 and its last takes the rest, whatever the offsets say.
        offsets, open_end = F.pad(offsets[1 : None if open_end else -1], (1, 0)), True
    if weights is not None:
        weights = weights.detach().to(sum_dtype(weights.dtype))
    bags = Bags(ids, offsets, None, open_end, padding_row(call["padding_idx"], len(rows)))
    return Lookup(rows, weights, bags, read_options(call["mode"], call["sparse"]))


HANDLERS: dict[Any, Callable[..., Any]] = {
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    Tensor.__getitem__: _getitem,
    Tensor.index_select: _index_select,
    torch.index_select: _index_select,
}
