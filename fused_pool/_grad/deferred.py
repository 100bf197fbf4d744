"""The tensor that stands for a gradient that has not been multiplied out.

Autograd only detaches, copies and adds gradients, which here joins lists of parts. Everything else
gets the real tensor: Python's calls through ``__torch_function__``, whatever they are, and native
code's through ``__torch_dispatch__``.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _torch
from .._core.bags import sum_dtype
from . import norm, shares
from .pending import Part, Pending, erases

_aten, _CPU = torch.ops.aten, torch.device("cpu")
_DETACH = _aten.detach.default


class DeferredGradient(Tensor):
    """A table's gradient under ``defer=True``. It is multiplied out when it is first used.

    Autograd refuses a subclass that claims to be sparse, so to native code it is always strided.
    """

    _pending: Pending

    def _untagged(self) -> Tensor:
        return stand_in(self._pending)

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = args[0] if args else None
        if func in shares.NORMS and shares.is_tagged(own):
            return shares.NORMS[func](*args, **kwargs or {})
        if (answer := _LIGHT_CALLS.get(func)) and (pending := unmultiplied(own)):
            return answer(pending, func, *args, **kwargs or {})
        if func.__name__ == "_foreach_zero_":  # which is zero_grad, with `foreach` or `fused`
            return [grad.zero_() for grad in args[0]]
        result = func(*real(args), **real(kwargs or {}))
        if func == _SET_DATA and isinstance(own, DeferredGradient):  # as a module's to() does
            pending, new = own._pending, real(own)
            pending.shape, pending.dtype = new.shape, new.dtype
            with _torch.without_functions(), torch.inference_mode(False):
                own.data = stand_in(pending, new.device)
        is_in_place = func.__name__.endswith("_") and result is real(own)
        return own if is_in_place else shares.tag_alias(func, args, result)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is _DETACH and (pending := args[0]._pending).written is None:
            # In torch, too, what is added to a sparse gradient does not reach a detached one.
            return stand_in((pending.sparse and pending.copy()) or pending)
        return _dispatch(func, args, kwargs or {})


def stand_in(pending: Pending, device: torch.device = _CPU) -> Tensor:
    # `x.data = grad` and `to_dlpack` ask no subclass. Unguarded, they would use a null pointer.
    grad = _torch.make_wrapper(
        DeferredGradient,
        pending.shape,
        dtype=pending.dtype,
        device=device,
        _extra_dispatch_keys=_torch.NO_KERNELS,
    )
    _torch.forbid_data(grad)
    grad._pending = pending
    return grad


def unmultiplied(grad: Any) -> Pending | None:
    """The parts of a gradient, if it is deferred and nothing has needed its tensor yet."""
    if type(grad) is DeferredGradient and (pending := grad._pending).written is None:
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


def _of_stand_in(_: Pending, func: Any, *args: Any, **kwargs: Any) -> Any:
    with _torch.without_functions():
        return func(*args, **kwargs)


def _zero(pending: Pending, _: Any, grad: Tensor) -> Tensor:
    if not pending.clear():
        pending.tensor().zero_()
    return grad


def _require_grad(pending: Pending, func: Any, grad: Tensor, requires_grad: bool = True) -> Tensor:
    return func(pending.tensor()) if requires_grad else grad


def _norm(pending: Pending, func: Any, grad: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    order = args[0] if args else 2
    is_whole = len(args) <= 1 and not kwargs and isinstance(order, int | float) and order > 0
    if (
        is_whole
        and pending.dtype is sum_dtype(pending.dtype)
        and _torch.is_eager()
        and (rows := pending.rows())
    ):
        return norm.of_values(rows[1], order)
    return func(pending.tensor(), *args, **kwargs)


def _multiply(pending: Pending, func: Any, grad: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    factor: Any = args[0] if len(args) == 1 and not kwargs else None
    is_number = type(factor) is Tensor and factor.shape == () and factor.is_floating_point()
    is_light = is_number and not factor.requires_grad and pending.dtype is sum_dtype(pending.dtype)
    # What is not finite reaches a dense gradient's idle rows too.
    if not (is_light and _torch.is_eager() and factor.isfinite() and pending.scale(float(factor))):
        func(pending.tensor(), *real(args), **real(kwargs))
    return grad


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_ATTRIBUTES = "shape dtype device ndim is_cpu is_cuda is_meta requires_grad grad_fn is_leaf"
_METHODS = Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_complex, Tensor.is_floating_point
# What checks, `zero_grad` and torch's clipping ask, which needs no tensor of the table's size.
_LIGHT_CALLS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([*map(_getter, _ATTRIBUTES.split()), *_METHODS], _of_stand_in),
    _getter("is_sparse"): lambda pending, *_: pending.sparse,
    _getter("layout"): lambda pending, *_: torch.sparse_coo if pending.sparse else torch.strided,
    Tensor.requires_grad_: _require_grad,
    Tensor.zero_: _zero,
    Tensor.mul_: _multiply,
    torch.linalg.vector_norm: _norm,
}


@_torch.untraced
def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if func is _aten.add_.Tensor and not kwargs and type(first) is DeferredGradient:
        _add_to(first._pending, args[1])
        return first
    if func is _aten.add.Tensor and not kwargs:
        return _sum(*args)
    if type(first) is DeferredGradient and _is_sparse(first):
        own = first._pending
        if func is _DETACH:  # a view must be strided, as its base is
            return stand_in(own)
        # Autograd copies in these two steps a gradient that it cannot keep.
        if func is _aten.new_empty_strided.default and own.shape == tuple(args[1]):
            empty = Pending((), own.shape, own.dtype, True)
            empty.clear()
            return stand_in(empty)
        if func is _aten.copy_.default and _is_sparse(args[1]) and own.clear():
            _add_to(own, args[1])
            return first
    return func(*real(args), **real(kwargs))


def _is_sparse(grad: Tensor) -> bool:
    return pending.sparse if (pending := unmultiplied(grad)) else real(grad).is_sparse


def _parts_for(pending: Pending, term: Any) -> tuple[Part, ...] | None:
    """A term as parts, if it can join these."""
    if pending.written is not None:
        return None
    if other := unmultiplied(term):
        parts = other.parts  # none, if another thread has just multiplied them out
        fits = (other.shape, other.dtype) == (pending.shape, pending.dtype)
        return parts if parts and fits and not any(map(erases, parts)) else None
    term = real(term)
    if not (type(term) is Tensor and term.is_sparse and term.is_cpu and not term.requires_grad):
        return None
    if (term.shape, term.dtype, term.sparse_dim()) != (pending.shape, pending.dtype, 1):
        return None
    indices, values = _torch.coo_parts(term)
    values = values.to(sum_dtype(term.dtype), copy=True, memory_format=torch.contiguous_format)
    return ((indices.clone(memory_format=torch.contiguous_format), values),)


def _add_to(pending: Pending, term: Any) -> None:
    if (parts := _parts_for(pending, term)) and pending.extend(parts, _is_sparse(term)):
        return
    total, term = pending.tensor(), real(term)
    if total.is_sparse and isinstance(term, Tensor) and not term.is_sparse:
        pending.written = term + total
    else:
        total.add_(term)
    increment_version(total)  # autograd counts only the stand-in's, and a graph may have saved this


def _sum(a: Any, b: Any) -> Tensor:
    for own, other in (a, b), (b, a):
        total = (pending := unmultiplied(own)) and pending.copy()
        if total and (parts := _parts_for(total, other)):
            total.extend(parts, _is_sparse(other))
            return stand_in(total)
    a, b = real((a, b))
    return b + a if a.is_sparse and isinstance(b, Tensor) and not b.is_sparse else a + b
