"""Gradient clipping over sparse and dense gradients."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._backends import default, faults
from .._core import ranks
from .._core.bags import row_sparse
from .._core.forms import check_renorm
from .._core.parts import Rows, unpadded
from .._grad.deferred import real, unmultiplied
from .._grad.pending import sum_together
from .._grad.rows import checked_gradient, store_gradient
from .._torch import coo_parts, foreach_mul_, untraced
from .._weight.shard_tensor import local, shard_of
from ._norm import Shards, joint_norm, unread_norm


def _gradients(parameters: Tensor | Iterable[Tensor]) -> dict[Tensor, Tensor | Rows]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return _of_each([p for p in listed if p.grad is not None])


@untraced
def _of_each(parameters: list[Tensor]) -> dict[Tensor, Tensor | Rows]:
    sum_together(unmultiplied(p.grad) for p in parameters)
    return {p: _gradient(p) for p in parameters}


def _gradient(parameter: Tensor) -> Tensor | Rows:
    """A gradient as a dense tensor or as summed rows. A deferred one stays so if it can."""
    pending = unmultiplied(parameter.grad)
    rows = pending.rows() if pending and pending.value.shape == parameter.shape else None
    return rows or checked_gradient(parameter)


def _values(grad: Tensor | Rows) -> Tensor:
    return grad.values if isinstance(grad, Rows) else grad


def _writable(grads: dict[Tensor, Tensor | Rows]) -> list[tuple[Tensor, Tensor | Rows, Tensor]]:
    """Each parameter, its gradient, and values that may be changed in place."""
    # Autograd may give the sparse gradients of a sum's terms the same values.
    users = Counter(
        x.untyped_storage().data_ptr()
        for x in map(_values, grads.values())
        if not ranks.is_dtensor(x)
    )

    def own(rows: Rows) -> Tensor:
        is_shared = users[rows.values.untyped_storage().data_ptr()] > 1
        return rows.values.clone().contiguous() if is_shared else rows.values.contiguous()

    return [(p, grad, own(grad) if isinstance(grad, Rows) else grad) for p, grad in grads.items()]


def _store(parameter: Tensor, grad: Tensor | Rows, values: Tensor) -> None:
    """Make ``values`` the parameter's gradient, unless they already are, by an in-place change."""
    if isinstance(grad, Rows):
        grad = grad._replace(values=values)
        if (pending := unmultiplied(parameter.grad)) and pending.replace(grad):
            return
        values = (grad := unpadded(grad, len(parameter))).values
    old = local(real(parameter.grad))
    if isinstance(grad, Rows) and not old.is_sparse:  # another thread has multiplied it out
        old.index_copy_(0, grad.indices[0], values.to(old.dtype))
    elif old.is_sparse and values.data_ptr() != coo_parts(old)[1].data_ptr():
        values = values.to(old.dtype)
        is_rows = isinstance(grad, Rows)
        store_gradient(parameter, row_sparse(grad[0], values, old.shape) if is_rows else values)


def _is_unreadable(values: Tensor) -> bool:
    """Whether the values are on a GPU that the host must not wait for now."""
    if faults.is_capturing(values.device):
        return True
    return faults.is_in_use and not faults.may_wait(values.device) and default(values).is_queued


def _factors(
    values: dict[Tensor, Tensor], shards: Shards, max_norm: float, order: float, is_strict: bool
) -> tuple[Tensor, list[Tensor]]:
    """The norm, and the numbers, if any, that the gradients are to be multiplied by in turn."""
    relative, unit = joint_norm(values, shards, order)
    total = relative if unit == 1 else relative * unit
    if is_strict and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {float(total)}, which is non-finite")
    factors = [(max_norm / (total + 1e-6)).clamp(max=1)]
    if unit > 1 or (total.is_cpu and 0 <= factors[0] < torch.finfo(total.dtype).tiny < total):
        # In two steps, since the dtype may not have so small a number.
        factors = [relative.new_tensor(min(max_norm / unit / float(relative), 1) ** 0.5)] * 2
    return total, [] if math.isinf(max_norm) or (total.is_cpu and factors[0] == 1) else factors


def _scale_together(grads: dict[Tensor, Tensor | Rows], factor: Tensor) -> None:
    """Scale all the gradients, in one launch for each device and dtype."""
    writable, alike = _writable(grads), dict[Any, list[Tensor]]()
    for _, _, values in writable:
        alike.setdefault((values.device, values.dtype, type(values)), []).append(values)
    for (device, dtype, _), own in alike.items():
        foreach_mul_(own, factor.to(device, dtype))
    for parameter, grad, values in writable:
        _store(parameter, grad, values)


def _as_torch_gives(total: Tensor, values: list[Any]) -> Tensor:
    """Wrap the norm in a DTensor if all the gradients are DTensors, as torch does."""
    if not (values and all(map(ranks.is_dtensor, values))):
        return total
    return type(values[0]).from_local(total, values[0].device_mesh)


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale all gradients, sparse and dense, so that their joint norm is at most ``max_norm``.

    As `torch.nn.utils.clip_grad_norm_`, it returns the norm before clipping. Repeated rows of a
    sparse gradient are summed first. ``foreach`` has no effect. A malformed gradient or, with
    ``error_if_nonfinite``, a norm that is not finite raises before any gradient has changed.

    With sharded tables among the parameters it is a collective, and the norm covers all ranks.

    >>> table = fp.EmbeddingBag(10, 4, sparse=True)
    >>> table(torch.tensor([[7]])).sum().backward()
    >>> clip_grad_norm_(table.parameters(), max_norm=1)
    tensor(2.)
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    shards: Shards = {}
    for parameter in listed:
        if shard := shard_of(parameter):
            shards.setdefault(shard.group, []).append(parameter)
    with contextlib.ExitStack() as stack:
        for group in shards:
            stack.enter_context(ranks.together(group))
        max_norm, norm_type = float(max_norm), float(norm_type)
        check_renorm(max_norm, norm_type)
        grads = _gradients(listed)
    filled = {p: values for p, grad in grads.items() if (values := _values(grad)).numel()}
    if not (filled or shards):
        return next((_values(grad).new_zeros(()) for grad in grads.values()), torch.tensor(0.0))
    if any(map(_is_unreadable, filled.values())) and not error_if_nonfinite:
        total, exact = unread_norm(filled, shards, norm_type)
        if not math.isinf(max_norm):
            _scale_together(grads, (max_norm / (exact + 1e-6)).clamp(max=1))
        return _as_torch_gives(total, list(filled.values()))
    total, factors = _factors(filled, shards, max_norm, norm_type, error_if_nonfinite)
    deferred = [p for p in grads if unmultiplied(p.grad)]
    if factors and deferred and total.isnan():  # which reaches a dense gradient's idle rows too
        grads |= {p: checked_gradient(p) for p in deferred}
    for parameter, grad, values in _writable(grads) if factors else ():
        for factor in factors:
            values.mul_(factor.to(parameter.device))
        _store(parameter, grad, values)
    return _as_torch_gives(total, list(filled.values()))


@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp every element of all gradients, sparse and dense, to ``±clip_value``.

    Repeated rows of a sparse gradient are summed first. ``foreach`` has no effect. A malformed
    gradient raises before any gradient has changed.

    >>> clip_grad_value_(fp.EmbeddingBag(10, 4, sparse=True).parameters(), 0.5)  # after backward()
    """
    limit = float(clip_value)
    if not limit >= 0:
        raise ValueError(f"clip_value = {clip_value} must not be negative")
    for parameter, grad, values in _writable(_gradients(parameters)):
        _store(parameter, grad, values.clamp_(-limit, limit))
