"""The handlers for ``backward`` and ``autograd.grad`` with a guarded weight among ``inputs``.

A call without a handler runs with subclasses turned off. A checkpointed lookup that was recomputed
in that state would save other tensors than it did the first time. So these handlers leave
subclasses on, and pass the weight's gradient edge in place of the weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from .. import _torch
from .._grad.deferred import real
from .._weight.guard import GuardedWeight


def _as_edges(inputs: Any) -> list[Any]:
    with _torch.without_subclasses():
        return [get_gradient_edge(x) if type(x) is GuardedWeight else x for x in inputs]


def _backward(func: Any, outputs: Any, inputs: Any, **options: Any) -> Any:
    if GuardedWeight in map(type, outputs) or not _torch.is_eager():
        return NotImplemented
    return func(outputs, inputs=_as_edges(_torch.backward_inputs(inputs)), **options)


def _grad(func: Any, outputs: Any, inputs: Any, **options: Any) -> Any:
    if GuardedWeight in map(type, outputs) or not _torch.is_eager():
        return NotImplemented
    fills = options["materialize_grads"]  # which torch does not do for an edge
    grads = real(func(outputs, _as_edges(inputs), **options | {"materialize_grads": False}))
    return tuple(
        torch.zeros_like(x, requires_grad=options["create_graph"]) if fills and g is None else g
        for x, g in zip(inputs, grads, strict=True)
    )


HANDLERS: dict[Any, Callable[..., Any]] = {
    torch.autograd.backward: _backward,
    torch.autograd.grad: _grad,
}
