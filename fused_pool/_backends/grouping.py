"""Checks and groups a batch's entries with tensor operations that never wait for the device.

No size here depends on a value. Entries that take no part get the row number ``rows``, and so sort
last. The caller then reads all the counts and faults that it needs in one transfer.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._bags import NO_PADDING, Bags
from .._checks import check_sizes


class Spread(NamedTuple):
    """The row and the bag at each position of the flattened ids, in range even if `faulty`."""

    row: Tensor
    bag: Tensor
    faulty: Tensor


def spread(bags: Bags, rows: int, dim: int) -> Spread:
    """The bags must not be empty."""
    check_sizes(bags, rows, dim)
    ids, offsets, lengths = bags.ids.long(), bags.offsets, bags.lengths
    used = None if bags.padding == NO_PADDING else ids != bags.padding
    outside = (ids < 0) | (ids >= bags.id_limit(rows))

    def count_to(end: int) -> Tensor:
        return torch.arange(end, device=ids.device)

    if offsets is None and ids.dim() > 1:
        width = ids.shape[-1]
        bag, faults = count_to(ids.numel()) // width, []
        if lengths is not None:
            listed = count_to(width) < lengths[:, None]
            used = listed if used is None else used & listed
            outside &= listed
            faults.append((lengths < 0) | (lengths > width))
    else:
        offsets = bags.closed_offsets().contiguous()
        faults = [offsets[:1] != 0, offsets[-1:] != len(ids), offsets[1:] < offsets[:-1]]
        bag = torch.searchsorted(offsets[1:-1], count_to(len(ids)), right=True)
        if ids.dim() > 1:
            bag = (bag[:, None] * ids.shape[1] + count_to(ids.shape[1])).flatten()
    row = ids.masked_fill(outside if used is None else outside | ~used, rows).flatten()
    return Spread(row, bag, torch.cat([*faults, outside.any()[None]]).any())


def run_starts(keys: Tensor, end: int) -> tuple[Tensor, Tensor]:
    """Where runs of equal sorted keys start, as a mask one longer, and how many lie below ``end``.

    No key is above ``end``.
    """
    true = keys.new_ones(1, dtype=torch.bool)
    mask = torch.cat([true, keys[1:] != keys[:-1], true])
    return mask, mask.sum() - 1 - (keys[-1] == end).long()


def offsets_of(mask: Tensor, count: int) -> Tensor:
    """The ``count + 1`` bounds of the first runs."""
    return torch.nonzero_static(mask, size=count + 1).flatten()
