"""L2 terms and norms of a whole guarded weight, whose gradient is the weight times one number."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._core.bags import HALF_DTYPES
from .._core.parts import Gradient
from .._grad import light
from .._grad.attach import Edge
from .._grad.decay import Decay
from .._grad.deferred import stand_in
from .._grad.pending import Pending, no_rows
from .._weight import gain
from .._weight.guard import Guard, GuardedWeight, guard_of
from .._weight.snapshot import Snapshot, sum_of_squares
from .lookups import eager_guard


def _learning_guard(weight: Any) -> Guard | None:
    if not (torch.is_grad_enabled() and (guard := eager_guard(weight)) and weight.requires_grad):
        return None
    # Any other matrix keeps torch's bits, and torch rounds each square of a half type.
    return guard if guard.is_table and weight.dtype not in HALF_DTYPES else None


def _applied(function: Any, weight: Tensor, *arguments: Any) -> Any:
    _node = weight.requires_grad and _torch.accumulator(weight)
    return function.apply(weight, *arguments)


class _Total(torch.autograd.Function):
    """The autograd node of a weight's norm or sum of squares, which the caller has computed."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, totals: list[Tensor], is_root: bool) -> Tensor:
        ctx.save_for_backward(weight, totals[0] if is_root else None)
        ctx.edge = Edge(weight, False)
        return totals[0]

    @staticmethod
    @_torch.untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        saved, root = ctx.saved_tensors
        factor = 2 * grad if root is None else (grad / root).masked_fill(root == 0, 0)
        weight, edge = ctx.edge.claimed, ctx.edge
        is_plain = not (torch.is_grad_enabled() or _torch.is_batched(grad)) and type(grad) is Tensor
        guard = eager_guard(weight) if is_plain and edge.defers() else None
        # A hook on saved tensors may have kept a copy, which is then the one that counts.
        if guard is None or not (saved is weight or guard.rows().is_set_to(saved)):
            return saved * factor, None, None
        decay = None if factor.is_cpu and factor == 0 else Decay(factor, guard.snapshot())
        if decay:  # the gradient may be read after the step, and must still be of these rows
            decay.weight.keep()
        empty = Gradient((no_rows(edge, factor.device),), edge.shape, edge.dtype, False)
        return stand_in(Pending(empty, edge.record, decay)), None, None


class _Squaring(torch.autograd.Function):
    """The autograd node of `Squares`. Its backward runs only if native code has used them."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, factor: float) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.factor = factor
        facts = {"dtype": weight.dtype, "device": weight.device}
        squares = _torch.make_wrapper(
            Squares, weight.shape, **facts, _extra_dispatch_keys=_torch.NO_KERNELS
        )
        _torch.forbid_data(squares)
        return squares

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * (2 * ctx.factor) * ctx.saved_tensors[0], None


class _Rewound(torch.autograd.Function):
    """Returns a snapshot's rows, and passes their gradient on to the since changed weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, snapshot: Snapshot) -> Tensor:
        return snapshot.rows()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Squares(Tensor):
    """A lazy ``factor * weight ** 2``. Its sum or mean is computed without writing the squares."""

    _weight: Tensor
    _snapshot: Snapshot
    _factor: float
    _computed: Tensor | None = None

    def _real(self) -> Tensor:
        if self._computed is None:
            with torch.inference_mode(False), torch.enable_grad(), _torch.without_subclasses():
                is_current = self._snapshot.is_current_in(weight := self._weight)
                squares = (
                    weight if is_current else _applied(_Rewound, weight, self._snapshot)
                ) ** 2
                self._computed = squares if self._factor == 1 else squares * self._factor
        return self._computed

    def _shortcut(self, func: Any, rest: tuple[Any, ...]) -> Tensor | None:
        guard = None if self._computed is not None else _learning_guard(weight := self._weight)
        if guard is None or not self._snapshot.is_current_in(weight):
            return None
        if func in _SUMS and not rest:
            total = _applied(_Total, weight, [sum_of_squares(guard.rows())], False)
            return total * (self._factor / (weight.numel() if func.__name__ == "mean" else 1))
        if len(rest) == 1 and isinstance(rest[0], int | float):
            if func in _PRODUCTS:
                return _squares(guard, self._factor * rest[0])
            if func in _QUOTIENTS and rest[0]:
                return _squares(guard, self._factor / rest[0])
        return None

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and len(args) == 2 and isinstance(args[0], int | float):
            args = args[::-1]
        if args and type(own := args[0]) is Squares and not kwargs:
            if func in light.FACTS and own._computed is None:
                with _torch.without_subclasses():
                    return func(*args)
            if (result := own._shortcut(func, args[1:])) is not None:
                return result
        guards = [guard_of(x._weight) for x in _torch.leaves((args, kwargs)) if type(x) is Squares]
        args, kwargs = _torch.map_only(cls, cls._real, (args, kwargs or {}))
        result = func(*args, **kwargs)
        for guard in filter(None, guards):
            gain.blame_use(guard.record, func, result)
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _torch.map_only(cls, cls._plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _plain(self) -> Tensor:
        """The squares without a graph, for ``__torch_dispatch__``, which runs below autograd."""
        if self._computed is not None:
            return self._computed.detach()
        return self._snapshot.rows() ** 2 * self._factor


def _squares(guard: Guard, factor: float = 1) -> Tensor:
    squares = _applied(_Squaring, guard.weight, factor)
    squares._weight, squares._snapshot, squares._factor = guard.weight, guard.snapshot(), factor
    return squares


def _square(func: Any, *args: Any, **kwargs: Any) -> Any:
    """``w.square()``, ``w ** 2`` or ``w * w``."""
    if not args or kwargs.keys() - {"exponent"} or type(weight := args[0]) is not GuardedWeight:
        return NotImplemented
    rest = [*args[1:], *kwargs.values()]
    if func in _PRODUCTS:
        is_square = len(args) == 2 and args[1] is weight
    else:
        is_square = _are_numbers(rest) and rest == ([] if func.__name__ == "square" else [2])
    return _squares(guard) if is_square and (guard := _learning_guard(weight)) else NotImplemented


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(x, int | float | str) for x in values)


def _norm(func: Any, *args: Any, **kwargs: Any) -> Any:
    """The 2-norm of all the elements. torch computes it, so that it has torch's rounding."""
    order = [x for x in (*args[1:2], kwargs.get("p"), kwargs.get("ord")) if x is not None]
    others = [*args[2:], *(x for name, x in kwargs.items() if name not in ("p", "ord"))]
    is_whole = args and _are_numbers(order) and all(x is None or x is False for x in others)
    # To linalg.norm, the order 2 of a matrix is its largest singular value.
    orders: list[Any] = [[], ["fro"]] if func is torch.linalg.norm else [[], ["fro"], [2]]
    if not (is_whole and order in orders and (guard := _learning_guard(args[0]))):
        return NotImplemented
    return _applied(_Total, args[0], [func(guard.rows(), *args[1:], **kwargs)], True)


_SUMS = Tensor.sum, torch.sum, Tensor.mean, torch.mean
_PRODUCTS = Tensor.mul, torch.mul, Tensor.__mul__, Tensor.__rmul__
_QUOTIENTS = Tensor.div, torch.div, Tensor.__truediv__
_POWERS = Tensor.square, torch.square, Tensor.pow, torch.pow, Tensor.__pow__
_NORMS = Tensor.norm, torch.norm, torch.linalg.norm, torch.linalg.vector_norm
HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((*_POWERS, *_PRODUCTS), _square),
    **dict.fromkeys(_NORMS, _norm),
}
