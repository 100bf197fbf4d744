"""The one description of a batch that every layer below the public functions works on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MODES = {"sum": 0, "mean": 1, "sqrtn": 2, "max": 3}  # as in csrc/cpu/types.h
SCALED_MODES = ("mean", "sqrtn")
HALF_DTYPES = (torch.float16, torch.bfloat16)
TABLE_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)
NO_PADDING = -1


class Bags(NamedTuple):
    """Where the entries of the bags × rows matrix are.

    The ids keep the caller's shape, so that no form needs a copy or a data-dependent size:

    - ``[N]`` with offsets or lengths: consecutive bags.
    - ``[N, K]`` with offsets: bag ``b * K + k`` is slot ``k`` of the lines that ``b`` spans.
    - ``[..., L]`` without offsets: one bag a line, cut short by ``lengths`` if given.
    """

    ids: Tensor
    offsets: Tensor | None
    lengths: Tensor | None
    open_end: bool  # the offsets lack the last one
    padding: int  # a row, NO_PADDING, or the number of rows, which is then allowed as an id

    def size(self) -> int:
        """The number of bags."""
        if self.offsets is not None:
            slots = self.ids.shape[-1] if self.ids.dim() > 1 else 1
            return (self.offsets.shape[0] - (0 if self.open_end else 1)) * slots
        if self.lengths is not None:
            return self.lengths.shape[0]
        return math.prod(self.ids.shape[:-1])

    def closed_offsets(self) -> Tensor:
        """All the int64 offsets, from offsets of either kind or the lengths of flat ids."""
        if self.offsets is None:
            assert self.lengths is not None
            ends = self.lengths.long().cumsum(0)
            return torch.cat([ends.new_zeros(1), ends])
        offsets = self.offsets.long()
        if self.open_end:
            return torch.cat([offsets, offsets.new_full((1,), self.ids.shape[0])])
        return offsets

    def is_empty(self) -> bool:
        return self.size() <= 0 or self.ids.numel() == 0

    def id_limit(self, rows: int) -> int:
        return rows + (self.padding == rows)


class Options(NamedTuple):
    mode: str
    sparse: bool
    by_frequency: bool
    backend: str | None


class Lookup(NamedTuple):
    """One call whose shapes and dtypes have been checked."""

    table: Tensor
    weights: Tensor | None
    bags: Bags
    options: Options


class Part(NamedTuple):
    """What the backward pass needs of one of several lookups that lie side by side."""

    columns: slice
    weights: Tensor | None
    winners: Tensor | None
    rows: int
    dtype: torch.dtype
    bags: Bags
    options: Options


class Entries(NamedTuple):
    """The ids that take part, padding included, bag by bag. All three are int64 and as long."""

    bag: Tensor
    row: Tensor
    position: Tensor  # in the flattened ids

    def without(self, padding: int) -> "Entries":
        if padding == NO_PADDING:
            return self
        keep = (self.row != padding).nonzero().squeeze(1)
        return Entries(self.bag[keep], self.row[keep], self.position[keep])


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums and per-id weights are held in."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def list_entries(bags: Bags) -> Entries:
    """Spell out any form with tensor operations. The offsets or lengths must have been checked."""
    ids, offsets, lengths = bags.ids, bags.offsets, bags.lengths
    step = 1
    if offsets is not None:
        offsets = bags.closed_offsets()
        starts, lengths = offsets[:-1], offsets.diff()
        if ids.dim() > 1:
            step = ids.shape[1]
            starts = (starts[:, None] * step + torch.arange(step, device=ids.device)).flatten()
            lengths = lengths[:, None].expand(-1, step).flatten()
    elif ids.dim() > 1:
        starts = torch.arange(bags.size(), device=ids.device) * ids.shape[-1]
        lengths = torch.full_like(starts, ids.shape[-1]) if lengths is None else lengths.long()
    else:
        assert lengths is not None
        lengths = lengths.long()
        starts = lengths.cumsum(0) - lengths

    bag = torch.repeat_interleave(lengths)
    place = torch.arange(len(bag), device=ids.device) - (lengths.cumsum(0) - lengths)[bag]
    position = starts[bag] + place * step
    return Entries(bag, ids.reshape(-1)[position].long(), position)
