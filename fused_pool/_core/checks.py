"""Checks of sizes and values, and the messages for them.

The kernels check as they read and only say that something is wrong; these functions then run to
find it. The ``torch`` back end runs them first.
"""

import numpy as np
import torch
from torch import Tensor

from .._extension import kernels
from . import errors
from .bags import Bags, Singles
from .entries import Entries, list_entries

MAX_IDS = 2**31 - 1  # also of bags
MAX_ROWS = 2**32
MAX_ELEMENTS = 2**40


def check_count(count: int, what: str, most: int = MAX_IDS) -> None:
    if count > most:
        raise errors.ValueError(f"{count} {what} are more than the limit of {most}")


def check_sizes(bags: Bags, rows: int, dim: int) -> int:
    """Raise if a size is past its limit, and return the number of bags."""
    check_count(rows, "table rows", MAX_ROWS)
    check_count(bags.ids.numel(), "ids in one call")
    check_count(size := bags.size(), "bags in one call")
    check_count(size * dim, "elements in the result", MAX_ELEMENTS)
    if bags.offsets is not None:
        check_count(bags.offsets.shape[0], "offsets", MAX_IDS + 1)
    return size


def check_bounds(bags: Bags, rows: int, dim: int) -> None:
    """Raise for a fault in anything but the ids' values."""
    check_sizes(bags, rows, dim)
    if bags.offsets is None and bags.lengths is None:
        return
    if bags.ids.is_cpu and kernels.check_bounds(bags) is None:
        return
    if bags.offsets is not None:
        _check_offsets(bags.offsets, len(bags.ids), bags.open_end)
    if bags.lengths is not None:
        _check_lengths(bags.lengths, bags.ids)


def check_bags(bags: Bags, rows: int, dim: int) -> None:
    """Raise as `checked_entries` does, in much less time when all is well."""
    check_bounds(bags, rows, dim)
    if bags.ids.numel():
        least, most = torch.stack(bags.ids.aminmax()).tolist()
        if least < 0 or most >= bags.id_limit(rows):
            checked_entries(bags, rows, dim)


def checked_entries(bags: Bags, rows: int, dim: int) -> Entries:
    """Raise for the first fault in the bags, or return their entries."""
    check_bounds(bags, rows, dim)
    entries = list_entries(bags)
    _check_ids(entries, bags, rows)
    return entries


def _first(faults: Tensor) -> int | None:
    found = faults.nonzero()
    return int(found[0]) if len(found) else None


def _check_offsets(offsets: Tensor, total: int, open_end: bool) -> None:
    if len(offsets) == 0:
        if not open_end:
            raise errors.ValueError("offsets is empty; B bags need B+1 offsets, so no bags are [0]")
        if total:
            raise errors.ValueError(f"offsets is empty, which leaves all {total} ids in no bag")
        return
    if offsets[0] != 0:
        raise errors.ValueError(f"offsets[0] = {int(offsets[0])}, but offsets must start at 0")
    if (i := _first(offsets[1:] < offsets[:-1])) is not None:
        raise errors.ValueError(
            f"offsets[{i + 1}] = {int(offsets[i + 1])} is less than offsets[{i}] = "
            f"{int(offsets[i])}; offsets must not decrease"
        )
    if (i := _first(offsets > total)) is not None:
        raise errors.ValueError(
            f"offsets[{i}] = {int(offsets[i])} is past the end of the {total} ids"
        )
    if not open_end and offsets[-1] != total:
        raise errors.ValueError(
            f"offsets[{len(offsets) - 1}] = {int(offsets[-1])}, but the last offset must be the "
            f"number of ids, {total}. B bags need B+1 offsets here: if these are only the bags' "
            f"starts, append {total}"
        )


def _check_lengths(lengths: Tensor, ids: Tensor) -> None:
    most = ids.shape[-1]
    if (i := _first((lengths < 0) | (lengths > most))) is not None:
        what = "the number of ids" if ids.dim() == 1 else "the width of the padded ids"
        raise errors.ValueError(f"lengths[{i}] = {int(lengths[i])} is outside 0 to {most}, {what}")
    if ids.dim() == 1 and (total := int(lengths.sum())) != most:
        raise errors.ValueError(f"lengths add up to {total}, but there are {most} ids")


def _check_ids(entries: Entries, bags: Bags, rows: int) -> None:
    if (i := _first((entries.row < 0) | (entries.row >= bags.id_limit(rows)))) is None:
        return
    bag, row, position = (int(column[i]) for column in entries)
    if bags.offsets is not None and bags.ids.dim() > 1:
        bag //= bags.ids.shape[1]
    shape, is_alone = tuple(bags.ids.shape), isinstance(bags, Singles)
    where = ", ".join(map(str, np.unravel_index(position, shape[:-1] if is_alone else shape)))
    message = f"ids[{where}] = {row} is outside the table's {rows} rows"
    message += "" if is_alone else f" (bag {bag})"
    if row == -1:
        message += (
            ". To pad, use the number of a real row and pass it as padding_idx (where -1 means "
            "the last row)" + ("" if is_alone else ", or pass lengths")
        )
    raise errors.IndexError(message)
