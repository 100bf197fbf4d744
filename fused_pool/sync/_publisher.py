"""The trainer's side: collects what has changed."""

import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._core import ranks
from .._core.changes import holding
from .._core.layout import WHOLE
from .._core.packed import pack_table
from .._tables.hooks import current_weight
from .._tables.packed_table import check_bits
from .._tables.protocol import Table, Trainable
from .._tables.quantize import choose_tables
from .._tables.quantized import renorm_of
from .._weight.journal import Backlog, journal_of
from .._weight.published import unseen
from . import _format
from ._format import Entry, Header
from ._model import Slot, gates_of, slots_of, unread_row

_Tensors = dict[str, Tensor]


class Publisher:
    """Tracks the rows that change in a model's tables, torch's or ours, for a `Subscriber`.

    If the model has sharded tables, every rank makes one and calls it, as with any collective.

    Args:
        bits, embeddings: send packed the tables that `fused_pool.quantize` would pack with these.
            The changes are then smaller, and suit only a model that is quantised in that way.
        compare: hash every row at each call, to find even what a kept raw pointer has written.

    Raises:
        TypeError: the model has extra state, sparse buffers, or parameters under FSDP.

    >>> model = fp.HashedEmbeddingBag(1000, 16)
    >>> publisher = Publisher(model)
    >>> first = publisher.changes()  # the whole model
    >>> _ = model(torch.tensor([[7, 10**15]]))
    >>> publisher.changes()["weight:ids"].tolist()
    [7, 1000000000000000]
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        bits: int | None = None,
        embeddings: bool = False,
        compare: bool = False,
    ) -> None:
        if bits is not None:
            check_bits(bits)
        if not (isinstance(embeddings, bool) and isinstance(compare, bool)):
            raise TypeError("embeddings and compare must be True or False")
        self._model, self._bits, self._embeddings, self._compares = model, bits, embeddings, compare
        shards = [x for x in slots_of(model).values() if x.is_sharded]
        groups = [x.module._shard_group or dist.group.WORLD for x in shards]
        if len({tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
            raise ValueError("a model's tables must all be sharded over the same ranks")
        self._place, self._group = (shards[0].place, groups[0]) if shards else (WHOLE, None)
        self._name = secrets.token_hex(16)
        if shards:
            self._name = ranks.gather_objects(self._name, self._group)[0]
        self._number, self._lock = 0, threading.Lock()
        self._backlogs: dict[str, tuple[Backlog, Any]] = {}  # with what its rows depend on

    def changes(self, full: bool = False) -> dict[str, Tensor]:
        """The rows written, added and removed since the last call, and all the dense tensors.

        They are copies on the CPU, which safetensors can store. The first call's are ``full``: they
        hold every row, so that a subscriber can start from them. Call it between steps.

        Raises:
            ValueError: with ``bits``, a row cannot be quantised. The next call sends it again.
        """
        with self._lock, torch.no_grad():
            with self._together():
                slots, is_full = slots_of(self._model), bool(full) or not self._number
                read = partial(self._read, slots, is_full)
                with _as_served(slots.values()):
                    entries, tensors = holding(gates_of(slots.values()), read)
                header = Header(self._name, self._number, is_full, *self._place, entries)
                changes = _format.write(header, tensors)
            self._number += 1  # first, so that an interrupt leaves a gap, which subscribers notice
            for backlog, _ in self._backlogs.values():
                backlog.clear()
        return changes

    def __reduce__(self) -> NoReturn:
        raise TypeError("a copy of a Publisher would pass for it; make a new one")

    def _together(self) -> AbstractContextManager[None]:
        return nullcontext() if self._group is None else ranks.together(self._group)

    def _read(self, slots: dict[str, Slot], full: bool) -> tuple[dict[str, Entry], _Tensors]:
        entries, tensors, backlogs = {}, _Tensors(), {}
        for tensor, bits, users in self._sources(slots):
            (source, slot), *_ = users.items()
            entry = Entry(source, slot.shape(tensor))
            renorms = [renorm_of(x.module) if x.is_table else None for x in users.values()]
            if slot.is_table or journal_of(tensor):
                kind = slot.is_raw, slot.is_sharded, bits or slot.bits
                backlog, before = self._backlogs.get(source, (None, None))
                settings = list(users), kind, renorms, unread_row(users.values())
                if backlog is None or backlog.journal.table is not tensor or before != settings:
                    is_seen = isinstance(slot.module, Trainable) or not slot.is_table
                    backlog = Backlog(tensor, self._compares or not is_seen)
                backlogs[source] = backlog, settings
                is_whole, own = _rows(source, [*users.values()], backlog, full, bits)
                entry = Entry(source, entry.shape, is_whole, *kind)
                tensors |= own
            else:
                tensors[source] = _copy(tensor)
            for key, renorm in zip(users, renorms, strict=True):
                entries[key] = entry._replace(renorm=renorm, settings=users[key].settings(tensor))
        self._backlogs = backlogs
        return entries, tensors

    def _sources(
        self, slots: dict[str, Slot]
    ) -> Iterable[tuple[Tensor, int | None, dict[str, Slot]]]:
        """Each tensor to send, the bits to pack it in, and its users. Tables come first."""
        packed = {} if self._bits is None else choose_tables(self._model, self._embeddings)[0]
        sources: dict[Any, Any] = {}
        for key, slot in slots.items():
            if self._place.rank and not slot.is_sharded:  # the first rank sends what all have
                continue
            tensor = current_weight(slot.module) if slot.is_table else slot.tensor
            if tensor.is_meta:
                raise ValueError(f"{key} is on the meta device, and has no values to publish")
            bits = self._bits if slot.is_table and slot.module in packed else None
            identity = id(tensor), bits, bits and renorm_of(slot.module)
            sources.setdefault(identity, (tensor, bits, {}))[2][key] = slot
        return sources.values()


@contextmanager
def _as_served(slots: Iterable[Slot]) -> Iterator[None]:
    """Compute tables' weights as ``eval()`` would: without dropout, or a step of spectral norm."""
    training = [
        x for slot in slots if slot.is_computed for x in slot.module.modules() if x.training
    ]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _copy(tensor: Tensor) -> Tensor:
    return unseen(tensor).to("cpu", copy=True, memory_format=torch.contiguous_format)


def _rows(
    key: str, users: list[Slot], backlog: Backlog, full: bool, bits: int | None
) -> tuple[bool, _Tensors]:
    """Whether the whole table is sent, and its tensors. ``bits`` packs them."""
    slot, tensors = users[0], {}
    if isinstance(slot.module, Table):
        slot.module._confirm_rows()
    id_map, (rank, world) = slot.id_map(), slot.place
    changed, table = backlog.collect(id_map), unseen(backlog.journal.table)
    if full or (changed and 2 * len(changed.rows) > len(table)):
        changed = None
    rows = changed.rows if changed else None
    if id_map is not None:
        rows, ids = id_map.owners(rows)
        if changed:
            is_gone = id_map.rows_of(changed.departures) == len(table)
            tensors[f"{key}:removed"] = changed.departures[is_gone]
    else:
        ids = (torch.arange(len(table), device="cpu") if rows is None else rows) * world + rank
    if rows is not None:
        tensors[f"{key}:ids"], rows = ids, rows.to(table.device)
    if bits is not None:
        unread = None if (row := unread_row(users)) is None else ids == row
        renorm = renorm_of(slot.module)
        packed = pack_table(table, bits, renorm, rows, unread, lambda i: f"{key}: id {ids[i]}")
        tensors[key] = packed.cpu()
    elif rows is None:
        tensors[key] = _copy(table)
    else:
        tensors[key] = table.index_select(0, rows).cpu().contiguous()
    return changed is None, tensors
