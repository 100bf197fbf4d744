"""One step of the tables of one of torch's optimizers, in our kernels."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from .._backends import default, faults
from .._backends.rules import Idle, Rule, Update
from .._core.parts import Gradient
from .._grad.deferred import real, unmultiplied
from .._weight import gain
from .._weight.guard import GuardedWeight
from ..optim import _device
from ..optim._base import RowOptimizer
from ..optim._plan import Group, facts_of
from . import rules
from .table import Table


class Job(NamedTuple):
    """One table's step under one of torch's optimizers."""

    table: Table
    update: Update
    state: rules.State  # the optimizer's own, or a first one for it to keep
    step: int  # which this is, counted from 1
    version: int


def prepare(optimizer: Optimizer, group: Group, table: Table) -> Job | None:
    """A table's step, or None if the optimizer is to take it. It leaves the weight plain."""
    weight, own = table.weight, table.record
    could_defer = True
    if table.guard:
        # A table that has only just been taken, or found to be one, has lost nothing.
        if not (could_defer := type(weight) is GuardedWeight and table.guard.is_table):
            own.cause = None
        table.guard.lower()
    if (grad := weight.grad) is None:
        return None
    table.note_gradient(grad)
    if isinstance(optimizer, RowOptimizer):
        return None
    is_taken = table.is_table() and not faults.is_capturing(weight.device)
    if not (is_taken and (job := _planned(optimizer, group, table))):
        weight.grad, own.cause = real(grad), None
        return None
    if could_defer and not _has_overflowed(optimizer):
        own.steps += 1
        if own.cause or type(job.update.grad) is not Gradient:
            gain.note_loss(own, weight, table.name)
    own.cause = None
    return job


def _has_overflowed(optimizer: Optimizer) -> bool:
    """`GradScaler` leaves it to an optimizer that has ``fused=True`` to unscale, or to skip."""
    return bool(getattr(optimizer, "found_inf", False))


def _planned(optimizer: Optimizer, group: Group, table: Table) -> Job | None:
    """A table's step under torch's optimizer, unless our kernels would not do as that does."""
    weight, state = table.weight, optimizer.state.get(table.weight, {})
    grad: Any = weight.grad
    if not rules.takes(optimizer, group, is_sparse := grad.is_sparse):
        return None
    if facts_of(grad) != facts_of(weight):
        return None
    if not (unmultiplied(grad) or (type(real(grad)) is Tensor and not is_sparse)):
        return None
    rule = rules.rule_for(optimizer, group, state, step := _count(table, state) + 1)
    if not any(x is not None for x in state.values()):
        state = rules.first_state(optimizer, group, rule, weight)
    if (states := rules.states_for(rule, state, weight)) is None:
        return None
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        grad.div_(float(scale))
    own, rule = _gradient(weight, rule)
    idle = Idle.STAYS if is_sparse else rule.idle()
    sweeps = type(own) is Gradient and idle is not Idle.STAYS
    # torch's fused steps leave the version alone, so a graph that saved the weight stays usable.
    rows = weight.data if group.get("fused") else weight
    update = Update(rows, own, rule, states, sweeps=sweeps, flushes=idle is Idle.DECAYS)
    return Job(table, update, state, step, _torch.version(rows))


def _gradient(weight: Tensor, rule: Rule) -> tuple[Any, Rule]:
    found = (pending := unmultiplied(weight.grad)) and pending.for_step(weight, rule, False)
    return found or (real(weight.grad), rule)


def _count(table: Table, state: rules.State) -> int:
    """The steps that it has taken. One on a GPU is read only if someone else has written it."""
    step, (tensor, version, count) = state.get("step", 0), table.counted
    return count if step is tensor and _torch.version(step) == version else int(step)


def _set_count(table: Table, state: rules.State, count: int) -> None:
    if not isinstance(step := state["step"], Tensor):
        state["step"] = count
    elif not step.fill_(count).is_cpu:
        table.counted = step, _torch.version(step), count


def run(optimizer: Optimizer, jobs: list[Job]) -> None:
    """Step the tables. Whatever happens, each one's rows, state and count stay together."""
    updates = [job.update for job in jobs]
    is_skipped = _has_overflowed(optimizer)
    try:
        if not (is_skipped or _device.update_at_once(updates)):
            for job in jobs:  # so that bad input raises before any table has changed
                if pending := unmultiplied(job.table.weight.grad):
                    pending.listed()
            for update in updates:
                default(update.parameter).update(update)
        _record(optimizer, jobs, is_skipped)
    except BaseException:
        _record(optimizer, jobs, is_skipped)
        raise


def _record(optimizer: Optimizer, jobs: list[Job], is_skipped: bool) -> None:
    """Count the steps that were taken, and keep the new states. It is safe to repeat."""
    for table, update, state, step, version in jobs:
        has_stepped = _torch.version(update.parameter) != version
        if has_stepped and "step" in state:
            _set_count(table, state, step)
        if state and (has_stepped or (is_skipped and "step" in state)):
            optimizer.state[table.weight].update(state)
