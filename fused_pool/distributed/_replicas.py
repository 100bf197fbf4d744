"""Keeps equal the tables that `shard_tables` leaves whole on every rank.

DDP cannot: it fails on a sparse gradient that one rank lacks, and over NCCL on any. So their
gradients are averaged at the end of each backward pass that reaches the model.
"""

import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from ._average import average_gradients

_averagers: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[_Averager]]"
_averagers = weakref.WeakKeyDictionary()


class _Averager:
    """The hook on all of a model's parameters, since a rank may not use any of the tables."""

    def __init__(self, weights: list[Tensor], group: ranks.Group, ddp: Any) -> None:
        self._weights, self._group, self._ddp = weights, group, ddp and weakref.ref(ddp)
        self._last_pass = -1
        self.hooks: list[Any] = []

    def __call__(self, _: Tensor) -> None:
        if (number := _torch.backward_pass()) != self._last_pass:
            self._last_pass = number
            _torch.after_backward(self._average)

    def _average(self) -> None:
        if self._ddp is not None:
            # Both are off only if no_sync() has covered the forward pass and the backward pass.
            ddp = self._ddp()
            if ddp is None or not (
                ddp.require_backward_grad_sync or ddp.require_forward_param_sync
            ):
                return
        average_gradients(self._weights, self._group)


def keep_equal(model: nn.Module, group: ranks.Group, ddp: Any = None) -> list[Tensor]:
    """Average the gradients of the model's replicated tables from now on. Returns their weights."""
    tables = [x for x in model.modules() if "_is_replica" in vars(x)]
    weights = list[Tensor]({p: None for x in tables for p in x.parameters() if p.requires_grad})
    if weights and dist.get_world_size(group) > 1:
        averager = _Averager(weights, group, ddp)
        for table in tables:
            if (held := _averagers.get(table)) and (old := held()):
                while old.hooks:
                    old.hooks.pop().remove()
            _averagers[table] = weakref.ref(averager)
        learners = (p for p in model.parameters() if p.requires_grad)
        averager.hooks += [p.register_post_accumulate_grad_hook(averager) for p in learners]
    return weights
