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


def asked_id(raw_id: Any) -> Tensor:
    """The id that ``in`` asks about, as a list of one; it is empty if the id has over 64 bits."""
    raw_id = raw_id.item() if isinstance(raw_id, Tensor) else raw_id  # torch cannot index a uint64
    number = operator.index(raw_id)
    return read_raw_ids([number] if INT64[0] <= number < 2**64 else [])


def read_raw_ids(ids: Any) -> Tensor:
    """An int64 copy on the host of one id, or of a list, set, tensor, array or column of them."""
    if isinstance(ids, int | np.generic):
        ids = [ids]
    elif isinstance(ids, set | frozenset):
        ids = list(ids)
    device = ids.device if isinstance(ids, Tensor) else torch.device("cpu")
    return as_indices("ids", ids, device).to("cpu", torch.int64, copy=True)
