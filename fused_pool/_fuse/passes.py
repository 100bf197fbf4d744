"""Backward passes that name a guarded weight among their inputs.

Other calls run with subclasses turned off. A checkpointed lookup that was recomputed so would not
save what it saved the first time, so these name the weight by its edge in the graph instead.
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
