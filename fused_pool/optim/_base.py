"""The step, the state and the checkpoints that all the optimizers share."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from .. import _torch
from .._backends import default
from .._backends.rules import Rule, Update
from .._core.bags import HALF_DTYPES, TABLE_DTYPES, sum_dtype
from .._core.ranks import is_spread
from .._core.writable import check_writable
from .._extension import use_huge_pages, with_room
from .._grad import notes
from .._grad.deferred import real, unmultiplied
from .._grad.rows import Rows, checked_gradient

FORMAT_VERSION = 1  # of state dicts; each parameter group carries it

Group = dict[str, Any]


class Dense(NamedTuple):
    """A group's dense parameters, laid out as torch's functional optimizers take them."""

    parameters: list[Tensor]
    grads: list[Tensor]
    states: list[list[Tensor]]  # by name, and then by parameter
    steps: list[int]  # taken so far

    def has_complex(self) -> bool:
        return any(parameter.is_complex() for parameter in self.parameters)

    def step_tensors(self, group: Group) -> list[Tensor]:
        return [
            torch.full((), step, dtype=torch.float32, device=p.device if group["fused"] else "cpu")
            for p, step in zip(self.parameters, self.steps, strict=True)
        ]


# A parameter, its states, the steps that it has taken, its number among all, and its version.
_Job = tuple[Tensor, tuple[Tensor, ...], int, int, int]
Plan = list[tuple[Group, list[_Job]]]


@dataclass
class _Loaded:
    """Carries a tensor through torch's loading, which would cast it to the parameter's dtype."""

    tensor: Tensor


def check_number(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, int | float) and (
        not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1
    ):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= value < below:
        raise ValueError(f"{name} = {value}; expected at least 0 and less than {below}")


class RowOptimizer(torch.optim.Optimizer):
    """The base of our optimizers. A subclass names its state and picks a rule."""

    _numbers: ClassVar[tuple[str, ...]]  # the settings that must be finite and not negative
    _all_states: ClassVar[tuple[str, ...]]

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        defaults = {**defaults, "format_version": FORMAT_VERSION}
        self._check(defaults)
        self._early: dict[int, Any] = {}  # states that only stand in until a first step
        self._claimed: Any = None, []
        super().__init__(params, defaults)
        notes.optimizers.add(self)

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return self._all_states

    def _state_shape(self, parameter: Tensor) -> torch.Size:
        return parameter.shape

    def _rule(self, group: Group, parameter: Tensor, step: int) -> Rule:
        """The rule for a parameter's step, counted from 1."""
        raise NotImplementedError

    def _weight_decay(self, group: Group) -> float:
        """How much of the weights is added to the gradient."""
        return float(group.get("weight_decay", 0))

    def _moves_idle_rows(self, group: Group) -> bool:
        """Whether a zero gradient may change a row or its state."""
        return True

    def _may_flush(self, group: Group) -> bool:
        """Whether the state of an idle row decays, and denormal numbers make no difference."""
        return False

    def _has_torch_rule(self, parameter: Tensor) -> bool:
        return True

    def _torch_step(self, group: Group, dense: Dense) -> None:
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        for name in self._numbers:
            if not (type(value := group[name]) in (float, int) and 0 <= value < math.inf):
                check_number(name, value)
        if type(group["seed"]) is not int:
            raise TypeError(f"seed must be an integer, not {group['seed']!r}")
        if type(group.get("defer", False)) is not bool:
            raise TypeError(f"defer must be True or False, not {group['defer']!r}")
        if group.get(name := "capturable") or group.get(name := "differentiable"):
            raise ValueError(f"{name}=True is not supported")
        if group.get("fused") and group.get("foreach"):
            raise ValueError("fused and foreach cannot both be True")

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self._allocate_if_widened()
        self._claim()

    def _claim(self) -> None:
        """Tell backward which gradients to defer. Being out of date costs only speed."""
        groups = self.param_groups
        sizes = [len(group["params"]) if group.get("defer") else 0 for group in groups]
        if sizes != self._claimed[0]:
            parameters = (p for group in groups if group.get("defer") for p in group["params"])
            self._claimed = sizes, list(map(notes.claim, parameters))

    def _allocate_if_widened(self) -> None:
        """Lacking state, torch.distributed.checkpoint sets gradients of the parameters' dtype."""
        parameters = [p for group in self.param_groups for p in group["params"]]
        if any(map(_has_wider_gradient, parameters)) and not any(p.is_meta for p in parameters):
            self._early |= self._allocate(lambda parameter: parameter.requires_grad)

    def _allocate(self, is_wanted: Callable[[Tensor], bool]) -> dict[int, Any]:
        """Give parameters their state before their first step. Returns it, by their id()."""
        new = {}
        for group in self.param_groups:
            for p in group["params"]:
                if not nn.parameter.is_lazy(p) and is_wanted(p) and not self.state.get(p):
                    states = {n: self._state(group, p, n, None) for n in self._state_names(group)}
                    self.state[p] = new[id(p)] = {**states, "step": 0}
        return new

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's result.

        A bad setting or a malformed gradient raises before any parameter has changed.
        """
        # A subclass's own step is wrapped by torch, which has then run the hooks.
        if _torch.is_watched(self) and type(self).step is RowOptimizer.step:
            return _watched_step(self) if closure is None else _watched_step(self, closure)
        return _step(self, closure)

    # torch's wrapper for hooks and the profiler takes longer than a small step, so it is
    # applied above, and only when one of them is there.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or torch.compiler.is_compiling() or _torch.is_profiling():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _plan(self) -> Plan:
        """Check the settings and the states, and allocate those that are missing."""
        plan, number = [], -1
        self._claim()
        for group in self.param_groups:
            self._check(group)
            names, jobs = self._state_names(group), []
            for parameter in group["params"]:
                number += 1
                if parameter.grad is not None:
                    check_writable(parameter)
                    if confirm := notes.read(parameter).confirm():
                        confirm()
                    early = self._early.pop(id(parameter), None) if self._early else None
                    if early is not None and early is self.state.get(parameter):
                        del self.state[parameter]  # its shape or its settings may have changed
                    state = self.state.get(parameter, {})
                    states = tuple([self._state(group, parameter, n, state.get(n)) for n in names])
                    step, version = int(state.get("step", 0)), _torch.version(parameter)
                    jobs.append((parameter, states, step, number, version))
            plan.append((group, jobs))
        return plan

    def _update(
        self, group: Group, job: _Job, indices: Tensor | None, values: Any, is_dense: bool = False
    ) -> Update:
        parameter, states, step, number, _ = job
        rule = self._rule(group, parameter, step + 1)
        sign = -1.0 if group["maximize"] else 1.0
        seed = _seed(group["seed"], number, step) if parameter.dtype in HALF_DTYPES else 0
        decay = self._weight_decay(group)
        if indices is None and is_spread(parameter):
            parameter, states, values = _own_pieces(parameter, states, values)
        sweeps = is_dense and type(values) is tuple and self._moves_idle_rows(group)
        flushes = is_dense and group.get("defer", False) and self._may_flush(group)
        return Update(parameter, states, indices, values, rule, sign, decay, seed, sweeps, flushes)

    def _sort_out(
        self, plan: Plan, trusting: bool
    ) -> tuple[list[Update], list[tuple[Group, Dense]]]:
        """Divide the work between our rules and torch's, checking the gradients on the way.

        When ``trusting``, row-sparse and deferred gradients are passed on for the kernel to check.
        """
        updates, for_torch = [], []
        for group, jobs in plan:
            dense, defers = [], group.get("defer")
            for job in jobs:
                parameter, states, step, _, _ = job
                grad: Any = parameter.grad
                if trusting and defers and (pending := unmultiplied(grad)):
                    updates.append(
                        self._update(group, job, None, pending.value, not pending.sparse)
                    )
                    continue
                grad = real(grad)
                is_rows = grad.is_sparse and grad.sparse_dim() == 1
                if trusting and is_rows and grad.shape == parameter.shape:
                    updates.append(self._update(group, job, *_torch.coo_parts(grad)))
                elif isinstance(checked := checked_gradient(parameter), Rows):
                    updates.append(self._update(group, job, *checked))
                elif (
                    self._has_torch_rule(parameter)
                    and parameter.dtype not in HALF_DTYPES
                    and not (defers and _suits_our_kernel(parameter, checked))
                ):
                    if group["fused"] and parameter.is_complex():
                        raise ValueError("fused=True cannot update complex parameters")
                    dense.append((parameter, checked.to(parameter.dtype), states, step))
                elif parameter.dtype in TABLE_DTYPES:
                    values = checked.to(sum_dtype(parameter.dtype)).resolve_neg()
                    updates.append(self._update(group, job, None, values, True))
                else:
                    raise TypeError(f"{type(self).__name__} cannot update {parameter.dtype}")
            if dense:
                parameters, grads, own, steps = map(list, zip(*dense, strict=True))
                by_name = list(map(list, zip(*own, strict=True)))
                for_torch.append((group, Dense(parameters, grads, by_name, steps)))
        return updates, for_torch

    def _update_parameters(self) -> None:
        plan = self._plan()
        updates, for_torch = self._sort_out(plan, trusting=True)
        try:
            if updates and not default(updates[0].parameter).update_at_once(tuple(updates)):
                updates, for_torch = self._sort_out(plan, trusting=False)
                for update in updates:
                    default(update.parameter).update(update)
            for group, dense in for_torch:
                self._torch_step(group, dense)
            self._record(plan, everything=True)
        except BaseException:
            self._record(plan, everything=False)
            raise

    def _record(self, plan: Plan, everything: bool) -> None:
        """Keep the new states and count the step: of all, or of the parameters that have moved."""
        for group, jobs in plan:
            names = self._state_names(group)
            for parameter, states, step, _, version in jobs:
                if everything or _torch.version(parameter) != version:
                    self.state[parameter].update(zip(names, states, strict=True), step=step + 1)

    def _state(self, group: Group, parameter: Tensor, name: str, old: Tensor | None) -> Tensor:
        """``old`` if the kernels can use it as it is; else a copy of it, or a new state."""
        if old is None:
            value = float(group.get("initial_accumulator_value", 0))
            state = self._new_state(parameter)
            return state.fill_(complex(value, value) if state.is_complex() else value)
        self._check_state(parameter, name, old)
        if old.dtype is _state_dtype(parameter) and old.device == parameter.device:
            return old
        return self._new_state(parameter).copy_(old.detach())

    def _check_state(self, parameter: Tensor, name: str, state: Any) -> None:
        shape = self._state_shape(parameter)
        if not isinstance(state, Tensor) or state.shape != shape:
            raise ValueError(
                f"the state {name!r} of a parameter of shape {list(parameter.shape)} must be a "
                f"tensor of shape {list(shape)}, not {getattr(state, 'shape', state)}"
            )

    def _new_state(self, parameter: Tensor) -> Tensor:
        shape, dtype = self._state_shape(parameter), _state_dtype(parameter)
        like = parameter  # torch's fused steps need its strides, and FSDP its placement
        if shape != parameter.shape and is_spread(parameter):
            _check_whole_rows(parameter)
            like = parameter.detach().flatten(1)[:, 0].contiguous()
        state = with_room(
            lambda: (
                torch.empty_like(like, dtype=dtype)
                if shape == like.shape
                else like.new_empty(shape, dtype=dtype)
            )
        )
        use_huge_pages(state)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of our state, or of torch's optimizer of the same name.

        One that does not fit raises `ValueError`, and changes nothing.
        """
        load = partial(super().load_state_dict, state_dict)
        _torch.with_last_load_hook(self, lambda _, saved: self._prepare(saved), load)

    def _prepare(self, saved: dict[str, Any]) -> dict[str, Any]:
        both = saved["param_groups"], self.param_groups
        sizes = [[len(group["params"]) for group in groups] for groups in both]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved groups have {sizes[0]} parameters, but these {sizes[1]}")
        groups, states = [], dict(saved["state"])
        for old, current in zip(*both, strict=True):
            group = {**self.defaults, **{k: x for k, x in current.items() if k == "defer"}, **old}
            if group["format_version"] != FORMAT_VERSION:
                raise ValueError(
                    f"the state has format version {group['format_version']}, and this release "
                    f"reads version {FORMAT_VERSION}: upgrade fused_pool"
                )
            self._check(group)
            groups.append(group)
            for key, parameter in zip(old["params"], current["params"], strict=True):
                if states.get(key):
                    states[key] = self._copy_state(group, parameter, states[key])
        return {**saved, "param_groups": groups, "state": states}

    def _copy_state(self, group: Group, parameter: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        tensors = {name: x for name, x in saved.items() if name != "step" and x is not None}
        if not set(self._state_names(group)) <= set(tensors) <= set(self._all_states):
            raise ValueError(
                f"the saved state has {sorted(tensors)}, but {type(self).__name__} keeps "
                f"{sorted(self._state_names(group))}"
            )
        # torch's SGD counts no steps, but has state only once it has taken one.
        state: dict[str, Any] = {"step": int(saved.get("step", 1))}
        check_number("step", state["step"])
        for name, tensor in tensors.items():
            if notes.read(parameter).is_hashed and isinstance(tensor, Tensor) and tensor.dim():
                # A hashed table may have been loaded into a larger capacity; rows keep their place.
                growth = max(len(parameter) - len(tensor), 0), *tensor.shape[1:]
                tensor = torch.cat([tensor, tensor.new_zeros(growth)]) if growth[0] else tensor
            self._check_state(parameter, name, tensor)
            state[name] = _Loaded(self._new_state(parameter).copy_(tensor.detach().to_dense()))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for values in state["state"].values():
            values.update({name: x.tensor for name, x in values.items() if isinstance(x, _Loaded)})
        super().__setstate__({**state, "_early": {}, "_claimed": (None, [])})
        self._claim()
        notes.optimizers.add(self)


def _step(optimizer: RowOptimizer, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    with torch.set_grad_enabled(False):  # lighter than no_grad, which a small step would notice
        optimizer._update_parameters()
    return loss


_watched_step = _torch.untraced(torch.optim.Optimizer.profile_hook_step(_step))


def _suits_our_kernel(parameter: Tensor, grad: Tensor) -> bool:
    is_plain = type(parameter) in _torch.PLAIN_TYPES and type(grad) is Tensor and parameter.is_cpu
    if not (is_plain and parameter.dtype in TABLE_DTYPES and parameter.layout is torch.strided):
        return False
    return parameter.numel() > 0 and parameter.is_contiguous() and grad.is_contiguous()


def _has_wider_gradient(parameter: Tensor) -> bool:
    is_half = parameter.dtype in HALF_DTYPES and parameter.is_leaf and parameter.requires_grad
    return is_half and not nn.parameter.is_lazy(parameter) and parameter.grad_dtype is torch.float32


def _check_whole_rows(parameter: Any) -> None:
    if any(getattr(how, "dim", 0) for how in parameter.placements):
        raise ValueError("a state for each row needs whole rows; shard the parameter on axis 0")


def _own_pieces(parameter: Any, states: tuple[Any, ...], grad: Any) -> tuple[Any, Any, Any]:
    """This rank's pieces of DTensors."""
    grad = grad.redistribute(placements=parameter.placements)
    return parameter.to_local(), tuple(x.to_local() for x in states), grad.to_local()


def _state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in HALF_DTYPES else parameter.dtype


def _seed(*numbers: int) -> int:
    """63 well-mixed bits. Not `hash`, which may change between Pythons and so between restarts."""
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
