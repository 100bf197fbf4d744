"""Lets activation checkpointing repeat a hashed table's call, if its ids still have their rows."""

from collections import OrderedDict

from .. import _torch
from .map import Found, Map

_REMEMBERED = 4096
_OVERDUE, _MOST_OVERDUE = -1, 64  # calls that were still waiting at a step


class Calls(OrderedDict[int, tuple[int, int, int]]):
    """The calls since the last step that may be recomputed, by their ids' fingerprint.

    A recomputation cannot say which of the calls with those ids it repeats. So an entry holds the
    generation and the count of absent ids of the oldest such call, and how many still await a
    repeat.
    """

    def step(self) -> None:
        """Forget the calls so far. One that awaits a repeat is kept until its ids come again."""
        overdue = [(key, (*x[:2], _OVERDUE)) for key, x in list(self.items()) if x[2]]
        self.clear()
        self.update(overdue[-_MOST_OVERDUE:])

    def note(self, found: Found, generation: int) -> None:
        if (old := self.get(key := found.fingerprint)) is not None and old[2] > 0:
            self[key] = old[0], old[1], old[2] + 1
        else:
            self[key] = generation, found.absent, 1
        if len(self) > _REMEMBERED:
            self.popitem(last=False)

    def check(self, found: Found, own: Map, loaded_at: int) -> None:
        then, absent, _ = self.get(found.fingerprint, (0, -1, 0))
        if found.absent != absent or then < loaded_at or own.changed_since(found.rows, then).any():
            raise RuntimeError(
                "a hashed table's call cannot be recomputed: its ids no longer have the same rows. "
                "Call the table outside the checkpointed function, or raise its capacity"
            )

    def repeat(self, found: Found) -> None:
        if not _torch.keeps_graph():
            then, absent, waiting = self[found.fingerprint]
            self[found.fingerprint] = then, absent, max(waiting - 1, 0)
