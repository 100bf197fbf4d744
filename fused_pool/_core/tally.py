"""A count that readers add to without a lock."""

from threading import get_ident


class Tally:
    """A counter with a sum for each thread.

    A call `propose`s its count, and `confirm` adds that once the call has succeeded. So a retried
    call counts once, and a failed one not at all.
    """

    def __init__(self) -> None:
        self._proposed: dict[int, int] = {}
        self._sums: dict[int, int] = {}

    def propose(self, count: int) -> None:
        if count or self._proposed:
            self._proposed[get_ident()] = count

    def confirm(self) -> None:
        if self._proposed:
            self.add(self._proposed.pop(get_ident(), 0))

    def add(self, count: int) -> None:
        thread = get_ident()
        self._sums[thread] = self._sums.get(thread, 0) + count

    def total(self) -> int:
        return sum(self._sums.copy().values())
