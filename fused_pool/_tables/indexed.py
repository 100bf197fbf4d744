"""The base of hashed and quantised tables, whose rows and ids are loaded together or not at all."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import _torch
from .._core.bags import Matrix
from .._core.changes import Steps, commit, holding
from .._core.ranks import is_dtensor
from .._extension import kernels
from .._index.base import Index
from .._pool import direct
from .._weight import record
from .._weight.published import unseen
from .._weight.writable import READ_ONLY, would_crash, writable
from .protocol import Table

# What stored tables of released versions have, and `_id_index` now keeps or no longer needs.
_OBSOLETE = """
    _id_index _id_map _mapped _calls _arrived _table_seal _seal_state _given_then _table_misses
    _has_warned_of_eviction _has_sorted_ids
"""


class Indexed(Table, is_base=True):
    """A table that has rows and an index. A subclass names its entries in the state dict."""

    _described_as: str  # for errors
    _id_index: Index

    def _new_index(self) -> Index:
        raise NotImplementedError

    def _entry_names(self) -> Sequence[str]:
        raise NotImplementedError

    def _prepare_load(self, state: dict[str, Any], assign: bool) -> Steps:
        """The steps that load the entries, or `ValueError`."""
        raise NotImplementedError

    def misses(self) -> int:
        """How many raw ids this table has left out as unknown, in calls that could not admit them.

        Each repeat counts, and padding does not. It is not stored, and loading does not reset it.
        """
        return self._id_index.misses.total()

    def __bool__(self) -> bool:
        return True  # it has a length, and torch often asks `if module:`

    def _end_call(self) -> None:
        self._id_index.misses.confirm()

    def _read_directly(self, rows: Matrix, ids: Tensor, rest: Any, options: Any) -> Tensor | None:
        """An ordinary call that changes nothing, or None if it needs the stages."""
        generation = (index := self._id_index).generation
        if generation & 1 or not index.is_current():
            return None
        if isinstance(found := kernels.map_find(index.map, ids, self.padding_idx), str):
            return None
        out = direct.pool([(rows, found[0], *rest, direct.GAPS if found[1] else None, options)])
        if out is None or generation != index.generation or not index.is_unmoved():
            return None
        if found[2]:
            index.misses.add(found[2])
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_id_index"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        kind: Any = parametrize.type_before_parametrizations(self)  # the new one gives no state
        holding(
            [self._id_index], lambda: twin.__setstate__(deepcopy(kind.__getstate__(self), memo))
        )
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: x for k, x in state.items() if k not in _OBSOLETE.split()})
        self._table_gate = self._id_index = self._new_index()
        self._prepare_table()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # torch runs the user's hooks, then ours, and then loads what a subclass may have added.
        keys, missing, lacking = {prefix + x for x in self._entry_names()}, rest[2], list[str]()

        def load(*_: Any) -> None:
            names, assign = self._entry_names(), rest[0].get("assign_to_params_buffers", False)
            state = {x: state_dict.pop(prefix + x) for x in names if prefix + x in state_dict}
            lacking.extend([] if state else [prefix + x for x in names])
            try:
                if state:
                    commit(self._prepare_load(state, assign), [self._id_index])
                    self._prepare_table()
            except (RuntimeError, ValueError) as error:
                rest[-1].append(f"the {self._described_as} {prefix[:-1]!r} was not loaded: {error}")

        load_all = partial(super()._load_from_state_dict, state_dict, prefix, *rest)
        holding([self._id_index], partial(_torch.with_last_load_hook, self, load, load_all))
        missing[:] = [key for key in missing if key not in keys] + lacking

    def _loading(self, name: str, new: Tensor, assign: bool) -> Steps:
        """The steps that load a parameter or a buffer of the right shape, as torch would."""
        old = self._stored_weight() if name == "weight" else getattr(self, name)
        new = new if assign else unseen(new)
        if not assign:
            if would_crash(old, new):
                raise ValueError(READ_ONLY)
            if is_dtensor(old) != is_dtensor(new):
                raise ValueError(f"{name} is a DTensor on one side only")
            return [partial(writable(old).copy_, new)]
        if not isinstance(old, nn.Parameter):
            return [partial(_torch.buffers(self).__setitem__, name, new)]
        own = new if isinstance(new, nn.Parameter) else nn.Parameter(new)
        own.requires_grad_(old.requires_grad)
        if torch.__future__.get_swap_module_params_on_conversion():
            return [partial(record.swap, old, nn.Parameter(own.detach(), old.requires_grad))]
        return [partial(_torch.parameters(self).__setitem__, name, own)]
