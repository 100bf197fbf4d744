"""The index of a hashed table. When rows change ids, gradients and optimizer state follow.

A row's *owner* is the raw id that has it. A write *from outside* is one to the buffers by other
code, such as DDP's broadcast or weight averaging. Methods that return `Steps` change nothing
themselves; see `_core.changes`.
"""

import weakref
from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._core.changes import Steps, commit, noting_version, setting
from .._core.layout import Moves as Reshuffle
from .._core.pages import use_huge_pages
from .._core.ranks import is_in_ddp
from .._extension import kernels
from .._grad import eviction
from .._weight import record
from .._weight.published import unseen
from .._weight.shard_tensor import shard_of
from .._weight.writable import is_read_only, writable
from . import stored
from .base import Index
from .map import Map, Plan, build
from .recompute import Calls

_AVERAGED = (
    "it is a copy whose rows have changed owners since, so an average would mix the vectors of "
    "different ids. Call freeze() on the trained table before you copy it to keep an average"
)


class LruIndex(Index):
    """A hashed table's index, whose buffers `stored` describes."""

    _pick: Any = itemgetter(*stored.NAMES)
    seed = 0  # as the buffer last had it
    loaded_at = 0  # the generation of the last load. Earlier calls' row numbers are stale
    source: Any = None  # a weak reference to the index that this is a deep copy of
    rows_seen = -1  # the weight's version when it last belonged to the map's ids
    origin: tuple[int, Reshuffle] | None = None  # the capacity that a load has just shrunk from
    is_on_host = True  # else the map has copies of the buffers
    is_settled = False  # a call has looked at the table since its buffers were last written
    is_loaded = False  # the buffers were last written with the state of a used table
    is_idle = False  # it has no ids, and calls admit none, though nobody has frozen it
    awaits_step = False  # it has had a gradient since an optimizer that we track last stepped it
    is_displaced = False  # a load has moved ids away from an untracked optimizer's state

    def __init__(self, table: nn.Module, capacity: int, room: int) -> None:
        super().__init__(table)
        self.capacity, self.room = capacity, room
        self.listed: stored.State = {}  # the buffers, before an exporter put stand-ins there
        self.record: Any = None  # of the weight
        self.calls, self.weight_version = Calls(), -1
        # The record of the weight, and its optimizers' states, that the map's ids were used with.
        self._used_with: tuple[Any, eviction.Marks] = None, []

    def is_unmoved(self) -> bool:
        return kernels.map_is_current(self.map) is True

    def attach(self, weight: Tensor) -> None:
        """Let whoever has only the weight find this index."""
        own = record.for_life(weight)
        if (other := own.index()) not in (None, self) and other.parameters.get("weight") is weight:
            raise ValueError("hashed tables cannot share a weight; share the whole module")
        own.is_hashed, own.index, self.record = True, weakref.ref(self), own

    def note_states(self, are_its: bool = True) -> None:
        """Note that the optimizers' states match the present ids, until someone writes them."""
        weight = self.parameters.get("weight")
        marks = eviction.marks(weight) if are_its else self._used_with[1]
        self._used_with = record.read(weight), marks
        self.rows_seen = -1 if weight is None else _torch.version(weight)

    def exported(self) -> Map:
        """The map of the `listed` buffers, for export. It changes nothing: the weight is fake."""
        if self._key == self.key_of(self.listed) and self.is_unmoved():
            return self.map
        own = build(stored.checked(self.listed), 0)
        if self.source and own.evictions() != self.map.evictions():
            raise RuntimeError(f"the table's raw ids were written from outside, and {_AVERAGED}")
        return own

    def note_gradient(self) -> None:
        if not self.awaits_step and (weight := self.parameters.get("weight")) is not None:
            self.rows_seen = _torch.version(weight)
        self.awaits_step = True

    def note_tracking(self) -> None:
        self.awaits_step = self.is_displaced = False

    def note_step(self) -> None:
        self.note_tracking()
        self.note_states()

    def may_have_other_optimizer(self, weight: Tensor) -> bool:
        """Whether a gradient has been used, or will be, by an optimizer that we do not track."""
        return self.awaits_step and (
            _torch.version(weight) != self.rows_seen or not eviction.is_tracked(weight)
        )

    def plan(self, *request: Any) -> Plan:
        """`Map.plan` for the next generation. The lock must be held."""
        self.current()
        if not self.is_on_host:  # where the map writes, and where the buffers stay from now on
            state = stored.checked(self.buffers)
            commit(self._taking(state, state, self.map), [self])
        try:
            return self.map.plan(self.next_generation(), *request)
        except ValueError as error:
            if "clock has run out" not in str(error):
                raise
        renumbered = stored.checked(stored.ranked(stored.checked(self.buffers)))
        commit(self._taking(renumbered, self.buffers, None), [self])
        return self.map.plan(self.next_generation(), *request)

    def make_room(self, room: int) -> None:
        """Give the ids that wait for admission a buffer of this length."""
        with self.lock:
            old = self.buffers["candidates"]
            new = old.new_empty(room, 2) if old.is_meta else stored.with_room(old, room)
            commit([partial(self.buffers.update, candidates=new), *setting(self, room=room)])

    def applying(self, plan: Plan, writes: Steps) -> Steps:
        steps = self.map.applying(plan, self.next_generation(), writes)
        weight = self.parameters["weight"]
        if plan.moves and not (self.awaits_step and _torch.version(weight) != self.rows_seen):
            steps += noting_version(self, "rows_seen", weight)
        return steps + setting(self, origin=None) if plan.moves and self.origin else steps

    def _prepare_refresh(self) -> Steps:
        state = stored.checked(self.buffers)
        if len(state["ids"]) != self.capacity:
            raise ValueError(f"they are for {len(state['ids'])} rows, not for {self.capacity}")
        self._check_owners(state)
        return self._taking(state, self.buffers, self._comparable(), is_load=False)

    def _check_owners(self, state: stored.State) -> None:
        """Raise if this is a shard's index, and the state has ids that belong elsewhere."""
        if shard := shard_of(self.parameters.get("weight")):
            owners = shard.place.owners(state["ids"][state["recency"] >= 0])
            if (owners != shard.place.rank).any():
                raise ValueError("they are another rank's, as after a broadcast of the buffers")

    def _comparable(self) -> Map | None:
        """The old map to compare with, or None if the weight differs (`functional_call`)."""
        is_same = record.read(self.parameters.get("weight")) is self._used_with[0]
        return self.map if is_same else None

    def loading(self, writes: Steps, state: stored.State, places: Mapping[str, Any]) -> Steps:
        """The steps that load a checked state into ``places``, after those that write the rows."""
        self._check_owners(state)
        steps = writes + self._taking(state, places, self._comparable())
        if (counts := places["counts"]).is_cpu and counts.is_shared() and counts.dim() == 1:
            steps.insert(0, partial(counts.fill_, -1))  # so that other processes refuse meanwhile
        return steps + setting(self, loaded_at=self.next_generation(), origin=None, calls=Calls())

    def _taking(
        self, state: stored.State, places: Mapping[str, Any], old: Map | None, is_load: bool = True
    ) -> Steps:
        """The steps that put a checked state into ``places``, and make those the buffers."""
        state, generation = stored.fitted(state, self.capacity, self.room), self.next_generation()
        new, buffers, steps = build(state, generation, old), {}, Steps()
        weight = self.parameters.get("weight")
        if old is None:
            steps += setting(self, loaded_at=generation)
        elif new.handle is not old.handle:
            steps += self._following(old, new, weight, is_load)
        for name in stored.NAMES:  # the counts last, since other processes go by them
            buffers[name], own = _placed(state[name], places[name])
            steps += own
            use_huge_pages(buffers[name])
        new = new.over({k: x if x.is_cpu else state[k] for k, x in buffers.items()})
        is_on_host = all(x.is_cpu for x in buffers.values())
        facts = setting(self, seed=int(state["seed"]), is_settled=False, is_on_host=is_on_host)
        facts += noting_version(self, "rows_seen", weight)
        facts += setting(self, is_loaded=(is_loaded := stored.batches_of(state["counts"]) > 0))
        if is_loaded and (old or is_load):  # a state that was loaded first has now met its ids
            facts += setting(self, _used_with=(record.read(weight), eviction.marks(weight)))
        return steps + self._caching(new, buffers) + facts

    def _following(self, old: Map, new: Map, weight: Any, is_load: bool) -> Steps:
        """The steps that take gradients and optimizers' states from the old ids to the new ones."""
        every = torch.arange(self.capacity, device="cpu")
        rows = every[new.changed_since(every, self.generation)]
        has_id = new.recency[rows] >= 0
        displaces = old.size() > new.size() - int(has_id.sum())
        has_evicted = displaces or old.evictions() != new.evictions()
        if self.source and has_evicted and not (is_load or self._is_copied_whole(weight)):
            raise ValueError(_AVERAGED)
        if not is_load and _torch.version(weight) == self.rows_seen and is_in_ddp(weight):
            raise ValueError("its rows were not, as when DDP broadcasts buffers that differ")
        sources = old.rows_of(new.ids[rows]).masked_fill_(~has_id, self.capacity)
        states = eviction.unwritten(self._used_with[1])
        steps = eviction.following(weight, rows, sources, states, displaces)
        # A write from outside has moved the weight's version itself.
        is_unsafe = self.awaits_step and not eviction.is_tracked(weight)
        if displaces and (is_unsafe or (is_load and self.may_have_other_optimizer(weight))):
            steps += setting(self, is_displaced=True)
        return steps if is_load else steps + eviction.dropping_gradient(weight, rows)

    def _is_copied_whole(self, weight: Tensor) -> bool:
        """Whether the rows were written as the ids were: by another process, or from the source."""
        is_shared = self.buffers["ids"].is_cpu and self.buffers["ids"].is_shared()
        if is_shared and self._key == self.key_of(self.buffers):
            return True
        theirs = (source := self.source()) and source.parameters.get("weight")
        return theirs is not None and unseen(weight).equal(unseen(theirs).to(weight))


def _placed(values: Tensor, place: Tensor) -> tuple[Tensor, Steps]:
    """A buffer for the values, which is ``place`` if it fits, and the steps that fill it."""
    is_alike = (place.shape, place.dtype) == (values.shape, values.dtype) and place.is_contiguous()
    if not is_alike or place.is_meta or is_read_only(place):
        with torch.inference_mode(False):
            return values.clone(), []
    buffer = writable(place) if place.is_inference() else place
    return buffer, [] if values is place else [partial(buffer.copy_, values)]
