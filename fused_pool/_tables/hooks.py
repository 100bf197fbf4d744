"""A table's hooks, for the code that reads or replaces it without calling it."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .. import _torch
from .protocol import Table

_COMPUTE_WEIGHTS = BasePruningMethod, SpectralNorm, WeightNorm  # forward pre-hooks


def current_weight(table: Any) -> Tensor:
    """The weight that a call would see: after pruning, ``weight`` is that of the last call."""
    for hook in _torch.hooks(table).before.values():
        if isinstance(hook, _COMPUTE_WEIGHTS):
            hook(table, ())
    return table._stored_weight() if isinstance(table, Table) else table.weight


def has_own_steps(table: nn.Module) -> bool:
    """Whether the module has a patched forward, or hooks that do more than compute its weight."""
    before, after, *backward = _torch.hooks(table)[:4]
    if after or any(backward) or "forward" in vars(table):
        return True
    return not all(isinstance(x, _COMPUTE_WEIGHTS) for x in before.values())


def carry_over(old: nn.Module, new: nn.Module, with_backward: bool, depth: int) -> None:
    """Give a module's replacement its hooks, and warn of what cannot be moved."""
    hooks = _torch.hooks(old)
    for key, hook in hooks.before.items():
        if not isinstance(hook, _COMPUTE_WEIGHTS):
            new.register_forward_pre_hook(hook, with_kwargs=key in hooks.before_with_keywords)
    for key, hook in hooks.after.items():
        how = {"with_kwargs": key in hooks.after_with_keywords, "always_call": key in hooks.always}
        new.register_forward_hook(hook, **how)
    lost = {"a patched forward": "forward" in vars(old)}
    is_spectral = any(isinstance(x, SpectralNorm) for x in hooks.before.values())
    if not (is_spectral or is_parametrized(old)):  # which add their own
        lost["hooks on its state dict"] = _torch.has_state_hooks(old)
    if with_backward:
        for hook in hooks.before_backward.values():
            new.register_full_backward_pre_hook(hook)
        for hook in hooks.after_backward.values():
            is_full = _torch.has_full_backward_hooks(old)
            (new.register_full_backward_hook if is_full else new.register_backward_hook)(hook)
    if what := " and ".join(key for key, is_lost in lost.items() if is_lost):
        message = f"the {type(old).__name__} has {what}, which its replacement lacks"
        warnings.warn(message, stacklevel=3 + depth)
