"""The hooks that step an optimizer's tables, and keep them from its own step.

The first hook gives the step a closure, which is the one way to run after all the user's hooks and
after the backward pass of the user's own closure. That steps the tables and takes their gradients
away. The second hook, which runs before the user's, puts them back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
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
from ..optim._plan import Group
from . import rules
from .table import Table, candidates


class _Job(NamedTuple):
    """One table's step under one of torch's optimizers."""

    table: Table
    update: Update
    state: rules.State  # the optimizer's own, or a first one for it to keep
    step: int  # which this is, counted from 1
    version: int


class Stepper:
    """Steps one optimizer's tables. The optimizer keeps it alive, through its hooks."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model = model
        self.places: list[tuple[Table, int]] = []  # each table, and the number of its group
        self._held: list[Tensor] = []  # held, so that their id() stays theirs
        self._ids: list[list[int]] = []
        self._taken: list[tuple[Tensor, Any]] = []  # weights and their gradients
        self._states = 0  # the parameters that had any before this step
        self._review(optimizer)
        self._warn()
        self._lift()
        self._handles = (
            optimizer.register_step_pre_hook(self._before),
            _torch.first_post_hook(optimizer, self._after),
        )

    def review(self, optimizer: Optimizer) -> None:
        """Find the tables, and guard those that are ours to step."""
        self._review(optimizer)
        self._lift()

    def _review(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        if (ids := [list(map(id, group["params"])) for group in groups]) != self._ids:
            self._held, self._ids = [p for group in groups for p in group["params"]], ids
            self._find_tables()
        with _torch.without_subclasses():
            for table, number in self.places:
                table.review(optimizer, groups[number])

    def _find_tables(self) -> None:
        numbers = {key: number for number, own in enumerate(self._ids) for key in own}
        tables = {id(table.weight): table for table, _ in self.places}
        for name, weight, users in candidates(self.model):
            if id(weight) not in tables:
                tables[id(weight)] = Table(name, weight, users)
        self.places = [(table, numbers[key]) for key, table in tables.items() if key in numbers]
        for table, number in self.places:
            table.is_repeated = self._ids[number].count(id(table.weight)) > 1

    def _warn(self) -> bool:
        """Warn of each large table that is left to the optimizer, and say if any other is ours."""
        has_work = False
        for table, _ in self.places:
            if table.left is None:
                has_work = True
            elif table.left.remedy:
                table.warn_of_leaving()
        return has_work

    def _lift(self) -> None:
        for table, _ in self.places:
            if table.guard:
                table.guard.lift()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for table, _ in self.places:
            table.release()
        self.places, self._held, self._ids = [], [], []

    @_torch.untraced
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._review(optimizer)
        self._taken, self._states = [], len(optimizer.state)
        if not self._warn():
            return None
        if len(args) > 1:
            return (args[0], partial(self._closure, optimizer, args[1]), *args[2:]), kwargs
        return args, kwargs | {"closure": partial(self._closure, optimizer, kwargs.get("closure"))}

    def _closure(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss = None if closure is None else closure()
        self._step(optimizer)
        return loss

    @_torch.untraced
    def _step(self, optimizer: Optimizer) -> None:
        groups, grad_mode = optimizer.param_groups, torch.is_grad_enabled()
        try:
            _torch.set_grad_mode(False)
            jobs = [_job(optimizer, groups[i], table) for table, i in self.places if not table.left]
            if any(jobs):
                self._update(optimizer, [job for job in jobs if job])
        except BaseException:
            self._lift()
            raise
        finally:
            _torch.set_grad_mode(grad_mode)

    def _update(self, optimizer: Optimizer, jobs: list[_Job]) -> None:
        updates = [job.update for job in jobs]
        is_skipped = _has_overflowed(optimizer)
        try:
            if not (is_skipped or _device.update_at_once(updates)):
                for job in jobs:  # so that bad input raises before any table has changed
                    if pending := unmultiplied(job.table.weight.grad):
                        pending.listed()
                for update in updates:
                    default(update.parameter).update(update)
        finally:
            for table, update, state, step, version in jobs:
                weight = table.weight
                has_stepped = _torch.version(update.parameter) != version
                if has_stepped and "step" in state:
                    _set_count(table, state, step)
                if state and (has_stepped or (is_skipped and "step" in state)):
                    optimizer.state[weight].update(state)
                if has_stepped or is_skipped:
                    self._taken.append((weight, weight.grad))
                    weight.grad = None

    @_torch.untraced
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        taken, self._taken = self._taken, []
        for weight, grad in taken:
            weight.grad = grad
        if taken and len(states := optimizer.state) > self._states:
            # torch would have made the new states in the order of their parameters.
            new = set(map(id, list(states)[self._states :]))
            states.update([(p, states.pop(p)) for p in self._held if id(p) in new and p in states])
        for table, _ in self.places:
            if table.guard:
                table.guard.open()  # the optimizer has had it, unseen
                table.guard.lift()


def _job(optimizer: Optimizer, group: Group, table: Table) -> _Job | None:
    """A table's step, or None if the optimizer is to take it. It leaves the weight plain."""
    weight, own = table.weight, table.record
    could_defer = not table.guard or type(weight) is GuardedWeight  # a new guard is not up yet
    if table.guard:
        table.guard.lower()
    if (grad := weight.grad) is None:
        return None
    table.note_gradient(grad)
    if isinstance(optimizer, RowOptimizer):
        return None
    is_taken = table.is_table() and not faults.is_capturing(weight.device)
    if not (is_taken and (job := _prepared(optimizer, group, table))):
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


def _prepared(optimizer: Optimizer, group: Group, table: Table) -> _Job | None:
    """A table's step under torch's optimizer, unless our kernels would not do as that does."""
    weight, state = table.weight, optimizer.state.get(table.weight, {})
    grad: Any = weight.grad
    if not rules.takes(optimizer, group, is_sparse := grad.is_sparse):
        return None
    if (grad.shape, grad.dtype, grad.device) != (weight.shape, weight.dtype, weight.device):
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
    return _Job(table, update, state, step, _torch.version(rows))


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
