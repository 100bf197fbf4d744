"""Steps whose outcome all ranks agree on, even if one of them is interrupted."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._core import ranks
from ..._core.layout import WHOLE, Place


def place_in(group: ranks.Group) -> Place:
    if not dist.is_initialized():
        return WHOLE
    return Place(dist.get_rank(group), dist.get_world_size(group))


class Vote:
    """Like `ranks.together`, but it reports interrupts too, and its outcome outlives one.

    Each step begins once the one before has succeeded on every rank. None may hold a collective.
    """

    def __init__(self, group: ranks.Group, *steps: Callable[[], None]) -> None:
        self._group, self._steps, self._world = group, steps, place_in(group).world
        device = ranks.device_of(group) if self._world > 1 else "cpu"
        self._successes = [torch.zeros(1, dtype=torch.int64, device=device) for _ in steps]
        self._sums: dict[int, Any] = {}

    def has_passed(self, number: int) -> bool:
        """Whether a step is known to have succeeded on every rank."""
        return int(self._successes[number]) == self._world

    def run(self) -> None:
        """Take the steps. If one raises on any rank, raise on all."""
        try:
            for number, step in enumerate(self._steps):
                step()
                self._successes[number].fill_(1)
                if not self._count(number):
                    break
        except Exception as error:
            self._conclude(error)
            raise
        except BaseException as interrupt:
            try:
                self._conclude(RuntimeError(f"it was stopped by {type(interrupt).__name__}"))
            finally:
                raise interrupt
        self._conclude(None)

    def _count(self, number: int) -> bool:
        """Whether a step succeeded everywhere. Only the first call for it is a collective."""
        successes = self._successes[number]
        if self._world > 1:
            if number not in self._sums:
                self._sums[number] = dist.all_reduce(successes, group=self._group, async_op=True)
            self._sums[number].wait()
        return int(successes) == self._world

    def _conclude(self, error: Exception | None) -> None:
        # A signal is often raised at the end of a wait, and the others are then a step ahead.
        if not all(map(self._count, range(len(self._steps)))) and self._world > 1:
            ranks.raise_everywhere(error, self._group)
