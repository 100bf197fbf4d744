"""Tracks which rows of a published table have changed, so that a publisher sends only those.

A table has one *journal*, with a byte for each row, its *mark*, which this package's writers set.
When any other code is handed the weight, the weight's type *exposes* the journal: the rows are
hashed then, and compared later. After a write that shows only in torch's version counter, every row
counts as changed. Each publisher has a *backlog*, into which the journal is drained.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._core.changes import Steps, noting_version
from .._extension import ops
from . import record
from .published import PublishedWeight, unseen
from .shard_tensor import ShardTensor

_TELLING = PublishedWeight, ShardTensor  # the types that call `Journal.expose` before a write


class _Changed(NamedTuple):
    rows: Tensor  # sorted and distinct
    departures: Tensor  # raw ids that have lost their rows, and may have others now


class Backlog:
    """What one publisher has yet to send of one table. It keeps the table's journal alive."""

    def __init__(self, table: Tensor, compares: bool) -> None:
        self.added: _Changed | None = None  # by the journal; None for every row
        self._collected: _Changed | None = None
        self.compares = compares  # compare the rows' hashes even if no other writer was seen
        self.journal = journal_of(table) or Journal(table)
        self.journal.backlogs.add(self)

    def collect(self, id_map: Any) -> _Changed | None:
        """The changes since `clear`, or None for every row. Raw ids need their ``id_map``."""
        guard = record.read(self.journal.table).guard()
        _kept = guard and guard.open()  # so that a fused table's rows are current
        with self.journal.lock, _torch.without_subclasses():
            self.journal.drain(id_map)
            self._collected = _joined(self._collected, self.added, len(self.journal.table))
            self.added = _Changed(_nothing(), _nothing())
        return self._collected

    def clear(self) -> None:
        """Forget the collected changes, once they have been sent."""
        self._collected = _Changed(_nothing(), _nothing())


class Journal:
    """The changes of one tensor since they were last handed to its backlogs."""

    is_compiled = False  # a graph from torch.compile has the table, and may write it unseen

    def __init__(self, table: Tensor) -> None:
        self.table, self.backlogs = table, weakref.WeakSet[Backlog]()
        self.lock = threading.RLock()  # publishers take turns
        self._map: Any = None  # the native id map, which lists the ids that lose their rows
        with _torch.without_subclasses():
            self._restart()
        self._record = record.hold(table)
        self._record.journal = weakref.ref(self)

    def __del__(self, kind: type = PublishedWeight, plain: type = nn.Parameter) -> None:
        if type(self.table) is kind:
            self.table.__class__ = plain

    def _restart(self) -> None:
        with torch.inference_mode(False):
            self._marks = self.table.new_zeros(len(self.table), dtype=torch.uint8)
        self._layout, self._seen = _layout(self.table), _torch.version(self.table)
        self._hashes: Tensor | None = None
        self._is_lost = True  # rows may have changed that neither marks nor hashes will show
        self._has_other_writer = False  # who may well write again

    def open(self) -> Tensor | None:
        """Begin a write. Set the written rows' marks in the result, if any, and then `close`."""
        table, marks = self.table, self._marks
        with _torch.without_subclasses():
            if _torch.version(table) != self._seen:
                self._lose()
            fits = marks.shape[0] == table.shape[0] and marks.device == table.device
        return marks if fits else None

    def close(self) -> None:
        with _torch.without_subclasses():
            self._seen = _torch.version(self.table)

    def expose(self) -> None:
        """Get ready for a write that will not mark its rows: hash them, if it is not too late."""
        with self.lock, _torch.without_subclasses():
            is_first = self._hashes is None and not self._has_other_writer
            if is_first and _torch.is_eager() and _layout(self.table) == self._layout:
                self.open()
                self._hashes = _hashes(self.table)
            self._lose()

    def _lose(self) -> None:
        self._is_lost |= self._hashes is None
        self._has_other_writer = True

    def drain(self, id_map: Any) -> None:
        """Add the changes to every backlog."""
        waiting = [(x, x.added) for x in self.backlogs]
        for backlog, _ in waiting:
            backlog.added = None  # in case this is cut short
        if (handle := id_map and id_map.handle) is not self._map:
            self._is_lost, self._map = True, handle
        departures = _nothing() if id_map is None else id_map.take_departures()
        if (rows := self._take_rows()) is not None:
            for backlog, older in waiting:
                backlog.added = _joined(older, _Changed(rows, departures), len(self.table))

    def _take_rows(self) -> Tensor | None:
        if _layout(self.table) != self._layout:
            self._restart()
        self.open()
        self.close()
        is_watched = type(self.table) in _TELLING or (self._watch() and self._is_lost)
        if (
            not is_watched
            or self.is_compiled
            or _is_exposed(self.table)
            or any(x.compares for x in self.backlogs)
        ):
            self._lose()
        old, is_lost, has_other_writer = self._hashes, self._is_lost, self._has_other_writer
        rows = _take_marks(self._marks)
        new = _hashes(self.table) if has_other_writer or old is not None else None
        self._hashes = new if has_other_writer else None
        self._is_lost = self._has_other_writer = False
        if is_lost:
            return None
        return rows if old is None or new is None else _union(rows, (old != new).nonzero()[:, 0])

    def _watch(self) -> bool:
        """Make the weight a `PublishedWeight`, if it can be one, and return whether it now is."""
        is_free = type(self.table) is nn.Parameter and not (
            self.is_compiled or self._record.guard()
        )
        if can_watch := is_free and not all(x.compares for x in self.backlogs):
            self.table.__class__ = PublishedWeight
        return can_watch


def journal_of(table: Tensor) -> Journal | None:
    return record.read(table).journal()


def expose(table: Any) -> None:
    """Call `Journal.expose`, if the table has a journal."""
    if journal := journal_of(table):
        journal.expose()


def write_rows(table: Tensor, rows: Callable[[], Tensor], write: Callable[[], Any]) -> None:
    """Call ``write``, and mark in the table's journal the rows that ``rows`` then lists."""
    if (journal := journal_of(table)) is None:
        return write()
    with _torch.without_subclasses():
        marks = journal.open()
        write()
    if marks is not None:
        marks.index_fill_(0, rows().to(marks.device, torch.int64), 1)
        journal.close()


def marking(table: Tensor, rows: Tensor) -> Steps:
    """The commit steps that mark, in the table's journal if any, rows that earlier steps write."""
    if not (journal := journal_of(table)) or (marks := journal.open()) is None:
        return []
    mark = partial(marks.index_fill_, 0, rows.to(marks.device), 1)
    return [mark, *noting_version(journal, "_seen", table)]


def _nothing() -> Tensor:
    return torch.zeros(0, dtype=torch.int64, device="cpu")


def _union(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a, b]).unique() if len(a) and len(b) else a if len(a) else b


def _joined(a: _Changed | None, b: _Changed | None, most: int) -> _Changed | None:
    if a is None or b is None:
        return None
    both = _Changed(*map(_union, a, b))
    return both if len(both.departures) <= most else None


def _layout(table: Tensor) -> tuple[Any, ...]:
    memory = weakref.ref(table.untyped_storage()), table.storage_offset()
    return *memory, table.shape, table.stride(), table.dtype


def _is_exposed(table: Tensor) -> bool:
    """Whether a write could bypass the version counter: from NumPy, a process or an alias."""
    if record.read(table).is_replayed:
        return True
    storage = table.untyped_storage()
    is_private = not table.is_cpu or (storage.resizable() and not storage.is_shared())
    return not is_private or table.is_inference() or _torch.has_aliases(table)


def _take_marks(marks: Tensor) -> Tensor:
    if marks.is_cpu:
        return ops._cpu_take_marks(marks)
    marks.index_fill_(0, rows := marks.nonzero()[:, 0], 0)
    return rows.cpu()


def _bytes(rows: Tensor) -> Tensor:
    flat = unseen(rows).contiguous().view(-1).view(torch.uint8)
    return flat.view(len(rows), rows.shape[1] * rows.element_size())


def _hashes(table: Tensor) -> Tensor | None:
    return ops._cpu_hash_rows(_bytes(table)) if table.is_cpu else None
