"""The optimizers' rules, a record each. The C++ and Triton kernels have the same formulas.

A rule's fields are its numbers, in the kernels' order, and its class name is the kernels' name for
it. ``apply`` takes some rows' weights, gradient and states, changes the states in place, and
returns the new weights.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._core.parts import Gradient, Rows
from .idle import Lag


class State(NamedTuple):
    """A tensor that a rule keeps for each parameter, in the parameter's sum dtype."""

    name: str
    by_row: bool = False  # it has one number a row, and not one an element
    first: str | None = None  # the setting that has its first value, which is otherwise 0
    only_with: str | None = None  # a field of the rule. If that is 0, this state is None


class Idle(Enum):
    """What a zero gradient does to a row and its state."""

    STAYS = "nothing"
    MOVES = "it may change them"
    DECAYS = "it shrinks the state, and denormal numbers there make no difference"


class Quotient(NamedTuple):
    """The move ``size * mean / (√square * correction + eps)``, by the first two states."""

    size: float
    correction: float
    eps: float


class Drift(NamedTuple):
    """A step with a zero gradient, in a form of which any number can be taken at once.

    Each state is multiplied by its scale. With ``m`` the first of them, the weight becomes
    ``keep * w + push * m``, and ``m`` gains ``pull * w``. Then any quotient is subtracted.
    """

    places: tuple[int, ...] = ()  # of those states among the rule's
    scales: tuple[float, ...] = ()
    keep: float = 1
    push: float = 0
    pull: float = 0
    quotient: Quotient | None = None


@dataclass
class Rule:
    """One step's numbers. The formula sees ``sign * grad + weight_decay * weight``."""

    STATES: ClassVar[tuple[State, ...]] = ()
    sign: float
    weight_decay: float

    def idle(self) -> Idle:
        return Idle.MOVES

    def drift(self) -> Drift | None:
        """What a zero gradient does, or None if many such steps have no closed form."""
        return None

    def kept(self) -> list[State | None]:
        """The rule's states, with None for each that these settings do not need."""
        return [None if x.only_with and not vars(self)[x.only_with] else x for x in self.STATES]


_LEAST_EPS = 1e-30  # with less, a row that has never had a gradient may divide 0 by 0


def _decays_under(eps: float) -> Idle:
    return Idle.DECAYS if eps >= 1e-10 else Idle.MOVES  # which drowns a denormal square's root


@dataclass
class Sgd(Rule):
    lr: float

    def idle(self) -> Idle:
        return Idle.MOVES if self.weight_decay else Idle.STAYS

    def drift(self) -> Drift:
        return Drift(keep=1 - self.lr * self.weight_decay)

    def apply(self, w: Tensor, g: Tensor) -> Tensor:
        return w - self.lr * g


@dataclass
class Momentum(Rule):
    STATES = (State("momentum_buffer"),)
    lr: float
    momentum: float
    gain: float  # 1 - dampening
    nesterov: float

    def idle(self) -> Idle:
        return Idle.DECAYS

    def drift(self) -> Drift:
        pull, share = self.gain * self.weight_decay, self.momentum if self.nesterov else 1
        keep = 1 - self.lr * (share * pull + bool(self.nesterov) * self.weight_decay)
        return Drift((0,), (self.momentum,), keep, -self.lr * share * self.momentum, pull)

    def apply(self, w: Tensor, g: Tensor, velocity: Tensor) -> Tensor:
        velocity.mul_(self.momentum).add_(g, alpha=self.gain)
        return w - self.lr * (g + self.momentum * velocity if self.nesterov else velocity)


@dataclass
class Adagrad(Rule):
    STATES = (State("sum", first="initial_accumulator_value"),)
    lr: float
    eps: float

    def idle(self) -> Idle:
        return Idle.MOVES if self.weight_decay or not self.eps else Idle.STAYS  # 0 / 0 is NaN

    def apply(self, w: Tensor, g: Tensor, squares: Tensor) -> Tensor:
        return w - self.lr * g / (squares.addcmul_(g, g).sqrt() + self.eps)


class RowwiseAdagrad(Adagrad):
    STATES = (Adagrad.STATES[0]._replace(by_row=True),)

    def apply(self, w: Tensor, g: Tensor, squares: Tensor) -> Tensor:
        squares += g.square().flatten(1).mean(1)
        return w - self.lr * g / (squares.sqrt() + self.eps).view(-1, *[1] * (g.dim() - 1))


@dataclass
class RmsProp(Rule):
    STATES = (
        State("square_avg"),
        State("momentum_buffer", only_with="momentum"),
        State("grad_avg", only_with="centered"),
    )
    lr: float
    alpha: float
    gain: float  # 1 - alpha
    eps: float
    momentum: float
    centered: float

    def idle(self) -> Idle:
        return _decays_under(self.eps)

    def drift(self) -> Drift | None:
        if self.weight_decay or self.eps < _LEAST_EPS:
            return None
        scales = self.momentum, self.alpha, 1 - self.gain
        return Drift((1, 0, 2), scales, push=-self.lr * self.momentum)

    def apply(self, w: Tensor, g: Tensor, square: Tensor, velocity: Any, mean: Any) -> Tensor:
        square.mul_(self.alpha).addcmul_(g, g, value=self.gain)
        spread = square - mean.lerp_(g, self.gain).square() if self.centered else square
        g = g / (spread.sqrt() + self.eps)
        return w - self.lr * (velocity.mul_(self.momentum).add_(g) if self.momentum else g)


@dataclass
class Adam(Rule):
    STATES: ClassVar[tuple[State, ...]] = State("exp_avg"), State("exp_avg_sq")
    step_size: float  # lr / (1 - β₁ᵗ)
    gain1: float  # 1 - β₁
    beta2: float
    gain2: float  # 1 - β₂
    correction: float  # 1 / √(1 - β₂ᵗ)
    eps: float
    keep: float  # what decoupled weight decay leaves of the weights

    def idle(self) -> Idle:
        return _decays_under(self.eps)

    def drift(self) -> Drift | None:
        if self.weight_decay or self.eps < _LEAST_EPS:
            return None
        quotient = Quotient(self.step_size, self.correction, self.eps)
        return Drift((0, 1), (1 - self.gain1, self.beta2), self.keep, quotient=quotient)

    def apply(self, w: Tensor, g: Tensor, mean: Tensor, square: Tensor, most: Any = None) -> Tensor:
        mean.lerp_(g, self.gain1)
        square.mul_(self.beta2).addcmul_(g, g, value=self.gain2)
        if most is not None:
            square = torch.maximum(most, square, out=most)
        return self.keep * w - self.step_size * mean / (square.sqrt() * self.correction + self.eps)


class AmsGrad(Adam):
    STATES = *Adam.STATES, State("max_exp_avg_sq")

    def drift(self) -> Drift | None:
        """As Adam's. An idle row's square only shrinks, so its maximum stays as it is."""
        if (own := super().drift()) is None:
            return None
        return own._replace(places=(0, 2, 1), scales=(1 - self.gain1, 1, self.beta2))


@dataclass
class Ftrl(Rule):
    STATES = State("z"), State("n")
    inverse_lr: float
    l1: float
    l2: float
    beta: float

    def apply(self, w: Tensor, g: Tensor, z: Tensor, n: Tensor) -> Tensor:
        old_root = n.sqrt()
        root = n.addcmul_(g, g).sqrt()
        growth = torch.where(root == 0, 0, g * g / (root + old_root))
        z += g - growth * self.inverse_lr * w
        divisor = (self.beta + root) * self.inverse_lr + self.l2
        is_zero = (z.abs() <= self.l1) | (divisor == 0)
        return torch.where(is_zero, 0, (z.sign() * self.l1 - z) / divisor)


RULES = Sgd, Momentum, Adagrad, RowwiseAdagrad, RmsProp, Adam, AmsGrad, Ftrl


class Clock(NamedTuple):
    """The counter that a step keeps on the device, so that the host need not sync.

    With ``lr``, ``steps`` is the float64 count of steps taken. The rule's numbers are then those
    for a learning rate of 1, and the device works out the true ones. Without ``lr``, ``steps``
    counts the steps that were skipped after bad input.
    """

    steps: Tensor | None
    lr: Tensor | None = None  # float64
    lr_decay: float = 0


class Update(NamedTuple):
    """One step of one parameter."""

    parameter: Tensor
    grad: Tensor | Rows | Gradient  # a tensor has every row, in the parameter's sum dtype
    rule: Rule
    states: tuple[Tensor | None, ...] = ()
    seed: int = 0  # for rounding half types
    sweeps: bool = False  # the rows that a `Gradient` does not list take a zero one
    flushes: bool = False  # denormal numbers may count as zero
    marks: Tensor | None = None  # uint8; each row that the gradient lists gets a 1
    clock: Clock | None = None  # with one, the step skips itself after bad input
    lag: Lag | None = None  # the listed rows are first caught up, and get the next stamp

    def written(self) -> tuple[Tensor | None, Tensor]:
        """The indices, or None for every row, and the values of a gradient that has them."""
        assert not isinstance(self.grad, Gradient)
        return self.grad if isinstance(self.grad, Rows) else (None, self.grad)

    def mark(self) -> None:
        if self.marks is not None and isinstance(self.grad, Rows):
            self.marks.index_fill_(0, self.grad.indices[0], 1)


def round_at_random(x: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """One of the two nearest values of a half type, with the odds that keep the mean exact."""
    near = x.to(dtype)
    far = torch.nextafter(near, torch.where(x > near, torch.inf, -torch.inf).to(dtype))
    odds = (x - near) / (far.float() - near)
    return torch.where(torch.rand(x.shape, generator=generator, device=x.device) < odds, far, near)
