"""Which rank holds which row, and how rows move when the number of ranks changes.

Row ``i`` of a table is row ``i // world`` of rank ``i % world``, so popular low ids spread evenly.
A raw id belongs to the rank that its hash names.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._extension import ops

# For each old rank that has rows for this one: their numbers there, and here.
Moves = dict[int, tuple[Tensor, Tensor]]


class Place(NamedTuple):
    """A shard's rank, and the number of ranks."""

    rank: int
    world: int

    def rows_of(self, rows: int) -> int:
        """How many of a table's rows lie here."""
        return len(range(self.rank, rows, self.world))

    def owned(self, ids: Tensor) -> Tensor:
        """The positions of the raw ids that belong here."""
        return (self.owners(ids) == self.rank).nonzero()[:, 0]

    def owners(self, ids: Tensor) -> Tensor:
        """The rank of each raw id."""
        return ops._cpu_owners(ids, self.world)

    def moves(self, rows: int, old_world: int) -> Moves:
        """Where this shard's rows lay among ``old_world`` ranks, if ids are row numbers."""
        own = torch.arange(self.rows_of(rows), device="cpu") * self.world + self.rank
        old_ranks = own % old_world
        chosen = {rank: (old_ranks == rank).nonzero()[:, 0] for rank in range(old_world)}
        return {rank: (own[new] // old_world, new) for rank, new in chosen.items() if len(new)}


WHOLE = Place(0, 1)


def moved(read: Callable[[int], Tensor], moves: Moves, rows: int) -> Tensor:
    """Build this rank's shard of a per-row tensor, reading one old rank's shard at a time."""
    result = None
    for rank in moves or [0]:
        old = read(rank).to_dense()
        result = old.new_zeros((rows, *old.shape[1:])) if result is None else result
        if moves:
            result[moves[rank][1]] = old[moves[rank][0]]
    assert result is not None
    return result
