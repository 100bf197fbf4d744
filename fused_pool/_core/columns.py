"""Reads Arrow arrays, polars, pandas and `datasets` columns and Python lists, as NumPy arrays.

None of those libraries is imported here: a caller who has one of their columns has done that. Ids
are counted before they are copied, since chunks and lists may name one buffer many times.
"""

import itertools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import ambiguous, errors
from .checks import check_count

_LISTS = list, tuple, range
_BAGS = *_LISTS, np.ndarray


@dataclass  # torch.compile would look into a tuple, and fail on a read-only array
class Column:
    """A column's values, flat and without its nulls. They may lie in the caller's memory."""

    values: np.ndarray
    lengths: np.ndarray | None  # the number of values in each cell; None if that is always one
    has_lists: bool

    def counts(self) -> np.ndarray:
        return np.ones(len(self.values), np.int32) if self.lengths is None else self.lengths


def read_column(name: str, value: Any) -> Column | None:
    """Read a column of numbers or of lists. Anything else, such as a tensor, gives None."""
    if isinstance(value, Column):
        return value
    if _is(value, "pyarrow", "Array") or _is(value, "pyarrow", "ChunkedArray"):
        return _from_arrow(name, value)
    if _is(value, "polars", "Series"):
        return _from_polars(name, value)
    if _is(value, "pandas", "Series"):
        return _from_pandas(name, value)
    if _is(value, "datasets", "Column"):  # a slice has the dataset's format and transform
        check_count(len(value), name)
        cells = value[:]
        return _from_lists(name, cells) if isinstance(cells, list) else _read_slice(name, cells)
    if isinstance(value, _LISTS):
        check_count(len(value), name)
        ambiguous.check(name, value)
    elif not (type(value) is np.ndarray and value.dtype == object and value.ndim == 1):
        return None
    return _from_lists(name, value)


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
    check_count(len(ids), "ids")
    if ids.null_count or not (len(ids) and hasattr(ids, "__dlpack__")):
        return None
    flat = torch.from_dlpack(ids)
    return flat.clone() if is_kept else flat, torch.from_numpy(offsets - first)


def _is(value: Any, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _read_slice(name: str, cells: Any) -> Column:
    """Read what `datasets` gives in any format but Python's: a column, an array or a tensor."""
    return read_column(name, cells) or _from_lists(name, cells.tolist())


def _from_arrow(name: str, array: Any) -> Column:
    check_count(len(array), name)
    chunks = getattr(array, "chunks", [array])
    if chunks and hasattr(chunks[0], "value_lengths"):
        check_count(sum(x.value_lengths().sum().as_py() or 0 for x in chunks), name)
    array = chunks[0] if len(chunks) == 1 else array.combine_chunks()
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
    check_count(len(series), name)
    if series.dtype == polars.Array:
        check_count(len(series) * series.dtype.size, name)
        series = series.arr.to_list()
    if series.dtype == polars.List:
        lengths = series.list.len().fill_null(0).to_numpy()
        check_count(total := int(lengths.sum(dtype=np.int64)), name)
        values = (series if lengths.all() else series.filter(lengths > 0)).explode()
        _refuse_nulls(name, values.null_count() if total else 0)
        return Column(values.to_numpy()[:total], lengths, True)
    present = series.is_not_null().to_numpy().astype(np.int32) if series.null_count() else None
    return Column(series.drop_nulls().to_numpy(), present, False)


def _from_pandas(name: str, series: Any) -> Column:
    if isinstance(series.dtype, sys.modules["pandas"].ArrowDtype):
        return _from_arrow(name, sys.modules["pyarrow"].array(series.array))
    check_count(len(series), name)
    if series.dtype == object:
        return _from_lists(name, series.to_numpy(na_value=None))
    present = series.notna().to_numpy().astype(np.int32) if series.hasnans else None
    return Column((series if present is None else series.dropna()).to_numpy(), present, False)


def _from_lists(name: str, cells: Any) -> Column:
    """Read Python objects, which are all numbers or all lists, apart from any that are None."""
    check_count(len(cells), name)
    kinds = {*map(type, cells)} - {type(None)}
    if any(issubclass(kind, Tensor) for kind in kinds):
        return _from_lists(name, [_from_tensor(name, x) for x in cells])
    are_bags = [issubclass(kind, _BAGS) for kind in kinds]
    if not any(are_bags) and (kinds or not len(cells)):
        numbers = [x for x in cells if x is not None]
        present = np.array([x is not None for x in cells], np.int32)
        return Column(_numbers(name, numbers), None if present.all() else present, not kinds)
    if not all(are_bags):
        found = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise errors.TypeError(f"{name} must hold only numbers or only lists, not {found}")
    lengths = np.array([0 if bag is None else len(bag) for bag in cells], np.int64)
    check_count(int(lengths.sum()), name)
    filled = list(itertools.compress(cells, lengths))  # NumPy takes an empty list for floats
    if not kinds <= {*_LISTS}:
        if any(getattr(bag, "ndim", 1) != 1 for bag in filled):
            raise errors.ValueError(f"each list of {name} must have one axis")
        dtypes = {getattr(bag, "dtype", np.dtype(object)) for bag in filled}
        if len(dtypes) == 1 and np.dtype(object) not in dtypes:  # it would make floats of a mix
            return Column(np.concatenate(filled), lengths, True)
    return Column(_numbers(name, [*itertools.chain.from_iterable(filled)]), lengths, True)


def _from_tensor(name: str, cell: Any) -> Any:
    """A cell that is a tensor, as an array or a number."""
    if not isinstance(cell, Tensor):
        return cell
    if cell.requires_grad and torch.is_grad_enabled():
        raise errors.ValueError(
            f"{name} needs a gradient, which a list cannot pass on; give it and the ids as jagged "
            "tensors, by torch.nested.as_nested_tensor(..., layout=torch.jagged)"
        )
    check_count(cell.numel(), name)
    cell = cell.float() if cell.dtype is torch.bfloat16 else cell
    return cell.numpy(force=True) if cell.dim() else cell.item()


def _numbers(name: str, numbers: list[Any]) -> np.ndarray:
    """An array of Python numbers. Integers keep their 64 bits, be they signed or not."""
    values = np.array(numbers)
    if values.ndim != 1:
        raise errors.ValueError(f"each list of {name} must have one axis")
    if values.dtype.kind in "fO" and all(isinstance(x, int | np.integer) for x in numbers):
        if wide := [x for x in map(int, numbers) if not -(2**63) <= x < 2**64]:
            raise errors.ValueError(f"{name} has {wide[0]}, which does not fit in 64 bits")
        return np.array([int(x) % 2**64 for x in numbers], np.uint64)
    _refuse_nulls(name, sum(x is None for x in numbers) if values.dtype == object else 0)
    return values


def _refuse_nulls(name: str, count: int) -> None:
    if count:
        raise errors.ValueError(f"{name} has {count} nulls inside its lists; drop or fill them")
