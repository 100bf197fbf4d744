"""What the indexes of hashed and of quantised tables share."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from .. import _torch
from .._core.changes import Gate, Steps, commit, holding, setting, version_of
from .._core.tally import Tally
from .map import Map


class Index(Gate):
    """Maps a table's raw ids to rows, and is the lock under which that mapping changes.

    The truth is in the table's buffers, which any tool may copy or replace along with its rows. The
    native map is a cache of them, and is rebuilt when other code has written them.
    """

    _pick: Any  # gives the buffers that the map depends on

    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.buffers, self.parameters = _torch.buffers(table), _torch.parameters(table)
        self.misses = Tally()
        self.map: Any = None
        self._cached: tuple[Tensor, ...] = ()  # the buffers, so that no id() is reused
        self._key: list[int] = []

    def key_of(self, buffers: Mapping[str, Tensor]) -> list[int] | None:
        """The buffers' cache key. Writes change it, except via ``.data`` or another process."""
        own = self._pick(buffers)
        try:
            return [*map(id, own), *map(version_of, own)]
        except RuntimeError:  # an inference tensor has no version
            return None

    def is_current(self) -> bool:
        return self._key == self.key_of(self.buffers) and self.is_unmoved()

    def is_unmoved(self) -> bool:
        """Whether the map still matches the ids, by a check that sees other processes' writes."""
        raise NotImplementedError

    def current(self) -> Map:
        """The map of the buffers as they are now. `RuntimeError` if they cannot be trusted."""
        if not self.is_current():
            holding([self], self._refresh)
        return self.map

    def _refresh(self) -> None:
        if self.is_current():
            return
        with _torch.without_modes():
            try:
                steps = self._prepare_refresh()
            except ValueError as error:
                raise RuntimeError(
                    f"the table's raw ids were written from outside, and {error}. Load a whole "
                    "state dict into it to go on, or call a hashed table's reset_parameters()"
                ) from None
            commit(steps, [self])

    def _prepare_refresh(self) -> Steps:
        raise NotImplementedError

    def _caching(self, new: Map, buffers: Mapping[str, Tensor]) -> Steps:
        """The last steps of a change, after which the table has these buffers and this map."""
        own = self._pick({**self.buffers, **buffers})
        key = list(map(id, own))
        steps: Steps = [partial(self.buffers.update, buffers)]
        steps.append(partial(key.extend, map(version_of, own)))  # lazy, so it reads them at commit
        return steps + setting(self, map=new, _cached=own, _key=key)
