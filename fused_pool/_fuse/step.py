"""One step of an optimizer's fused tables, in this package's kernels.

An optimizer from `fused_pool.optim` steps its tables itself, unless their idle rows can stay
behind. All of this runs with subclasses turned off, or reading each attribute of a guarded weight
would cost a Python call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from .._backends import default, faults
from .._backends.rules import Idle, Rule, Update
from .._core.parts import Gradient
from .._grad.deferred import real, unmultiplied
from .._weight import gain
from .._weight.guard import GuardedWeight
from .._weight.journal import expose
from ..optim import _device
from ..optim._base import RowOptimizer
from ..optim._plan import Group, facts_of
from ..optim._state import EXACT_STEPS
from . import idle, rules
from .idle import LazyStep
from .table import Table


class Job(NamedTuple):
    """One table's step."""

    table: Table
    update: Update
    state: rules.State  # the optimizer's state for the table, or a new one for it to keep
    step: int  # this step's number, counted from 1
    version: int
    lazy: LazyStep | None = None  # if the update leaves idle rows behind


def prepare(optimizer: Optimizer, group: Group, table: Table) -> Job | None:
    """Plan a table's step. If the optimizer must take it, lower the guard and return None."""
    weight, own, guard = table.weight, table.record, table.guard
    # A weight that was not yet guarded as a table could not have deferred, so this is no loss.
    if not (could_defer := not guard or (type(weight) is GuardedWeight and guard.is_table)):
        own.cause = None
    if (grad := weight.grad) is None:
        return None
    table.note_gradient(grad)
    is_ours = isinstance(optimizer, RowOptimizer)
    is_taken = table.is_table() and not faults.is_capturing(weight.device)
    if not (is_taken and (job := _planned(optimizer, group, table))):
        if guard:
            guard.lower()
        if not is_ours:
            weight.grad, own.cause = real(grad), None
        return None
    if could_defer and not _has_overflowed(optimizer):
        own.steps += 1
        if own.cause or type(job.update.grad) is not Gradient:
            gain.note_loss(own, weight, table.name)
    own.cause = None
    return job


def _has_overflowed(optimizer: Optimizer) -> bool:
    """Whether `GradScaler` found an overflow. It leaves the skip to a ``fused=True`` optimizer."""
    return bool(getattr(optimizer, "found_inf", False))


def _planned(optimizer: Optimizer, group: Group, table: Table) -> Job | None:
    """Plan a table's step, or return None if our kernels would not do what its optimizer does."""
    weight, state = table.weight, optimizer.state.get(table.weight, {})
    grad: Any = weight.grad
    is_sparse = grad.layout is torch.sparse_coo
    if is_ours := isinstance(optimizer, RowOptimizer):
        if not (table.guard and unmultiplied(grad)) or table.why_never_lazy(optimizer, group):
            return None
        optimizer._check(group)
    elif not rules.takes(optimizer, group, is_sparse):
        return None
    if facts_of(grad) != facts_of(weight):
        return None
    if not (unmultiplied(grad) or (type(real(grad)) is Tensor and not is_sparse)):
        return None
    rule = rules.rule_for(optimizer, group, weight, step := _count(table, state) + 1)
    if not is_ours and not any(x is not None for x in state.values()):
        state = rules.first_state(optimizer, group, rule, weight)
    if (states := rules.states_for(rule, state, weight)) is None:
        table.is_due = is_ours  # which is about to make them
        return None
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        with _torch.with_subclasses():
            grad.div_(float(scale))
    own, rule = _gradient(weight, rule)
    how = Idle.STAYS if is_sparse else rule.idle()
    sweeps = type(own) is Gradient and how is not Idle.STAYS
    update = Update(weight, own, rule, states, sweeps=sweeps, flushes=how is Idle.DECAYS)
    lazy = _lazily(optimizer, table, update) if sweeps else None
    if is_ours and (lazy is None or step == EXACT_STEPS):  # where its count changes dtype
        return None
    expose(weight)  # these steps mark no rows
    if lazy:
        update = lazy.update
    elif table.guard:
        table.guard.open()
    # torch's fused steps leave the version alone, so a graph that saved the weight stays usable.
    rows = (
        update.parameter.data if group.get("fused") and not is_ours else update.parameter.detach()
    )
    return Job(table, update._replace(parameter=rows), state, step, _torch.version(rows), lazy)


def _lazily(optimizer: Optimizer, table: Table, sweep: Update) -> LazyStep | None:
    """A lazy step to replace this sweep, or None. The table notes the outcome, for its report."""
    if table.guard is None or table.has_decay or idle.why_never(sweep.rule, table.weight):
        return None
    found = idle.lazy_step(table.guard.behind, sweep, isinstance(optimizer, RowOptimizer))
    lazy = found if isinstance(found, LazyStep) else None
    table.note_way(None if isinstance(found, LazyStep) else found)
    return lazy


def _gradient(weight: Tensor, rule: Rule) -> tuple[Any, Rule]:
    found = (pending := unmultiplied(weight.grad)) and pending.for_step(weight, rule, False)
    return found or (real(weight.grad), rule)


def _count(table: Table, state: rules.State) -> int:
    """The number of steps taken so far. A count on a GPU is read only if others have written it."""
    step, (tensor, version, count) = state.get("step", 0), table.counted
    return count if step is tensor and _torch.version(step) == version else int(step)


def _set_count(table: Table, state: rules.State, count: int) -> None:
    if not isinstance(step := state["step"], Tensor):
        state["step"] = count
    elif not step.fill_(count).is_cpu:
        table.counted = step, _torch.version(step), count


def run(optimizer: Optimizer, jobs: list[Job]) -> None:
    """Step the tables. Whatever happens, each one's rows, state and count stay together."""
    is_skipped = _has_overflowed(optimizer)
    try:
        if not (is_skipped or _device.update_at_once([job.update for job in jobs])):
            for job in jobs:  # so that bad input raises before any table has changed
                if pending := unmultiplied(job.table.weight.grad):
                    pending.listed()
            for job in jobs:
                _update_alone(job)
        _record(optimizer, jobs, is_skipped)
    except BaseException:
        _record(optimizer, jobs, is_skipped)
        raise


def _update_alone(job: Job) -> None:
    """Step a table in whatever way its back end can. Only the kernels leave rows behind."""
    update = job.update
    if job.lazy:
        job.lazy.behind.end()
        update = update._replace(sweeps=True, lag=None)
    default(update.parameter).update(update)


def _record(optimizer: Optimizer, jobs: list[Job], is_skipped: bool) -> None:
    """Count the steps that were taken, and keep the new states. It is safe to repeat."""
    for table, update, state, step, version, lazy in jobs:
        has_stepped = _torch.version(update.parameter) != version
        if has_stepped and lazy:
            lazy.commit()
        if has_stepped and "step" in state:
            _set_count(table, state, step)
        if state and (has_stepped or (is_skipped and "step" in state)):
            optimizer.state[table.weight].update(state)
