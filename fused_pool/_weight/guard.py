"""The guarded weight: a Parameter whose type lets it see what is done to it.

Guarding changes a Parameter's class and nothing else, so whoever holds it keeps holding it, be it
a module, an optimizer, a graph or DDP. Its ``__torch_function__`` gives lookups and squared norms
to `HANDLERS`. Any other use first *opens* the weight, and then runs as it does in torch.

Native code does not ask a subclass, as in ``torch.tensor(w)`` or a script module. That is harmless
while the rows are current. While they are not, `hidden` keeps the memory from it.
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
from . import gain, hidden, record
from .record import nobody
from .snapshot import Snapshot

# By torch's function. A handler takes that function and its arguments, and gives NotImplemented,
# with nothing changed, for a call that is to run as in torch.
HANDLERS: dict[Any, Callable[..., Any]] = {}
# Takes the weight's rows, and brings up to date those that some unchecked ids name, or else all.
CatchUp = Callable[[Tensor, Tensor | None], None]

_ATTRIBUTES = """
    shape ndim dtype device layout itemsize nbytes is_cpu is_cuda is_meta is_sparse is_nested
    requires_grad is_leaf grad_fn grad grad_dtype
"""
_METHODS = """
    size dim numel nelement __len__ stride element_size get_device is_contiguous is_complex
    is_floating_point is_inference requires_grad_
"""
_DESCRIPTORS = [getattr(Tensor, x) for x in (*_ATTRIBUTES.split(), *_torch.TENSOR_FACTS)]
# What has nothing to do with the rows' values.
FACTS = {getattr(x, access) for x in _DESCRIPTORS for access in ("__get__", "__set__")}
FACTS |= {getattr(Tensor, name) for name in _METHODS.split()}
FACTS |= {torch.numel, torch.is_complex, torch.is_floating_point}


class GuardedWeight(nn.Parameter):
    """A table's Parameter under `fused_pool.fuse`. Copies and pickles of it are plain ones."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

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

    is_table = False  # it is known to be one. Until then only its lookups are ours
    is_pinned = False  # its rows never fall behind

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.record = weight, record.hold(weight)
        self._snapshot: Callable[[], Snapshot | None] = nobody
        self._behind: tuple[Tensor, CatchUp] | None = None
        self.record.guard = weakref.ref(self)

    def __del__(self, is_ending: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_ending():
            self.open()
            self.lower()

    def lift(self, is_table: bool) -> None:
        """Put the guard up, so that the weight sees its uses."""
        self.is_table |= is_table
        if type(self.weight) is nn.Parameter:
            self.weight.__class__ = GuardedWeight

    def lower(self) -> None:
        """Make it a plain Parameter with current rows, as an optimizer needs, until `lift`."""
        self._catch_up()
        if snapshot := self._snapshot():
            snapshot.keep()
        if type(self.weight) is GuardedWeight:
            self.weight.__class__ = nn.Parameter  # type: ignore[assignment]

    def open(self) -> None:
        """Get ready for a use that may read or write any row, now or through an alias."""
        self._catch_up()
        if snapshot := self._snapshot():
            snapshot.expose()

    def rows(self, ids: Tensor | None = None) -> Tensor:
        """The rows, to be read at once, as a plain tensor. With ids, only those are current."""
        if ids is not None and self._behind:
            rows, catch_up = self._behind
            catch_up(rows, ids)
            return rows
        self._catch_up()
        with _torch.without_subclasses():
            return self.weight.detach()

    def snapshot(self) -> Snapshot:
        """The rows as they are now, for as long as it is held."""
        self._catch_up()
        if not ((snapshot := self._snapshot()) and snapshot.is_current_in(self.weight)):
            self._snapshot = weakref.ref(snapshot := Snapshot(self.weight))
        return snapshot

    def fall_behind(self, catch_up: CatchUp) -> Tensor | None:
        """Give the caller the rows, which may be out of date until ``catch_up`` has had them.

        It gives None if they can be read without the guard, by an alias or a compiled graph.
        """
        self.open()
        rows = None if self.is_pinned else hidden.hide(self.weight, weakref.WeakMethod(self.open))
        if rows is not None:
            self._behind = rows, catch_up
        return rows

    def _catch_up(self) -> None:
        if self._behind:
            rows, catch_up = self._behind
            catch_up(rows, None)
            hidden.show(self.weight, rows)
            self._behind = None


def guard(weight: Tensor) -> Guard:
    """A Parameter's guard, which all its optimizers share. It is not lifted yet."""
    return record.read(weight).guard() or Guard(weight)


def guard_of(x: Any) -> Guard | None:
    return record.read(x).guard() if type(x) is GuardedWeight else None


def _leaves_graph(func: Any) -> bool:
    """Whether torch.compile is to break its graph here, so that the gradient stays deferred."""
    if func not in HANDLERS or not torch.is_grad_enabled() or _torch.is_exporting():
        return False
    return _torch.may_break_graph()


@_torch.called_while_tracing
def _pin(weight: Tensor) -> bool:
    """Keep a weight's rows current from now on: a compiled kernel will read its memory."""
    if own := guard_of(weight):
        own.is_pinned = True
        own.open()
    return True


def _serve(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    others = tuple(x for x in types if x is not GuardedWeight and x is not Tensor)
    handler = None if others else HANDLERS.get(func)
    if handler and (result := handler(func, *args, **kwargs)) is not NotImplemented:
        return result
    weights = [x for x in _torch.leaves((args, kwargs)) if type(x) is GuardedWeight]
    guards = []
    for weight in weights:
        if own := guard_of(weight):
            own.open()
            guards.append(own)
        else:  # a Parameter that was made from a guarded one, or swapped with it
            weight.__class__ = nn.Parameter  # type: ignore[assignment]
    if func is Tensor.detach and _is_for_a_parameter():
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
    return result


_serve_untraced = _torch.untraced_because(
    "a fused table defers its gradient, which torch.compile's graph would write out", _serve
)


def _is_for_a_parameter() -> bool:
    """Whether ``nn.Parameter(weight)`` is detaching, which insists on the weight's own type."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _SERVING:
        frame = frame.f_back
    return bool(frame and frame.f_back and frame.f_back.f_code is nn.Parameter.__new__.__code__)


_SERVING = GuardedWeight.__torch_function__.__code__
