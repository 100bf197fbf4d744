"""The guarded weight: a Parameter subclass that intercepts every use of a fused table.

Guarding changes a Parameter's class and nothing else, so whoever holds it keeps holding it, be it a
module, an optimizer, a graph or DDP. The guard is *lifted* (up) while the class is `GuardedWeight`,
and *lowered* while it is plain. Its ``__torch_function__`` gives lookups and squared norms to
`HANDLERS`. Any other use of its values first *opens* the weight, which catches up all its rows and
has any snapshot copy them, and then runs as it does in torch.

Native code bypasses ``__torch_function__``, as in ``torch.tensor(w)`` or a script module. That is
harmless while the rows are current. While they are stale, `behind` hides their memory.
"""

import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._backends import faults
from . import gain, record
from .behind import COMPILED, Behind
from .hidden import LOCK
from .record import nobody
from .snapshot import Snapshot
from .watched import FACTS

# By torch's function. A handler takes that function and its arguments, and gives NotImplemented,
# with nothing changed, for a call that is to run as in torch.
HANDLERS: dict[Any, Callable[..., Any]] = {}
_ALIASING = Tensor.detach, Tensor.data.__get__  # type: ignore[attr-defined]
# torch.compile calls these to inspect a weight. They must leave it as the graph will find it, or
# it is compiled again at every step.
_INSPECTIONS = _torch.is_view, Tensor.storage_offset, Tensor.untyped_storage


def _class_of(weight: Tensor) -> type:
    """``__class__``, which TorchScript and strict export ask for before they read raw memory."""
    if _torch.is_asked_for_export() and (own := guard_of(weight)):
        own.open()
    return type(weight)


class GuardedWeight(nn.Parameter):
    """A table's Parameter under `fused_pool.fuse`. Copies and pickles of it are plain ones."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    __class__: Any = property(_class_of, vars(object)["__class__"].__set__)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.data, self.requires_grad))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in FACTS:
            if not is_dynamo_compiling():
                return _serve(func, types, args, kwargs)
            if _leaves_graph(func):
                return _serve_untraced(func, types, args, kwargs)
            for x in _torch.leaves((args, kwargs)):
                if type(x) is GuardedWeight:
                    _pin(x)
        with _torch.without_subclasses():
            return func(*args, **kwargs)


_torch.only_inline(GuardedWeight.__torch_function__)


class Guard:
    """Keeps a weight guarded, and its gradient deferred, for as long as anyone holds it."""

    is_table = False  # until the weight is known to be a table, only its lookups are handled

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.record, self.behind = weight, record.hold(weight), Behind(weight)
        self._snapshot: Callable[[], Snapshot | None] = nobody
        self.record.guard = weakref.ref(self)

    def __del__(self, is_ending: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_ending():
            self.open()
            self.lower()

    def lift(self, is_table: bool) -> None:
        """Put the guard up, so that the weight sees its uses."""
        self.is_table |= is_table
        if type(self.weight) in _torch.PLAIN_TYPES:
            self.open()  # while it was plain, anyone may have written to it
            if journal := self.record.journal():
                journal.expose()
            self.weight.__class__ = GuardedWeight

    def lower(self) -> None:
        """Make the weight a plain Parameter with current rows, as optimizers need, until `lift`."""
        self.behind.end()
        if snapshot := self._snapshot():
            snapshot.keep()
        if type(self.weight) is GuardedWeight:
            self.weight.__class__ = nn.Parameter

    def open(self) -> Any:
        """Get ready for a use that may read or write any row, now or through an alias.

        No other thread leaves rows behind while the result is held.
        """
        kept = self.behind.use()
        self.before_write()
        return kept

    def before_write(self) -> None:
        """Have any snapshot copy the rows, which are about to be written."""
        if snapshot := self._snapshot():
            snapshot.expose()

    def rows(self, ids: Tensor | None = None) -> Tensor:
        """The plain table, to be read at once. With ids, only their rows are made current."""
        with LOCK, _torch.without_subclasses():
            if ids is None or faults.is_capturing(self.weight.device):
                self.behind.use()
            return self.behind.rows_for(ids)

    def snapshot(self) -> Snapshot:
        """A snapshot of the rows as they are now. Callers share it until the weight changes."""
        _kept = self.behind.use()
        if not ((snapshot := self._snapshot()) and snapshot.is_current_in(self.weight)):
            self._snapshot = weakref.ref(snapshot := Snapshot(self.weight))
        return snapshot


def guard(weight: Tensor) -> Guard:
    """Get or make a Parameter's guard, which all its optimizers share. A new one is not lifted."""
    return record.read(weight).guard() or Guard(weight)


def guard_of(x: Any) -> Guard | None:
    return record.read(x).guard() if type(x) is GuardedWeight else None


def _leaves_graph(func: Any) -> bool:
    """Whether torch.compile is to break its graph here, so that the table keeps its gain."""
    if (func not in HANDLERS and torch.is_grad_enabled()) or _torch.is_exporting():
        return False
    return _torch.may_break_graph()


@_torch.called_while_tracing
def _pin(weight: Tensor) -> bool:
    """Keep a weight's rows current from now on: a compiled kernel will read its memory."""
    if own := guard_of(weight):
        if not _torch.is_exporting():
            own.behind.pinned_by = COMPILED
        own.open()
    return True


def _serve(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    others = tuple(x for x in types if x is not GuardedWeight and x is not Tensor)
    handler = None if others else HANDLERS.get(func)
    if handler and (result := handler(func, *args, **kwargs)) is not NotImplemented:
        return result
    weights = [x for x in _torch.leaves((args, kwargs)) if type(x) is GuardedWeight]
    guards = {}  # each with what keeps its rows current until the call ends
    for weight in weights:
        if (own := guard_of(weight)) is None:  # it was made from a guarded one, or swapped with it
            weight.__class__ = nn.Parameter
        elif not (func in _INSPECTIONS and _torch.is_compiler_running()):
            guards[own] = own.open()
    if func is Tensor.detach and is_for_a_parameter(GuardedWeight):
        with _torch.without_subclasses():
            copy = nn.Parameter(args[0].detach())
        copy.__class__ = type(args[0])
        return copy
    # Other subclasses are asked as they would be beside a plain Parameter.
    for other in others:
        if (result := other.__torch_function__(func, others, args, kwargs)) is not NotImplemented:
            break
    else:
        with _torch.without_subclasses():
            result = func(*args, **kwargs)
    for own in guards:
        gain.blame_use(own.record, func, result)
        if func in _ALIASING and result.is_cpu:  # on a GPU, a graph could capture one unseen
            own.behind.aliases[id(result)] = result
    return result


_serve_untraced = _torch.untraced_because(
    "a fused table defers its gradient, which torch.compile's graph would write out", _serve
)


def is_for_a_parameter(kind: Any) -> bool:
    """Whether ``nn.Parameter(weight)`` called this ``detach()``, and so needs the same type."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not kind.__torch_function__.__code__:
        frame = frame.f_back
    return bool(frame and frame.f_back and frame.f_back.f_code is nn.Parameter.__new__.__code__)
