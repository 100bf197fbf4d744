"""Attaches the derivatives to the operators.

`torch.library.register_autograd` gives a zero jvp in silence, and a bare `autograd.Function`
exports a model that gets no gradient. So each operator has an Autograd kernel of its own that
works at one level, as torch's built-in operators do: `torch.func`, forward AD, compiling and
exporting all go through it. Ordinary eager calls do not; see `_eager`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from . import _derivatives, _ops
from ._bags import SCALED_MODES, Bags, Options
from ._derivatives import gradient_dtype


def save(ctx: Any, a: Any, b: Any, winners: Any, bags: Bags, options: Options) -> None:
    # Saved as tensors, so that autograd refuses ids that were changed in place.
    ctx.save_for_backward(a, b, winners, bags.ids, bags.offsets, bags.lengths)
    ctx.bag_settings, ctx.options = bags[3:], options


def saved(ctx: Any) -> tuple[Any, Any, Any, Bags]:
    a, b, winners, *tensors = ctx.saved_tensors
    return a, b, winners, Bags(*tensors, *ctx.bag_settings)


def _differentiated(tensor: Tensor | None) -> bool:
    if tensor is None:
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return not tensor.is_inference() and torch._unpack_dual(tensor, 0)[1] is not None


def _attach(op: Any, vjp: Callable[..., Any], jvp: Callable[..., Any]) -> None:
    """Give ``op(a, b, *rest, *bags, *options)``, which is linear in a and in b, its derivatives."""

    def below_autograd(
        a: Tensor, b: Any, rest: tuple[Any, ...], bags: Bags, options: Options
    ) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(a, b, *rest, *bags, *options)

    def forward(ctx: Any, a: Tensor, b: Any, rest: Any, bags: Bags, options: Options) -> Any:
        # A Function's forward turns both modes off, but outer transforms still need them.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            result = below_autograd(a, b, rest, bags, options)
        if op is _ops.accumulate:
            winners, ctx.rows, ctx.dtype = rest
        else:
            table = a if op is _ops.pool else b
            winners, ctx.rows, ctx.dtype = None, table.shape[0], gradient_dtype(table)
        if op is _ops.pool:
            ctx.mark_non_differentiable(result[1])
            winners = result[1] if options.mode == "max" else None
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(a, b, winners, *bags[:3])
        # A table that backward does not need may change in place meanwhile, as max_norm does.
        save(ctx, a if ctx.needs_input_grad[1] else None, b, winners, bags, options)
        return result

    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        return *((None, None) if grad is None else vjp(ctx, grad, *saved(ctx))), None, None, None

    def tangent(ctx: Any, d_a: Any, d_b: Any, *_: Any) -> Any:
        a, b, winners, bags = saved(ctx)
        # Forward AD is off in here, which would hide the cross term from an outer jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            a, b = (x if x is None else torch._unpack_dual(x, 0)[0] for x in (a, b))
            result = jvp(ctx, d_a, d_b, a, b, winners, bags)
        return (result, None) if op is _ops.pool else result

    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": tangent}
    function: Any = type(
        f"Fused{op._opname.title()}",
        (_SingleLevelFunction,),
        {name: staticmethod(method) for name, method in methods.items()},
    )

    def kernel(a: Tensor, b: Any, *args: Any) -> Any:
        rest, (bags, options) = args[:-2], args[-2:]
        if not _differentiated(b):
            if not _differentiated(a):
                return below_autograd(a, b, rest, bags, options)
        elif options.mode in SCALED_MODES and op is not _ops.dots:
            rows = a.shape[0] if op is _ops.pool else rest[1]
            b = _derivatives.scaled_weights(b, rows, bags, options.mode)
            options = options._replace(mode="sum")
        with enable_single_level_autograd_function():
            return function.apply(a, b, rest, bags, options)

    _ops.library.impl(op, _ops.structured(kernel), "Autograd")


_attach(_ops.pool, _derivatives.pool_vjp, _derivatives.pool_jvp)
_attach(_ops.accumulate, _derivatives.accumulate_vjp, _derivatives.accumulate_jvp)
_attach(_ops.dots, _derivatives.dots_vjp, _derivatives.dots_jvp)
