"""The lookups that a guarded weight knows.

torch computes the result from the plain rows, so its bits, its checks and its errors are torch's.
Only the backward pass is ours: the result joins the graph at the node that defers the gradient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .._backends import default, faults
from .._core.bags import NO_PADDING, TABLE_DTYPES, Bags, Lookup, Options, new
from .._core.forms import padding_row, read_options, unpooled_options
from .._pool import eager
from .._weight.guard import Guard, guard_of

_ID_DTYPES = torch.int64, torch.int32
_WEIGHT_TYPES = type(None), *_torch.PLAIN_TYPES  # of per-id weights


def eager_guard(weight: Any) -> Guard | None:
    """The guard of a table of floats, if nothing traces, transforms or captures its use."""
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
    if max_norm is not None:  # the call will write to them
        guard.open()
    return guard.rows(ids)


def _recorded(out: Tensor, lookup: Lookup, argmax: Tensor | None = None) -> Tensor:
    """Put torch's result into the graph, as if our forward pass had given it."""
    with _torch.without_subclasses():
        table: Any = lookup.table
        # With learnt per-id weights it is in the graph already, by the way that leads to those.
        own = torch.zeros_like(out) if out.requires_grad else out
        own = eager.record(own, [argmax], [lookup], default(table))
        return own if own is out else out + own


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
    out = func(ids, rows := _rows(guard, ids, options["max_norm"]), **options)
    padding = padding_row(options["padding_idx"], len(rows))
    return _gathered(out, weight, ids, padding, unpooled_options(sparse, by_frequency))


def _index_select(func: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
    weight, dim, ids = map(given.get, ("input", "dim", "index"))
    is_by_row = len(args) + len(kwargs) == 3 and type(dim) is int and dim in (0, -2)
    if not (is_by_row and _are_ids(ids) and (guard := eager_guard(weight))):
        return NotImplemented
    out = torch.index_select(guard.rows(ids), 0, ids)  # type: ignore[arg-type]
    return _gathered(out, weight, ids, NO_PADDING, unpooled_options(False))  # type: ignore[arg-type]


def _ids_in(index: Any) -> Tensor | None:
    """The ids of ``weight[index]``, if it picks whole rows into a tensor of their own."""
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
    rows = ids.remainder(len(weight)).to(weight.device)  # negative ids count from the end
    out = guard.rows(rows)[ids]
    return _gathered(out, weight, rows, NO_PADDING, unpooled_options(False))


def _embedding_bag(func: Any, ids: Any, weight: Any, **options: Any) -> Any:
    offsets, weights = options["offsets"], options["per_sample_weights"]
    if not (_are_ids(ids) and (guard := eager_guard(weight))):
        return NotImplemented
    is_plain = (offsets is None or _are_ids(offsets)) and type(weights) in _WEIGHT_TYPES
    # torch's count of each id differs from the true one, which ours is.
    if not is_plain or options["scale_grad_by_freq"] or _is_irregular(ids, offsets, options):
        return NotImplemented
    out = func(ids, rows := _rows(guard, ids, options["max_norm"]), **options)
    if not _learns(weight):
        return out
    open_end = not options["include_last_offset"]
    if offsets is not None and not rows.is_cpu:
        # There torch's first bag starts at 0 and its last takes the rest, whatever the offsets say.
        offsets, open_end = F.pad(offsets[1 : len(out)], (1, 0)), True
    if weights is not None:
        weights = weights.detach().to(torch.promote_types(weights.dtype, torch.float32))
    bags = Bags(ids, offsets, None, open_end, padding_row(options["padding_idx"], len(rows)))
    lookup = Lookup(weight, weights, bags, read_options(options["mode"], options["sparse"]))
    argmax = None
    if lookup.options.mode.is_max:  # torch gives the maxima's rows, and not their places
        argmax = default(rows).pool([lookup._replace(table=rows)], True)[1][0]
    return _recorded(out, lookup, argmax)


def _is_irregular(ids: Tensor, offsets: Tensor | None, options: dict[str, Any]) -> bool:
    """Whether torch may take these offsets, though they leave ids out or make no bags."""
    if offsets is None:
        return False
    if offsets.dim() != 1 or len(offsets) <= bool(options["include_last_offset"]):
        return True
    return offsets.is_cpu and options["include_last_offset"] and int(offsets[-1]) != ids.numel()


HANDLERS: dict[Any, Callable[..., Any]] = {
    F.embedding: _embedding,
    F.embedding_bag: _embedding_bag,
    Tensor.__getitem__: _getitem,
    Tensor.index_select: _index_select,
    torch.index_select: _index_select,
}
