"""Attaches the derivatives to the operators.

`torch.library.register_autograd` gives a zero jvp in silence, and a bare `autograd.Function`
exports a model that gets no gradient. So each operator has an Autograd kernel of its own that
works at one level, as torch's built-in operators do: `torch.func`, forward AD, compiling and
exporting all go through it. Ordinary eager calls do not; see `eager`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .. import _torch
from .._core.bags import Bags, Options
from .._core.modes import SUM
from .._grad.attach import gradient_dtype
from . import derivatives, library


def _saved(ctx: Any) -> tuple[Any, Any, Any, Bags]:
    a, b, argmax, *tensors = ctx.saved_tensors
    return a, b, argmax, Bags(*tensors, *ctx.bag_settings)


def _differentiated(tensor: Tensor | None) -> bool:
    if tensor is None:
        return False
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return not tensor.is_inference() and unpack_dual(tensor, level=0).tangent is not None


def _differentiate(name: str, vjp: Callable[..., Any]) -> None:
    """Give ``op(a, b, *rest, bags, options)``, which is linear in a and in b, its derivatives."""
    op = getattr(library, name)

    def below_autograd(a: Tensor, b: Any, rest: Any, bags: Bags, options: Options) -> Any:
        with _torch.below_autograd():
            return op(a, b, *rest, bags, options)

    def forward(ctx: Any, a: Tensor, b: Any, rest: Any, bags: Bags, options: Options) -> Any:
        # A Function's forward turns both modes off, but outer transforms still need them.
        with torch.enable_grad(), _torch.set_forward_ad(True):
            result = below_autograd(a, b, rest, bags, options)
        if op is library.accumulate:
            argmax, ctx.rows, ctx.dtype = rest
        else:
            table = a if op is library.pool else b
            argmax, ctx.rows, ctx.dtype = None, table.shape[0], gradient_dtype(table)
        if op is library.pool:
            ctx.mark_non_differentiable(result[1])
            argmax = result[1] if options.mode.is_max else None
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(a, b, argmax, *bags[:3])
        # A table that backward does not need may change in place meanwhile, as max_norm does.
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b, argmax, *bags[:3])
        ctx.bag_settings, ctx.options, ctx.rest = bags[3:], options, rest[1:]
        return result

    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        return *((None, None) if grad is None else vjp(ctx, grad, *_saved(ctx))), None, None, None

    def tangent(ctx: Any, d_a: Any, d_b: Any, *_: Any) -> Any:
        """The product rule."""
        a, b, argmax, bags = _saved(ctx)
        # Forward AD is off in here, which would hide the cross term from an outer jvp.
        with _torch.set_forward_ad(True):
            if op is library.pool and argmax is not None:
                return derivatives.at_argmax(d_a, argmax, bags), None
            a, b = (x if x is None else unpack_dual(x, level=0).primal for x in (a, b))
            pairs = [(d_a, b)] * (d_a is not None) + [(a, d_b)] * (d_b is not None)
            rest = (argmax, *ctx.rest) if ctx.rest else ()
            terms = [op(*pair, *rest, bags, ctx.options) for pair in pairs]
            first, *others = [x[0] for x in terms] if op is library.pool else terms
            return (sum(others, first), None) if op is library.pool else sum(others, first)

    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": tangent}
    methods = {key: staticmethod(method) for key, method in methods.items()}
    function: Any = type(f"Fused{name.title()}", (_torch.Function,), methods)

    def kernel(a: Tensor, b: Any, *args: Any) -> Any:
        rest, (bags, options) = args[:-2], args[-2:]
        if not _differentiated(b):
            if not _differentiated(a):
                return below_autograd(a, b, rest, bags, options)
        elif options.mode.denominator is not None and op is not library.dots:
            rows = a.shape[0] if op is library.pool else rest[1]
            b = derivatives.scaled_weights(b, rows, bags, options.mode.denominator)
            options = options._replace(mode=SUM)
        with _torch.at_one_level():
            return function.apply(a, b, rest, bags, options)

    library.library.impl(name, library.structured(kernel), "Autograd")


def register() -> None:
    _differentiate("pool", derivatives.pool_vjp)
    _differentiate("accumulate", derivatives.accumulate_vjp)
    _differentiate("dots", derivatives.dots_vjp)
