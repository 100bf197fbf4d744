"""The step that all the optimizers share."""

import hashlib
import warnings
from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._backends import default
from .._backends.rules import Idle, Update
from .._core.bags import HALF_DTYPES, TABLE_DTYPES, new, sum_dtype
from .._core.parts import Gradient, Rows
from .._core.ranks import is_spread
from .._grad.deferred import DeferredGradient, real, unmultiplied
from .._grad.rows import checked_gradient
from .._weight.writable import check_writable
from ._plan import Group, GroupPlan, Slot, facts_of
from ._state import EXACT_STEPS, StatefulOptimizer, step_tensor

_NO_STATE: dict[Any, Any] = {}


class Dense(NamedTuple):
    """A group's dense parameters, laid out as torch's functional optimizers take them."""

    parameters: list[Tensor]
    grads: list[Tensor]
    states: dict[str | None, list[Tensor]]  # by name, and then by parameter
    steps: list[int]  # taken so far

    def lists(self, group: Group, *names: str) -> Any:
        """The parameters, their gradients, the named states, and copies of the step counts."""
        is_fused = group.get("fused")
        steps = [
            torch.full((), step, dtype=torch.float32, device=p.device if is_fused else "cpu")
            for p, step in zip(self.parameters, self.steps, strict=True)
        ]
        return [self.parameters, self.grads, *(self.states.get(x, []) for x in names), steps]

    def complexity(self) -> Group:
        return {"has_complex": any(parameter.is_complex() for parameter in self.parameters)}


class _Job(NamedTuple):
    """One parameter that has a gradient, with all that its step needs."""

    plan: GroupPlan
    slot: Slot
    grad: Any
    state: dict[
        str | None, Any
    ]  # its own if the slot has facts, or else one that is yet to be kept
    step: int  # taken so far
    version: int


class RowOptimizer(StatefulOptimizer):
    """The base of our optimizers. A subclass gives its rule's numbers, and calls torch's step."""

    def _has_torch_rule(self, parameter: Tensor) -> bool:
        return True

    def _torch_step(self, group: Group, dense: Dense) -> None:
        raise NotImplementedError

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
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(False):  # lighter than no_grad, which a small step would notice
            jobs = self._jobs()
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._check_replayable(jobs)
            updates, for_torch, journals = self._sort_out(jobs, trusting=True)
            try:
                if updates and not default(updates[0].parameter).update_at_once(updates):
                    updates, for_torch, journals = self._sort_out(jobs, trusting=False)
                    for update in updates:
                        default(update.parameter).update(update)
                for journal in journals:
                    journal.close()
                for plan, dense in for_torch.items():
                    self._torch_step(plan.group, dense)
                self._record(jobs)
            except BaseException:
                self._record([x for x in jobs if _torch.version(x.slot.parameter) != x.version])
                raise
        return loss

    def _jobs(self) -> list[_Job]:
        """Check whatever has changed since the last step, and allocate states that are missing."""
        groups, jobs = self.param_groups, []
        is_current = len(groups) == len(self._plan)
        for plan, group in zip(self._plan, groups, strict=False):
            own = group["params"]
            is_current &= plan.group is group and len(own) == len(plan.parameters)
            is_current &= all(map(is_, own, plan.parameters))
        if not is_current:
            self._make_plan()
        for plan in self._plan:
            settings = plan.group.values()
            if not (len(settings) == len(plan.settings) and all(map(is_, settings, plan.settings))):
                self._check_group(plan)
            for slot in plan.slots:
                if (grad := (parameter := slot.parameter).grad) is None:
                    continue
                if not (slot.facts and slot.is_plain and parameter.untyped_storage().resizable()):
                    check_writable(parameter)
                if confirm := slot.record.confirm():
                    confirm()
                state = self.state.get(parameter, _NO_STATE)
                try:
                    facts = list(map(facts_of, (parameter, *map(state.get, plan.kept))))
                except AttributeError:
                    facts = []
                if facts != slot.facts or state is _NO_STATE:
                    state = self._checked_state(plan, slot)
                version = -1 if slot.is_inference else _torch.count_of_changes(parameter)
                jobs.append(
                    new(_Job, (plan, slot, grad, state, int(state.get("step", 0)), version))
                )
        return jobs

    def _sort_out(
        self, jobs: list[_Job], trusting: bool
    ) -> tuple[list[Update], dict[GroupPlan, Dense], list[Any]]:
        """Our rules' updates, the parameters for torch's, and the journals that have been opened.

        When ``trusting``, row-sparse and deferred gradients are passed on for the kernel to check.
        """
        for_torch: dict[GroupPlan, Dense] = {}
        updates, journals, last, rule = [], [], None, None
        for plan, slot, grad, state, step, _ in jobs:
            parameter, group, record = slot.parameter, plan.group, slot.record
            if (kind := (plan, step, slot.axes)) != last or not slot.facts:  # else the rule stands
                last, rule = slot.facts and kind, self._rule(group, parameter, step + 1)
            if rule is None:
                continue
            if type(grad) is DeferredGradient and trusting and plan.defers:
                grad = grad._pending.value
            if type(grad) is not Gradient or grad.shape != parameter.shape:
                grad = _read(parameter, plan, trusting)
            is_whole = isinstance(grad, Tensor)
            is_dense = is_whole or (type(grad) is Gradient and not grad.sparse)
            if record.is_sparse_due:
                record.is_sparse_due = False
                if is_dense and not self._has_warned:
                    self._warn_of_density(parameter)
            idle = rule.idle() if is_dense else Idle.STAYS
            sweeps, marks = idle is not Idle.STAYS and not is_whole, None
            if journal := record.journal():
                if is_whole or sweeps:
                    journal.expose()
                elif (marks := journal.open()) is not None:
                    journals.append(journal)
            if is_whole and self._is_for_torch(plan, parameter, grad):
                dense = for_torch.get(plan) or for_torch.setdefault(plan, Dense([], [], {}, []))
                dense.parameters.append(parameter)
                dense.grads.append(grad.to(parameter.dtype))
                dense.steps.append(step)
                for name in plan.kept:
                    dense.states.setdefault(name, []).append(state[name])
                continue
            states = tuple(map(state.get, plan.names))
            seed = _seed(plan.seed, slot.number, step) if parameter.dtype in HALF_DTYPES else 0
            if is_whole and not (grad.dtype is parameter.dtype is torch.float32):
                grad = grad.to(sum_dtype(parameter.dtype))
            if is_whole and type(parameter) not in _torch.PLAIN_TYPES and is_spread(parameter):
                parameter, states, grad = _own_pieces(parameter, states, grad)
            flushes = plan.defers and idle is Idle.DECAYS
            updates.append(
                new(Update, (parameter, grad, rule, states, seed, sweeps, flushes, marks))
            )
        return updates, for_torch, journals

    def _warn_of_density(self, table: Tensor) -> None:
        self._has_warned = True
        warnings.warn(
            f"the table of shape {list(table.shape)} has sparse=True, but another use of its "
            "weight, such as a full softmax or an L2 term, has made its gradient dense. The step "
            "is right, but it moves every row, and its cost follows the size of the table",
            stacklevel=5,
        )

    def _is_for_torch(self, plan: GroupPlan, parameter: Tensor, grad: Tensor) -> bool:
        """Whether torch's rule takes a dense gradient. Raises if ours cannot either."""
        if self._has_torch_rule(parameter) and parameter.dtype not in HALF_DTYPES:
            if plan.group.get("fused") and parameter.is_complex():
                raise ValueError("fused=True cannot update complex parameters")
            return not (plan.defers and _suits_our_kernel(parameter, grad))
        if parameter.dtype not in TABLE_DTYPES:
            raise TypeError(f"{type(self).__name__} cannot update {parameter.dtype}")
        return False

    def _check_replayable(self, jobs: list[_Job]) -> None:
        """Raise unless every later step is this one again, as a CUDA graph would have it."""
        for plan, slot, grad, state, step, _ in jobs:
            parameter, group = slot.parameter, plan.group
            kept = self.state.get(parameter, {})
            if (
                any(state[x] is not kept.get(x) for x in plan.kept)  # a replay would zero it again
                or grad.is_sparse
                or parameter.dtype in HALF_DTYPES  # its rounding is seeded by the count
                or self._rule(group, parameter, step + 1) != self._rule(group, parameter, step + 2)
            ):
                raise RuntimeError(
                    f"{type(self).__name__}.step() cannot be captured in a CUDA graph, which "
                    "would repeat this step's count and rows for ever; call it outside"
                )

    def _record(self, jobs: list[_Job]) -> None:
        """Keep the new states, and count the step. It is safe to repeat."""
        for plan, slot, _, state, step, _ in jobs:
            if slot.facts is None:
                (kept := self.state[slot.parameter]).update(state)
                state = kept
            if slot.counts:
                if type(count := state.get("step")) is Tensor and step + 1 < EXACT_STEPS:
                    count.fill_(step + 1)
                else:
                    state["step"] = step_tensor(step + 1)
            if slot.facts is None:
                slot.facts = list(map(facts_of, (slot.parameter, *map(state.get, plan.kept))))


_watched_step = _torch.untraced(torch.optim.Optimizer.profile_hook_step(RowOptimizer._step))


def _read(parameter: Tensor, plan: GroupPlan, trusting: bool) -> Any:
    """A parameter's gradient as an `Update` has it. A deferred one is summed, which checks it."""
    pending = unmultiplied(parameter.grad) if plan.defers else None
    is_deferred = pending and pending.value.shape == parameter.shape and pending.rows()
    if pending and is_deferred and (gradient := pending.gradient()):
        return gradient
    grad: Any = real(parameter.grad)
    if trusting and grad.is_sparse and grad.sparse_dim() == 1 and grad.shape == parameter.shape:
        return new(Rows, _torch.coo_parts(grad))
    return checked_gradient(parameter)


def _suits_our_kernel(parameter: Tensor, grad: Tensor) -> bool:
    is_plain = type(parameter) in _torch.PLAIN_TYPES and type(grad) is Tensor and parameter.is_cpu
    if not (is_plain and parameter.dtype in TABLE_DTYPES and parameter.layout is torch.strided):
        return False
    return parameter.numel() > 0 and parameter.is_contiguous() and grad.is_contiguous()


def _own_pieces(parameter: Any, states: tuple[Any, ...], grad: Any) -> tuple[Any, Any, Any]:
    """This rank's pieces of DTensors."""
    grad = grad.redistribute(placements=parameter.placements)
    return (
        parameter.to_local(),
        tuple(x if x is None else x.to_local() for x in states),
        grad.to_local(),
    )


def _seed(*numbers: int) -> int:
    """63 well-mixed bits. Not `hash`, which may change between Pythons and so between restarts."""
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
