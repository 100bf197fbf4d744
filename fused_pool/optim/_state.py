"""The settings, the state and the checkpoints that all the optimizers share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from .. import _torch
from .._backends.rules import Rule, State
from .._core.bags import HALF_DTYPES
from .._core.layout import moved
from .._core.pages import use_huge_pages
from .._core.ranks import is_dtensor
from .._extension import empty_cache
from .._grad import eviction
from .._weight import record
from .._weight.published import unseen
from .._weight.shard_tensor import check_place, local, shard_of, typed
from ._plan import Group, GroupPlan

FORMAT_VERSION = 1  # of state dicts. A group that does not say has version 1
EXACT_STEPS = 2**24  # float32 counts no further
LISTED_TWICE = "a parameter is listed twice; list a tied weight once, as model.parameters() does"


@dataclass
class _Loaded:
    """Carries a tensor through torch's loading, which would cast it to the parameter's dtype."""

    tensor: Tensor


def step_tensor(count: int, device: torch.device | None = None) -> Tensor:
    """A number of steps, as torch's optimizers keep it, or as a device counts them for a graph."""
    with torch.inference_mode(False):
        if device is not None:
            return torch.full((), count, dtype=torch.float64, device=device)
        dtype = torch.float32 if count < EXACT_STEPS else torch.float64
        return torch.tensor(count, dtype=dtype, device="cpu")


def check_number(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, int | float) and (
        not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1
    ):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= value < below:
        raise ValueError(f"{name} = {value}; expected at least 0 and less than {below}")


class StatefulOptimizer(torch.optim.Optimizer):
    """An optimizer without its step. A subclass names its settings and its rules.

    Groups and states have the keys that torch's optimizer of the same name has, since
    `torch.distributed.checkpoint` asks a checkpoint for every key. So a group has the settings that
    are `_unsaved` only if it was given its own, and ``seed`` only if that is not 0.
    """

    _numbers: ClassVar[tuple[str, ...]]  # the settings that must be finite and not negative
    _rules: ClassVar[tuple[type[Rule], ...]]  # all that it may pick
    _implied: ClassVar[Group] = {}  # what each group has, though it is no argument
    _unsaved: ClassVar[tuple[str, ...]] = ("defer", "capturable")  # which torch's lacks
    _counts_steps: ClassVar[bool] = True
    _has_warned = False

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._check(defaults)
        self._early: dict[int, Any] = {}  # states allocated early, which a first step replaces
        super().__init__(params, defaults)
        self._allocate_if_widened()
        self._make_plan()
        eviction.add(self)

    def _rule(self, group: Group, parameter: Tensor | None, step: int) -> Rule | None:
        """The rule for a parameter's step, counted from 1, or None if the step is to do nothing.

        Without a parameter it is any rule that has the group's states.
        """
        raise NotImplementedError

    def _states(self, group: Group) -> list[State | None]:
        rule = self._rule(group | {"lr": 1}, None, 1)  # the true rate may be 0, or on a GPU
        assert rule is not None
        return rule.kept()

    def _check(self, group: Group) -> None:
        for name in self._numbers:
            check_number(name, group[name])
        if type(group.get("seed", 0)) is not int:
            raise TypeError(f"seed must be an integer, not {group['seed']!r}")
        if type(group.get("defer", False)) is not bool:
            raise TypeError(f"defer must be True or False, not {group['defer']!r}")
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported")
        if group.get("fused") and group.get("foreach"):
            raise ValueError("fused and foreach cannot both be True")

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)  # which raises
        self._check({**self.defaults, **param_group})
        inherited = [name for name in self._unsaved if name not in param_group]
        super().add_param_group(param_group)
        if len({*param_group["params"]}) < len(param_group["params"]):
            self.param_groups.pop()
            raise ValueError(LISTED_TWICE)
        for name in inherited:
            del param_group[name]
        self._tidy(param_group)
        if "_plan" in vars(self):  # else the constructor does both, once
            self._allocate_if_widened()
            self._make_plan()

    def _tidy(self, group: Group) -> None:
        """Give a group its implied settings, and drop this package's keys that it does not need."""
        group.pop("format_version", None)
        group.update(self._implied)
        if not (group.get("seed") or self.defaults["seed"]):
            group.pop("seed", None)

    def _make_plan(self) -> None:
        plan, count = [], 0
        for group in self.param_groups:
            plan.append(GroupPlan(group, count, self.defaults))
            count += len(group["params"])
        self._has_repeats = len({id(p) for own in plan for p in own.parameters}) < count
        self._plan = plan

    def _allocate_if_widened(self) -> None:
        """Allocate state early if a half-precision parameter has a float32 gradient.

        Finding no state, `torch.distributed.checkpoint` would take a step to make it, with
        gradients of the parameter's dtype, which such a parameter refuses.
        """
        parameters = [p for group in self.param_groups for p in group["params"]]
        if any(map(_has_wider_gradient, parameters)) and not any(p.is_meta for p in parameters):
            self._early |= self._allocate(lambda parameter: parameter.requires_grad)

    def _allocate(self, is_wanted: Callable[[Tensor], bool]) -> dict[int, Any]:
        """Give parameters their state before their first step. Returns it, by their id()."""
        new = {}
        for group in self.param_groups:
            for p in group["params"]:
                if not nn.parameter.is_lazy(p) and is_wanted(p) and not self.state.get(p):
                    state = self._new_states(group, p, {}) | {"step": step_tensor(0)}
                    self.state[p] = new[id(p)] = state
        return new

    def _checked_state(
        self, group: Group, parameter: Tensor, is_capturable: bool
    ) -> dict[str, Any]:
        """A parameter's state if it is usable; else a new one, to be kept if the step succeeds."""
        old = self.state.get(parameter, {})
        counts = self._counts_steps or "step" in old or parameter.dtype in HALF_DTYPES
        if self._early.pop(id(parameter), None) is old and not old["step"]:
            del self.state[parameter]  # its shape or its settings may have changed
            old = {}
        new, step = self._new_states(group, parameter, old), old.get("step", 0)
        is_usable = type(step) is Tensor and not step.is_inference()
        if is_capturable:
            if not (is_usable and (step.dtype, step.device) == (torch.float64, parameter.device)):
                # SGD counts no steps on the host, but has state only once it has taken one.
                new["step"] = step_tensor(int(old.get("step", bool(old))), parameter.device)
        elif counts and not (is_usable and step.is_cpu):
            new["step"] = step_tensor(int(step))
        return old | new if new else old

    def _new_states(self, group: Group, parameter: Tensor, old: Group) -> dict[str, Tensor]:
        """The states that are missing, and copies of those that the kernels could not use."""
        new = {}
        for kind in filter(None, self._states(group)):
            if (state := old.get(kind.name)) is None:
                value, state = float(group.get(kind.first or "", 0)), new_state(kind, parameter)
                new[kind.name] = state.fill_(complex(value, value) if state.is_complex() else value)
            _check_state(kind, parameter, state)
            if state.dtype is not _state_dtype(parameter) or state.device != parameter.device:
                new[kind.name] = new_state(kind, parameter).copy_(state.detach())
        return new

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
            group = {k: x for k, x in self.defaults.items() if k not in self._unsaved}
            group |= {k: x for k, x in current.items() if k in self._unsaved} | old
            if (version := group.get("format_version", 1)) != FORMAT_VERSION:
                raise ValueError(
                    f"the state has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}: upgrade fused_pool"
                )
            self._check(group)
            is_kept = (self.defaults | group).get("capturable") or isinstance(current["lr"], Tensor)
            if isinstance(group["lr"], Tensor) and not is_kept:
                group["lr"] = float(group["lr"])  # on a GPU, every step would wait to read it
            groups.append(group)
            for key, parameter in zip(old["params"], current["params"], strict=True):
                if states.get(key):
                    states[key] = self._copy_state(group, parameter, states[key])
        return {**saved, "param_groups": groups, "state": states}

    def _copy_state(self, group: Group, parameter: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        tensors = {name: x for name, x in saved.items() if name != "step" and x is not None}
        kinds = {kind.name: kind for rule in self._rules for kind in rule.STATES}
        needed = {kind.name for kind in self._states(group) if kind}
        if not needed <= set(tensors) <= set(kinds):
            raise ValueError(
                f"the saved state has {sorted(tensors)}, but {type(self).__name__} keeps "
                f"{sorted(needed)}"
            )
        state: dict[str, Any] = {}
        if "step" in saved or self._counts_steps or parameter.dtype in HALF_DTYPES:
            # torch's SGD counts no steps, but has state only once it has taken one.
            check_number("step", step := int(saved.get("step", 1)))
            state["step"] = step
        for name, tensor in tensors.items():
            check_place(tensor, parameter)
            if record.read(parameter).is_hashed and isinstance(tensor, Tensor) and tensor.dim():
                tensor = _resized(local(tensor), parameter)
            _check_state(kinds[name], parameter, tensor)
            copy = new_state(kinds[name], parameter).copy_(tensor.detach().to_dense())
            state[name] = _Loaded(copy)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for values in state["state"].values():
            values.update({name: x.tensor for name, x in values.items() if isinstance(x, _Loaded)})
            if type(values.get("step")) is int:
                values["step"] = step_tensor(values["step"])
        # Only arguments are defaults. Stored optimizers have more, and torch adds one.
        defaults = dict.fromkeys(self._unsaved, False) | state.get(
            "defaults", vars(self).get("defaults", {})
        )
        super().__setstate__(state | {"_early": {}})
        others = {"format_version", *self._implied}
        self.defaults = {name: x for name, x in defaults.items() if name not in others}
        for group in self.param_groups:
            self._tidy(group)
        self._make_plan()
        eviction.add(self, is_copy="defaults" in state)  # loading a state dict also comes here


def _check_state(kind: State, parameter: Tensor, state: Any) -> None:
    check_place(state, parameter)
    shape = parameter.shape[:1] if kind.by_row else parameter.shape
    if not isinstance(state, Tensor) or state.shape != shape:
        raise ValueError(
            f"the state {kind.name!r} of a parameter of shape {list(parameter.shape)} must be a "
            f"tensor of shape {list(shape)}, not {getattr(state, 'shape', state)}"
        )


def new_state(kind: State, parameter: Tensor) -> Tensor:
    """A parameter's state of this kind, not yet filled."""
    like: Any = unseen(parameter)  # torch's fused steps need its strides, and FSDP its placement
    if kind.by_row and like.dim() > 1 and is_dtensor(like):
        if any(getattr(how, "dim", 0) for how in like.placements):
            raise ValueError("a state for each row needs whole rows; shard the parameter on axis 0")
        like = like.flatten(1)[:, 0].contiguous()
    elif kind.by_row and like.dim() > 1:
        like = like.new_empty(len(like), dtype=torch.bool)
    empty_cache()  # which torch could not ask for, if memory is short
    use_huge_pages(state := torch.empty_like(like, dtype=_state_dtype(parameter)))
    return typed(state, shard_of(parameter))


def _resized(state: Tensor, table: Tensor) -> Tensor:
    """Fit a per-row state to a hashed table that may have been loaded from another capacity."""
    index = record.read(table).index()
    if index and index.origin and index.origin[0] == len(state):
        return moved(lambda _: state.detach(), index.origin[1], len(table))
    growth = max(len(table) - len(state), 0), *state.shape[1:]
    return torch.cat([state, state.new_zeros(growth)]) if growth[0] else state


def _has_wider_gradient(parameter: Tensor) -> bool:
    is_half = parameter.dtype in HALF_DTYPES and parameter.is_leaf and parameter.requires_grad
    return is_half and not nn.parameter.is_lazy(parameter) and parameter.grad_dtype is torch.float32


def _state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in HALF_DTYPES else parameter.dtype
