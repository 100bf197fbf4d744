"""Reads what a collection is called with, as a call for each feature."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from .._core.arrays import refuse_nulls_as_floats
from .._core.checks import check_count
from .._core.columns import Column, arrow_bags, read_column
from .._core.forms import Call
from .driver import named
from .torchrec import split_keyed

_FIELDS = Call._fields[:4]
_CELLS = list, tuple, int, type(None)  # what a column of Python objects holds


def read_features(inputs: Any, features: Iterable[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    # Arrow's columns are its arrays, and a data frame's are their names.
    listing = "column_names" if hasattr(type(inputs), "column_names") else "columns"
    if hasattr(type(inputs), listing) and not hasattr(type(inputs), "length_per_key"):
        return {name: inputs[name] for name in {*getattr(inputs, listing)}.intersection(features)}
    return split_keyed(inputs)


def read_feature(feature: str, value: Any, device: torch.device) -> Call:
    if type(value) is Call:
        return value
    try:
        ids, offsets, lengths, weights = _fields(value)
        if offsets is None and lengths is None:
            if isinstance(ids, Tensor):
                lengths = _one_a_sample(ids)
            elif weights is None and (pair := arrow_bags(ids, torch.is_grad_enabled())):
                ids, offsets = (x.to(device) for x in pair)
            else:
                ids, lengths = _of_column(ids)
    except (TypeError, ValueError) as error:
        raise named(error, feature) from None
    return Call(ids, offsets, lengths, weights, False)


def _fields(value: Any) -> tuple[Any, ...]:
    """A feature's ids, offsets, lengths and weights. Only a tuple or a dict has more than ids."""
    if value is None:
        raise ValueError("it is missing from the input")
    if isinstance(value, tuple) and not all(isinstance(x, _CELLS) for x in value):
        if len(value) not in (2, 3):
            raise ValueError(
                "a tuple of arrays is (ids, offsets) or (ids, offsets, weights); for one bag a "
                "sample, pass a list"
            )
        return value[0], value[1], None, value[2] if len(value) == 3 else None
    if type(value) is Tensor or not isinstance(value, Mapping):
        return value, None, None, None
    if "ids" not in value or not all(key in _FIELDS for key in value):
        raise ValueError(f"expected 'ids' and any of {_FIELDS[1:]} as keys, not {list(value)}")
    return tuple([value.get(key) for key in _FIELDS])


def _one_a_sample(ids: Tensor) -> Tensor | None:
    """Lengths of 1, if the ids have a single axis."""
    is_flat = ids.dim() == 1 and ids.layout is torch.strided and not ids.is_nested
    return ids.new_ones(_counted(ids), dtype=torch.int32) if is_flat else None


def _counted(ids: Any) -> Any:
    """The number of single ids, checked before anything of that size is allocated."""
    if not torch.compiler.is_compiling():
        check_count(ids.shape[0], "ids")
    return ids.shape[0]


def _of_column(ids: Any) -> tuple[Any, Any]:
    if isinstance(ids, np.ndarray) and (torch.compiler.is_compiling() or ids.dtype != object):
        return ids, np.ones(_counted(ids), np.int32) if ids.ndim == 1 else None
    return _as_lists(ids), None


@_torch.untraced
def _as_lists(ids: Any) -> Any:
    """Read a column as bags. If it has single ids, each is a bag and a null is an empty one."""
    if (column := read_column("ids", ids)) is None:
        return ids
    if not column.has_lists and column.values.dtype.kind == "f" and column.values.size:
        refuse_nulls_as_floats("ids", len(column.counts()) - len(column.values))
    return Column(column.values, column.counts(), True)
