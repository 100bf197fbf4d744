"""A hashed table's rows and index as one state, which is reset, saved, loaded and copied whole."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch
from .._core.changes import Steps, commit, holding, setting
from .._core.layout import WHOLE, Moves, Place
from .._core.ranks import is_dtensor
from .._index import stored
from .._index.lru import LruIndex
from .._index.map import build
from .._weight import record
from .._weight.published import unseen
from .._weight.writable import check_writable, writable
from . import wrappers
from .indexed import Indexed
from .protocol import SortedIds, Trainable


def _is_real(x: Tensor) -> bool:
    return not (x.is_meta or type(x) is _torch.FakeTensor)


class HashedState(Indexed, Trainable, is_base=True):
    """A table whose ``weight`` has a row for each of its ``ids``."""

    capacity: int
    admit_after: int
    init_std: float
    shrink_on_load = False
    _id_index: LruIndex
    _is_copy = False  # it is a deep copy, which may hold an average of the weights
    _described_as = "hashed table"

    def _new_index(self) -> LruIndex:
        shared = record.read(_torch.parameters(self).get("weight")).index()
        if shared and shared.buffers is _torch.buffers(self):  # by a shallow copy
            return shared
        return LruIndex(self, self.capacity, stored.room_for(self.capacity, self.admit_after))

    def _entry_names(self) -> Sequence[str]:
        return "weight", *stored.NAMES

    def _has_values(self) -> bool:
        weight = _torch.parameters(self).get("weight")
        weight = next(self.parameters()) if weight is None else weight
        return _is_real(weight)

    def reset_parameters(self) -> None:
        """Forget every id."""
        # Hugging Face marks a weight that it has loaded, and makes nn.init pass over it.
        with _torch.without_modes():
            vars(probe := torch.ones((), device="cpu")).update(vars(self.weight))
            if nn.init.zeros_(probe):
                return
        check_writable(weight := self.weight)
        index, seed = self._id_index, _torch.buffers(self)["seed"]
        seed = int(seed) if _is_real(seed) else index.seed
        state = stored.empty(self.capacity, index.room, seed, "meta" if weight.is_meta else "cpu")
        if self._has_values():
            places = index.buffers if len(index.buffers["ids"]) else state  # as in a new table
            steps = self._adopting([partial(writable(weight).fill_, stored.UNUSED)], state, places)
            holding([index], partial(commit, steps, [index]))
        else:
            index.buffers.update(state)
        self._prepare_table()

    def _check_initialisation(self, weight: Tensor, admits: bool) -> None:
        """Raise if someone has written the rows of a table that has never been used."""
        first = unseen(weight)[0]
        if first.any() or (admits and self.init_std and not first.signbit().all()):
            raise ValueError(
                "this hashed table has no ids, but its weight has been initialised or copied, and "
                "a new id's row is drawn afresh. Set init_std in place of nn.init, copy its "
                "buffers along with its weight, or use assign(); reset_parameters() clears this"
            )

    def _prepare_table(self) -> None:
        super()._prepare_table()
        if is_dtensor(weight := _torch.parameters(self).get("weight")):
            wrappers.on_new_parameter(self, weight)  # torch cannot move one with a weak reference
        elif weight is not None:
            self._id_index.attach(weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta, seed = self.weight.is_meta, _torch.buffers(self)["seed"]
        super()._apply(fn, recurse)
        if was_meta:
            _torch.buffers(self)["seed"] = seed
            self.reset_parameters()
        return self

    def _confirm_rows(self) -> None:
        super()._confirm_rows()
        if not self._id_index.is_current() and self._has_values():
            self._id_index.current()

    def __getstate__(self) -> dict[str, Any]:
        if self._intact_at is None:
            self._confirm_rows()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_id_map" in state:  # a released version, which kept its entries out of the buffers
            room = stored.room_for(state["capacity"], state["admit_after"])
            own = stored.empty(state["capacity"], room, (state := dict(state)).pop("seed"))
            if entries := state["_id_map"]:
                own = stored.checked(own | entries | {"format_version": torch.tensor(2)})
            elif not state[_torch.PARAMETERS]["weight"].is_meta:
                own["counts"][2] = 1  # its zeros have no sign, so it must not pass for unused
            state[_torch.BUFFERS].update(own)
        super().__setstate__(state)
        if self._is_copy and self._has_values():
            self._id_index.source = record.nobody
            with suppress(RuntimeError):  # its first use will say
                self._id_index.current()
            self._id_index.note_states()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = super().__deepcopy__(memo)
        if twin._has_values():
            twin._id_index.current()
            twin._id_index.note_states()
            twin._id_index.source, twin._is_copy = weakref.ref(self._id_index), True
        return twin

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:
            self._confirm_rows()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _checked(self, entries: dict[str, Any], most: int) -> stored.State:
        state, weight = stored.checked(entries), entries.get("weight")
        if not isinstance(weight, Tensor) or weight.is_meta or weight.layout is not torch.strided:
            raise ValueError("weight is missing, or is not a dense tensor with values")
        is_alike = weight.shape == (len(state["ids"]), self.embedding_dim)
        if not (is_alike and weight.is_floating_point() and len(weight) <= most):
            hint = "; shrink_on_load=True keeps the most recent ids" * (
                is_alike and len(weight) > most
            )
            raise ValueError(
                f"its {weight.dtype} weight of shape {list(weight.shape)} and its "
                f"{len(state['ids'])} ids do not fit {[self.capacity, self.embedding_dim]}{hint}"
            )
        return state

    def _check_state(self, state: dict[str, Any]) -> None:
        build(self._checked(state, self.capacity), 0)

    def _prepare_load(self, state: dict[str, Any], assign: bool) -> Steps:
        own = self._checked(state, 2**63 if self.shrink_on_load else self.capacity)
        weight, origin, places = state["weight"], None, self._id_index.buffers
        if (spare := self.capacity - len(weight)) < 0:
            build(whole := own | {"weight": unseen(weight)}, 0)  # also of the ids that will go
            moves, own = stored.resharded(lambda x, _: whole[x], 1, WHOLE, self.capacity, True)
            weight, origin, own = own["weight"], (len(weight), moves), stored.checked(own)
        elif spare:
            weight = F.pad(unseen(weight), (0, 0, 0, spare))
        if assign:  # the dict keeps all of its tensors true, or none is shared with it
            places = {name: x.clone() for name, x in own.items()} if spare else state
        own["counts"] = own["counts"].clone()
        steps = self._adopting(self._loading("weight", weight, assign), own, places)
        return steps + setting(self._id_index, origin=origin)

    def _adopting(self, writes: Steps, state: stored.State, places: Any) -> Steps:
        """The steps of a load or a reset, given those that write the weight."""
        steps = self._id_index.loading(writes, state, places) + setting(self.weight, grad=None)
        return [*steps, partial(vars(self).pop, "_intact_at", None)]

    def _resharded_state(
        self, read: Callable[[str, int], Tensor], old_world: int, place: Place
    ) -> tuple[Moves, dict[str, Tensor]]:
        moves, state = stored.resharded(read, old_world, place, self.capacity, self.shrink_on_load)
        self._check_state(state)
        return moves, state

    def _sorted_ids(self, device: torch.device | str) -> SortedIds:
        ids, rows = torch.zeros(2, self.capacity, dtype=torch.int64, device=device)
        if size := self._id_index.current().size() if self._has_values() else 0:
            taken, owners = self._id_index.map.owners()
            ids[:size], order = owners.sort()
            rows[:size] = taken[order]
        return SortedIds(ids.clone(), rows.clone(), size)
