"""Calls that take a guarded weight only for its dtype and device, and so leave its rows behind."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._weight.guard import GuardedWeight


def _like(place: int, func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) <= place or type(weight := args[place]) is not GuardedWeight:
        return NotImplemented
    if not _torch.is_eager():
        return NotImplemented
    example = torch.empty(0, dtype=weight.dtype, device=weight.device)
    return func(*args[:place], example, *args[place + 1 :], **kwargs)


_MAKERS = Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor
HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_MAKERS, partial(_like, 0)),
    **dict.fromkeys((Tensor.to, Tensor.type_as), partial(_like, 1)),
}
