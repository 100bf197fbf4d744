"""What the package knows of each parameter, which is kept in that parameter's *record*.

Optimizers and collectives get a parameter without its table, and a table's backward pass does not
get the optimizer, so they meet here. An optimizer asks backward to defer a parameter's gradient by
holding a *claim* on its record. Records are found by the parameter's id(): an attribute would be
pickled with it.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

nobody: Any = type(None)  # called, it answers as a dead weak reference does, and as quickly


class Record:
    """What is known of one parameter. Whoever holds a record must hold its parameter too."""

    # For a table of raw ids.
    is_hashed = False
    index: Callable[[], Any] = nobody  # a weak reference
    shard: Any = None  # its `Shard` at its last lookup, which its written gradient is given
    # Weak references to what its optimizers and publishers hold, which end when those let go.
    claim: "Callable[[], Claim | None]" = nobody
    journal: Callable[[], Any] = nobody
    guard: Callable[[], Any] = nobody
    is_replayed = False  # a CUDA graph steps it, which the host does not see
    is_captured = False  # a CUDA graph reads it, or its state
    is_sparse_due = False  # a call has asked for a sparse gradient since the last step
    averaged_over: Any = None  # the ranks that have shared its gradient since its last fused step
    # For the warning that deferral has stopped paying; see `gain`.
    is_looked_up = False  # by this package, ever, while it was claimed
    name = ""  # in a fused model
    steps = losses = 0  # the steps that were to be deferred, and how many of them were not
    lost_at = -1  # the last such step
    cause: Any = None  # why a gradient has been written since the last step
    last_cause: Any = None
    has_warned = False

    ending: Any = None  # a finalizer that holds the record for as long as the parameter lives


class Claim:
    """A request to defer a parameter's gradient, which lasts while any optimizer holds it."""

    is_fused = False  # `fuse` made it, so an optimizer of ours defers even without ``defer``


_NOTHING = Record()
records: dict[int, Callable[[], Record | None]] = {}  # a WeakValueDictionary would run in Python
_claims = set["weakref.ref[Claim]"]()
is_any_claimed = False  # a plain flag, so that torch.compile can guard on it


def read(parameter: Any) -> Record:
    """A parameter's record, or an empty one that must not be written."""
    return records.get(id(parameter), nobody)() or _NOTHING


def hold(parameter: Tensor) -> Record:
    """A parameter's record, which lasts while anyone holds it."""
    if (record := records.get(key := id(parameter), nobody)()) is None:
        records[key] = weakref.ref(record := Record(), partial(_forget, records, key))
    return record


def _forget(records: dict[int, Any], key: int, ref: Any) -> None:
    # It takes what it needs as arguments, since a module's names are gone when Python ends.
    if records.get(key) == ref:
        del records[key]


def claim(record: Record) -> Claim:
    if (found := record.claim()) is None:
        record.claim = ref = weakref.ref(found := Claim(), partial(_toggle, _claims))
        _toggle(_claims, ref)
    return found


def _toggle(claims: set[Any], ref: Any) -> None:
    global is_any_claimed
    claims ^= {ref}
    is_any_claimed = bool(claims)


def for_life(parameter: Tensor) -> Record:
    """A parameter's record, which from now on lasts as long as the parameter."""
    if (record := hold(parameter)).ending is None:
        record.ending = weakref.finalize(parameter, _end, id(parameter), record)
        record.ending.atexit = False
    return record


def _end(key: int, record: Record) -> None:
    _forget(records, key, weakref.ref(record))  # a deferred gradient may go on holding it


@contextmanager
def swappable(parameter: Tensor | None, always: bool = False) -> Iterator[None]:
    """Let torch swap a parameter's contents, which it refuses while there is a weak reference."""
    is_swapping = always or torch.__future__.get_swap_module_params_on_conversion()
    if parameter is None or not is_swapping or (record := read(parameter)).ending is None:
        yield
        return
    record.ending.detach()
    record.ending = None
    try:
        yield
    finally:
        for_life(parameter)


def swap(a: Tensor, b: Tensor) -> None:
    with swappable(a, always=True), swappable(b, always=True):
        torch.utils.swap_tensors(a, b)


def refill(parameter: Tensor, new: Tensor) -> None:
    """Swap another tensor's contents and type into a parameter, which keeps its attributes."""
    attributes = vars(parameter).copy()
    swap(parameter, new)
    vars(parameter).update(attributes)
