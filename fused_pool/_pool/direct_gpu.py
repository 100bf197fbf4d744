"""The direct route's end on a GPU, where Python must make the checks that the extension would.

It takes only the usual calls, whose checks are few. The kernels check the values.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from .._backends import Backend
from .._core.bags import TABLE_DTYPES, Lookup, stored, sum_dtype
from .._core.modes import UNPOOLED
from .._core.packed import Packed
from . import eager

_INTEGERS = torch.int64, torch.int32
_STRIDED = torch.strided


def _is_usual(lookup: Lookup, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `read_call` would accept this lookup unchanged, on this device and in this dtype."""
    table, weights, (ids, offsets, lengths, _, _), options = lookup
    for x in stored(table), ids, offsets, weights:
        if x is not None and (x.layout is not _STRIDED or x.is_nested or x.device != device):
            return False
    if lengths is not None or table.dtype is not dtype or ids.dtype not in _INTEGERS:
        return False
    if len(shape := table.shape) != 2 or shape[1] == 0:
        return False
    if weights is not None and (
        options.mode.is_max or weights.shape != ids.shape or weights.dtype is not sum_dtype(dtype)
    ):
        return False
    if offsets is None:
        return ids.dim() >= 2
    return ids.dim() == offsets.dim() == 1 and offsets.dtype in _INTEGERS and offsets.numel() > 0


def pool(lookups: Sequence[Lookup], learns: bool, backend: Backend) -> Tensor | None:
    """The lookups' results side by side, or None if they need a longer route."""
    table, _, bags, options = lookups[0]
    device, dtype = table.device, table.dtype
    if dtype not in TABLE_DTYPES:
        return None
    for x in lookups:
        if x.options.backend not in (None, backend.name) or not _is_usual(x, device, dtype):
            return None
    if len(lookups) > 1:
        size = bags.size()
        if any(type(x.table) is Packed or x.bags.size() != size for x in lookups):
            return None
    out = eager.pool_on(backend, lookups, learns)
    if options.mode is UNPOOLED and bags.ids.dim() != 2:
        return _torch.reshape_own(out, (*bags.ids.shape[:-1], out.shape[1]))
    return out
