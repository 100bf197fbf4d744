"""The server's side: checks the order of changes, and applies them as one."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._core.changes import Gate, Steps, commit, holding, setting
from .._tables.hashed_edits import HashedEdits
from .._tables.protocol import Table
from . import _format
from ._format import Changes, Header
from ._model import Slot, gates_of, slots_of
from ._writes import prepare

_NEEDS_FULL = "apply the missing ones first, or the publisher's changes(full=True)"


class Subscriber:
    """Keeps a served model equal to a copy, or a quantisation, of a `Publisher`'s.

    ``served`` has the keys of the trained model, unsharded, and any values. Make the subscriber
    before other threads call the model. It freezes the hashed tables.

    Raises:
        TypeError: a table is sharded, pruned or parametrized, or a module has extra state.

    >>> trained, served = fp.HashedEmbeddingBag(99, 4), fp.quantize(fp.HashedEmbeddingBag(99, 4))
    >>> _ = trained(torch.tensor([[7]]))
    >>> Subscriber(served).apply(fp.sync.Publisher(trained).changes())
    True
    >>> 7 in served
    True
    """

    def __init__(self, served: nn.Module) -> None:
        self._served, self._lock = served, threading.Lock()
        self._publisher: str | None = None
        self._number = -1  # of the changes that the model has
        self._waiting: dict[int, Changes] = {}  # of one number, by rank
        self._stamps: Any = {}  # of each key, as the last changes left it
        self._slots()

    def apply(self, changes: Mapping[str, Tensor]) -> bool:
        """Apply the publisher's next changes, or any later full ones, while other threads serve.

        A call sees each table wholly before or wholly after. A sharded model's changes wait for
        those of its other ranks, and then take effect together. Returns whether they have.

        Raises:
            ValueError: they follow a gap, are repeated, damaged or another publisher's, do not fit
                the model or its settings, or have a row that cannot be quantised. Nothing has then
                changed.
        """
        own = _format.read(changes)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            self._check_order(header := own.header)
            same = {k: x for k, x in self._waiting.items() if x.header.number == header.number}
            if len(pieces := same | {header.rank: own}) < header.world:
                # The caller may use its buffer or its mapped file again.
                pieces[header.rank] = Changes(
                    header, {k: x.clone() for k, x in own.tensors.items()}
                )
                self._publisher, self._waiting = header.publisher, pieces
                return False
            slots, ordered = self._slots(), [pieces[rank] for rank in range(header.world)]
            holding(gates_of(slots.values()), partial(self._apply, slots, ordered))
        return True

    def _slots(self) -> dict[str, Slot]:
        slots = slots_of(self._served)
        for key, slot in slots.items():
            if slot.is_sharded or slot.is_computed:
                raise TypeError(f"{key} is sharded, pruned or parametrized; serve a plain table")
        for table in (x.module for x in slots.values() if isinstance(x.module, Table)):
            table._table_gate, table._is_subscribed = table._table_gate or Gate(), True
            if isinstance(table, HashedEdits):
                HashedEdits.freeze(table)  # a subclass may have its own
        return slots

    def _check_order(self, header: Header) -> None:
        number, last = header.number, self._number
        if self._publisher not in (None, header.publisher):
            raise ValueError(
                "these changes are another publisher's; to follow that one, make a new Subscriber"
            )
        waiting = max((x.header.number for x in self._waiting.values()), default=last)
        if (
            number <= last
            or number < waiting
            or (number == waiting and header.rank in self._waiting)
        ):
            raise ValueError(f"changes {number} are repeated or out of order: {waiting} have come")
        if not header.is_full and last < 0:
            raise ValueError(f"changes {number} are not full, as a subscriber's first must be")
        if not header.is_full and number != last + 1:
            raise ValueError(f"changes {number} follow a gap after {last}; {_NEEDS_FULL}")

    def _apply(self, slots: dict[str, Slot], pieces: list[Changes]) -> None:
        publisher, number = pieces[0].header[:2]
        done = setting(self, _publisher=publisher, _number=number, _waiting={}, _stamps=None)
        try:
            commit(self._prepare(slots, pieces) + done, gates_of(slots.values()))
            self._stamps = {key: _stamp(x) for key, x in slots.items()}
        except BaseException:
            if self._stamps is None:  # should this fail too, only whole tables are taken
                self._stamps = {key: _stamp(x) for key, x in slots.items()}
            raise

    def _prepare(self, slots: dict[str, Slot], pieces: list[Changes]) -> Steps:
        entries = pieces[0].header.entries
        if entries.keys() != slots.keys():
            raise ValueError(
                f"the served model lacks {sorted(entries.keys() - slots.keys())}, and the trained "
                f"one {sorted(slots.keys() - entries.keys())}"
            )
        ties = defaultdict[int, list[str]](list)
        for key, slot in slots.items():
            ties[id(slot.tensor)].append(key)
        writes = Steps()
        for key, *others in ties.values():
            if any(entries[other].source != entries[key].source for other in others):
                raise ValueError(f"{[key, *others]} are tied in the served model alone")
            own = pieces if entries[key].is_sharded else pieces[:1]
            is_whole = all(x.header.entries[key].is_whole for x in own)
            if not is_whole and (self._stamps or {}).get(key) != _stamp(slots[key]):
                raise ValueError(
                    f"something else has changed the served {key}; apply changes(full=True)"
                )
            writes += prepare(key, {x: slots[x] for x in (key, *others)}, own)
        return writes


def _stamp(slot: Slot) -> tuple[Any, ...]:
    """Whatever a write to the tensor would change."""
    module, tensor = slot.module, slot.tensor
    renorms = slot.is_table and getattr(module, "max_norm", None) is not None  # in every call
    own = weakref.ref(tensor.untyped_storage()), None if renorms else _torch.version(tensor)
    is_current = not slot.is_raw or module._id_index.is_current()
    return *own, is_current, [gate.generation for gate in gates_of([slot])]
