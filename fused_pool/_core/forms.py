"""Turns a call in any input form into a `Lookup`, checking all that needs no look at the values."""

import operator
import sys
import warnings
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from . import errors
from .bags import NO_PADDING, TABLE_DTYPES, Bags, Lookup, Matrix, Options, sum_dtype
from .checks import check_count
from .modes import MODES, Mode, mode_named
from .packed import Packed

Array: TypeAlias = Tensor | np.ndarray
Ids: TypeAlias = Any  # an Array, or a SciPy CSR matrix

_STRIDED, _INT64, _INT32 = torch.strided, torch.int64, torch.int32
_USUAL_OPTIONS = {name: (Options(x, False), Options(x, True)) for name, x in MODES.items()}


class Call(NamedTuple):
    """The bags of a call, as the caller gave them."""

    ids: Ids
    offsets: Any
    lengths: Any
    weights: Any
    open_end: bool


def as_table(name: str, table: Any) -> Tensor:
    """A tensor on the same memory, which for a NumPy array may be read-only."""
    if isinstance(table, np.ndarray):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not writable")
            return torch.from_numpy(table)
    if not isinstance(table, Tensor):
        raise errors.TypeError(
            f"{name} must be a tensor or a NumPy array, not {type(table).__name__}"
        )
    return table


def check_table(weight: Any) -> None:
    if not isinstance(weight, Tensor):
        raise errors.TypeError(f"weight must be a tensor, not {type(weight).__name__}")
    check_dtype(weight.dtype, "weight")
    if weight.layout is not _STRIDED or weight.is_nested:
        raise errors.ValueError("weight must be a dense tensor, not a sparse or nested one")
    shape = weight.shape
    if len(shape) != 2 or shape[1] == 0:
        raise errors.ValueError(
            f"weight must be [rows, dim] with dim of 1 or more, not {list(shape)}"
        )


def check_dtype(dtype: torch.dtype, name: str = "dtype") -> None:
    if dtype not in TABLE_DTYPES:
        raise errors.TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {dtype}")


def check_renorm(max_norm: float, norm_type: float) -> None:
    if not (max_norm >= 0 and norm_type > 0):
        raise errors.ValueError(
            f"max_norm = {max_norm} and norm_type = {norm_type} must be positive"
        )


def read_options(
    mode: str, sparse: Any, by_frequency: Any = False, backend: str | None = None
) -> Options:
    if type(mode) is str and mode in _USUAL_OPTIONS and not by_frequency and backend is None:
        return _USUAL_OPTIONS[mode][1 if sparse else 0]  # making one would show in a small call
    options = Options(mode_named(mode), bool(sparse), bool(by_frequency), backend)
    if options.by_frequency and options.mode.is_max:
        raise errors.ValueError(f"mode {mode!r} does not support scale_grad_by_freq")
    return options


def padding_row(padding_idx: int | None, rows: int) -> int:
    if padding_idx is None:
        return NO_PADDING
    if isinstance(padding_idx, bool) or not hasattr(padding_idx, "__index__"):
        raise errors.TypeError(f"padding_idx must be an integer or None, not {padding_idx!r}")
    index = padding_idx if isinstance(padding_idx, int) else operator.index(padding_idx)
    if not -rows <= index < rows:
        raise errors.PaddingError(f"padding_idx = {index} is outside the table's {rows} rows")
    return index + rows if index < 0 else index


def drop_in_offsets(ids: Ids, offsets: Array | None) -> Array | None:
    """The offsets as torch takes them: refused with ids of several axes, ignored if jagged."""
    if offsets is None or getattr(ids, "ndim", 1) <= 1:
        return offsets
    if not getattr(ids, "is_nested", False):
        raise errors.ValueError(
            f"input has shape {list(ids.shape)}, so its rows are the bags and offsets must be None"
        )
    return None


def read_call(
    call: Call, table: Matrix, options: Options, padding_idx: int | None, raw: bool = False
) -> Lookup:
    """The lookup that a call asks for.

    ``raw`` ids are not row numbers, so none is padding yet, and as CSR they may have any columns.
    """
    (ids, offsets, lengths, weights, open_end), mode = call, options.mode
    if not isinstance(table, Packed):
        check_table(table)
    padding = NO_PADDING if raw else padding_row(padding_idx, table.shape[0])
    is_plain = type(ids) is Tensor and ids.layout is _STRIDED and not ids.is_nested
    if not is_plain and (unpacked := _unpack(ids, weights, mode, table, raw)) is not None:
        if offsets is not None or lengths is not None:
            raise errors.ValueError(
                "jagged and CSR ids hold their own bags: give no offsets or lengths"
            )
        ids, offsets, weights = unpacked
        open_end = False

    device = table.device
    ids = _indices("ids", ids, device)
    if weights is not None:
        weights = _weights(weights, ids, mode, table)

    axes = ids.dim()
    if axes == 0:
        raise errors.ValueError("ids must have at least one axis")
    if offsets is not None:
        if lengths is not None:
            raise errors.ValueError("give offsets or lengths, not both")
        offsets = _bounds("offsets", offsets, device)
        if axes == 3 and ids.shape[2] == 1:
            ids = ids.squeeze(2)
            weights = None if weights is None else weights.squeeze(2)
        elif axes > 2:
            raise errors.ValueError(
                f"with offsets, ids must be [N], [N, K] or [N, K, 1], not {list(ids.shape)}"
            )
    elif lengths is not None:
        lengths = _bounds("lengths", lengths, device)
        if axes > 2:
            raise errors.ValueError(
                f"with lengths, ids must be [N] or [B, L], not {list(ids.shape)}"
            )
        if axes == 2 and lengths.shape[0] != ids.shape[0]:
            raise errors.ValueError(
                f"there are {lengths.shape[0]} lengths for {ids.shape[0]} rows of padded ids; "
                "[N, K] slots take offsets, not lengths"
            )
    elif axes == 1:
        raise errors.ValueError("1-D ids need offsets or lengths; for a single bag, pass ids[None]")
    return Lookup(table, weights, Bags(ids, offsets, lengths, open_end, padding), options)


def _tensor(name: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, np.ndarray):
        value = _from_numpy(name, value)
    elif not isinstance(value, Tensor):
        raise errors.TypeError(
            f"{name} must be a tensor or a NumPy array, not {type(value).__name__}"
        )
    elif value.layout is not _STRIDED or value.is_nested:
        raise errors.ValueError(f"{name} must be a dense tensor here, not a sparse or nested one")
    if value.device != device:
        raise errors.ValueError(f"{name} is on {value.device}, but the table is on {device}")
    return value


def _from_numpy(name: str, array: np.ndarray) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array).clone()
    if array.dtype.kind not in "iuf":
        raise errors.TypeError(f"{name} has the NumPy dtype {array.dtype}, which cannot be used")
    if isinstance(array, np.ma.MaskedArray):
        raise errors.TypeError(
            f"{name} is a masked array; fill it, and pass padding_idx or lengths"
        )
    check_count(array.size, name)
    # A copy: no version counter guards the array between forward and backward.
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def _indices(name: str, value: Any, device: torch.device) -> Tensor:
    tensor = _tensor(name, value, device)
    if tensor.dtype is not _INT64 and tensor.dtype is not _INT32:
        raise errors.TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")
    return tensor


def _bounds(name: str, value: Any, device: torch.device) -> Tensor:
    tensor = _indices(name, value, device)
    if tensor.dim() != 1:
        raise errors.ValueError(f"{name} must have one axis, not shape {list(tensor.shape)}")
    return tensor


def _weights(value: Any, ids: Tensor, mode: Mode, table: Matrix) -> Tensor:
    if mode.is_max:
        raise errors.UnsupportedError(f"mode {mode.name!r} takes no per_sample_weights")
    weights = _tensor("per_sample_weights", value, table.device)
    if not weights.is_floating_point():
        raise errors.TypeError(f"per_sample_weights must have a float dtype, not {weights.dtype}")
    if weights.shape != ids.shape:
        raise errors.ValueError(
            f"per_sample_weights has shape {list(weights.shape)}, but ids has {list(ids.shape)}"
        )
    dtype = sum_dtype(table.dtype)
    if weights.dtype is dtype:
        return weights
    if not torch.compiler.is_compiling():
        check_count(weights.numel(), "ids in one call")
    return weights.to(dtype)


def _unpack(
    ids: Ids, weights: Any, mode: Mode, table: Matrix, raw: bool
) -> tuple[Any, Any, Any] | None:
    """The flat ids, offsets and weights of a form that holds its own bags; else None."""
    if isinstance(ids, Tensor):
        if ids.is_nested:
            return _unpack_jagged(ids, weights)
        if ids.layout is _STRIDED:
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
        # SciPy allows spare room after the last entry.
        columns, offsets = ids.indices[: ids.nnz], ids.indptr
        values = torch.from_numpy(ids.data[: ids.nnz].astype(np.float64))
    else:
        return None

    if weights is not None:
        raise errors.ValueError("the values of CSR ids are the weights: give no per_sample_weights")
    if len(ids.shape) != 2 or values.dim() != 1 or (ids.shape[1] > table.shape[0] and not raw):
        raise errors.ValueError(
            f"CSR ids must be [bags, at most the table's {table.shape[0]} rows], "
            f"not {list(ids.shape)}"
        )
    if values.is_complex():
        raise errors.TypeError(f"the values of CSR ids must be real, not {values.dtype}")
    if not mode.is_max:
        return columns, offsets, values.to(sum_dtype(table.dtype))
    if (values != 1).any():
        raise errors.ValueError(
            f"mode {mode.name!r} takes no weights, so the values of CSR ids must all be 1"
        )
    return columns, offsets, None


def _unpack_jagged(ids: Any, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    if ids.layout is not torch.jagged or ids.dim() != 2:
        raise errors.ValueError(
            "nested ids must be made with layout=torch.jagged from 1-D components"
        )
    flat, offsets = _components(ids)
    if weights is None:
        return flat, offsets, None
    if getattr(weights, "layout", None) is not torch.jagged:
        raise errors.ValueError("with jagged ids, per_sample_weights must be jagged too")
    flat_weights, weight_offsets = _components(weights)
    if weight_offsets is not offsets and not torch.equal(weight_offsets.long(), offsets.long()):
        raise errors.ValueError("the components of per_sample_weights and of ids differ in length")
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
        raise errors.ValueError(
            f"a jagged component lies outside the tensor's {len(values)} values"
        )
    packed = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    shifts = torch.repeat_interleave(starts - packed[:-1], lengths)
    return values[shifts + torch.arange(len(shifts), device=values.device)], packed
