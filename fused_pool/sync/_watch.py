"""Tells a journal of the usual writes that torch's version counter misses.

Those are a fused optimizer's, and any through ``.data``. Both are only observed, and only from a
process's first publisher on.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch
from .._weight.journal import expose
from ..optim._base import RowOptimizer

_DATA: Any = Tensor.data


@functools.cache
def watch_writers() -> None:
    _torch.hooks_for_others.add(register_optimizer_step_pre_hook(_before_step).id)
    # torch has no hook for it. A subclass would do, but torch treats those differently.
    nn.Parameter.data = property(_data, _DATA.__set__, doc=_DATA.__doc__)  # type: ignore[assignment]


@_torch.untraced
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not isinstance(optimizer, RowOptimizer):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                expose(parameter)


def _data(parameter: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():  # which, for a subclass, would come here again
        return parameter.detach()
    expose(parameter)
    return _DATA.__get__(parameter)
