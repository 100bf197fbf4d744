"""A hashed table's state dict: its check on loading, and its move to other ranks or capacities."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.id_map import IdMap, extent, merged_order, taken_rows
from .._core.layout import Moves, Place, moved

FORMAT_VERSION = 2  # with the entries of version 1, so that tools which load by name take both
NAMES = ("weight", "format_version", "seed", "ids", "recency", "candidates", "counts")
Read = Callable[[str, int], Tensor]  # an entry of a rank that saved


def checked_map(state: dict[str, Any], capacity: int, dim: int, admit_after: int) -> IdMap:
    """The map that a state dict describes. `ValueError` if it is damaged or does not fit."""
    version = state.get("format_version")
    if isinstance(version, Tensor) and version.tolist() not in (1, FORMAT_VERSION):
        raise ValueError(
            f"it has format version {version.tolist()}, and this release reads up to version "
            f"{FORMAT_VERSION}: upgrade fused_pool"
        )
    for name in NAMES:
        x = state.get(name)
        if not isinstance(x, Tensor) or x.is_meta or x.layout is not torch.strided:
            raise ValueError(f"{name} is missing, or is not a dense tensor with values")
    weight, seed = state["weight"], state["seed"]
    if seed.dim() or seed.dtype is not torch.int64 or not weight.is_floating_point():
        raise ValueError("the seed must be one int64, and the weight floats")
    is_alike = weight.shape == (*state["ids"].shape, dim)
    if not is_alike or len(weight) > capacity:
        hint = "; shrink_on_load=True keeps the most recent ids" if is_alike else ""
        raise ValueError(
            f"its weight of shape {list(weight.shape)} and ids of shape "
            f"{list(state['ids'].shape)} do not fit {[capacity, dim]}{hint}"
        )
    id_map = IdMap(capacity, admit_after, state)
    if state["format_version"] == 1 and extent(state["recency"]) != len(id_map):
        raise ValueError("the recency is not an order of the rows")  # none was ever freed
    return id_map


def resharded(
    read: Read, old_world: int, place: Place, capacity: int, shrinks: bool = False
) -> tuple[Moves, dict[str, Tensor]]:
    """How rows move to this rank, and its state dict. ``shrinks`` evicts what has no room."""
    is_same = old_world == place.world
    olds = {
        rank: {name: read(name, rank).cpu() for name in NAMES[1:]}
        for rank in ([place.rank] if is_same else range(old_world))
    }
    if is_same and (used := extent(olds[place.rank]["recency"])) <= capacity:
        # Rows keep their places, on which the rounding of half types depends.
        state, rows = olds[place.rank], torch.arange(used, device="cpu")
        moves = {place.rank: (rows, rows)}
        state |= {name: state[name][:used] for name in ("ids", "recency")}
    else:
        moves, state = _dealt(olds, place, capacity, shrinks, is_same or place.rank == 0)
    free = 0, capacity - len(state["ids"])
    return moves, state | {
        "weight": moved(lambda rank: read("weight", rank), moves, capacity),
        "ids": F.pad(state["ids"], free),
        "recency": F.pad(state["recency"], free, value=-1),
    }


def _dealt(
    olds: dict[int, dict[str, Tensor]], place: Place, capacity: int, shrinks: bool, counts: bool
) -> tuple[Moves, dict[str, Tensor]]:
    """The old ranks' ids that belong here, in rows from 0 up. ``counts`` takes their totals."""
    states, rows = list(olds.values()), []
    for old in states:
        taken = taken_rows(old["recency"])
        rows.append(taken[place.owned(old["ids"][taken])])
    size = sum(map(len, rows))
    if size > capacity and not shrinks:
        raise ValueError(
            f"{size} ids of a hashed table belong here, but there is room for {capacity}"
        )
    recency = merged_order([x["recency"] for x in states], rows, capacity)
    is_kept, moves, start = recency != -1, {}, 0
    for rank, own, kept in zip(olds, rows, is_kept.split(list(map(len, rows))), strict=True):
        moves[rank] = own[kept], torch.arange(start, start := start + int(kept.sum()), device="cpu")
    hits, _, evictions = (torch.stack([x["counts"] for x in states]).sum(0) * counts).tolist()
    waiting = torch.cat([x["candidates"] for x in states])
    return moves, states[-1] | {
        "ids": torch.cat([olds[rank]["ids"][own] for rank, (own, _) in moves.items()]),
        "recency": recency[is_kept],
        "candidates": waiting[place.owned(waiting[:, 0])],
        "counts": recency.new_tensor([hits, size + evictions, evictions + size - start]),
    }
