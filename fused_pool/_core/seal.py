"""Tells an id map when the memory of its rows has been given to other ids behind its back.

Rows can be shared, by processes or by tables, but a map cannot. So three marks are shared whenever
the rows are: an epoch, which each load of other ids negates and then raises; the number of rows
given out in that epoch; and a checksum of the ids that were loaded. Only the map that gave out the
last row may give out the next, which csrc/ops/id_map.cpp decides atomically. Removing or importing
ids is a cut: it starts an epoch too, and inverts the checksum so that no load's matches it.
"""

import os
import weakref
import zlib
from typing import Any

import torch
from torch import Tensor

from .. import _torch

# By the storage of their rows.
_seals: "weakref.WeakKeyDictionary[Any, weakref.WeakSet[Seal]]" = weakref.WeakKeyDictionary()


def checksum(ids: Tensor) -> int:
    with _torch.without_modes():
        return zlib.crc32(ids.cpu().contiguous().numpy().data)


class Seal:
    """One map's hold on the marks of its rows."""

    def __init__(self, marks: Tensor | None = None, epoch: int = 1, base: int = 0) -> None:
        if marks is None or marks.is_meta:
            marks, epoch = _private([1, 0, 0]), 1
        self.marks = marks.cpu()
        self.epoch, self.base = epoch, base  # base: the map's evictions before this epoch
        self._storage: weakref.ref[Any] | None = None
        self._offset = 0

    def state(self) -> tuple[Tensor, int, int]:
        """The arguments of a copy. torch.multiprocessing shares the marks as it does the rows."""
        return self.marks, self.epoch, self.base

    def __reduce__(self) -> tuple[Any, ...]:
        return Seal, self.state()

    def has_moved(self, rows: Tensor) -> bool:
        if type(rows) not in _torch.PLAIN_TYPES:
            return False
        return (
            rows.untyped_storage() is not (self._storage and self._storage()) and not rows.is_meta
        )

    def follow(self, rows: Tensor) -> None:
        """If the rows have moved, take the marks of whatever else lies there, or private ones."""
        if not self.has_moved(rows):
            return
        storage, old = rows.untyped_storage(), self._storage and self._storage()
        others = _seals.setdefault(storage, weakref.WeakSet())
        self._offset = int(rows.storage_offset())
        if old is not None:
            _seals[old].discard(self)
        if other := next((x for x in others if x._offset == self._offset), None):
            if other.read() != self.read():
                self.epoch = 0  # which no marks have, so its map must be loaded before it is used
            self.marks = other.marks
        elif self._storage is not None:  # else it is a copy, which has come with the rows' marks
            self.marks = _private(self.read())
        others.add(self)
        self._storage = weakref.ref(storage)

    def read(self) -> list[int]:
        return self.marks.tolist()

    def has_evicted(self, capacity: int) -> bool:
        """Whether any of the ids that were loaded may have lost its row."""
        _, given, loaded = self.read()
        return given > capacity or loaded < 0

    def open(self, size: int, ids_checksum: int) -> None:
        """Say that a load is about to write the rows. One of the same ids concerns no other map."""
        epoch, *rest = self.read()
        if rest != [size, ids_checksum]:
            self._write([-abs(epoch), *rest])

    def cancel(self) -> None:
        epoch, *rest = self.read()
        self._write([abs(epoch), *rest])

    def close(self, size: int, ids_checksum: int, evictions: int = 0) -> None:
        """Say that the rows now belong to the ids that were loaded."""
        epoch, *rest = self.read()
        if epoch < 0 or rest != [size, ids_checksum]:
            self._write([epoch := abs(epoch) + 1, size, ids_checksum])
        self.epoch, self.base = epoch, evictions

    def open_cut(self) -> None:
        """Say that the rows are about to be written, whichever ids they then have."""
        self.open(-1, -1)

    def cut(self, size: int, evictions: int) -> None:
        """Say that the rows now belong to ids that only this map knows."""
        self.open_cut()
        loaded = self.read()[2]
        self.close(size, min(loaded, ~loaded), evictions)

    def _write(self, marks: list[int]) -> None:
        with _torch.without_modes():
            self.marks.numpy()[:] = marks  # which an inference tensor allows too


def is_spent(rows: Tensor, size: int, ids_checksum: int, evictions: int) -> bool:
    """Whether a table was assigned these rows with these ids, and has since evicted some."""
    if type(rows) not in _torch.PLAIN_TYPES:
        return False
    for seal in list(_seals.get(rows.untyped_storage(), ())):
        epoch, given, loaded = seal.read()
        was_cut = loaded == ~ids_checksum
        is_same = seal._offset == rows.storage_offset() and (was_cut or loaded == ids_checksum)
        has_removed = was_cut and evictions < seal.base
        has_evicted = len(rows) < given != size + evictions - seal.base
        if epoch >= 0 and is_same and (has_removed or has_evicted):
            return True
    return False


def _private(marks: list[int]) -> Tensor:
    with _torch.without_modes():
        return torch.tensor(marks, device="cpu")


def _share_marks() -> None:
    for storage, seals in list(_seals.items()):
        if storage.device.type == "cpu" and storage.is_shared():
            for seal in list(seals):
                seal.marks.share_memory_()


os.register_at_fork(before=_share_marks)
