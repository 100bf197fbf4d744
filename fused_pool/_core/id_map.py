"""The native map from raw ids to rows, and its stored form."""

import pickle
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._extension import ops
from .changes import complete
from .layout import Moves
from .seal import Seal

LAST_TICK = 2**31 - 1  # of the native clock
COUNTS = ("hits", "insertions", "evictions")
# The halves of a stored recency, which csrc/cpu/id_map_state.cpp describes.
_PLACE, _NEWEST = 2**32 - 1, 2**31 - 1


class Mapped(NamedTuple):
    """A batch's raw ids as rows."""

    rows: Tensor  # int32; the capacity where an id has none
    absent: int
    padded: int  # how many of the absent ids are padding
    fingerprint: int


class IdMap:
    """An LRU hash map from raw ids to rows. Its ids and its state are int64, and on the CPU."""

    def __init__(
        self, capacity: int, threshold: int, state: Mapping[str, Tensor] | None = None
    ) -> None:
        """An empty map, or the one that `state` described. Damage raises `ValueError`."""
        self.capacity, self.threshold = capacity, threshold
        self.clock = 0  # the batches, insertions and removals so far
        self.last_change = 0  # when a row was last taken or freed
        # Until then: the capacity that it was shrunk from as it was loaded, and how rows moved.
        self.origin: tuple[int, Moves] | None = None
        self.is_retired = False  # its table has another map now
        nothing = torch.zeros(0, dtype=torch.int64, device="cpu")
        parts = (nothing, nothing, nothing, 0, 0, 0) if state is None else _parts(state)
        self._handle = ops._map_create(capacity, threshold, *parts)
        weakref.finalize(self, ops._map_destroy, self._handle).atexit = False

    @classmethod
    def of(cls, ids: Tensor, capacity: int) -> "IdMap":
        """The map in which row i belongs to ``ids[i]``."""
        return cls(capacity, 1, state_of(ids))

    def __reduce__(self) -> tuple[Any, ...]:
        return IdMap, (self.capacity, self.threshold, self.state())

    def __len__(self) -> int:
        return ops._map_counts(self._handle)[0]

    def counts(self) -> list[int]:
        return ops._map_counts(self._handle)[2:]

    def state(self) -> dict[str, Tensor]:
        ids, recency, candidates = ops._map_save(self._handle)
        counts = ids.new_tensor(self.counts())
        return {"ids": ids, "recency": recency, "candidates": candidates, "counts": counts}

    def find(self, ids: Tensor, padding: int | None) -> Mapped:
        return Mapped(*ops._map_find(self._handle, ids, padding))

    def lacks_any(self, ids: Tensor, padding: int | None) -> bool:
        """Whether an id that is not padding has no row."""
        mapped = self.find(ids, padding)
        return mapped.absent > mapped.padded

    def rows_of(self, ids: Tensor) -> Tensor:
        """Each id's row as int64, or the capacity."""
        return self.find(ids, None).rows.long()

    def owners(self, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Those of the rows that are taken, or all such, and their ids."""
        rows = torch.arange(self.capacity, device="cpu") if rows is None else rows
        return ops._map_owners(self._handle, rows)

    def older_than(self, batches: int) -> Tensor:
        return ops._map_older_than(self._handle, batches)

    def take_departures(self) -> Tensor:
        """The ids that had a row at the last call, and have lost it since. Some may be back."""
        return ops._map_take_departures(self._handle)

    def check_room(self, ids: Tensor, padding: int | None) -> None:
        ops._map_check_room(self._handle, ids, padding)

    def assign(
        self, ids: Tensor, padding: int | None, seal: Seal, may_take: bool
    ) -> tuple[Mapped, Tensor, Tensor]:
        """Map one batch. Also returns the rows that were taken, and their new owners."""
        claim = seal.marks, seal.epoch if may_take else 0, seal.base
        clock = self.clock + 1  # a signal's handler may `recover` meanwhile
        *mapped, taken, owners = ops._map_assign(self._handle, ids, padding, *claim)
        self.clock = clock
        if taken.numel():
            self.note_change()
        return Mapped(*mapped), taken, owners

    def insert(self, ids: Tensor) -> None:
        """Give each id a row at once: its own, or the lowest free one, or the least recent."""
        ops._map_insert(self._handle, ids)
        self.read_clock()

    def remove(self, ids: Tensor) -> None:
        ops._map_remove(self._handle, ids)
        self.read_clock()

    def read_clock(self) -> int:
        self.clock = ops._map_counts(self._handle)[1]
        return self.clock

    def note_change(self) -> None:
        self.last_change, self.origin = self.clock, None

    def recover(self, clock: int) -> tuple[Tensor, Tensor]:
        """What `assign` returned, or would have, if it was called at ``clock`` and cut short."""
        self.read_clock()
        taken = self.taken_since(torch.arange(self.capacity, device="cpu"), clock).nonzero()[:, 0]
        if taken.numel():
            self.note_change()
        return self.owners(taken)

    def set_threshold(self, threshold: int) -> None:
        def change() -> None:
            ops._map_set_threshold(self._handle, threshold)
            self.threshold = threshold

        complete(change)

    def taken_since(self, rows: Tensor, clock: int) -> Tensor:
        return ops._map_taken_since(self._handle, rows.cpu().long(), clock).to(rows.device)


# torch would send a new process the state's tensors as shared memory, which is gone by then.
ForkingPickler.register(IdMap, lambda id_map: (pickle.loads, (pickle.dumps(id_map),)))


def _parts(state: Mapping[str, Tensor]) -> tuple[Any, ...]:
    shapes = {"ids": state["ids"].shape[:1], "counts": (len(COUNTS),)}
    shapes |= {"recency": shapes["ids"], "candidates": (*state["candidates"].shape[:1], 2)}
    for name, shape in shapes.items():
        if state[name].dtype is not torch.int64 or state[name].shape != shape or not shape:
            raise ValueError(f"{name} is {state[name].dtype} of shape {list(state[name].shape)}")
    ids, recency, candidates = (state[name].cpu() for name in ("ids", "recency", "candidates"))
    size, (hits, insertions, evictions) = int((recency != -1).sum()), state["counts"].tolist()
    if insertions - evictions != size:
        raise ValueError(f"{size} rows are taken, but the counts say {insertions - evictions}")
    return ids, recency, candidates, hits, insertions, evictions


def state_of(ids: Tensor) -> dict[str, Tensor]:
    """The state of a map in which row i belongs to ``ids[i]``."""
    state = {"ids": ids, "recency": torch.arange(len(ids), device="cpu")}
    return state | {"candidates": ids.new_zeros(0, 2), "counts": ids.new_tensor([0, len(ids), 0])}


def taken_rows(recency: Tensor) -> Tensor:
    return (recency != -1).nonzero()[:, 0]


def extent(recency: Tensor) -> int:
    """The row after the last that is taken."""
    taken = taken_rows(recency)
    return int(taken[-1]) + 1 if len(taken) else 0


def merged_order(recencies: Sequence[Tensor], rows: Sequence[Tensor], most: int) -> Tensor:
    """One recency for some rows of each of several maps, and -1 for all but the ``most`` recent."""
    highs, shares = [], []
    for recency, own in zip(recencies, rows, strict=True):
        highs.append(recency[own] >> 32)
        # Among ids of one age the maps had no common order, so each is spread over the same span.
        shares.append(((recency[own] & _PLACE).double() + 0.5) / len(taken_rows(recency)))
    high, order = torch.cat(highs), torch.cat(shares).argsort(stable=True)
    high = high.masked_fill(high == 0, _NEWEST)
    order = order[high[order].argsort(stable=True)]
    places = order.argsort() - max(len(order) - most, 0)
    return torch.where(places < 0, -1, high << 32 | places)


def draw_rows(table: Tensor, rows: Tensor, ids: Tensor, seed: int, deviation: float) -> None:
    """Overwrite the rows with normal values that depend only on the seed and each one's id."""
    if table.is_cpu and table.stride(1) == 1:
        ops._cpu_draw_rows(table.detach(), rows, ids, seed, deviation)
        torch.autograd.graph.increment_version(table)
    else:
        values = table.new_empty((len(rows), table.shape[1]), device="cpu")
        draw_rows(values, torch.arange(len(rows), device="cpu"), ids, seed, deviation)
        table.detach().index_copy_(0, rows.to(table.device), values.to(table.device))
