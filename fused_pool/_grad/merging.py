"""Adds a table's sparse gradients in place of autograd, whose addition outlasts a whole step.

Autograd adds in two places: the gradients of several uses within one backward pass, and that sum to
``.grad``. Whatever is not recognised here is left to it.
"""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._backends.native import merge


class Uses:
    """The graph nodes that will send one leaf table a sparse gradient.

    It lives on the table's AccumulateGrad node, and so for as long as any of them does.
    """

    def __init__(self, table: Tensor) -> None:
        self._table = table
        self._waiting: dict[int, weakref.ref[Any]] = {}
        self._threads: set[int] = set()
        self._is_hooked = False

    def deliver(self, node: Any, edge: int, grad: Tensor, is_plain: bool) -> Tensor | None:
        """What ``node`` should return for the table: None if a later node will return it."""
        self._waiting.pop(id(node), None)
        self._threads.add(threading.get_ident())
        key = self, _torch.backward_pass()
        if node.handed_on and (earlier := node.handed_on.pop(key, None)):
            grad = add([*earlier, grad], is_plain)
        if not is_plain:
            return grad
        # The newest first, as autograd runs them.
        for reference in reversed(list(self._waiting.values())) if self._waiting else ():
            if (other := reference()) is not None and _torch.will_run(other):
                other.handed_on.setdefault(key, []).append(grad)
                return None
        if not self._is_hooked and self._table.grad is not None:
            self._is_hooked = True
            node.next_functions[edge][0].register_prehook(self._absorb)
        return grad

    def _absorb(self, grads: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Take ``.grad`` into the arriving gradient, which autograd then only has to store."""
        table, (grad,) = self._table, grads
        # Several threads need the lock that autograd's own addition has.
        if grad is None or torch.is_grad_enabled() or len(self._threads) > 1:
            return None
        old, table.grad = table.grad, None
        total = None
        try:
            total = None if old is None else merge(old, grad)
        finally:
            if total is None:
                table.grad = old
        return None if total is None else (total,)


def expect(table: Tensor, node: Any, accumulator: Any) -> Uses | None:
    """Note that ``node`` will send the table a sparse gradient, through the result's `deliver`."""
    if not (table.is_cpu and table.is_leaf and _torch.will_run):
        return None
    notes = accumulator.metadata
    uses = notes.get("fused_pool") or notes.setdefault("fused_pool", Uses(table))
    key, waiting = id(node), uses._waiting
    waiting[key] = weakref.ref(node, lambda _: waiting.pop(key, None))
    node.handed_on = {}  # by Uses and backward pass
    return uses


def add(grads: Sequence[Tensor], is_plain: bool) -> Tensor:
    """The sum: by merging rows in a plain pass, and else by differentiable operations."""
    return functools.reduce(_add_two if is_plain else Tensor.add, grads)


def _add_two(a: Tensor, b: Tensor) -> Tensor:
    if (total := merge(a, b)) is None:
        total = a + b  # off the CPU, this only joins the two lists of rows
    return total.coalesce() if total.is_sparse and not total.is_cpu else total
