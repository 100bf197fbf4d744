"""What optimizers and collectives must know of a parameter, which they get without its table."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.id_map import IdMap
from .._core.ranks import Group


@dataclass
class Notes:
    is_hashed: bool = False
    id_map: Callable[[], IdMap | None] = lambda: None  # a weak reference
    confirm: Callable[[], Callable[[], None] | None] = lambda: None  # its table's check, weakly
    is_shard: bool = False
    group: Group = None
    has_peers: bool = False  # the shard's group has other ranks
    is_managed: bool = False  # by `shard_tables`
    is_hooked: bool = False  # to recognise its dense gradient
    ending: Any = None  # the finalizer that removes them


_NOTHING = Notes()
_notes: dict[int, Notes] = {}  # by id(): an attribute of the Parameter would be pickled with it
optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()  # that evictions reach


class Wish:
    """What an optimizer wants of a parameter's backward pass, for as long as it holds this."""

    __slots__ = "__weakref__", "is_sparse_due", "parameter"

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter  # so that its id() is not reused
        self.is_sparse_due = False


# By id(). A WeakValueDictionary runs in Python, which a small call would notice.
Wishes = dict[int, Callable[[], Wish | None]]
claims: Wishes = {}  # to have the gradient deferred
watches: Wishes = {}  # to be told that a call has asked for a sparse gradient


def wish(wishes: Wishes, parameter: Tensor) -> Wish:
    key = id(parameter)
    if not ((held := wishes.get(key)) and (found := held())):
        wishes[key] = weakref.ref(found := Wish(parameter), lambda _: wishes.pop(key, None))
    return found


def expect_sparse(table: Tensor) -> None:
    if (held := watches.get(id(table))) and (watch := held()):
        watch.is_sparse_due = True


def read(parameter: Tensor) -> Notes:
    return _notes.get(id(parameter), _NOTHING)


def _edit(parameter: Tensor) -> Notes:
    if id(parameter) not in _notes:
        _keep(parameter, Notes())
    return _notes[id(parameter)]


def _keep(parameter: Tensor, notes: Notes) -> None:
    notes.ending = weakref.finalize(parameter, _notes.pop, id(parameter), None)
    notes.ending.atexit = False
    _notes[id(parameter)] = notes


@contextmanager
def swappable(parameter: Tensor | None, always: bool = False) -> Iterator[None]:
    """Let torch swap a parameter's contents, which it refuses while there is a weak reference."""
    is_swapping = always or torch.__future__.get_swap_module_params_on_conversion()
    if parameter is None or not is_swapping or (notes := _notes.pop(id(parameter), None)) is None:
        yield
        return
    notes.ending.detach()
    notes.ending = None
    try:
        yield
    finally:
        _keep(parameter, notes)


def mark_hashed(parameter: Tensor, id_map: IdMap | None) -> None:
    notes = _edit(parameter)
    if (old := notes.id_map()) is not None and old is not id_map and not old.is_retired:
        raise ValueError("hashed tables cannot share a weight; share the whole module")
    notes.is_hashed, notes.id_map = True, _NOTHING.id_map if id_map is None else weakref.ref(id_map)


def confirm_with(parameter: Tensor, method: Callable[[], None]) -> None:
    _edit(parameter).confirm = weakref.WeakMethod(method)


def mark_shard(parameter: Tensor, group: Group) -> Notes:
    notes = _edit(parameter)
    notes.is_shard, notes.group = True, group
    return notes


def shards() -> list[Tensor]:
    endings = [notes.ending for notes in list(_notes.values()) if notes.is_shard]
    return [alive[0] for ending in endings if ending and (alive := ending.peek())]
