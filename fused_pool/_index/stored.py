"""A hashed table's buffers: their formats, and their move to other ranks or capacities.

docs/raw-ids.md describes the entries. Every version has the same names and shapes, so that the
tools which load by name take them all. That is why two numbers share the last of the counts.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.layout import Moves, Place, moved
from .._extension import accepted, kernels

FORMAT_VERSION = 3
NAMES = ("format_version", "seed", "ids", "recency", "candidates", "counts")
UNUSED = -0.0  # fills a table that has never been used; the sign shows if anyone has zeroed it
State = dict[str, Tensor]
Read = Callable[[str, int], Tensor]  # reads a saved entry, by its name and rank

_LOW = 2**32 - 1
_NEWEST = 2**31 - 1  # before version 3, the high half of a recency is this less its age
_OLDEST = 2**30  # an age that is brought into version 3, so that as many batches can follow
_WAYS = 7  # of a bucket of candidates


def room_for(capacity: int, admit_after: int) -> int:
    """The number of ids that can wait for a row."""
    return -(-max(capacity, 4096) // _WAYS) * _WAYS if admit_after > 1 else 0


def empty(capacity: int, room: int, seed: int = 0, device: Any = "cpu") -> State:
    """The buffers of a table that has never been used. The small ones always have values."""
    full = partial(torch.full, dtype=torch.int64, device="cpu")
    return {
        "format_version": full((), FORMAT_VERSION),
        "seed": full((), seed),
        "ids": full((capacity,), 0, device=device),
        "recency": full((capacity,), -1, device=device),
        "candidates": full((room, 2), 0, device=device),
        "counts": full((3,), 0),
    }


def state_of(ids: Tensor, capacity: int, seed: int = 0) -> State:
    """The buffers in which row i belongs to ``ids[i]``."""
    state = empty(capacity, 0, seed)
    state["ids"][: len(ids)], state["recency"][: len(ids)] = (
        ids,
        torch.arange(len(ids), device="cpu"),
    )
    return _with_counts(state, 0, len(ids), 1)


def batches_of(counts: Tensor) -> int:
    return int(counts[2]) & _LOW


def _checksum(state: State) -> int:
    return accepted(kernels.ids_checksum(state["ids"], state["recency"]))


def _with_counts(state: State, hits: int, insertions: int, batches: int) -> State:
    counts = state["ids"].new_tensor([hits, insertions, _checksum(state) << 32 | batches])
    return state | {"format_version": counts.new_tensor(FORMAT_VERSION), "counts": counts}


def checked(entries: Mapping[str, Any]) -> State:
    """Return the entries on the host, in the current version. `ValueError` for visible damage.

    Entries that need no change are not copied. Building their map checks the rest.
    """
    for name in NAMES:
        x = entries.get(name)
        if not isinstance(x, Tensor) or x.is_meta or x.layout is not torch.strided:
            raise ValueError(f"{name} is missing, or is not a dense tensor with values")
    state = {name: entries[name].cpu().contiguous() for name in NAMES}
    if (version := state["format_version"].tolist()) not in (1, 2, FORMAT_VERSION):
        raise ValueError(
            f"it has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}: upgrade fused_pool, unless it is damaged or uninitialised"
        )
    rows, waiting = (state["ids"].numel(),), (state["candidates"].numel() // 2, 2)
    for name, shape in zip(NAMES, ((), (), rows, rows, waiting, (3,)), strict=True):
        if state[name].dtype is not torch.int64 or state[name].shape != shape:
            raise ValueError(f"{name} is {state[name].dtype} of shape {list(state[name].shape)}")
    if ((seen := state["candidates"][:, 1]) != seen.clamp(0, 254)).any():
        raise ValueError("a candidate's count is out of range")
    if version < FORMAT_VERSION:
        return _upgraded(state, version)
    if int(state["counts"][2]) >> 32 != _checksum(state):
        raise ValueError("its ids fail their checksum, so they are damaged, edited or averaged")
    return state


def _upgraded(state: State, version: int) -> State:
    recency, (hits, insertions, evictions) = state["recency"], state["counts"].tolist()
    order, rows = recency[recency != -1], _taken(recency)
    highs, ranks = _highs(order), order & _LOW
    is_order = (ranks < len(rows)).all() and (ranks.bincount() == 1).all() and (order >= 0).all()
    is_packed = version > 1 or _extent(recency) == len(rows)  # none was ever freed
    if not (is_order and is_packed and (highs.scatter(0, ranks, highs).diff() >= 0).all()):
        raise ValueError("the recency is not an order of the rows")
    if insertions - evictions != len(rows):
        raise ValueError(f"{len(rows)} rows are taken, but the counts say {insertions - evictions}")
    ages = (_NEWEST - highs).clamp(max=_OLDEST)
    batches = int(ages.max()) + 1 if len(rows) else 1
    recency = recency.index_put((rows,), batches - ages << 32 | ranks)
    return _with_counts(state | {"recency": recency}, hits, insertions, batches)


def ranked(state: State) -> State:
    """Convert a checked state to version 2, whose recency can be compared between tables."""
    rows, (hits, insertions, _) = _taken(state["recency"]), state["counts"].tolist()
    stamps, order = state["recency"][rows].sort(stable=True)
    highs = _NEWEST - (batches_of(state["counts"]) - (stamps >> 32)).clamp(0, _OLDEST)
    ranks = torch.arange(len(rows), device="cpu")
    return state | {
        "format_version": rows.new_tensor(2),
        "recency": state["recency"].index_put((rows[order],), highs << 32 | ranks),
        "counts": rows.new_tensor([hits, insertions, insertions - len(rows)]),
    }


def fitted(state: State, capacity: int, room: int) -> State:
    """Resize a checked state to this capacity and room. No id may lie beyond the capacity."""
    if spare := capacity - len(state["ids"]):
        state = state | {"ids": F.pad(state["ids"], (0, spare))}
        state["recency"] = F.pad(state["recency"], (0, spare), value=-1)
    return state | {"candidates": with_room(state["candidates"], room)}


def with_room(candidates: Tensor, room: int) -> Tensor:
    if len(candidates) == room:
        return candidates
    own = torch.zeros(room, 2, dtype=torch.int64, device="cpu")
    accepted(kernels.add_candidates(own, candidates.cpu()))
    return own


def resharded(
    read: Read, old_world: int, place: Place, capacity: int, shrinks: bool = False
) -> tuple[Moves, State]:
    """The row moves that reshard to this rank, and its state dict. ``shrinks`` allows eviction."""
    is_same = old_world == place.world
    ranks = [place.rank] if is_same else range(old_world)
    olds = {rank: checked({name: read(name, rank) for name in NAMES}) for rank in ranks}
    if is_same and (used := _extent((state := olds[place.rank])["recency"])) <= capacity:
        # Rows keep their places, on which the rounding of half types depends.
        moves = {place.rank: (torch.arange(used, device="cpu"),) * 2}
    else:
        olds = {rank: ranked(x) for rank, x in olds.items()}
        moves, state = _dealt(olds, place, capacity, shrinks, is_same or place.rank == 0)
    weight = moved(lambda rank: read("weight", rank), moves, capacity)
    if state["format_version"] == FORMAT_VERSION and not batches_of(state["counts"]):
        weight.fill_(UNUSED)
    return moves, fitted(state, capacity, len(state["candidates"])) | {"weight": weight}


def _dealt(
    olds: dict[int, State], place: Place, capacity: int, shrinks: bool, counts: bool
) -> tuple[Moves, State]:
    """Pack the old ranks' ids that belong here from row 0. With ``counts``, keep their totals."""
    states = list(olds.values())
    rows = [(taken := _taken(x["recency"]))[place.owned(x["ids"][taken])] for x in states]
    if (size := sum(map(len, rows))) > capacity and not shrinks:
        raise ValueError(
            f"{size} ids of a hashed table belong here, but there is room for {capacity}"
        )
    recency = _merged_order([x["recency"] for x in states], rows, capacity)
    is_kept, moves, start = recency != -1, {}, 0
    for rank, own, kept in zip(olds, rows, is_kept.split(list(map(len, rows))), strict=True):
        moves[rank] = own[kept], torch.arange(start, start := start + int(kept.sum()), device="cpu")
    hits, _, evictions = (torch.stack([x["counts"] for x in states]).sum(0) * counts).tolist()
    waiting = torch.cat([x["candidates"] for x in states])
    waiting = waiting[place.owned(waiting[:, 0])]
    return moves, states[-1] | {
        "ids": torch.cat([olds[rank]["ids"][own] for rank, (own, _) in moves.items()]),
        "recency": recency[is_kept],
        # One more, so that their number is no table's room and they are dealt into its buckets.
        "candidates": F.pad(waiting, (0, 0, 0, int(len(waiting) % _WAYS == 0))),
        "counts": recency.new_tensor([hits, size + evictions, evictions + size - start]),
    }


def _merged_order(recencies: Sequence[Tensor], rows: Sequence[Tensor], most: int) -> Tensor:
    """Merge the recency of some rows of several maps. All but the ``most`` recent get -1."""
    pairs = list(zip(recencies, rows, strict=True))
    highs = torch.cat([_highs(x[own]) for x, own in pairs])
    # Among ids of one age the maps had no common order, so each is spread over the same span.
    shares = [((x[own] & _LOW).double() + 0.5) / len(_taken(x)) for x, own in pairs]
    order = torch.cat(shares).argsort(stable=True)
    places = order[highs[order].argsort(stable=True)].argsort() - max(len(order) - most, 0)
    return torch.where(places < 0, -1, highs << 32 | places)


def _highs(recency: Tensor) -> Tensor:
    """The high 32 bits of a recency, for its age. Version 1 has 0 there, read as the last batch."""
    return torch.where(recency >> 32 == 0, _NEWEST, recency >> 32)


def _taken(recency: Tensor) -> Tensor:
    return (recency != -1).nonzero()[:, 0]


def _extent(recency: Tensor) -> int:
    """The row after the last that is taken."""
    return int(taken[-1]) + 1 if len(taken := _taken(recency)) else 0
