"""What optimizers and collectives must know of a parameter, which they get without its table."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.id_map import IdMap
from .._core.ranks import Group


@dataclass
class Notes:
    is_hashed: bool = False
    id_map: Callable[[], IdMap | None] = lambda: None  # a weak reference
    is_shard: bool = False
    group: Group = None


_NOTHING = Notes()
_notes: dict[int, Notes] = {}  # by id(): an attribute of the Parameter would be pickled with it
optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()  # that evictions reach


def read(parameter: Tensor) -> Notes:
    return _notes.get(id(parameter), _NOTHING)


def _edit(parameter: Tensor) -> Notes:
    if id(parameter) not in _notes:
        _notes[id(parameter)] = Notes()
        weakref.finalize(parameter, _notes.pop, id(parameter), None).atexit = False
    return _notes[id(parameter)]


def mark_hashed(parameter: Tensor, id_map: IdMap | None) -> None:
    notes = _edit(parameter)
    if (old := notes.id_map()) is not None and old is not id_map and not old.is_retired:
        raise ValueError("hashed tables cannot share a weight; share the whole module")
    notes.is_hashed, notes.id_map = True, _NOTHING.id_map if id_map is None else weakref.ref(id_map)


def mark_shard(parameter: Tensor, group: Group) -> None:
    notes = _edit(parameter)
    notes.is_shard, notes.group = True, group
