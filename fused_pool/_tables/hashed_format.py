"""A hashed table's state dict: its check on loading, and its division among ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.id_map import IdMap
from .._core.layout import Moves, Place, moved

FORMAT_VERSION = 1
NAMES = ("weight", "format_version", "seed", "ids", "recency", "candidates", "counts")


def checked_map(state: dict[str, Any], capacity: int, dim: int, admit_after: int) -> IdMap:
    """The map that a state dict describes. `ValueError` if it is damaged or does not fit."""
    version = state.get("format_version")
    if isinstance(version, Tensor) and version.tolist() != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {version.tolist()}, and this release reads version "
            f"{FORMAT_VERSION}: upgrade fused_pool"
        )
    for name in NAMES:
        x = state.get(name)
        if not isinstance(x, Tensor) or x.is_meta or x.layout is not torch.strided:
            raise ValueError(f"{name} is missing, or is not a dense tensor with values")
    weight, seed = state["weight"], state["seed"]
    if seed.dim() or seed.dtype is not torch.int64 or not weight.is_floating_point():
        raise ValueError("the seed must be one int64, and the weight floats")
    if weight.shape != (*state["ids"].shape, dim) or len(weight) > capacity:
        raise ValueError(
            f"its weight of shape {list(weight.shape)} and ids of shape "
            f"{list(state['ids'].shape)} do not fit {[capacity, dim]}"
        )
    return IdMap(capacity, admit_after, state)


def resharded(
    read: Callable[[str, int], Tensor], old_world: int, place: Place, capacity: int
) -> tuple[Moves, dict[str, Tensor]]:
    """How rows move to this rank, and its state dict. ``read`` gives an old rank's entry."""
    moves, size, ids, ages, candidates, totals = {}, 0, [], [], [], []
    for rank in [place.rank] if old_world == place.world else range(old_world):
        old = {name: read(name, rank) for name in NAMES[1:]}
        count = int((old["recency"] != -1).sum())
        rows = place.owned(old["ids"][:count])
        moves[rank] = rows, torch.arange(size, size + len(rows), device="cpu")
        size += len(rows)
        ids.append(old["ids"][rows])
        # Each old rank's order is spread over the same span, since they had no common clock.
        ages.append((old["recency"][rows] + 0.5).double() / count)
        candidates.append(old["candidates"][place.owned(old["candidates"][:, 0])])
        totals.append(old["counts"])
    if size > capacity:
        raise ValueError(
            f"{size} ids of a hashed table belong here, but there is room for {capacity}"
        )

    keeps_counts = old_world == place.world or place.rank == 0
    hits, _, evictions = (torch.stack(totals).sum(0) * keeps_counts).tolist()
    free = ids[0].new_zeros(capacity - size)
    return moves, old | {
        "weight": moved(lambda rank: read("weight", rank), moves, capacity),
        "ids": torch.cat([*ids, free]),
        "recency": torch.cat([torch.cat(ages).argsort(stable=True).argsort(), free - 1]),
        "candidates": torch.cat(candidates),
        "counts": free.new_tensor([hits, size + evictions, evictions]),
    }
