"""The forms of ids that hold their own bags: lists, jagged tensors and CSR matrices."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from . import errors
from .arrays import from_column
from .bags import Matrix, sum_dtype
from .checks import check_count
from .columns import arrow_bags, read_column
from .modes import Mode


def unpack(
    ids: Any, weights: Any, mode: Mode, table: Matrix, raw: bool
) -> tuple[Any, Any, Any, Any] | None:
    """The flat ids, offsets, lengths and weights of a form that holds its own bags; else None."""
    if isinstance(ids, Tensor):
        if ids.is_nested:
            return _unpack_jagged(ids, weights)
        if ids.layout is torch.strided:
            return None
        if ids.layout is not torch.sparse_csr:
            raise errors.ValueError(
                f"sparse ids must be CSR, not {ids.layout}: call .to_sparse_csr()"
            )
        columns, offsets, values = ids.col_indices(), ids.crow_indices(), ids.values()
    elif (scipy := sys.modules.get("scipy.sparse")) and scipy.issparse(ids):
        if ids.format != "csr":
            raise errors.ValueError(
                f"sparse ids must be CSR, not {ids.format.upper()}: call .tocsr()"
            )
        if ids.dtype.kind == "c":
            raise errors.TypeError(f"the values of CSR ids must be real, not {ids.dtype}")
        check_count(ids.nnz, "ids")
        # SciPy allows spare room after the last entry.
        columns, offsets = ids.indices[: ids.nnz], ids.indptr
        values = torch.from_numpy(ids.data[: ids.nnz].astype(np.float64))
    elif isinstance(ids, np.ndarray) and torch.compiler.is_dynamo_compiling():
        return None
    elif weights is None and (pair := arrow_bags(ids, torch.is_grad_enabled())):
        return pair[0].to(table.device), pair[1].to(table.device), None, None
    else:
        return _unpack_lists(ids, weights, table.device)

    if weights is not None:
        raise errors.ValueError("the values of CSR ids are the weights: give no per_sample_weights")
    if len(ids.shape) != 2 or values.dim() != 1 or (ids.shape[1] > table.shape[0] and not raw):
        raise errors.ValueError(
            f"CSR ids must be [bags, at most the table's {table.shape[0]} rows], "
            f"not {list(ids.shape)}"
        )
    if not torch.compiler.is_compiling():
        check_count(values.numel(), "ids")
    if values.is_complex():
        raise errors.TypeError(f"the values of CSR ids must be real, not {values.dtype}")
    if not mode.is_max:
        return columns, offsets, None, values.to(sum_dtype(table.dtype))
    if (values != 1).any():
        raise errors.ValueError(
            f"mode {mode.name!r} takes no weights, so the values of CSR ids must all be 1"
        )
    return columns, offsets, None, None


@_torch.untraced
def _unpack_lists(ids: Any, weights: Any, device: torch.device) -> Any:
    if (bags := read_column("ids", ids)) is None or not bags.has_lists:
        return None
    if weights is not None:
        factors = read_column("per_sample_weights", weights)
        if factors is None or not np.array_equal(factors.counts(), bags.counts()):
            raise errors.ValueError("per_sample_weights must be a column or lists shaped like ids")
        weights = from_column("per_sample_weights", factors.values, device, np.float32)
    flat = from_column("ids", bags.values, device, np.int64)
    return flat, None, from_column("lengths", bags.counts(), device, np.int64), weights


def _unpack_jagged(ids: Any, weights: Any) -> tuple[Tensor, Tensor, None, Tensor | None]:
    if ids.layout is not torch.jagged or ids.dim() != 2:
        raise errors.ValueError(
            "nested ids must be made with layout=torch.jagged from 1-D components"
        )
    flat, offsets = _components(ids)
    if weights is None:
        return flat, offsets, None, None
    if getattr(weights, "layout", None) is not torch.jagged:
        raise errors.ValueError("with jagged ids, per_sample_weights must be jagged too")
    flat_weights, weight_offsets = _components(weights)
    if weight_offsets is not offsets and not torch.equal(weight_offsets.long(), offsets.long()):
        raise errors.ValueError("the components of per_sample_weights and of ids differ in length")
    return flat, offsets, None, flat_weights


def _components(jagged: Any) -> tuple[Tensor, Tensor]:
    values, offsets, lengths = jagged.values(), jagged.offsets(), jagged.lengths()
    if lengths is None:
        if torch.compiler.is_compiling() or values.is_meta:
            return values, offsets
        first, last = int(offsets[0]), int(offsets[-1])
        if first == 0 and last == len(values):
            return values, offsets
        lengths = offsets.diff()
    # A view, whose components have gaps around them.
    starts = offsets[: len(lengths)]
    if ((starts < 0) | (lengths < 0) | (lengths > len(values) - starts)).any():
        raise errors.ValueError(
            f"a jagged component lies outside the tensor's {len(values)} values"
        )
    packed = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    check_count(int(packed[-1]), "ids")  # components may overlap
    shifts = torch.repeat_interleave(starts - packed[:-1], lengths)
    return values[shifts + torch.arange(len(shifts), device=values.device)], packed
