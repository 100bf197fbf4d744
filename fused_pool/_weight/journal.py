"""Which of a table's rows have changed, for as long as a publisher wants to know.

Our own writers mark their rows. Any other write shows in torch's version counter, and then every
row counts as changed. Where a write may not even show there, the rows' hashes are compared. A
sample of rows is compared always, which catches the broad writes that leave no trace at all.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._core.id_map import IdMap
from .._extension import ops
from . import record

_SAMPLED_ROWS = 256


class _Changed(NamedTuple):
    rows: Tensor  # sorted and distinct
    departures: Tensor  # raw ids that have lost their rows, and may have others now


class Backlog:
    """What one publisher has yet to send of one table. It keeps the table's journal alive."""

    def __init__(self, table: Tensor, compares: bool) -> None:
        self.added: _Changed | None = None  # by the journal; None for every row
        self._collected: _Changed | None = None
        self.compares = compares  # always, whatever has been seen
        self.journal = journal_of(table) or Journal(table)
        self.journal.backlogs.add(self)

    def collect(self, id_map: IdMap | None) -> _Changed | None:
        """All since `clear`, or None for every row. ``id_map`` has the owners of raw ids' rows."""
        with self.journal.lock:
            self.journal.drain(id_map)
            self._collected = _joined(self._collected, self.added, len(self.journal.table))
            self.added = _Changed(_nothing(), _nothing())
        return self._collected

    def clear(self) -> None:
        """What was collected has been sent."""
        self._collected = _Changed(_nothing(), _nothing())


class Journal:
    """The changes of one tensor since they were last handed to its backlogs."""

    def __init__(self, table: Tensor) -> None:
        self.table, self.backlogs = table, weakref.WeakSet[Backlog]()
        self.lock = threading.RLock()  # publishers take turns
        self._id_map: Callable[[], IdMap | None] = lambda: None
        self._restart()
        self._record = record.hold(table)
        self._record.journal = weakref.ref(self)

    def _restart(self) -> None:
        with torch.inference_mode(False):
            self._marks = self.table.new_zeros(len(self.table), dtype=torch.uint8)
        self._layout, self._seen = _layout(self.table), _torch.version(self.table)
        self._hashes: Tensor | None = None
        self._sample = _bytes(_sampled(self.table)).clone()
        self._is_lost = True  # rows may have changed that neither marks nor hashes will show
        self._has_other_writer = False  # who may well write again

    def open(self) -> Tensor | None:
        """Begin a write. It must set a 1 in the result for each of its rows, and then `close`."""
        table, marks = self.table, self._marks
        if _torch.version(table) != self._seen:
            self._lose()
        return marks if (len(marks), marks.device) == (len(table), table.device) else None

    def close(self) -> None:
        self._seen = _torch.version(self.table)

    def expose(self) -> None:
        """Say that something may be about to write the table, and will not tell which rows."""
        with self.lock:
            is_first = self._hashes is None and not self._has_other_writer
            if is_first and _torch.is_eager() and _layout(self.table) == self._layout:
                self.open()
                self._hashes = _hashes(self.table)
            self._lose()

    def _lose(self) -> None:
        self._is_lost |= self._hashes is None
        self._has_other_writer = True

    def drain(self, id_map: IdMap | None) -> None:
        """Add the changes to every backlog."""
        waiting = [(x, x.added) for x in self.backlogs]
        for backlog, _ in waiting:
            backlog.added = None  # in case this is cut short
        if id_map is not self._id_map():
            self._is_lost = True
            self._id_map = (lambda: None) if id_map is None else weakref.ref(id_map)
        departures = _nothing() if id_map is None else id_map.take_departures()
        if (rows := self._take_rows()) is not None:
            for backlog, older in waiting:
                backlog.added = _joined(older, _Changed(rows, departures), len(self.table))

    def _take_rows(self) -> Tensor | None:
        if _layout(self.table) != self._layout:
            self._restart()
        self.open()
        self.close()
        before, self._sample = self._sample, _bytes(_sampled(self.table)).clone()
        has_strayed = ((before != self._sample).any(1) & (_sampled(self._marks) == 0)).any()
        if has_strayed or _is_exposed(self.table) or any(x.compares for x in self.backlogs):
            self._lose()
        old, is_lost, has_other_writer = self._hashes, self._is_lost, self._has_other_writer
        rows = _take_marks(self._marks)
        new = _hashes(self.table) if has_other_writer or old is not None else None
        self._hashes = new if has_other_writer else None
        self._is_lost = self._has_other_writer = False
        if is_lost:
            return None
        return rows if old is None or new is None else _union(rows, (old != new).nonzero()[:, 0])


def journal_of(table: Tensor) -> Journal | None:
    return record.read(table).journal()


def expose(table: Any) -> None:
    """`Journal.expose`, if it has one."""
    if journal := journal_of(table):
        journal.expose()


def write_rows(
    table: Tensor, rows: Tensor | Callable[[], Tensor], write: Callable[[], Any]
) -> None:
    """Make a write that changes these rows and no others. A function lists them afterwards."""
    journal = journal_of(table)
    marks = journal.open() if journal else None
    write()
    if journal and marks is not None:
        rows = rows if isinstance(rows, Tensor) else rows()
        marks.index_fill_(0, rows.to(marks.device, torch.int64), 1)
        journal.close()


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
    """Whether a write could pass the version counter by: from NumPy, a process or an alias."""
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


def _sampled(rows: Tensor) -> Tensor:
    return rows.detach()[:: len(rows) // _SAMPLED_ROWS + 1]


def _bytes(rows: Tensor) -> Tensor:
    flat = rows.detach().contiguous().view(-1).view(torch.uint8)
    return flat.view(len(rows), rows.shape[1] * rows.element_size())


def _hashes(table: Tensor) -> Tensor | None:
    return ops._cpu_hash_rows(_bytes(table)) if table.is_cpu else None
