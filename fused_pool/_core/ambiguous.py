"""Refuses a list or a tuple that can be read as one bag a sample, and also in another way.

A `DataLoader` makes both kinds. Its default collation turns samples that are lists into one tensor
for each position, and it may turn the tuple ``(ids, offsets)`` into a list.
"""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor

from . import errors

_JAGGED = "torch.nested.nested_tensor({}, layout=torch.jagged)"


def check(name: str, parts: Sequence[Any]) -> None:
    are_tensors = all(isinstance(x, Tensor) and x.dim() == 1 for x in parts)
    readings = []
    if are_tensors and len({*map(len, parts)}) == 1 and len(parts[0]):
        readings.append(
            f"If each is one position of all the samples, as a DataLoader collates samples that "
            f"are lists, pass torch.stack({name}, dim=1)."
        )
    if _could_be_ids_and_offsets(parts):
        readings.append(
            "If they are flat ids and their offsets, pass those as separate arguments, or to a "
            "collection as {'ids': ..., 'offsets': ...}."
        )
    if readings:
        bags = _JAGGED if are_tensors else "{} as a list of lists"
        raise errors.ValueError(
            f"{name} is a {type(parts).__name__} of {'tensors' if are_tensors else 'sequences'} "
            f"that can be read in more than one way. {' '.join(readings)} If each is one sample's "
            f"bag, pass {bags.format(name)}."
        )


def _could_be_ids_and_offsets(parts: Sequence[Any]) -> bool:
    if len(parts) not in (2, 3):
        return False
    # A list of lists or arrays is the usual spelling of bags, and a loader leaves tensors in one.
    if not (isinstance(parts, tuple) or any(isinstance(x, Tensor) for x in parts)):
        return False
    parts = parts[:2] if parts[-1] is None else parts  # the weights are optional
    if not all(isinstance(x, Sized) and getattr(x, "ndim", 1) for x in parts):
        return False
    if len(parts) == 3 and len(parts[2]) != len(parts[0]):
        return False
    offsets = np.asarray(parts[1].tolist() if isinstance(parts[1], Tensor) else parts[1])
    if offsets.dtype.kind not in "iu" or offsets.ndim != 1 or not len(offsets):
        return False
    is_sorted = (offsets[1:] >= offsets[:-1]).all()
    return bool(offsets[0] == 0 and is_sorted and offsets[-1] <= len(parts[0]))
