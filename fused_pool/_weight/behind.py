"""Lets a fused table's rows be out of date, while making sure that nobody reads a stale value.

Rules such as Adam's also move the *idle* rows, which the gradient does not list. A step that
updates them all is a *sweep*. A step that skips them leaves them *behind*, and each is *caught up*
on the steps it has missed when it is next read.

Rows fall behind in two moves, a step apart. After a sweep, the optimizer state and the weight's
known aliases are `watched` for any use, as the weight itself is. If none has been used by the next
step, and nothing else can reach their memory, they are all `hidden` from native code. Any use of
their values, other than a lookup, catches up every row and undoes both moves.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _torch
from .._backends import faults
from . import hidden, record, watched
from .gain import Cause
from .hidden import LOCK

# Catches up the rows of some ids, which may be out of range, or all for None. Returns the table.
CatchUp = Callable[[Tensor | None], Tensor]
_C = TypeVar("_C", bound=CatchUp)

COMPILED = Cause("a graph from torch.compile reads it or its state")
_CAPTURED = Cause("a CUDA graph reads it or its state")
_USED = Cause("all of it or its state is used between steps")
_FORKED = Cause(
    "the process forks, as a DataLoader with workers does in each epoch",
    "For short epochs, give the loader persistent_workers=True",
)
_MOST_NOTED = 1 << 22  # with this many more ids than rows, catching up all rows costs less
_lagging: "weakref.WeakSet[Behind]" = weakref.WeakSet()


class Behind:
    """Tracks whether one weight's rows are behind, with its optimizer state and its aliases."""

    used_by: Cause | None = None  # the first use of all its rows since `watch`
    catch_up: CatchUp | None = None  # while rows are behind
    looked_up: list[Tensor] | None = None  # the ids since `note_lookups`, while rows were behind

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.pinned_by = _CAPTURED if record.read(weight).is_captured else None  # a graph reads it
        # The results of `detach()` and `.data`, as in a state dict, by id().
        self.aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._states: Sequence[Tensor] | None = None  # from `watch` until `end`
        self._watched: list[Tensor] = []  # the states, and then the aliases
        self._hidden: list[tuple[Tensor, Tensor]] = []  # each with its memory

    def watch(self, states: Sequence[Tensor]) -> None:
        """Begin to note any use of the weight, of its aliases or of these states."""
        with LOCK:
            self.end()
            if not self.pinned_by:
                self._watched = [*states, *(x for x in self.aliases.values() if type(x) is Tensor)]
                watched.watch(self._watched, weakref.WeakMethod(self.use))
                self.used_by, self._states = None, states

    def note_lookups(self) -> None:
        """Begin a new list of the ids that are looked up."""
        self.looked_up, self._noted = [], 0

    def rows_for(self, ids: Tensor | None) -> Tensor:
        """Catch up the rows of these ids, which may be out of range, and return the plain table."""
        if self.catch_up and self.looked_up is not None and ids is not None:
            self.looked_up.append(ids.reshape(-1).to(self.weight.device, torch.int64, copy=True))
            self._noted += ids.numel() + 1
            if self._noted > _MOST_NOTED + len(self.weight):
                self.use()
        return catch_up(ids) if (catch_up := self.catch_up) else self.weight.detach()

    def is_watching(self, states: Sequence[Tensor] | None = None) -> bool:
        """Whether the watch is on, for exactly these states if given, and has seen no use."""
        states = (self._states or ()) if states is None else states
        own = [id(x) for x in states if type(x) is watched.Watched]  # which a swap may have ended
        return self._states is not None and [*map(id, self._states)] == own

    def why_exposed(self) -> Cause | None:
        """What could read the weight or a watched tensor without being intercepted, or None."""
        return self.pinned_by or hidden.why_exposed([self.weight, *self._watched])

    def begin(self, states: Sequence[Tensor], make: Callable[[list[Tensor]], _C]) -> _C:
        """Hide the weight and the watched tensors, so that rows can fall behind.

        `why_exposed` must have returned None under the same hold of the lock. ``make`` takes
        aliases of the memory of the weight and then of each state, and returns the function that
        catches their rows up.
        """
        tensors = [self.weight, *states, *self._watched[len(states) :]]
        with _torch.without_functions():
            memory = [x.detach() for x in tensors]
        catch_up = make(memory[: 1 + len(states)])
        _lagging.add(self)
        pairs = list(zip(tensors, memory, strict=True))
        try:
            self._hide(pairs, catch_up)
        except BaseException:
            self._hide(pairs, catch_up)
            raise
        return catch_up

    def _hide(self, pairs: list[tuple[Tensor, Tensor]], catch_up: CatchUp) -> None:
        for tensor, memory in pairs:
            hidden.hide(tensor, memory, weakref.WeakMethod(self.use))
        self._hidden, self.catch_up = pairs, catch_up
        # A signal handler may have used it meanwhile.
        if self._states is None or hidden.why_exposed([memory for _, memory in pairs]):
            self.end()

    def use(self) -> Any:
        """Catch up every row for a use of the whole table, and note where that use is.

        Returns the weight's storage. While the caller holds it, no row falls behind again.
        """
        with LOCK, _torch.without_functions():
            if self._states is not None:
                self.used_by = _USED.here()
                if _torch.is_compiler_running():
                    self.pinned_by = COMPILED  # or it would compile again whenever rows lag
            self.end()
            return self.weight.untyped_storage()

    def end(self) -> None:
        """Bring every row up to date, and stop watching. It is safe to repeat."""
        with LOCK, _torch.without_functions():
            if faults.is_capturing(self.weight.device):
                self.pinned_by, record.for_life(self.weight).is_captured = _CAPTURED, True
            self._states = None
            if catch_up := self.catch_up:
                catch_up(None)
                for tensor, memory in self._hidden:
                    hidden.show(tensor, memory)
                self._hidden, self.catch_up = [], None
            watched.release(self._watched)
            self._watched = []


def _before_fork() -> None:
    """Catch up before a fork: the child lacks our threads, and its writes would copy the table."""
    for own in list(_lagging):
        if own.catch_up and own.weight.is_cpu:
            own.use()
            own.used_by = _FORKED


os.register_at_fork(before=_before_fork)
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
