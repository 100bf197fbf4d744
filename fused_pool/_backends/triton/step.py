"""The host's side of an optimizer's step: one sort, and a few launches for all the parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.bags import HALF_DTYPES, TABLE_DTYPES, sum_dtype
from ..._core.parts import Gradient, PaddedRows, Rows
from .. import faults
from ..idle import STAMP_MASK
from ..rules import Clock, RowwiseAdagrad, Update
from . import launch
from .accumulate import add_sums
from .group import Span
from .idle import catch_up
from .jobs import Jobs
from .launch import address
from .sums import sorted_entries
from .update import IDLE, LISTED, NUMBERS, TICK, TICKS, kernel_for, most_lanes

_NO_CLOCK = Clock(None)


def _fits(update: Update, device: torch.device) -> bool:
    """Whether the gradient belongs to the parameter. It does not look at their values."""
    parameter, grad = update[:2]
    if parameter.dtype not in TABLE_DTYPES or parameter.device != device:
        return False
    if isinstance(grad, Gradient):
        first = grad.parts[0]
        like = first.values if isinstance(first, Rows) else first[0]
        is_alike = grad.shape == parameter.shape
    elif isinstance(grad, Rows):
        like = grad.values
        is_alike = like.shape == (grad.indices.shape[1], *parameter.shape[1:])
        is_alike &= parameter.numel() > 0
    else:
        like, is_alike = grad, grad.shape == parameter.shape
    return (
        is_alike and like.device == device and sum_dtype(like.dtype) is sum_dtype(parameter.dtype)
    )


def _to_sum(update: Update) -> Gradient | None:
    """The gradient as parts, unless it is dense or has been summed already."""
    parameter, grad = update[:2]
    if isinstance(grad, Tensor) or parameter.numel() == 0:
        return None
    if isinstance(grad, Rows):
        shape = len(parameter), parameter.numel() // len(parameter)
        return Gradient((grad,), shape, sum_dtype(parameter.dtype), True)
    return None if len(grad.parts) == 1 and type(grad.parts[0]) is PaddedRows else grad


def step(updates: Sequence[Update]) -> bool:
    """`Backend.update_at_once`. It syncs only to check a sparse tensor, where the host may wait."""
    device = updates[0].parameter.device
    if not all(_fits(update, device) for update in updates):
        return False
    flags = faults.watch().flags_on(device)
    is_checked = any(isinstance(x.grad, Rows) for x in updates) and faults.may_wait(device)
    found = faults.new_flags(device) if is_checked else flags
    gradients = {number: x for number, update in enumerate(updates) if (x := _to_sum(update))}
    spans = dict(zip(gradients, sorted_entries([*gradients.values()], found), strict=True))
    if is_checked and any(found.tolist()):
        return False

    jobs, copies = Jobs(device), list[tuple[Tensor, Tensor]]()
    swept = sum(len(x.parameter) for x in updates if x.sweeps)
    listed = address(stepped := flags.new_zeros(swept, dtype=torch.uint8) if swept else None)
    for number, update in enumerate(updates):
        if update.lag and isinstance(update.grad, Gradient):
            catch_up(update.lag, update.grad.ids(), range(0))
        grad = spans.get(number, update.grad)
        _add(jobs, update, grad, flags, listed if update.sweeps else 0, copies)
        listed += len(update.parameter) if update.sweeps else 0
    jobs.alive.append(stepped)
    try:
        jobs.run()
        for tensor, copy in copies:
            tensor.copy_(copy)
    finally:
        torch.autograd.graph.increment_version([update.parameter for update in updates])
    return True


def _walkable(
    tensor: Tensor, copies: list[tuple[Tensor, Tensor]], has_gaps: bool = False
) -> Tensor:
    """The tensor if the kernels can write its layout, and else a copy to be written back."""
    if (has_gaps or tensor.is_contiguous()) and not tensor.is_neg():
        return tensor
    copies.append((tensor.detach(), copy := tensor.detach().resolve_neg().contiguous()))
    return copy


def _add(
    jobs: Jobs,
    update: Update,
    grad: Any,
    flags: Tensor,
    listed: int,
    copies: list[tuple[Tensor, Tensor]],
) -> None:
    """Queue one parameter's step. ``grad`` is its gradient, its `Span`, or None for no rows."""
    parameter, rule, dtype = update.parameter, type(update.rule).__name__, update.parameter.dtype
    shape, size = parameter.shape, parameter.numel()
    has_gaps = len(shape) == 2 and parameter.stride(1) == 1 and parameter.stride(0) > shape[1]
    table = _walkable(parameter, copies, has_gaps)
    states = [x if x is None else _walkable(x, copies) for x in update.states]
    if isinstance(grad, Tensor) and not (has_gaps or isinstance(update.rule, RowwiseAdagrad)):
        rows = min(size, 1)  # its rows do not matter, and one long one is likelier to be aligned
    else:
        rows = shape[0] if shape and size else size
    dim = size // rows if rows else 1
    stride = table.stride(0) if has_gaps else dim

    sums, values, indices, count, strides = 0, None, None, 0, dim | stride
    addresses = [address(x) for x in (table, *states, None, None, None)[:4]]
    aligned = addresses[0] | addresses[1] | addresses[2] | addresses[3]
    if isinstance(grad, Span):
        sums, count = add_sums(jobs, grad), min(grad.size, rows)
        for product in grad.products:
            aligned, strides = aligned | address(product.grad), strides | product.grad.stride(0)
    elif isinstance(grad, Tensor):
        values, count = launch.flat(grad), rows
    elif isinstance(grad, Gradient) and isinstance(part := grad.parts[0], Rows) and size:
        indices, values, count = *map(launch.flat, part), len(part.values)
    jobs.alive += values, indices
    lanes = most_lanes(dtype)
    if (aligned | address(values)) % launch.VECTOR_BYTES or strides % lanes:
        lanes = 1

    clock, own = update.clock or _NO_CLOCK, [*map(float, vars(update.rule).values())]
    rounds = isinstance(update.grad, Gradient) and update.grad.dtype in HALF_DTYPES
    job = addresses[0], stride, rows, dim, *addresses[1:], update.seed, rounds
    job += address(update.marks), address(flags), address(clock.steps), address(clock.lr), 0, listed
    job += (address(lag.stamps), (lag.now + 1) & STAMP_MASK) if (lag := update.lag) else (0, 0)
    job += sums, address(values), address(indices), count
    place = jobs.add(job, (*own, *[0] * (NUMBERS - 1 - len(own)), clock.lr_decay))
    if update.clock:
        jobs.queue(TICKS[rule], place, 1, TICK)
    run, width = kernel_for(rule, dtype, lanes, dim, isinstance(grad, Span))
    jobs.queue(run, place, run.tiles(count, width), LISTED)
    if update.sweeps:
        run, width = kernel_for(rule, dtype, lanes, dim, False)
        jobs.queue(run, place, run.tiles(rows, width), IDLE)
