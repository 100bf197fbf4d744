"""Lets activation checkpointing repeat a hashed table's call, if its ids still have their rows."""

from collections import OrderedDict

from .. import _torch
from .._core.id_map import IdMap, Mapped

_REMEMBERED = 4096
_OVERDUE, _MOST_OVERDUE = -1, 64  # calls that were still waiting at a step


def is_recomputing() -> bool:
    """Whether activation checkpointing is at work: this forward pass is within a backward pass."""
    return _torch.backward_pass() != -1


class _Calls(OrderedDict[int, tuple[int, int, int]]):
    """The calls since the last step, by their ids' fingerprint.

    A recomputation cannot say which call with those ids it repeats. So an entry has the clock and
    the absent ids of the oldest that may still be repeated, and the number of those.
    """

    weight_version = -1

    def step(self) -> None:
        """Forget the calls so far. Those that wait are kept until their ids come again."""
        overdue = [(key, (*x[:2], _OVERDUE)) for key, x in list(self.items()) if x[2]]
        self.clear()
        self.update(overdue[-_MOST_OVERDUE:])

    def note(self, mapped: Mapped, clock: int) -> None:
        absent, key = mapped.absent, mapped.fingerprint
        if (old := self.get(key)) is not None and old[2] > 0:
            self[key] = old[0], old[1], old[2] + _torch.may_be_recomputed()
        else:
            self[key] = clock, absent, int(_torch.may_be_recomputed())
        if len(self) > _REMEMBERED:
            self.popitem(last=False)

    def check(self, mapped: Mapped, id_map: IdMap) -> None:
        clock, absent, _ = self.get(mapped.fingerprint, (0, -1, 0))
        if mapped.absent != absent or id_map.taken_since(mapped.rows, clock).any():
            raise RuntimeError(
                "a hashed table's call cannot be recomputed: its ids no longer have the same rows. "
                "Call the table outside the checkpointed function, or raise its capacity"
            )

    def repeat(self, mapped: Mapped, id_map: IdMap) -> None:
        self.check(mapped, id_map)
        if not _torch.keeps_graph():
            clock, absent, waiting = self[mapped.fingerprint]
            self[mapped.fingerprint] = clock, absent, max(waiting - 1, 0)
