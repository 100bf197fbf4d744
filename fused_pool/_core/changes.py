"""Changes of several steps that neither an interrupt nor another thread sees half made."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

_T = TypeVar("_T")
_version = attrgetter("version")
_gates: "weakref.WeakSet[Gate]" = weakref.WeakSet()


def complete(change: Callable[[], None]) -> None:
    """Make a change that is safe to repeat. If it is cut short, finish it and then raise."""
    try:
        change()
    except BaseException:
        change()
        raise


class Gate:
    """A sequence lock with a redo record, for one table.

    Writers take the lock. Readers take none, and repeat a call if `version` has changed meanwhile.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.version: object | None = object()  # None while a change is unfinished
        self._redo: Callable[[], None] | None = None
        _gates.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Gate, ()

    def change(self, change: Callable[[], _T], redo: Callable[[], None]) -> _T:
        """Make a change. If it is cut short, ``redo`` must finish as much of it as has begun.

        That happens at once, or if it fails too, before anything next goes through the gate.
        """
        with self.lock:
            if self._redo is not None:  # else a gate that is shut stays so
                self.settle()
            try:
                self.version, self._redo = None, redo
                result = change()
                self._redo, self.version = None, object()
            except BaseException:
                self.settle()
                raise
            return result

    def shut(self) -> None:
        """Send readers to the lock, which must be held, until the next change or `settle`."""
        self.version = None

    def settle(self) -> None:
        """Finish a change that was cut short. The lock must be held."""
        if self.version is None:
            if self._redo is not None:
                self._redo()
            self._redo, self.version = None, object()


def holding(gates: Sequence[Gate], action: Callable[[], _T]) -> _T:
    """Run the action on whole tables, which no other thread changes meanwhile."""
    if len(gates) == 1:
        with gates[0].lock:
            gates[0].settle()
            return action()
    return _holding(sorted(gates, key=id), action) if gates else action()


def _holding(gates: Sequence[Gate], action: Callable[[], _T]) -> _T:
    # Only `with` takes a lock safely under an interrupt. Several a frame keep the stack short.
    a, b, c, d, e, f, g, h = [*gates[:8], *[gates[0]] * 7][:8]
    with a.lock, b.lock, c.lock, d.lock, e.lock, f.lock, g.lock, h.lock:
        for gate in gates[:8]:
            gate.settle()
        return _holding(gates[8:], action) if len(gates) > 8 else action()


def reading(gates: Sequence[Gate], action: Callable[[], _T]) -> _T:
    """As `holding`, for an action that changes nothing, and so may run beside others."""
    before = list(map(_version, gates))
    if None not in before:
        try:
            result = action()
        except Exception:
            if before == list(map(_version, gates)):
                raise
        else:
            if before == list(map(_version, gates)):
                return result
    return holding(gates, action)


def _renew_locks() -> None:
    for gate in list(_gates):
        gate.lock = threading.RLock()


# A child lacks the threads that held them, and finishes their changes as if they were interrupted.
os.register_at_fork(after_in_child=_renew_locks)
