"""What people do to a gradient that needs no tensor of the table's size, and so keeps it deferred.

Each answer takes the function, the gradient's `Pending` and the call's other arguments. It gives
NotImplemented, with nothing changed, for a call that needs the real tensor after all.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from . import norm
from .pending import Pending

CHANGED = object()  # the answer to an in-place call, whose result is the gradient itself


def _norm(
    func: Any,
    pending: Pending,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *more: Any,
    ord: Any = None,
    dtype: torch.dtype | None = None,
    **others: Any,
) -> Any:
    order = p if ord is None else ord
    if order is not None and func is torch.linalg.norm:  # a matrix norm
        return NotImplemented
    order = 2 if order in (None, "fro") else order
    is_whole = dim is None and not keepdim and all(x is None for x in (*more, *others.values()))
    if not (is_whole and isinstance(order, int | float) and order > 0 and _torch.is_eager()):
        return NotImplemented
    rows = pending.rows()
    return (
        norm.of_values(rows.values.to(pending.value.dtype), order, dtype)
        if rows
        else NotImplemented
    )


def _is_setting(x: Any) -> bool:
    if type(x) is Tensor:
        return x.shape == () and x.is_cpu and not x.requires_grad
    return x is None or isinstance(x, int | float | str)


def _elementwise(func: Any, pending: Pending, *args: Any, **kwargs: Any) -> Any:
    """A change of each element by itself, which only the listed rows need if it leaves 0 alone."""
    if not (all(map(_is_setting, (*args, *kwargs.values()))) and _torch.is_eager()):
        return NotImplemented
    with pending.lock, torch.inference_mode(False):
        dtype = pending.value.dtype
        if func(torch.zeros(1, dtype=dtype, device="cpu"), *args, **kwargs) != 0:
            return NotImplemented
        if not (rows := pending.rows()):
            return NotImplemented
        if (values := func(rows.values.to(dtype), *args, **kwargs)) is not rows.values:
            rows.values.copy_(values)
    return CHANGED


def _require_grad(func: Any, _: Pending, requires_grad: bool = True) -> Any:
    return NotImplemented if requires_grad else CHANGED


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


_IN_PLACE = "mul_", "div_", "neg_", "clamp_", "clip_", "clamp_min_", "clamp_max_", "nan_to_num_"
_NORMS = Tensor.norm, torch.norm, torch.linalg.norm, torch.linalg.vector_norm
_ATTRIBUTES = "shape dtype device ndim is_cpu is_cuda is_meta requires_grad grad_fn is_leaf"
_METHODS = Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_complex, Tensor.is_floating_point

# What the stand-in knows by itself.
FACTS = {*map(_getter, _ATTRIBUTES.split()), *_METHODS}
ANSWERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_NORMS, _norm),
    **{
        getattr(x, name): _elementwise
        for x in (Tensor, torch)
        for name in _IN_PLACE
        if hasattr(x, name)
    },
    _getter("is_sparse"): lambda _, pending: pending.is_sparse(),
    _getter("layout"): lambda _, pending: (
        torch.sparse_coo if pending.is_sparse() else torch.strided
    ),
    Tensor.requires_grad_: _require_grad,
    Tensor.zero_: lambda _, pending: CHANGED if pending.clear() else NotImplemented,
}
# Functions of a list by their names, and what each does to one item.
FOR_EACH = {f"_foreach_{name}": getattr(Tensor, name) for name in (*_IN_PLACE, "zero_")}
FOR_EACH["_foreach_norm"] = lambda x, ord=2, dtype=None: torch.linalg.vector_norm(
    x, ord, dtype=dtype
)


def is_alike_for_each(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the other arguments of a function of a list are the same for all its items."""
    return not any(isinstance(x, list | tuple) for x in (*args[1:], *kwargs.values()))
