"""The *stand-in*: the tensor in ``.grad`` while a table's gradient is deferred.

A deferred gradient is a list of parts (`_core.parts`), such as a lookup's ids with its upstream
gradient. To *multiply it out*, or *write it out*, is to compute the tensor that they sum to.
Autograd only detaches, copies and adds gradients, which here joins lists of parts, and `light` has
what else can be done without that tensor. Everything else gets the real one: Python's calls through
``__torch_function__``, and native code's through ``__torch_dispatch__``.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _torch
from .._core.bags import sum_dtype
from .._core.parts import Erasure, Gradient, Part, Rows
from .._weight import gain
from .._weight.shard_tensor import ShardTensor, local
from . import light, scaling
from .pending import Pending, no_rows

_aten = torch.ops.aten
_DETACH = _aten.detach.default
_DATA: Any = Tensor.data


class DeferredGradient(Tensor):
    """A table's gradient under ``defer=True``. It is multiplied out when it is first used.

    Autograd refuses a subclass that claims to be sparse, so to native code it is always strided.
    """

    _pending: Pending

    # Strict export copies a parameter's gradient by these two, with `__torch_function__` off.
    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_coo if self._pending.is_sparse() else torch.strided

    def to_local(self) -> Tensor:
        """For a sharded table's gradient, this rank's rows as a plain tensor."""
        return local(self._pending.tensor())

    def data_ptr(self) -> int:
        return self._pending.tensor().data_ptr()

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, kwargs = args[0] if args else None, kwargs or {}
        if pending := unmultiplied(own):
            if func in light.FACTS:
                with _torch.without_functions():
                    return func(*args, **kwargs)
            # What is added to a sparse gradient would not reach its `.data`, so that is written.
            if func == _DATA.__get__ and not pending.is_sparse():
                return stand_in(pending)
            if func == _DATA.__set__ and unmultiplied(args[1]) is pending:  # `grad.data /= n`
                return None
            if func is _torch.sparse_values and pending.is_sparse() and pending.is_queued():
                return scaling.values_of(pending)
            if answer := light.ANSWERS.get(func):
                result = answer(func, pending, *args[1:], **kwargs)
                if result is not NotImplemented:
                    return own if result is light.CHANGED else result
        if func is _torch.unscale and args:
            return scaling.unscale(*args, **kwargs)
        each, others = light.FOR_EACH.get(func.__name__), (*args[1:], *kwargs.values())
        if each and args and not any(isinstance(x, list | tuple) for x in others):
            return tuple(each(x, *args[1:], **kwargs) for x in args[0])
        is_method = type(real(own)) is ShardTensor and func is getattr(Tensor, func.__name__, 0)
        result = (getattr(ShardTensor, func.__name__) if is_method else func)(
            *real(args), **real(kwargs)
        )
        if func == _DATA.__set__ and isinstance(own, DeferredGradient):  # as a module's to() does
            with _torch.without_functions(), torch.inference_mode(False):
                own.data = stand_in(own._pending, real(own).device)
        is_in_place = func.__name__.endswith("_") and result is real(own)
        return own if is_in_place else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _DETACH and type(value := (pending := args[0]._pending).value) is Gradient:
            pending.summed = None
            # In torch, too, what is added to a sparse gradient does not reach a detached one.
            return stand_in(Pending(value, pending.owner) if value.sparse else pending)
        return _dispatch(func, args, kwargs or {})


def stand_in(pending: Pending, device: torch.device | None = None) -> Tensor:
    value = pending.value
    # `x.data = grad` and `to_dlpack` bypass subclasses. Unguarded, they would use a null pointer.
    grad = _torch.make_wrapper(
        DeferredGradient,
        value.shape,
        dtype=value.dtype,
        device=device or pending.device,
        _extra_dispatch_keys=_torch.NO_KERNELS,
    )
    _torch.forbid_data(grad)
    grad._pending = pending
    return grad


def unmultiplied(grad: Any) -> Pending | None:
    """The parts of a gradient, if it is deferred and nothing has needed its tensor yet."""
    if type(grad) is DeferredGradient and not isinstance((pending := grad._pending).value, Tensor):
        return pending
    return None


def real(x: Any) -> Any:
    """A tensor, or arguments, with each deferred gradient multiplied out."""
    if type(x) is DeferredGradient:
        return x._pending.tensor()
    if isinstance(x, list | tuple):
        items = list(map(real, x))
        is_same = all(a is b for a, b in zip(items, x, strict=True))
        return x if is_same else items if isinstance(x, list) else tuple(items)
    if type(x) is dict and any(real(value) is not value for value in x.values()):
        return {key: real(value) for key, value in x.items()}
    return x  # the very object: deepcopy's memo is a dict


@_torch.untraced
def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if func is _aten.add_.Tensor and not kwargs and type(first) is DeferredGradient:
        _add_to(first._pending, args[1])
        return first
    if func is _aten.add.Tensor and not kwargs:
        return _sum(*args)
    if type(first) is DeferredGradient:
        own = first._pending
        if func is _DETACH and (unmultiplied(first) or own.is_sparse()):
            # A view must be strided, as its base is.
            return stand_in((own.is_sparse() and own.copy()) or own)
        # Anomaly mode asks whether any element of a node's result is NaN, and nothing more.
        is_check = func is _aten.isnan.default and torch.is_anomaly_enabled()
        if is_check and _torch.backward_pass() >= 0 and (rows := own.listed()):
            return (own.decay.norm_with(rows) if own.decay else rows.values).isnan()
        # Autograd copies in these two steps a gradient that it cannot keep.
        value = own.value
        is_alike = func is _aten.new_empty_strided.default and value.shape == tuple(args[1])
        if is_alike and own.is_sparse():
            empty = Gradient((no_rows(value, own.device),), value.shape, value.dtype, True)
            return stand_in(Pending(empty, own.owner))
        if func is _aten.copy_.default and own.is_sparse() and _is_sparse(args[1]) and own.clear():
            _add_to(own, args[1])
            return first
    return func(*real(args), **real(kwargs))


def _is_sparse(grad: Tensor) -> bool:
    return grad._pending.is_sparse() if type(grad) is DeferredGradient else grad.is_sparse


def _parts_for(pending: Pending, term: Any) -> tuple[Part, ...] | None:
    """The parts that would add ``term`` to a deferred gradient, or None if it needs a tensor."""
    if isinstance(value := pending.value, Tensor):
        return None
    if type(term) is DeferredGradient and (other := term._pending.gradient()):
        fits = (*other[1:3], other.device()) == (value.shape, value.dtype, pending.device)
        return other.parts if fits and Erasure not in map(type, other.parts) else None
    term = real(term)
    term = term if getattr(term, "requires_grad", True) else local(term)
    if not (type(term) is Tensor and term.is_sparse and not term.requires_grad):
        return None
    facts = term.shape, term.dtype, term.device, term.sparse_dim()
    if facts != (value.shape, value.dtype, pending.device, 1):
        return None
    indices, values = _torch.coo_parts(term)
    values = values.to(sum_dtype(term.dtype), copy=True, memory_format=torch.contiguous_format)
    return (Rows(indices.clone(memory_format=torch.contiguous_format), values),)


def _join(pending: Pending, term: Any) -> bool:
    """Add a term without writing the gradient out, if that can be done."""
    if parts := _parts_for(pending, term):
        decay = term._pending.decay if type(term) is DeferredGradient else None
        return pending.extend(parts, _is_sparse(term), decay)
    is_first = not isinstance(pending.value, Tensor) and _torch.backward_pass() >= 0
    if is_first and isinstance(term, Tensor) and not _is_sparse(term):
        gain.blame(pending.owner, gain.DENSE_TERM)
    return False


def _add_to(pending: Pending, term: Any) -> None:
    if _join(pending, term):
        return
    total, term = pending.tensor(), real(term)
    if total.is_sparse and isinstance(term, Tensor) and not term.is_sparse:
        pending.value = term + total
    else:
        total.add_(term)
    increment_version(total)  # autograd counts only the stand-in's, and a graph may have saved this


def _sum(a: Any, b: Any) -> Tensor:
    for own, other in (a, b), (b, a):
        total = own._pending.copy() if type(own) is DeferredGradient else None
        if total and _join(total, other):
            return stand_in(total)
    a, b = real((a, b))
    return b + a if a.is_sparse and isinstance(b, Tensor) and not b.is_sparse else a + b
