"""Turns one argument into a dense tensor on the table's device, in a dtype that kernels read."""

import warnings
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from . import errors
from .checks import MAX_IDS, check_count
from .columns import read_column

Array: TypeAlias = Any  # a tensor, a NumPy array, a list, or a data library's column

_STRIDED, _INT64, _INT32 = torch.strided, torch.int64, torch.int32
_WIDER = dict.fromkeys((torch.int8, torch.uint8, torch.int16, torch.uint16), _INT32)
_WIDER[torch.uint32] = _INT64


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


def as_tensor(name: str, value: Any, device: torch.device) -> Tensor:
    if isinstance(value, np.ndarray):
        value = _from_numpy(name, value)
    elif not isinstance(value, Tensor):
        return _from_flat_column(name, value, device)
    elif value.layout is not _STRIDED or value.is_nested:
        raise errors.ValueError(f"{name} must be a dense tensor here, not a sparse or nested one")
    if value.device != device:
        raise errors.ValueError(f"{name} is on {value.device}, but the table is on {device}")
    if not torch.compiler.is_compiling():  # an expanded view takes no memory until it is copied
        check_count(value.numel(), f"{name} in one call", MAX_IDS + (name == "offsets"))
    return value


def as_indices(name: str, value: Any, device: torch.device) -> Tensor:
    """Integers as int32 or int64. A uint64 keeps its bits, so that every hash is a raw id."""
    tensor = as_tensor(name, value, device)
    if (dtype := tensor.dtype) is _INT64 or dtype is _INT32:
        return tensor
    if dtype is torch.uint64:
        return tensor.view(_INT64)
    if dtype not in _WIDER:
        if tensor.is_floating_point() and _torch.is_eager() and not tensor.is_meta:
            refuse_nulls_as_floats(name, int(tensor.isnan().sum()))
        raise errors.TypeError(f"{name} must have an integer dtype, not {dtype}")
    return tensor.to(_WIDER[dtype])


def refuse_nulls_as_floats(name: str, nulls: int) -> None:
    """Raise for a float column of ids if it has nulls, which are then why it is not of integers."""
    if nulls:
        raise errors.TypeError(
            f"{name} must have an integer dtype, but its {nulls} nulls have turned it into floats, "
            "which round large ids. Read it with a nullable type, such as pandas' Int64, or fill "
            "the nulls first"
        )


def from_column(name: str, values: np.ndarray, device: torch.device, if_empty: type) -> Tensor:
    if not values.size and values.dtype.kind not in "iu":  # its type was inferred from nothing
        values = values.astype(if_empty)
    return _from_numpy(name, values).to(device)


@_torch.untraced
def _from_flat_column(name: str, value: Any, device: torch.device) -> Tensor:
    column = read_column(name, value)
    if column is None or (column.has_lists and len(column.counts())):
        kind = type(value).__name__ + ("" if column is None else " of lists")
        raise errors.TypeError(f"{name} must be a tensor or an array of numbers, not {kind}")
    values = from_column(name, column.values, device, np.int64)
    if nulls := len(column.counts()) - len(values):
        raise errors.ValueError(f"{name} has {nulls} nulls; drop or fill them")
    return values


def _check_numpy(name: str, array: np.ndarray) -> None:
    if array.dtype.kind not in "iuf":
        hint = "; hash strings to integers first" if array.dtype.kind in "OSTU" else ""
        raise errors.TypeError(
            f"{name} has the NumPy dtype {array.dtype}, which cannot be used{hint}"
        )
    if isinstance(array, np.ma.MaskedArray):
        raise errors.TypeError(
            f"{name} is a masked array; fill it, and pass padding_idx or lengths"
        )
    check_count(array.size, name)


def _from_numpy(name: str, array: np.ndarray) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array).clone()
    _check_numpy(name, array)
    # A copy: no version counter guards the array between forward and backward.
    dtype = np.dtype(f"={array.dtype.kind}{array.dtype.itemsize}")  # torch knows no `ulonglong`
    return torch.from_numpy(np.array(array, dtype=dtype, order="C").view(dtype))
