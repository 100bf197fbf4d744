"""Keeps equal the tables that `shard_tables` leaves whole on every rank.

DDP cannot: it fails on a sparse gradient that one rank lacks, and over NCCL on any. So their
gradients are averaged at the end of each backward pass that reaches the model.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from ._average import average_gradients


def replicas_of(model: nn.Module) -> list[Tensor]:
    """The weights of its replicated tables, but for those that FSDP has taken."""
    tables = (x for x in model.modules() if "_is_replica" in vars(x))
    return list({p: None for x in tables for p in x.parameters() if not ranks.is_spread(p)})


class _Averager:
    """A model's forward pre-hook. It watches all parameters, since a rank may use no table."""

    def __init__(self, group: ranks.Group) -> None:
        self._group = group
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._hooks, self._passes, self._is_paused = list[Any](), set[int](), False

    def __deepcopy__(self, _: Any) -> "_Averager":
        return _Averager(self._group)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # a hook that returns the call's arguments, and does no more

    @_torch.untraced
    def __call__(self, model: nn.Module, _: Any) -> None:
        if torch.is_grad_enabled():
            ddp = _torch.active_ddp()
            self._is_paused = ddp is not None and not ddp.require_backward_grad_sync
            self.watch(model)

    def watch(self, model: nn.Module) -> None:
        """Anew for each call: parameters may be copied, replaced or unfrozen at any time."""
        self.stop()
        self._model = weakref.ref(model)
        learners = (p for p in model.parameters() if p.requires_grad and p.is_leaf)
        self._hooks += [_torch.after_accumulation(p, self._queue) for p in learners]

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _queue(self, *_: Any) -> None:
        if (number := _torch.backward_pass()) not in self._passes:
            self._passes.add(number)
            _torch.after_backward(self._average)

    def _average(self) -> None:
        if (node := _torch.running_node()) is not None:  # this pass is nested, by checkpointing
            node.register_hook(self._queue)
            return
        self._passes.clear()
        is_paused, self._is_paused = self._is_paused, False  # by DDP's no_sync()
        if not is_paused and (model := self._model()) is not None:
            average_gradients([p for p in replicas_of(model) if p.requires_grad], self._group)


def keep_equal(model: nn.Module, group: ranks.Group) -> None:
    """Average the gradients of the model's replicated tables from now on."""
    for module in model.modules():
        hooks = _torch.hooks(module).before
        for key in [key for key, hook in hooks.items() if isinstance(hook, _Averager)]:
            hooks.pop(key).stop()
    if replicas_of(model) and dist.get_world_size(group) > 1:
        model.register_forward_pre_hook(averager := _Averager(group))
        averager.watch(model)
