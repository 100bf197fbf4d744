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
from .._core.bags import HALF_DTYPES
from .._core.layout import moved
from .._core.ranks import is_spread
from .._extension import use_huge_pages, with_room
from .._grad import notes

FORMAT_VERSION = 1  # of state dicts; each parameter group carries it

Group = dict[str, Any]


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


class StatefulOptimizer(torch.optim.Optimizer):
    """An optimizer without its step. A subclass names its settings and its state."""

    _numbers: ClassVar[tuple[str, ...]]  # the settings that must be finite and not negative
    _all_states: ClassVar[tuple[str, ...]]

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        defaults = {**defaults, "format_version": FORMAT_VERSION}
        self._check(defaults)
        self._early: dict[int, Any] = {}  # states that only stand in until a first step
        self._claimed: Any = None, []
        self._watches: dict[int, notes.Wish] | None = {}  # by id(); None once it has warned
        super().__init__(params, defaults)
        notes.optimizers.add(self)

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return self._all_states

    def _state_shape(self, parameter: Tensor) -> torch.Size:
        return parameter.shape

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
        sizes = [(len(group["params"]), bool(group.get("defer"))) for group in groups]
        if sizes != self._claimed[0]:
            parameters = (p for group in groups if group.get("defer") for p in group["params"])
            self._claimed = sizes, [notes.wish(notes.claims, p) for p in parameters]
            if self._watches is not None:
                tables = (p for group in groups for p in group["params"] if _may_be_table(p))
                self._watches = {id(table): notes.wish(notes.watches, table) for table in tables}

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
                tensor = _resized(tensor, parameter)
            self._check_state(parameter, name, tensor)
            state[name] = _Loaded(self._new_state(parameter).copy_(tensor.detach().to_dense()))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for values in state["state"].values():
            values.update({name: x.tensor for name, x in values.items() if isinstance(x, _Loaded)})
        own = {"_early": {}, "_claimed": (None, []), "_watches": vars(self).get("_watches", {})}
        super().__setstate__(state | own)
        self._claim()
        notes.optimizers.add(self)


def _resized(state: Tensor, table: Tensor) -> Tensor:
    """A state by row, for a hashed table that may have been loaded from another capacity."""
    id_map = notes.read(table).id_map()
    if id_map is not None and id_map.origin and id_map.origin[0] == len(state):
        return moved(lambda _: state.detach(), id_map.origin[1], len(table))
    growth = max(len(table) - len(state), 0), *state.shape[1:]
    return torch.cat([state, state.new_zeros(growth)]) if growth[0] else state


def _may_be_table(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.dim() == 2


def _has_wider_gradient(parameter: Tensor) -> bool:
    is_half = parameter.dtype in HALF_DTYPES and parameter.is_leaf and parameter.requires_grad
    return is_half and not nn.parameter.is_lazy(parameter) and parameter.grad_dtype is torch.float32


def _check_whole_rows(parameter: Any) -> None:
    if any(getattr(how, "dim", 0) for how in parameter.placements):
        raise ValueError("a state for each row needs whole rows; shard the parameter on axis 0")


def _state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in HALF_DTYPES else parameter.dtype
