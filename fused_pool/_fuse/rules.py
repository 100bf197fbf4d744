"""Translates torch's optimizers into this package's rules, and keeps torch's state format."""

import math
from typing import Any

import torch
from torch import Tensor, optim

from .._backends import rules
from .._backends.rules import Rule
from .._weight.watched import Watched
from ..optim import _optimizers as ours
from ..optim._base import RowOptimizer
from ..optim._plan import Group, facts_of
from ..optim._state import new_state

State = dict[str, Any]

_ADAMS = optim.Adam, optim.AdamW
KNOWN = optim.SGD, optim.Adagrad, optim.RMSprop, *_ADAMS, optim.SparseAdam
# The settings that we implement, or that only choose among torch's kernels. Others must be off.
_SETTINGS = set(
    """
    lr maximize weight_decay eps momentum dampening nesterov lr_decay initial_accumulator_value
    alpha centered betas amsgrad decoupled_weight_decay foreach fused
    """.split()  # noqa: SIM905
)


def lacking(optimizer: optim.Optimizer, group: Group) -> list[str]:
    """The settings of torch's that a group has turned on, and that our step lacks."""
    return [name for name in optimizer.defaults.keys() - _SETTINGS if group.get(name)]


def takes(optimizer: optim.Optimizer, group: Group, sparse: bool) -> bool:
    """Whether our rule matches torch's on a sparse or dense gradient. False where torch raises."""
    if type(optimizer) is optim.SparseAdam:
        return sparse
    # With a sparse gradient, SGD keeps a sparse buffer of momentum, and the others are refused.
    is_bare = not any(map(group.get, ("momentum", "weight_decay", "fused")))
    return not sparse or (is_bare and type(optimizer) in (optim.SGD, optim.Adagrad))


def rule_for(optimizer: optim.Optimizer, group: Group, table: Tensor | None, step: int) -> Rule:
    """The rule for a table's step, counted from 1. Without a table, it is for any first step."""
    if isinstance(optimizer, RowOptimizer):
        return optimizer._rule(group, table, step)  # type: ignore[return-value]
    sign = -1.0 if group["maximize"] else 1.0
    if (kind := type(optimizer)) is optim.SparseAdam:
        # Its eps is added before the correction for bias, and Adam's after.
        beta1, beta2 = map(float, group["betas"])
        step_size = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        return rules.Adam(sign, 0, step_size, 1 - beta1, beta2, 1 - beta2, 1, group["eps"], 1)
    if kind is optim.SGD:
        shared = sign, group["weight_decay"], group["lr"]
        if not group["momentum"]:
            return rules.Sgd(*shared)
        state = optimizer.state.get(table, {})  # type: ignore[arg-type]
        gain = 1 if state.get("momentum_buffer") is None else 1 - group["dampening"]
        return rules.Momentum(*shared, group["momentum"], gain, bool(group["nesterov"]))
    twin: Any = ours.Adam if kind in _ADAMS else getattr(ours, kind.__name__)
    return twin._rule(group, None, step)


def first_state(optimizer: optim.Optimizer, group: Group, rule: Rule, table: Tensor) -> State:
    """The state that torch would make at a parameter's first step."""
    state: State = {}
    if type(optimizer) is optim.SparseAdam:
        state["step"] = 0
    elif type(optimizer) is not optim.SGD:
        is_double = torch.get_default_dtype() is torch.float64 and not group.get("fused")
        dtype = torch.float64 if is_double else torch.float32
        device = table.device if group.get("fused") else "cpu"
        state["step"] = torch.zeros((), dtype=dtype, device=device)
    for kind in filter(None, rule.kept()):
        state[kind.name] = new_state(kind, table).fill_(optimizer.defaults.get(kind.first or "", 0))
    return state


def states_for(rule: Rule, state: State, table: Tensor) -> tuple[Tensor | None, ...] | None:
    """The rule's states, or None if any is missing or unlike the table, as after resizing."""
    wanted, kept = (torch.strided, facts_of(table)), rule.kept()
    tensors: list[Any] = [state.get(kind.name) for kind in kept if kind]
    for x in tensors:
        if type(x) not in (Tensor, Watched) or (x.layout, facts_of(x)) != wanted:
            return None
    return tuple(kind and state[kind.name] for kind in kept)
