"""Turns each input form into `Bags`, checking all that needs no look at the values."""

import operator
import sys
import warnings
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ._bags import MODES, NO_PADDING, TABLE_DTYPES, Bags, sum_dtype
from ._checks import check_count

Array: TypeAlias = Tensor | np.ndarray
Ids: TypeAlias = Any  # an Array, or a SciPy CSR matrix

_STRIDED, _INT64, _INT32 = torch.strided, torch.int64, torch.int32


def as_table(name: str, table: Any) -> Tensor:
    """A tensor on the same memory, which for a NumPy array may be read-only."""
    if isinstance(table, np.ndarray):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not writable")
            return torch.from_numpy(table)
    if not isinstance(table, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(table).__name__}")
    return table


def check_table(weight: Tensor) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, not {type(weight).__name__}")
    if weight.dtype not in TABLE_DTYPES:
        raise TypeError(f"weight must be float32, float64, float16 or bfloat16, not {weight.dtype}")
    if weight.layout is not _STRIDED or weight.is_nested:
        raise ValueError("weight must be a dense tensor, not a sparse or nested one")
    shape = weight.shape
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"weight must be [rows, dim] with dim of 1 or more, not {list(shape)}")


def check_mode(mode: str) -> None:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"mode is {mode!r}; expected 'sum', 'mean', 'sqrtn' or 'max'")


def padding_row(padding_idx: int | None, rows: int) -> int:
    if padding_idx is None:
        return NO_PADDING
    if isinstance(padding_idx, bool) or not hasattr(padding_idx, "__index__"):
        raise TypeError(f"padding_idx must be an integer or None, not {padding_idx!r}")
    index = padding_idx if isinstance(padding_idx, int) else operator.index(padding_idx)
    if not -rows <= index < rows:
        raise ValueError(f"padding_idx = {index} is outside the table's {rows} rows")
    return index + rows if index < 0 else index


def drop_in_offsets(ids: Ids, offsets: Array | None) -> Array | None:
    """torch refuses offsets with ids of several axes, but ignores them with jagged ids."""
    if offsets is None or getattr(ids, "ndim", 1) <= 1:
        return offsets
    if not getattr(ids, "is_nested", False):
        raise ValueError(
            f"input has shape {list(ids.shape)}, so its rows are the bags and offsets must be None"
        )
    return None


def read_bags(
    ids: Ids,
    offsets: Array | None,
    lengths: Array | None,
    weights: Array | None,
    open_end: bool,
    padding: int,
    mode: str,
    table: Tensor,
    raw: bool = False,
) -> tuple[Bags, Tensor | None, tuple[int, ...] | None]:
    """Return the bags, their weights, and the result's shape unless that is ``[bags, dim]``.

    ``raw`` ids are not row numbers, so a CSR matrix of them may have any number of columns.
    """
    is_plain = type(ids) is Tensor and ids.layout is _STRIDED and not ids.is_nested
    if not is_plain and (unpacked := _unpack(ids, weights, mode, table, raw)) is not None:
        if offsets is not None or lengths is not None:
            raise ValueError("jagged and CSR ids hold their own bags: give no offsets or lengths")
        ids, offsets, weights = unpacked
        open_end = False

    device = table.device
    ids = _indices("ids", ids, device)
    if weights is not None:
        weights = _weights(weights, ids, mode, table)

    axes = ids.dim()
    shape: tuple[int, ...] | None = None
    if axes == 0:
        raise ValueError("ids must have at least one axis")
    if offsets is not None:
        if lengths is not None:
            raise ValueError("give offsets or lengths, not both")
        offsets = _bounds("offsets", offsets, device)
        if axes == 3 and ids.shape[2] == 1:
            ids = ids.squeeze(2)
            weights = None if weights is None else weights.squeeze(2)
        elif axes > 2:
            raise ValueError(
                f"with offsets, ids must be [N], [N, K] or [N, K, 1], not {list(ids.shape)}"
            )
        if axes > 1:
            shape = (offsets.shape[0] - 1, ids.shape[1] * table.shape[1])
    elif lengths is not None:
        lengths = _bounds("lengths", lengths, device)
        if axes > 2:
            raise ValueError(f"with lengths, ids must be [N] or [B, L], not {list(ids.shape)}")
        if axes == 2 and lengths.shape[0] != ids.shape[0]:
            raise ValueError(
                f"there are {lengths.shape[0]} lengths for {ids.shape[0]} rows of padded ids; "
                "[N, K] slots take offsets, not lengths"
            )
    elif axes == 1:
        raise ValueError("1-D ids need offsets or lengths; for a single bag, pass ids[None]")
    elif axes > 2:
        shape = (*ids.shape[:-1], table.shape[1])
    return Bags(ids, offsets, lengths, open_end, padding), weights, shape


def _tensor(name: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, np.ndarray):
        value = _from_numpy(name, value)
    elif not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(value).__name__}")
    elif value.layout is not _STRIDED or value.is_nested:
        raise ValueError(f"{name} must be a dense tensor here, not a sparse or nested one")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the table is on {device}")
    return value


def _from_numpy(name: str, array: np.ndarray) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array).clone()
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} has the NumPy dtype {array.dtype}, which cannot be used")
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; fill it, and pass padding_idx or lengths")
    check_count(array.size, name)
    # A copy: no version counter guards the array between forward and backward.
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def _indices(name: str, value: Any, device: torch.device) -> Tensor:
    tensor = _tensor(name, value, device)
    if tensor.dtype is not _INT64 and tensor.dtype is not _INT32:
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    return tensor


def _bounds(name: str, value: Any, device: torch.device) -> Tensor:
    tensor = _indices(name, value, device)
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one axis, not shape {list(tensor.shape)}")
    return tensor


def _weights(value: Any, ids: Tensor, mode: str, table: Tensor) -> Tensor:
    if mode == "max":
        raise ValueError("mode 'max' takes no per_sample_weights")
    weights = _tensor("per_sample_weights", value, table.device)
    if not weights.is_floating_point():
        raise TypeError(f"per_sample_weights must have a float dtype, not {weights.dtype}")
    if weights.shape != ids.shape:
        raise ValueError(
            f"per_sample_weights has shape {list(weights.shape)}, but ids has {list(ids.shape)}"
        )
    dtype = sum_dtype(table.dtype)
    if weights.dtype is dtype:
        return weights
    if not torch.compiler.is_compiling():
        check_count(weights.numel(), "ids in one call")
    return weights.to(dtype)


def _unpack(
    ids: Ids, weights: Any, mode: str, table: Tensor, raw: bool
) -> tuple[Any, Any, Any] | None:
    """The flat ids, offsets and weights of a form that holds its own bags; else None."""
    if isinstance(ids, Tensor):
        if ids.is_nested:
            return _unpack_jagged(ids, weights)
        if ids.layout is _STRIDED:
            return None
        if ids.layout is not torch.sparse_csr:
            raise ValueError(f"sparse ids must be CSR, not {ids.layout}: call .to_sparse_csr()")
        columns, offsets, values = ids.col_indices(), ids.crow_indices(), ids.values()
    elif (scipy := sys.modules.get("scipy.sparse")) and scipy.issparse(ids):
        if ids.format != "csr":
            raise ValueError(f"sparse ids must be CSR, not {ids.format.upper()}: call .tocsr()")
        if ids.dtype.kind == "c":
            raise TypeError(f"the values of CSR ids must be real, not {ids.dtype}")
        # SciPy allows spare room after the last entry.
        columns, offsets = ids.indices[: ids.nnz], ids.indptr
        values = torch.from_numpy(ids.data[: ids.nnz].astype(np.float64))
    else:
        return None

    if weights is not None:
        raise ValueError("the values of CSR ids are the weights: give no per_sample_weights")
    if len(ids.shape) != 2 or values.dim() != 1 or (ids.shape[1] > table.shape[0] and not raw):
        raise ValueError(
            f"CSR ids must be [bags, at most the table's {table.shape[0]} rows], "
            f"not {list(ids.shape)}"
        )
    if values.is_complex():
        raise TypeError(f"the values of CSR ids must be real, not {values.dtype}")
    if mode != "max":
        return columns, offsets, values.to(sum_dtype(table.dtype))
    if (values != 1).any():
        raise ValueError("mode 'max' takes no weights, so the values of CSR ids must all be 1")
    return columns, offsets, None


def _unpack_jagged(ids: Any, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    if ids.layout is not torch.jagged or ids.dim() != 2:
        raise ValueError("nested ids must be made with layout=torch.jagged from 1-D components")
    flat, offsets = _components(ids)
    if weights is None:
        return flat, offsets, None
    if getattr(weights, "layout", None) is not torch.jagged:
        raise ValueError("with jagged ids, per_sample_weights must be jagged too")
    flat_weights, weight_offsets = _components(weights)
    if weight_offsets is not offsets and not torch.equal(weight_offsets.long(), offsets.long()):
        raise ValueError("the components of per_sample_weights and of ids differ in length")
    return flat, offsets, flat_weights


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
        raise ValueError(f"a jagged component lies outside the tensor's {len(values)} values")
    packed = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    shifts = torch.repeat_interleave(starts - packed[:-1], lengths)
    return values[shifts + torch.arange(len(shifts), device=values.device)], packed
