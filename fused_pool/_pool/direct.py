"""The direct route: an ordinary call goes straight to the extension, or to Triton's kernels.

Checks in Python take longer than a small batch does. The extension makes them all again, so it is
tried first. If it declines, these functions give None, and a longer route then serves the call or
words the error.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._backends import BACKENDS, NATIVE, default
from .._core.bags import HALF_DTYPES, NO_PADDING, Bags, Lookup, Options, new
from .._core.columns import arrow_bags
from .._core.modes import UNPOOLED
from .._core.packed import Packed
from .._extension import kernels
from .._torch import PLAIN_TYPES
from .._weight.published import PublishedWeight
from . import direct_gpu, eager

BOUNDS = Tensor, type(None)  # the types of offsets and lengths that it takes
GAPS = object()  # as padding_idx: an id equal to the number of rows is left out


def _is_for_mkl(table: Tensor, options: Options) -> bool:
    """Whether the call names MKL, and MKL can serve it with no error or warning."""
    mkl = BACKENDS["mkl"]
    is_named = options.backend == "mkl" and not torch.are_deterministic_algorithms_enabled()
    return is_named and not (mkl.refusal(table, options.mode) or mkl.load())


def pool(
    calls: Iterable[tuple[Any, ...]], is_alone: bool = True, is_seen: bool = True
) -> Tensor | None:
    """Pool some calls side by side, or return None if they need a longer route.

    A call is a table's rows, the fields of `Call`, ``padding_idx``, and its options or None.
    """
    if not _torch.is_eager(unprofiled=True):
        return None
    lookups, learns, use_mkl = [], False, False
    backend: Any = None  # of the first table's device
    for table, ids, offsets, lengths, weights, open_end, padding, options in calls:
        data = table.data if type(table) is Packed else table
        if options is None or type(data) not in PLAIN_TYPES:
            return None
        if type(data) is PublishedWeight and is_seen and type(calls) is list:
            with _torch.without_subclasses():  # else each look at it goes through Python
                return pool(calls, is_alone, False)
        backend = backend or (BACKENDS["native"] if data.is_cpu else default(data))
        if not (data.is_cpu or backend.is_queued):
            return None
        use_mkl = options.backend not in NATIVE and not backend.is_queued
        if use_mkl and not (is_alone and _is_for_mkl(data, options)):
            return None
        if type(ids) is not Tensor:
            is_bare = offsets is None and lengths is None and weights is None
            is_column = is_bare and options.mode is not UNPOOLED
            if not (is_column and (pair := arrow_bags(ids, torch.is_grad_enabled()))):
                return None
            (ids, offsets), open_end = pair, False
        if type(offsets) not in BOUNDS or type(lengths) not in BOUNDS:
            return None
        if options.mode is not UNPOOLED:
            if ids.dim() > (2 if offsets is None else 1):
                return None
        elif ids.layout is torch.strided and not ids.is_nested:
            ids = ids.unsqueeze(-1)
        else:
            return None
        if weights is not None:
            if type(weights) is not Tensor or weights.requires_grad:
                return None
            if weights.dtype in HALF_DTYPES and weights.is_contiguous():
                weights = weights.float()
        if padding is None:
            padding = NO_PADDING
        elif padding is GAPS:
            padding = data.shape[0]
        elif not (type(padding) is int and data.dim() == 2 and 0 <= padding < data.shape[0]):
            return None
        bags = new(Bags, (ids, offsets, lengths, open_end, padding))
        lookups.append(new(Lookup, (table, weights, bags, options)))
        learns = learns or data.requires_grad
    learns = learns and torch.is_grad_enabled()
    if backend.is_queued:
        with _torch.without_subclasses():  # a published weight would take a kernel for a writer
            return direct_gpu.pool(lookups, learns, backend)
    if isinstance(result := kernels.pool(lookups, learns, use_mkl, True), str):
        return None
    name = "mkl" if use_mkl else "native"
    return eager.record(*result, lookups, BACKENDS[name]) if learns else result[0]
