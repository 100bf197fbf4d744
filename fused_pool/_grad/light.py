"""Operations on a deferred gradient that need no tensor of the table's size, and keep it deferred.

Each handler in `ANSWERS` takes the function, the gradient's `Pending` and the call's other
arguments. It returns NotImplemented, with nothing changed, if the call needs the real tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from . import norm
from .pending import Pending

CHANGED = object()  # the answer to an in-place call, whose result is the gradient itself


def _norm(func: Any, pending: Pending, p: Any = None, *more: Any, **options: Any) -> Any:
    order, dtype = options.pop("ord", p), options.pop("dtype", None)
    is_whole = all(x is None or x is False for x in (*more, *options.values()))  # no dim, no out
    is_of_matrix = func is torch.linalg.norm and order is not None
    if is_of_matrix or not (is_whole and _torch.is_eager()):
        return NotImplemented
    order = 2 if order in (None, "fro") else order
    if (decay := pending.decay) and order == 2 and dtype is None and (listed := pending.listed()):
        return decay.norm_with(listed)
    if not (isinstance(order, int | float) and order > 0 and (rows := pending.rows())):
        return NotImplemented
    own = norm.of_values(rows.values.to(pending.value.dtype), order, dtype)
    return shard.norm(own, order) if (shard := pending.shard()) else own


def _is_setting(x: Any) -> bool:
    if type(x) is Tensor:
        return x.shape == () and x.is_cpu and not x.requires_grad
    return x is None or isinstance(x, int | float | str)


def _keeps_zeros(func: Any, pending: Pending, args: Any, kwargs: Any) -> bool:
    """Whether a call maps 0 to 0. A clipping factor on a GPU is assumed finite, to avoid a sync."""
    factor = args[0] if func is Tensor.mul_ and len(args) == 1 else None
    is_scalar = type(factor) is Tensor and factor.shape == () and not factor.requires_grad
    if factor is not None and is_scalar and factor.device == pending.device and pending.is_queued():
        return True
    if not all(map(_is_setting, (*args, *kwargs.values()))):
        return False
    zero = torch.zeros(1, dtype=pending.value.dtype, device="cpu")
    return bool(func(zero, *args, **kwargs) == 0)


def _elementwise(func: Any, pending: Pending, *args: Any, **kwargs: Any) -> Any:
    """Apply an in-place elementwise function to the listed rows alone, if it maps 0 to 0."""
    with pending.lock, torch.inference_mode(False):
        if not (_torch.is_eager() and _keeps_zeros(func, pending, args, kwargs)):
            return NotImplemented
        if not (rows := pending.listed() if func in _LINEAR and not kwargs else pending.rows()):
            return NotImplemented
        if pending.decay:
            func(pending.decay.factor, *args)
        values = rows.values.to(pending.value.dtype)
        rows.values.copy_(func(values, *args, **kwargs))  # mostly onto itself
    return CHANGED


def _require_grad(func: Any, _: Pending, requires_grad: bool = True) -> Any:
    return NotImplemented if requires_grad else CHANGED


def _vector_norm(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


_IN_PLACE = "mul_", "div_", "neg_", "clamp_", "clip_", "clamp_min_", "clamp_max_", "nan_to_num_"
_CHANGES = [getattr(x, name) for x in (Tensor, torch) for name in _IN_PLACE if hasattr(x, name)]
_LINEAR = Tensor.mul_, Tensor.div_, Tensor.neg_, torch.neg_  # which suit a decay too
_ATTRIBUTES = "shape dtype device ndim is_cpu is_cuda is_meta requires_grad grad_fn is_leaf"
_tensor: Any = Tensor

# The metadata that the stand-in has without its parts.
FACTS = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()}
FACTS |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_complex, Tensor.is_floating_point}
ANSWERS: dict[Any, Callable[..., Any]] = {
    _tensor.is_sparse.__get__: lambda _, x: x.is_sparse(),
    Tensor.zero_: lambda _, x: CHANGED if x.clear() else NotImplemented,
    Tensor.requires_grad_: _require_grad,
    Tensor.detach_: lambda *_: CHANGED,
    **dict.fromkeys([Tensor.norm, torch.norm, torch.linalg.norm, torch.linalg.vector_norm], _norm),
    **dict.fromkeys(_CHANGES, _elementwise),
}
# The foreach functions by name, and what each does to one item.
FOR_EACH = {f"_foreach_{name}": getattr(Tensor, name) for name in (*_IN_PLACE, "zero_")}
FOR_EACH["_foreach_norm"] = _vector_norm
