"""Decodes every form of bags into the matrix's entries, for the back ends without a kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from .bags import NO_PADDING, Bags


class Entries(NamedTuple):
    """The bags × rows matrix in COO form, bag by bag, with padding: three int64 vectors."""

    bag: Tensor
    row: Tensor
    position: Tensor  # in the flattened ids

    def without(self, padding: int) -> "Entries":
        if padding == NO_PADDING:
            return self
        keep = (self.row != padding).nonzero().squeeze(1)
        return Entries(self.bag[keep], self.row[keep], self.position[keep])


def locate(bags: Bags) -> tuple[Tensor, Tensor]:
    """The bag at each position of the flattened ids, and the number of bad offsets or lengths.

    No size depends on a value and ONNX has every operation, so it never waits and can be exported.
    """
    ids, offsets, lengths, open_end, _ = bags
    zero = ids.new_zeros(1, dtype=torch.int64)
    if offsets is None and ids.dim() > 1:
        width = ids.shape[-1]
        bag = torch.arange(bags.size(), device=ids.device)[:, None].expand(-1, width)
        return bag.flatten(), (zero if lengths is None else (lengths < 0) | (lengths > width)).sum()
    total = zero.new_full((1,), ids.shape[0])
    if offsets is None:
        assert lengths is not None
        offsets = torch.cat([zero, lengths.long().cumsum(0)])
    else:
        offsets = torch.cat([offsets.long(), total]) if open_end else offsets.long()
    faults = torch.cat([offsets[:1] != 0, offsets[-1:] != total, offsets[1:] < offsets[:-1]]).sum()
    # A line's bag is the number of bags that have ended by then.
    ends = offsets[1:].clamp(min=0).minimum(total)
    marks = zero.new_zeros(ids.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends))
    bag = marks.cumsum(0)[:-1]
    if ids.dim() > 1:
        bag = bag[:, None] * ids.shape[1] + torch.arange(ids.shape[1], device=ids.device)
    return bag.flatten(), faults


def list_entries(bags: Bags) -> Entries:
    """The entries of bags whose offsets or lengths have been checked."""
    bag, row = locate(bags)[0], bags.ids.reshape(-1).long()
    if (listed := bags.listed()) is not None:
        position = listed.flatten().nonzero().squeeze(1)
    elif bags.offsets is not None and bags.ids.dim() > 1:
        position = bag.argsort(stable=True)
    else:
        return Entries(bag, row, torch.arange(len(bag), device=bag.device))
    return Entries(bag[position], row[position], position)
