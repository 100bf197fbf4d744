"""The native map from raw ids to rows, which is a cache of a table's buffers."""

from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._core.bags import new
from .._core.changes import Steps
from .._extension import accepted, kernels

BATCH, FILL, EDIT = range(3)  # the kinds of change, which csrc/cpu/id_map.h describes
_own = itemgetter("ids", "recency", "counts", "candidates")


class Found(NamedTuple):
    """The result of looking up some raw ids."""

    rows: Tensor  # int32; the capacity where an id has none
    absent: int
    unknown: int  # how many of the absent ids are not padding
    fingerprint: int


class Moves(NamedTuple):
    """The rows that a change gives to other ids, or to none."""

    taken: Tensor
    owners: Tensor  # of the taken rows
    freed: Tensor
    evicted: int  # how many of the taken rows, the last ones, have owners now


class Plan(NamedTuple):
    """A change of the map that has not been applied. Only the map's latest plan can be."""

    found: Found  # as it will be afterwards
    number: int
    moves: Moves | None


class Map(NamedTuple):
    """An LRU hash map, and the int64 tensors on the host that it reads and writes."""

    handle: Any
    ids: Tensor
    recency: Tensor
    counts: Tensor
    candidates: Tensor
    born: int  # the generation at which its 31-bit clock shows 0

    def over(self, state: Mapping[str, Tensor]) -> "Map":
        """The same map, with other tensors that have the same values."""
        return new(Map, (self.handle, *_own(state), self.born))

    def size(self) -> int:
        return kernels.map_counts(self)[0]

    def evictions(self) -> int:
        return kernels.map_counts(self)[1]

    def find(self, ids: Tensor, padding: int | None = None) -> Found:
        return new(Found, accepted(kernels.map_find(self, ids, padding)))

    def rows_of(self, ids: Tensor) -> Tensor:
        """Each id's row as int64, or the capacity."""
        return self.find(ids).rows.long()

    def owners(self, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Those of the rows that are taken, or all such, and their ids."""
        rows = (
            (self.recency >= 0).nonzero()[:, 0] if rows is None else rows[self.recency[rows] >= 0]
        )
        return rows, self.ids[rows]

    def changed_since(self, rows: Tensor, generation: int) -> Tensor:
        """Whether each of the rows has been taken or freed since this generation."""
        births = accepted(kernels.map_births(self, rows.flatten().cpu().long()))
        return (births > generation - self.born).to(rows.device)

    def older_than(self, batches: int) -> Tensor:
        return self.ids[accepted(kernels.map_older_than(self, batches))]

    def take_departures(self) -> Tensor:
        """The ids that have lost the row they had when this was last called. Some may be back."""
        return kernels.map_departures(self)

    def plan(
        self,
        generation: int,
        kind: int,
        ids: Tensor,
        padding: int | None = None,
        threshold: int = 1,
        gone: Tensor | None = None,
    ) -> Plan:
        """Plan the change that starts this generation. `ValueError` if the ids do not fit."""
        request = ids, padding, kind, threshold, gone, generation - self.born
        found, number, moves = accepted(kernels.map_plan(self, *request))
        return new(Plan, (new(Found, found), number, moves and new(Moves, moves)))

    def applying(self, plan: Plan, generation: int, writes: Steps) -> Steps:
        """The commit steps that apply a plan, with ``writes``, which fill its rows, among them."""
        how = plan.number, plan.found.rows, generation - self.born
        steps: Steps = [*writes, partial(kernels.map_apply, self, *how)]
        return [partial(kernels.map_claim, self, plan.number), *steps] if plan.moves else steps


def build(state: Mapping[str, Tensor], generation: int, old: Map | None = None) -> Map:
    """Build the map of a state on the host. Raises `ValueError` if the state is damaged.

    A row that has the same id in ``old`` keeps its *birth*: the generation at which it was last
    taken or freed.
    """
    own: Map = new(Map, (old and old.handle, *_own(state), old.born if old else generation))
    return own._replace(handle=accepted(kernels.map_build(own, generation - own.born)))


def drawing(table: Tensor, rows: Tensor, ids: Tensor, seed: int, deviation: float) -> Steps:
    """The steps that give rows normal values, which depend only on the seed and each one's id."""
    if table.is_cpu and table.stride(1) == 1:
        draw = partial(kernels.draw_rows, table, rows, ids, seed, deviation)
        return [draw, partial(_torch.count_change, [table])]
    values = drawn(table, ids, seed, deviation)
    return [partial(table.index_copy_, 0, rows.to(table.device), values)]


def drawn(table: Tensor, ids: Tensor, seed: int, deviation: float) -> Tensor:
    """The initial vectors of these ids, with the table's width, dtype and device."""
    values = torch.empty(len(ids), table.shape[1], dtype=table.dtype, device="cpu")
    accepted(kernels.draw_rows(values, torch.arange(len(ids), device="cpu"), ids, seed, deviation))
    return values.to(table.device)
