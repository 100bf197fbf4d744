"""Reads raw ids that come on their own, and not as a batch of bags."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arrays import as_indices

INT64 = -(2**63), 2**63 - 1


def integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= (number := operator.index(value)) <= most:
        raise ValueError(f"{name} = {number}; expected {least} to {most}")
    return number


def _signed(raw_id: Any) -> Any:
    if str(getattr(raw_id, "dtype", "")).endswith("uint64"):  # NumPy's or torch's
        return np.uint64(raw_id.item()).view(np.int64)
    return raw_id


def asked_id(raw_id: Any) -> Tensor:
    """The id that ``in`` asks about, in a list that is empty if it is no int64."""
    number = operator.index(_signed(raw_id))
    numbers = [number] if INT64[0] <= number <= INT64[1] else []
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def read_raw_ids(ids: Any) -> Tensor:
    """An int64 copy on the host of one id, or of a list, set, tensor, array or column of them."""
    ids = [ids] if isinstance(ids, int | np.generic) else ids
    if isinstance(ids, list | tuple | set | frozenset | range):
        numbers = [integer("an id", _signed(x), *INT64) for x in ids]
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")
    device = ids.device if isinstance(ids, Tensor) else torch.device("cpu")
    return as_indices("ids", ids, device).to("cpu", torch.int64, copy=True)
