"""A hashed table's rows and id map as one state, which is saved, loaded and shared whole."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch
from .._core.changes import holding
from .._core.id_map import LAST_TICK, IdMap, extent
from .._core.layout import WHOLE, Moves, Place
from .._core.ranks import is_spread
from .._core.seal import Seal, checksum, is_spent
from .._weight import record
from .._weight.writable import READ_ONLY, check_writable, is_read_only
from . import wrappers
from .gated import Gated, IdSummary
from .hashed_format import FORMAT_VERSION, NAMES, checked_map, resharded
from .protocol import SortedIds, Trainable
from .recompute import _Calls

_PARTED = (
    "another process or table shares this hashed table's weight, and has given its rows to other "
    "ids; the map of ids is not shared. Load or reset it to go on. To avoid this, copy it before "
    "sharing it, or use fused_pool.distributed.shard. (Pickling it during another thread's call "
    "does the same; save its state_dict())"
)
UNDER_FSDP = (
    "FSDP would mix the rows of different ids, so under it a hashed table cannot change its ids. "
    "Spread it with fused_pool.distributed.shard, and pass it to fully_shard as ignored_params"
)


class HashedState(Gated, Trainable, is_base=True):
    """A hashed table's rows and map."""

    capacity: int
    admit_after: int
    seed: int
    shrink_on_load = False
    _id_map: IdMap | None = None  # made on first use, so a table on meta costs nothing
    _calls = cached_property(lambda _: _Calls())
    _described_as = "hashed table"
    _arrived: dict[str, Tensor] | None = None  # a table built on meta takes its entries one by one

    format_version = property(lambda _: torch.tensor(FORMAT_VERSION, device="cpu"))
    ids = property(lambda self: self._map().state()["ids"])
    recency = property(lambda self: self._map().state()["recency"])
    candidates = property(lambda self: self._map().state()["candidates"])

    def reset_parameters(self) -> None:
        """Forget every id."""

        def write() -> bool:
            # Hugging Face makes nn.init pass over loaded weights, which then need their ids.
            version = _torch.version(self.weight)
            nn.init.zeros_(self.weight)
            return version < 0 or version != _torch.version(self.weight)

        check_writable(self.weight)
        self._rewrite(["weight"], write, True, (0, 0, 0), partial(self._adopt, None))

    def __setattr__(self, name: str, value: Any) -> None:
        if self._arrived is not None and name in NAMES[1:] and isinstance(value, Tensor):
            return self._take_entry(name, value.detach())
        super().__setattr__(name, value)

    def _take_entry(self, name: str, value: Tensor) -> None:
        self._arrived = state = {**(self._arrived or {}), name: value}
        if len(state) == len(NAMES) - 1:
            weight = torch.zeros((), device="cpu").expand(self.weight.shape)  # it is set apart
            self._load_entries({**state, "weight": weight}, True, ())

    def _map(self) -> IdMap:
        if self._id_map is None:
            holding([self._table_gate], self._make_map)
        assert self._id_map is not None
        return self._id_map

    def _make_map(self) -> None:
        if self._id_map is None:
            self._id_map = IdMap(self.capacity, self.admit_after)

    def _adopt(self, id_map: IdMap | None, seed: int | None = None) -> None:
        """Take the map of rows that were loaded or reset, and drop the old rows' gradients."""
        if (old := self._id_map) is not None and old is not id_map:
            old.is_retired = True
            self.weight.grad = None
        self._id_map, self._calls, self._intact_at = id_map, _Calls(), None
        if id_map is not None or not self.weight.is_meta:
            self._arrived, self.seed = None, int(self.seed if seed is None else seed)
        wrappers.on_new_ids(self)
        self._prepare_table()

    def _prepare_table(self) -> None:
        super()._prepare_table()
        self._table_seal.follow(self.weight)
        wrappers.watch(self)
        if not is_spread(self.weight):  # torch could not move one that has a weak reference
            own = record.mark_hashed(self.weight, self._id_map)
            own.confirm = weakref.WeakMethod(self._confirm_rows)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.weight.is_meta
        super()._apply(fn, recurse)
        if was_meta:
            self.reset_parameters()
        return self

    def __getstate__(self) -> dict[str, Any]:
        read = super().__getstate__
        state = holding([self._table_gate], lambda: read() | {"_given_then": self._given()})
        state.pop("_calls", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: x for k, x in state.items() if k != "_calls"})
        if vars(self).pop("_given_then", self._given()) != self._given():
            self._table_seal.epoch = 0  # the map was pickled later than the rows may have been
        self._prepare_table()

    def _first_seal(self) -> Seal:
        seal = Seal()
        if (id_map := self._id_map) is not None:
            seal.close(*_summary(id_map, id_map.state()))
        return seal

    def _sealed_rows(self) -> Tensor:
        return self.weight

    def _confirm_rows(self) -> None:
        if self._intact_at is not None:
            super()._confirm_rows()
        if self._arrived:
            lacking = [name for name in NAMES[1:] if name not in self._arrived]
            raise RuntimeError(f"the hashed table is half loaded: it lacks {lacking or 'a map'}")
        epoch, given, _ = self._table_seal.read()
        # Rows that another map has only added are none of this one's.
        if epoch != self._table_seal.epoch or (given > self.capacity and given != self._given()):
            raise RuntimeError(_PARTED)

    def _given(self) -> int:
        return 0 if self._id_map is None else self._id_map.counts()[1] - self._table_seal.base

    def _refusal(self) -> Exception | None:
        """Why no id may take a row now, if so."""
        if wrappers.is_under_fsdp(self):
            return ValueError(UNDER_FSDP)
        if is_read_only(_torch.parameters(self)["weight"]):
            return ValueError(READ_ONLY)
        is_current = self._table_seal.read()[:2] == [self._table_seal.epoch, self._given()]
        return None if is_current else RuntimeError(_PARTED)

    def _check_capacity(self, table: Tensor) -> None:
        if not table.shape[0] == self.capacity == self._map().capacity:
            raise ValueError(
                "capacity or the weight's rows have been changed; to grow a hashed table, "
                "build a larger one and load this one's state"
            )

    def _ready_map(self, changes: int) -> IdMap:
        """The map, or a copy in its place if its clock would run out within so many changes."""
        if (old := self._map()).clock + changes <= LAST_TICK:
            return old
        new = IdMap(self.capacity, self.admit_after, old.state())

        def change() -> None:
            old.is_retired, self._id_map = True, new
            self._calls.clear()
            self._prepare_table()

        self._table_gate.change(change, change)
        return new

    def _sorted_ids(self, device: torch.device | str) -> SortedIds:
        ids, rows = torch.zeros(2, self.capacity, dtype=torch.int64, device=device)
        if size := len(self._id_map or ()):
            taken, owners = self._map().owners()
            ids[:size], order = owners.sort()
            rows[:size] = taken[order]
        return SortedIds(ids.clone(), rows.clone(), size)

    def _resharded_state(
        self, read: Callable[[str, int], Tensor], old_world: int, place: Place
    ) -> tuple[Moves, dict[str, Tensor]]:
        moves, state = resharded(read, old_world, place, self.capacity, self.shrink_on_load)
        self._check_state(state)
        return moves, state

    def _check_state(self, state: dict[str, Any]) -> None:
        checked_map(state, self.capacity, self.embedding_dim, self.admit_after)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        def save() -> None:
            # A copy, like the map's: live rows would soon belong to other ids than the saved ones.
            state = {"weight": self.weight if keep_vars else self.weight.detach().clone()}
            state["format_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
            state["seed"] = torch.tensor(self.seed, device="cpu")
            destination.update({prefix + k: x for k, x in (state | self._map().state()).items()})
            if not keep_vars:
                self._confirm_rows()

        holding([self._table_gate], save)

    def _entry_names(self) -> Sequence[str]:
        return NAMES

    def _load_entries(
        self, state: dict[str, Any], assign: bool, tensors: Sequence[str] = ("weight",)
    ) -> None:
        self._prepare_load(state, assign, tensors)()

    def _prepare_load(
        self, state: dict[str, Any], assign: bool, tensors: Sequence[str] = ("weight",)
    ) -> Callable[[], None]:
        """Check and allocate all that a load needs, and return the rest of it."""
        ids = state.get("ids")
        room = ids.numel() if self.shrink_on_load and isinstance(ids, Tensor) else 0
        id_map = checked_map(state, max(room, self.capacity), self.embedding_dim, self.admit_after)
        if is_spent(state["weight"], *(summary := _summary(id_map, state))):
            raise ValueError(
                "a table was assigned this state's weight, and has given its rows to other ids; "
                "load without assign=True to keep a state true"
            )
        if room > self.capacity:
            moves, small = resharded(lambda x, _: state[x].detach(), 1, WHOLE, self.capacity, True)
            id_map = IdMap(self.capacity, self.admit_after, state := small)
            id_map.origin, summary = (room, moves), _summary(id_map, small)
        if len(weight := state["weight"]) < self.capacity:
            weight = F.pad(weight.detach(), (0, 0, 0, self.capacity - len(weight)))
        adopt = partial(self._adopt, id_map, int(state["seed"]))
        return partial(self._replace_state, dict.fromkeys(tensors, weight), assign, summary, adopt)


def _summary(id_map: IdMap, state: dict[str, Tensor]) -> IdSummary:
    is_free = state["recency"][: extent(state["recency"])].cpu() == -1
    ids = torch.cat([state["ids"][: len(is_free)].cpu()[~is_free], is_free.nonzero()[:, 0]])
    return len(id_map), checksum(ids), id_map.counts()[2]
