"""Collectives that wait for the end of a backward pass, so that all ranks start them in one order.

DDP starts its own whenever a bucket of gradients is ready, which depends on each rank's graph. By
the end of the pass it has started them all.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import _torch

Order = tuple[int, int]  # among the jobs of a pass: exchanges come before averages


class _Jobs(dict[Order, tuple[Callable[..., Any], list[Any]]]):
    """One backward pass's jobs. Only the pass holds them, so a failed one leaves nothing behind."""

    def run(self) -> None:
        if (node := _torch.running_node()) is not None:  # this pass is nested, by checkpointing

            def hand_on(*_: Any) -> None:
                hook.remove()
                for order, (job, items) in self.items():
                    at_end(order, job, *items)

            hook = node.register_hook(hand_on)
            return
        _jobs[None] = self  # so that the passes which its jobs start add to it
        try:
            while self:
                job, items = self.pop(min(self))
                job(*items)
        finally:
            del _jobs[None]


_jobs = weakref.WeakValueDictionary[int | None, _Jobs]()  # by the number of their pass


def at_end(order: Order, job: Callable[..., Any], *items: Any) -> None:
    """Run a job when the outermost backward pass ends: once per ``order``, on all its items."""
    if (jobs := _jobs.get(None, _jobs.get(number := _torch.backward_pass()))) is None:
        jobs = _jobs[number] = _Jobs()
        _torch.after_backward(partial(_torch.after_backward, jobs.run))  # after DDP's callbacks
    jobs.setdefault(order, (job, []))[1].extend(items)


def delayed(results: Sequence[Tensor], weights: Sequence[Tensor], saved: Any) -> tuple[Tensor, ...]:
    """Aliases of the results, whose backward is put off to the end of the pass that reaches them.

    ``weights`` are the leaves that the results come from. Autograd raises if any of the ``saved``
    tensors has changed by backward.
    """
    return _Delay.apply((results, saved), *weights)


class _Delay(_torch.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        results, saved = call
        ctx.save_for_backward(*saved)
        ctx.weights = weights
        with torch.enable_grad():
            ctx.inner = list(map(get_gradient_edge, results))
        return tuple(x.detach() for x in results)

    @staticmethod
    @_torch.untraced
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        weights, nodes = ctx.weights, (node for node, _ in ctx.next_functions)
        how = _torch.keeps_graph(), torch.is_grad_enabled()
        try:
            wanted = list(itertools.compress(weights, map(_torch.will_run, nodes)))
        except RuntimeError:  # `autograd.grad` wants them now, and DDP takes no part in it
            return None, *torch.autograd.grad(ctx.inner, weights, grads, *how)
        for weight in wanted:
            weight._delayed_in = _torch.backward_pass()
        # Autograd has a thread for each device, so only one device's nodes run in a known order.
        at_end((0, grads[0].is_cpu), partial(_backward, *how), (ctx.inner, grads, wanted))
        return (None,) * (1 + len(weights))


def _backward(keeps_graph: bool, creates_graph: bool, *calls: Any) -> None:
    """Run one pass for all the calls, so that a weight's hooks see its whole gradient, once."""
    edges, grads, weights = ([x for own in each for x in own] for each in zip(*calls, strict=True))
    torch.autograd.backward(edges, grads, keeps_graph, creates_graph, inputs=weights)
