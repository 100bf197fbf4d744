"""Reads Arrow arrays, polars and pandas columns and lists of lists, as NumPy arrays.

Each is converted by its own library, which the caller has then imported.
"""

import itertools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import errors


@dataclass  # torch.compile would look into a tuple, and fail on a read-only array
class Column:
    """A column's values without its nulls. They may lie in the caller's memory."""

    values: np.ndarray
    lengths: np.ndarray | None  # how many each entry has; None if that is always one
    has_lists: bool

    def counts(self) -> np.ndarray:
        return np.ones(len(self.values), np.int32) if self.lengths is None else self.lengths


def read_column(name: str, value: Any) -> Column | None:
    """None for what is no column, such as a tensor or a NumPy array of numbers."""
    if isinstance(value, Column):
        return value
    if _is(value, "pyarrow", "Array") or _is(value, "pyarrow", "ChunkedArray"):
        return _from_arrow(name, value)
    if _is(value, "polars", "Series"):
        return _from_polars(name, value)
    if _is(value, "pandas", "Series"):
        return _from_pandas(name, value)
    is_objects = type(value) is np.ndarray and value.dtype == object and value.ndim == 1
    return _from_lists(name, value) if is_objects or isinstance(value, list | tuple) else None


def arrow_bags(value: Any, is_kept: bool) -> tuple[Tensor, Tensor] | None:
    """The ids and B+1 offsets of an Arrow list array, if they can be read where they lie.

    If they are kept for a backward pass they are copied, since no version counter guards them.
    """
    if (arrow := sys.modules.get("pyarrow")) is None or torch.compiler.is_compiling():
        return None
    if type(value) is arrow.ChunkedArray and value.num_chunks == 1:
        value = value.chunk(0)
    if type(value) not in (arrow.ListArray, arrow.LargeListArray) or value.null_count:
        return None
    if not (len(value) and type(ids := value.values) in (arrow.Int64Array, arrow.Int32Array)):
        return None
    offsets = value.offsets.to_numpy()
    first = offsets.item(0)
    ids = ids.slice(first, offsets.item(-1) - first)
    if ids.null_count or not (len(ids) and hasattr(ids, "__dlpack__")):
        return None
    flat = torch.from_dlpack(ids)
    return flat.clone() if is_kept else flat, torch.from_numpy(offsets - first)


def _is(value: Any, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _from_arrow(name: str, array: Any) -> Column:
    if hasattr(array, "chunks"):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if has_lists := hasattr(array, "value_lengths"):
        lengths, values = array.value_lengths(), array.flatten()
        lengths = (lengths.fill_null(0) if array.null_count else lengths).to_numpy()
        _refuse_nulls(name, values.null_count)
    elif array.null_count:
        lengths, values = array.is_valid().cast("int32").to_numpy(), array.drop_null()
    else:
        lengths, values = None, array
    return Column(values.to_numpy(zero_copy_only=False), lengths, has_lists)


def _from_polars(name: str, series: Any) -> Column:
    polars = sys.modules["polars"]
    if series.dtype == polars.Array:
        series = series.arr.to_list()
    if series.dtype == polars.List:
        lengths = series.list.len().fill_null(0).to_numpy()
        values = (series if lengths.all() else series.filter(lengths > 0)).explode()
        _refuse_nulls(name, values.null_count() if lengths.any() else 0)
        return Column(values.to_numpy()[: lengths.sum()], lengths, True)
    present = series.is_not_null().to_numpy().astype(np.int32) if series.null_count() else None
    return Column(series.drop_nulls().to_numpy(), present, False)


def _from_pandas(name: str, series: Any) -> Column:
    if isinstance(series.dtype, sys.modules["pandas"].ArrowDtype):
        return _from_arrow(name, sys.modules["pyarrow"].array(series.array))
    if series.dtype == object:
        return _from_lists(name, series.to_numpy(na_value=None))
    present = series.notna().to_numpy().astype(np.int32) if series.hasnans else None
    return Column((series if present is None else series.dropna()).to_numpy(), present, False)


def _from_lists(name: str, bags: Any) -> Column:
    kinds = {*map(type, bags)} - {type(None)}
    for kind in kinds:
        if not issubclass(kind, list | tuple | np.ndarray | Tensor):
            raise errors.TypeError(
                f"{name} must be a tensor, an array or a list of lists, not a list of "
                f"{kind.__name__}"
            )
    lengths = np.array([0 if bag is None else len(bag) for bag in bags], np.int64)
    filled = list(itertools.compress(bags, lengths))  # NumPy takes an empty list for floats
    if kinds <= {list, tuple} or not filled:
        values = np.array([*itertools.chain.from_iterable(filled)])
    else:
        values = np.concatenate(filled)
    each = itertools.chain.from_iterable(filled)
    if values.dtype.kind == "f" and all(isinstance(x, int | np.integer) for x in each):
        # NumPy makes floats of a mix of int64 and uint64.
        values = np.array([int(x) % 2**64 for bag in filled for x in bag], np.uint64)
    if values.ndim != 1:
        raise errors.ValueError(f"each list of {name} must have one axis")
    _refuse_nulls(name, sum(x is None for x in values) if values.dtype == object else 0)
    return Column(values, lengths, True)


def _refuse_nulls(name: str, count: int) -> None:
    if count:
        raise errors.ValueError(f"{name} has {count} nulls inside its lists; drop or fill them")
