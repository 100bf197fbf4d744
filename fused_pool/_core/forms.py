"""Turns a call in any input form into a `Lookup`, checking all that needs no look at the values."""

import operator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import _torch
from . import errors
from .arrays import Array, as_indices, as_tensor
from .bags import NO_PADDING, TABLE_DTYPES, Bags, Lookup, Matrix, Options, sum_dtype
from .modes import MODES, UNPOOLED, Mode, mode_named
from .packed import Packed
from .ragged import unpack

Ids: TypeAlias = Any  # an Array, or a form that holds its own bags

_STRIDED = torch.strided
_USUAL_OPTIONS = {name: (Options(x, False), Options(x, True)) for name, x in MODES.items()}
_UNPOOLED_OPTIONS = Options(UNPOOLED, False), Options(UNPOOLED, True)


class Call(NamedTuple):
    """The bags of a call, as the caller gave them."""

    ids: Ids
    offsets: Any
    lengths: Any
    weights: Any
    open_end: bool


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


def unpooled_options(sparse: Any, by_frequency: Any = False, backend: str | None = None) -> Options:
    if not by_frequency and backend is None:
        return _UNPOOLED_OPTIONS[1 if sparse else 0]
    return Options(UNPOOLED, bool(sparse), bool(by_frequency), backend)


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
    if mode is UNPOOLED:
        singly = _bags_of_one(ids, table.device, raw)
        return Lookup(table, None, Bags(singly, None, None, False, padding), options)
    is_plain = type(ids) is Tensor and ids.layout is _STRIDED and not ids.is_nested
    if not is_plain and (unpacked := unpack(ids, weights, mode, table, raw)) is not None:
        if offsets is not None or lengths is not None:
            raise errors.ValueError(
                "lists, jagged and CSR ids hold their own bags: give no offsets or lengths"
            )
        ids, offsets, lengths, weights = unpacked
        open_end = False

    device = table.device
    ids = as_indices("ids", ids, device)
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
        raise errors.ValueError(
            "1-D ids need offsets or lengths; for one id a bag, pass ids[:, None], and for a "
            "single bag, ids[None] (as lists: [[x] for x in ids], and [ids])"
        )
    return Lookup(table, weights, Bags(ids, offsets, lengths, open_end, padding), options)


def shaped(out: Tensor, lookup: Lookup, ids: Ids) -> Tensor:
    """The operator's ``[bags, dim]`` as the caller gets it, who gave these ``ids``."""
    if lookup.options.mode is not UNPOOLED:
        return lookup.bags.shaped(out)
    shape = () if getattr(ids, "ndim", 1) == 0 else lookup.bags.ids.shape[:-1]
    if len(shape) != 1:  # autograd forbids some changes to a view, and torch's result is none
        out = _torch.reshape_own(out, (*shape, out.shape[1]))
    if isinstance(ids, Tensor) and ids.is_nested:
        jagged: Any = ids
        return torch.nested.nested_tensor_from_jagged(out, jagged.offsets(), jagged.lengths())
    return out


def _bags_of_one(ids: Any, device: torch.device, raw: bool) -> Tensor:
    if isinstance(ids, Tensor) and ids.is_nested:
        if ids.layout is not torch.jagged or (ids.dim() > 2 and not ids.is_contiguous()):
            raise errors.ValueError("nested ids must be made with layout=torch.jagged")
        if raw and not ids.is_contiguous():
            raise errors.ValueError("the gaps in jagged ids would take rows: call .contiguous()")
        ids = ids.values()
    ids = as_indices("ids", ids, device)
    return ids.unsqueeze(-1) if ids.dim() else ids.view(1, 1)


def _bounds(name: str, value: Any, device: torch.device) -> Tensor:
    tensor = as_indices(name, value, device)
    if tensor.dim() != 1:
        raise errors.ValueError(f"{name} must have one axis, not shape {list(tensor.shape)}")
    return tensor


def _weights(value: Any, ids: Tensor, mode: Mode, table: Matrix) -> Tensor:
    if mode.is_max:
        raise errors.UnsupportedError(f"mode {mode.name!r} takes no per_sample_weights")
    weights = as_tensor("per_sample_weights", value, table.device)
    if not weights.is_floating_point():
        raise errors.TypeError(f"per_sample_weights must have a float dtype, not {weights.dtype}")
    if weights.shape != ids.shape:
        raise errors.ValueError(
            f"per_sample_weights has shape {list(weights.shape)}, but ids has {list(ids.shape)}"
        )
    return weights.to(sum_dtype(table.dtype))
