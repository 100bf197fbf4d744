"""Atomic changes: neither an interrupt nor another thread ever sees one half made.

A change is first *prepared* as a list of *steps*, which may fail but alters nothing. `commit` then
runs the steps in one native call. Python handles signals only between its own instructions, so a
step must be a native function with its arguments bound, and must need almost no memory. A table's
*gate* is its lock, with a *generation* number that every change advances.
"""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

from .. import _torch

_T = TypeVar("_T")
Steps = list[Callable[[], Any]]

_call, _generation = methodcaller("__call__"), attrgetter("generation")
version_of = attrgetter(_torch.VERSION)
_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()
_COMMITTING = threading.RLock()  # so that no process is forked from half a change


class Gate:
    """A sequence lock for one table.

    Writers take the lock. Readers take none, and repeat a call if the generation has moved.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.generation = 0  # it grows with each change, and is odd during one
        _gates.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, ()

    def next_generation(self) -> int:
        return (self.generation | 1) + 1


def setting(holder: Any, **values: Any) -> Steps:
    """The steps that set attributes. The holder must have no ``__setattr__`` written in Python."""
    return [partial(setattr, holder, name, value) for name, value in values.items()]


def noting_version(holder: Any, name: str, tensor: Any) -> Steps:
    """The step that sets an attribute to the tensor's version, as read when the step runs."""
    note = partial(next, map(partial(setattr, holder, name), map(version_of, [tensor])))
    return [] if tensor is None or tensor.is_inference() else [note]


def commit(steps: Steps, gates: Sequence[Gate] = ()) -> None:
    """Run all of the steps atomically. The locks of the gates must be held."""
    for gate in gates:
        move, after = partial(setattr, gate, "generation"), gate.next_generation()
        steps = [partial(move, after - 1), *steps, partial(move, after)]
    with _COMMITTING, _torch.without_subclasses():
        deque(map(_call, steps), 0)


def holding(gates: Sequence[Gate], action: Callable[[], _T]) -> _T:
    """Run the action under the gates' locks, so that no other thread changes those tables."""
    if len(gates) == 1:
        with gates[0].lock:
            return action()
    return _holding(sorted(gates, key=id), action) if gates else action()


def _holding(gates: Sequence[Gate], action: Callable[[], _T]) -> _T:
    # Only `with` takes a lock safely under an interrupt. Several a frame keep the stack short.
    a, b, c, d, e, f, g, h = [*gates[:8], *[gates[0]] * 7][:8]
    with a.lock, b.lock, c.lock, d.lock, e.lock, f.lock, g.lock, h.lock:
        return _holding(gates[8:], action) if len(gates) > 8 else action()


def reading(gates: Sequence[Gate], action: Callable[[], _T]) -> _T:
    """Run a read-only action without locks, and again under them if a table changed meanwhile."""
    before = list(map(_generation, gates))
    if not any(x & 1 for x in before):
        try:
            result = action()
        except Exception:
            if before == list(map(_generation, gates)):
                raise
        else:
            if before == list(map(_generation, gates)):
                return result
    return holding(gates, action)


def _renew_locks() -> None:
    """Give a forked child new locks, since it lacks the threads that held the old ones."""
    _COMMITTING.release()
    for gate in list(_gates):
        gate.lock = threading.RLock()


os.register_at_fork(
    before=_COMMITTING.acquire, after_in_parent=_COMMITTING.release, after_in_child=_renew_locks
)
