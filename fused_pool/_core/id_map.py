"""The native map from raw ids to rows, and its stored form."""

import pickle
import weakref
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._extension import ops
from .changes import complete
from .seal import Seal

LAST_BATCH = 2**32 - 1  # the native clock has 32 bits
COUNTS = ("hits", "insertions", "evictions")


class Mapped(NamedTuple):
    """A batch's raw ids as rows."""

    rows: Tensor  # int32; the capacity where an id has none
    absent: int
    fingerprint: int


class IdMap:
    """An LRU hash map from raw ids to rows. Its ids and its state are int64, and on the CPU."""

    def __init__(
        self, capacity: int, threshold: int, state: Mapping[str, Tensor] | None = None
    ) -> None:
        """An empty map, or the one that `state` described. Damage raises `ValueError`."""
        self.capacity, self.threshold = capacity, threshold
        self.clock = 0  # the batches so far
        self.last_change = 0  # the last batch in which a row was taken
        self.is_retired = False  # its table has another map now
        nothing = torch.zeros(0, dtype=torch.int64, device="cpu")
        parts = (nothing, nothing, nothing, 0, 0, 0) if state is None else _parts(state)
        self._handle = ops._map_create(capacity, threshold, *parts)
        weakref.finalize(self, ops._map_destroy, self._handle).atexit = False

    @classmethod
    def of(cls, ids: Tensor, capacity: int) -> "IdMap":
        """The map in which row i belongs to ``ids[i]``."""
        state = {"ids": ids, "recency": torch.arange(len(ids), device="cpu")}
        state |= {"candidates": ids.new_zeros(0, 2), "counts": ids.new_tensor([0, len(ids), 0])}
        return cls(capacity, 1, state)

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
        return self.find(ids, padding).absent > (
            0 if padding is None else int((ids == padding).sum())
        )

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
            self.last_change = self.clock
        return Mapped(*mapped), taken, owners

    def recover(self, clock: int) -> tuple[Tensor, Tensor]:
        """What `assign` returned, or would have, if it was called at ``clock`` and cut short."""
        size, self.clock, *_ = ops._map_counts(self._handle)
        taken = self.taken_since(torch.arange(size, device="cpu"), clock).nonzero()[:, 0]
        if taken.numel():
            self.last_change = self.clock
        return taken, self.state()["ids"][taken]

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
    return ids[:size], recency[:size], candidates, hits, insertions, evictions


def draw_rows(table: Tensor, rows: Tensor, ids: Tensor, seed: int, deviation: float) -> None:
    """Overwrite the rows with normal values that depend only on the seed and each one's id."""
    if table.is_cpu and table.stride(1) == 1:
        ops._cpu_draw_rows(table.detach(), rows, ids, seed, deviation)
        torch.autograd.graph.increment_version(table)
    else:
        values = table.new_empty((len(rows), table.shape[1]), device="cpu")
        draw_rows(values, torch.arange(len(rows), device="cpu"), ids, seed, deviation)
        table.detach().index_copy_(0, rows.to(table.device), values.to(table.device))
