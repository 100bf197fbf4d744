"""The step that all the optimizers share."""

import hashlib
import warnings
from collections.abc import Callable
from itertools import groupby
from operator import attrgetter, is_
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._backends import default, faults
from .._backends.rules import Idle, RowwiseAdagrad, Rule, Update
from .._core.bags import HALF_DTYPES, TABLE_DTYPES, new, sum_dtype
from .._core.parts import Gradient, Rows
from .._core.ranks import is_dtensor
from .._grad.deferred import DeferredGradient, real, unmultiplied
from .._grad.rows import checked_gradient
from .._weight import gain
from .._weight.published import unseen
from .._weight.shard_tensor import ShardTensor, local
from .._weight.writable import READ_ONLY, is_read_only
from . import _device
from ._plan import Group, GroupPlan, Slot, facts_of
from ._state import EXACT_STEPS, LISTED_TWICE, StatefulOptimizer, step_tensor


class Job(NamedTuple):
    """One parameter that has a gradient, with all that its step needs."""

    plan: GroupPlan
    slot: Slot
    grad: Any
    state: dict[Any, Any]  # the stored state if the slot has facts; else `_record` stores it
    step: int  # taken so far; if the device counts them, 1 stands for any number
    version: int


class RowOptimizer(StatefulOptimizer):
    """The base of our optimizers. A subclass gives its rule's numbers, and names torch's step."""

    # torch's functional optimizer, if any, and the names of the states and settings that it takes.
    _torch_function: ClassVar[Any] = None
    _torch_states: ClassVar[tuple[str, ...]] = ()
    _torch_options: ClassVar[tuple[str, ...]] = ()
    _has_queued = False  # whether a GPU has had any of its parameters
    _replayed_rates: tuple[Tensor | None, ...] = ()  # which graphs read, whatever replaces them
    _heeds_flags = True  # so `deferred_checks` need not wait before its step

    def _torch_settings(self, group: Group) -> Group:
        """The settings for torch's step as plain numbers, since it rejects some tensors midway."""
        names = "lr", "weight_decay", "maximize", "foreach", *self._torch_options
        return {x: float(group[x]) if isinstance(group[x], Tensor) else group[x] for x in names}

    def _torch_step(self, group: Group, jobs: list[Job]) -> None:
        parameters = [x.slot.parameter for x in jobs]
        states = [[x.state[n] for x in jobs if n in x.plan.names] for n in self._torch_states]
        devices = [p.device if group.get("fused") else "cpu" for p in parameters]
        # Copies, since torch counts a step before it takes it.
        steps = [
            torch.full((), x.step, dtype=torch.float32, device=device)
            for x, device in zip(jobs, devices, strict=True)
        ]
        lists = parameters, [x.grad for x in jobs], *states, steps
        has_complex = any(map(Tensor.is_complex, parameters))
        self._torch_function(*lists, has_complex=has_complex, **self._torch_settings(group))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's result.

        A bad setting or a malformed gradient raises before any parameter has changed.
        """
        # A subclass's own step is wrapped by torch, which has then run the hooks.
        if _torch.is_watched(self) and type(self).step is RowOptimizer.step:
            return _watched_step(self) if closure is None else _watched_step(self, closure)
        return self._step(closure)

    # torch's wrapper for hooks and the profiler takes longer than a small step, so it is
    # applied above, and only when one of them is there.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or torch.compiler.is_compiling() or _torch.is_profiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, grad_mode, jobs = None, torch.is_grad_enabled(), []
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            _torch.set_grad_mode(False)
            jobs = self._jobs()
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._check_replayable(jobs)
            updates, for_torch, journals = self._sort_out(jobs, trusting=True)
            if faults.is_in_use or self._has_queued:
                _device.guard(updates, bool(for_torch))
                is_done = _device.update_at_once(updates)
            else:
                is_done = not updates or default(updates[0].parameter).update_at_once(updates)
            if not is_done:
                updates, for_torch, journals = self._sort_out(jobs, trusting=False)
                for update in updates:
                    default(update.parameter).update(update)
            for journal in journals:
                journal.close()
            for plan, own in groupby(for_torch, attrgetter("plan")):
                self._torch_step(plan.group, list(own))
            self._record(jobs)
        except BaseException:
            self._record([x for x in jobs if _torch.version(x.slot.parameter) != x.version])
            raise
        finally:
            _torch.set_grad_mode(grad_mode)
        return loss

    def _jobs(self) -> list[Job]:
        """Check whatever has changed since the last step, and allocate states that are missing."""
        groups, jobs = self.param_groups, []
        is_current = len(groups) == len(self._plan)
        for plan, group in zip(self._plan, groups, strict=False):
            own = group["params"]
            is_current &= plan.group is group and len(own) == len(plan.parameters)
            is_current &= all(map(is_, own, plan.parameters))
        if not is_current:
            self._make_plan()
        if self._has_repeats:
            raise ValueError(LISTED_TWICE)
        for plan in self._plan:
            settings = (group := plan.group).values()
            if not (len(settings) == len(plan.settings) and all(map(is_, settings, plan.settings))):
                # Reading a rate on the device would wait. It was checked on its way there.
                self._check(group | {"lr": 1} if group["lr"] is plan.rate else group)
                plan.adopt(tuple(x and x.name for x in self._states(group)), self.defaults)
            for slot in plan.slots:
                if (grad := (parameter := slot.parameter).grad) is None:
                    continue
                if index := slot.record.index():
                    index.current()  # which follows ids that were written from outside
                    grad = parameter.grad
                if is_read_only(parameter):
                    raise ValueError(READ_ONLY)
                state: Any = self.state.get(parameter)
                try:
                    facts = [*map(facts_of, (parameter, *state.values())), *state]
                except AttributeError:  # it has no state, or one with other things than tensors
                    facts = []
                if facts != slot.facts:
                    slot.is_queued = _device.is_queued(parameter)
                    slot.is_capturable = slot.is_queued and plan.is_capturable
                    self._has_queued |= slot.is_queued
                    own, state = state, self._checked_state(group, parameter, slot.is_capturable)
                    slot.facts = facts if facts and state is own else None
                if slot.is_capturable and group["lr"] is not plan.rate:
                    _device.keep_rate(plan, parameter.device)
                step = 1 if slot.is_capturable else int(state.get("step", 0))
                jobs.append(new(Job, (plan, slot, grad, state, step, _torch.version(parameter))))
        return jobs

    def _sort_out(
        self, jobs: list[Job], trusting: bool
    ) -> tuple[list[Update], list[Job], list[Any]]:
        """Split the jobs into updates for our kernels and jobs for torch, and open the journals.

        When ``trusting``, row-sparse and deferred gradients are passed on for the kernel to check.
        """
        updates, for_torch, journals, last, rule = [], [], [], None, None
        rates: dict[Any, Tensor] = {}
        for job in jobs:
            plan, slot, grad, state, step, _ = job
            parameter, record = slot.parameter, slot.record
            if (
                kind := (plan, step, parameter.dim(), slot.is_capturable)
            ) != last or not slot.facts:
                group = plan.group | {"lr": 1} if slot.is_capturable else plan.group
                last, rule = slot.facts and kind, self._rule(group, parameter, step + 1)
            if rule is None:
                continue
            claim, own = record.is_looked_up and record.claim(), rule
            defers = plan.defers or bool(claim and claim.is_fused)
            if type(grad) is DeferredGradient and trusting and defers and not grad._pending.decay:
                grad = grad._pending.value
            if type(grad) is not Gradient or grad.shape != parameter.shape:
                grad, own = _read(slot, rule, defers, trusting)
            is_whole = isinstance(grad, Tensor)
            is_dense = is_whole or (type(grad) is Gradient and not grad.sparse)
            if defers and trusting and record.is_looked_up:
                record.steps += 1
                if (is_whole or record.cause) and gain.is_large(parameter):
                    gain.note_loss(record, parameter, record.name or self._name(job))
            if record.is_sparse_due and is_dense and not (self._has_warned or record.has_warned):
                self._warn_of_density(parameter)
            record.is_sparse_due, idle = False, own.idle() if is_dense else Idle.STAYS
            sweeps, marks = idle is not Idle.STAYS and not is_whole, None
            if journal := record.journal():
                if is_whole or sweeps or record.is_replayed:
                    journal.expose()
                elif (marks := journal.open()) is not None:
                    journals.append(journal)
                    parameter = unseen(parameter)
            if is_whole and self._is_for_torch(job, rule, grad, defers):
                for_torch.append(job._replace(grad=grad.to(parameter.dtype)))
                continue
            states = tuple(map(state.get, plan.names))
            seed = _seed(plan.seed, slot.number, step) if parameter.dtype in HALF_DTYPES else 0
            if is_whole and not (grad.dtype is parameter.dtype is torch.float32):
                grad = grad.to(sum_dtype(parameter.dtype))
            if is_whole and type(parameter) not in _torch.PLAIN_TYPES and is_dtensor(parameter):
                parameter, grad, states = _own_pieces(parameter, grad, states)
            if type(slot.parameter) is ShardTensor:
                parameter, states = local(parameter), tuple(map(local, states))
            clock = None
            if slot.is_queued:
                clock = _device.clock_of(plan, slot, state, self.state, rates)
            how = seed, sweeps, defers and idle is Idle.DECAYS, marks, clock, None
            updates.append(new(Update, (parameter, grad, own, states, *how)))
        return updates, for_torch, journals

    def _name(self, job: Job) -> str:
        group, parameter = job.plan.group, job.slot.parameter
        if "param_names" in group:
            return group["param_names"][job.plan.slots.index(job.slot)]
        return f"The table of shape {list(parameter.shape)} (parameter {job.slot.number})"

    def _warn_of_density(self, table: Tensor) -> None:
        self._has_warned = True
        warnings.warn(
            f"the table of shape {list(table.shape)} has sparse=True, but another use of its "
            "weight, such as a full softmax or an L2 term, has made its gradient dense. The step "
            "is right, but it moves every row, and its cost follows the size of the table",
            stacklevel=5,
        )

    def _is_for_torch(self, job: Job, rule: Rule, grad: Tensor, defers: bool) -> bool:
        """Whether torch's step is to apply this dense gradient. Raises if neither step can."""
        plan, parameter = job.plan, job.slot.parameter
        is_torchs = self._torch_function and not isinstance(rule, RowwiseAdagrad)
        if is_torchs and parameter.dtype not in HALF_DTYPES:
            if plan.group.get("fused") and parameter.is_complex():
                raise ValueError("fused=True cannot update complex parameters")
            return not (defers and (job.slot.is_queued or _suits_our_kernel(parameter, grad)))
        if parameter.dtype not in TABLE_DTYPES:
            raise TypeError(f"{type(self).__name__} cannot update {parameter.dtype}")
        return False

    def _check_replayable(self, jobs: list[Job]) -> None:
        """Raise unless replaying a CUDA graph of this step would be right for every later step."""
        if not all(map(self._is_replayable, jobs)):
            raise RuntimeError(
                f"{type(self).__name__}.step() cannot be captured in a CUDA graph, which would "
                f"repeat this very step for ever. {_device.HOW_TO_CAPTURE}"
            )
        for job in jobs:
            job.slot.record.is_replayed = True
        self._replayed_rates += tuple({job.plan.rate for job in jobs})

    def _is_replayable(self, job: Job) -> bool:
        plan, slot, grad, state, step, _ = job
        parameter, kept = slot.parameter, self.state.get(slot.parameter, {})
        if any(x is not kept.get(name) for name, x in state.items()):  # a replay would reset it
            return False
        if (pending := unmultiplied(grad)) and not pending.is_replayed:
            return False
        if plan.is_capturable or not faults.is_capturing(parameter.device):
            return slot.is_capturable
        is_seeded = parameter.dtype in HALF_DTYPES  # its rounding depends on the count
        now, then = (self._rule(plan.group, parameter, step + i) for i in (1, 2))
        return now == then and not is_seeded and (slot.is_queued or not grad.is_sparse)

    def _record(self, jobs: list[Job]) -> None:
        """Keep the new states, and count the step. It is safe to repeat."""
        for _, slot, _, state, step, _ in jobs:
            if "step" in state and not slot.is_capturable:
                state["step"].fill_(step + 1)
            if slot.skips:
                slot.skips.steps += 1
            if step + 1 == EXACT_STEPS:
                state["step"] = step_tensor(step + 1)
            if not slot.facts:
                self.state[slot.parameter].update(state)
            if index := slot.record.index():
                index.note_step()


_watched_step = _torch.untraced(torch.optim.Optimizer.profile_hook_step(RowOptimizer._step))


def _read(slot: Slot, rule: Rule, defers: bool, trusting: bool) -> tuple[Any, Rule]:
    """A parameter's gradient and rule, in the form that an `Update` takes."""
    parameter = slot.parameter
    pending = unmultiplied(parameter.grad) if defers else None
    # The number of an L2 term is read by the host, which a graph's replay would not do.
    is_whole = pending is None or (pending.decay and slot.is_capturable)
    if pending and not is_whole and (found := pending.for_step(parameter, rule, not trusting)):
        return found
    grad: Any = local(real(parameter.grad))
    if trusting and grad.is_sparse and grad.sparse_dim() == 1 and grad.shape == parameter.shape:
        return new(Rows, _torch.coo_parts(grad)), rule
    return checked_gradient(parameter), rule


def _suits_our_kernel(parameter: Tensor, grad: Tensor) -> bool:
    is_plain = (
        type(local(parameter)) in _torch.PLAIN_TYPES and type(grad) is Tensor and parameter.is_cpu
    )
    if not (is_plain and parameter.dtype in TABLE_DTYPES and parameter.layout is torch.strided):
        return False
    return parameter.numel() > 0 and parameter.is_contiguous() and grad.is_contiguous()


def _own_pieces(parameter: Any, grad: Any, states: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    """This rank's local shards of a DTensor parameter, its gradient and its states."""
    grad = grad.redistribute(placements=parameter.placements).to_local()
    return parameter.to_local(), grad, tuple(x if x is None else x.to_local() for x in states)


def _seed(*numbers: int) -> int:
    """63 well-mixed bits. Not `hash`, which may change between Pythons and so between restarts."""
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
