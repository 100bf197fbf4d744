"""Which rank holds which row, and how rows move when the number of ranks changes.

Row ``i`` of a plain table is row ``i // world`` of rank ``i % world``, so popular low ids spread
evenly. A raw id belongs to the rank that its hash names.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._extension import ops


class Place(NamedTuple):
    rank: int
    world: int

    def share(self, rows: int) -> int:
        return len(range(self.rank, rows, self.world))


WHOLE = Place(0, 1)

# For each old rank that has rows for this one: their numbers there, and here.
Moves = dict[int, tuple[Tensor, Tensor]]


def plain_moves(rows: int, old_world: int, place: Place) -> Moves:
    own = torch.arange(place.share(rows), device="cpu") * place.world + place.rank
    old_ranks = own % old_world
    chosen = {rank: (old_ranks == rank).nonzero()[:, 0] for rank in range(old_world)}
    return {rank: (own[new] // old_world, new) for rank, new in chosen.items() if len(new)}


def _owned(ids: Tensor, place: Place) -> Tensor:
    _, _, places, sizes = ops._cpu_route(ids, place.world, True, None)
    first = sum(sizes[: place.rank])
    return ((places >= first) & (places < first + sizes[place.rank])).nonzero()[:, 0]


def hashed_moves(
    read: Callable[[int], dict[str, Tensor]], old_world: int, place: Place, capacity: int
) -> tuple[Moves, dict[str, Tensor]]:
    """Also returns this rank's state, without its weight. ``read`` gives an old rank's."""
    moves, size, ids, ages, candidates, totals = {}, 0, [], [], [], []
    for rank in [place.rank] if old_world == place.world else range(old_world):
        old = read(rank)
        count = int((old["recency"] != -1).sum())
        rows = _owned(old["ids"][:count], place)
        moves[rank] = rows, torch.arange(size, size + len(rows), device="cpu")
        size += len(rows)
        ids.append(old["ids"][rows])
        # Each old rank's order is spread over the same span, since they had no common clock.
        ages.append((old["recency"][rows] + 0.5).double() / count)
        candidates.append(old["candidates"][_owned(old["candidates"][:, 0], place)])
        totals.append(old["counts"])
    if size > capacity:
        raise ValueError(
            f"{size} ids of a hashed table belong here, but there is room for {capacity}"
        )

    keeps_counts = old_world == place.world or place.rank == 0
    hits, _, evictions = (torch.stack(totals).sum(0) * keeps_counts).tolist()
    free, recency = (
        ids[0].new_zeros(capacity - size),
        torch.cat(ages).argsort(stable=True).argsort(),
    )
    return moves, {
        "format_version": old["format_version"],
        "seed": old["seed"],
        "ids": torch.cat([*ids, free]),
        "recency": torch.cat([recency, free - 1]),
        "candidates": torch.cat(candidates),
        "counts": free.new_tensor([hits, size + evictions, evictions]),
    }


def moved(read: Callable[[int], Tensor], moves: Moves, rows: int) -> Tensor:
    """This rank's share of a tensor that has an entry a row. It holds one old share at a time."""
    result = None
    for rank in moves or [0]:
        old = read(rank).to_dense()
        result = old.new_zeros((rows, *old.shape[1:])) if result is None else result
        if moves:
            result[moves[rank][1]] = old[moves[rank][0]]
    assert result is not None
    return result
