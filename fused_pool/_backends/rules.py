"""The optimizers' rules in tensor operations. The C++ and Triton kernels have the same ones.

A rule's fields are its numbers, in the kernels' order, and its class name is the kernels' name for
it. ``apply`` takes some rows' weights, gradient and states, changes the states in place, and
returns the new weights.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sgd(NamedTuple):
    lr: float

    def apply(self, w: Tensor, g: Tensor) -> Tensor:
        return w - self.lr * g


class Momentum(NamedTuple):
    lr: float
    momentum: float
    gain: float  # 1 - dampening
    nesterov: float

    def apply(self, w: Tensor, g: Tensor, velocity: Tensor) -> Tensor:
        velocity.mul_(self.momentum).add_(g, alpha=self.gain)
        return w - self.lr * (g + self.momentum * velocity if self.nesterov else velocity)


class Adagrad(NamedTuple):
    lr: float
    eps: float

    def apply(self, w: Tensor, g: Tensor, squares: Tensor) -> Tensor:
        return w - self.lr * g / (squares.addcmul_(g, g).sqrt() + self.eps)


class RowwiseAdagrad(Adagrad):
    def apply(self, w: Tensor, g: Tensor, squares: Tensor) -> Tensor:
        squares += g.square().flatten(1).mean(1)
        return w - self.lr * g / (squares.sqrt() + self.eps).view(-1, *[1] * (g.dim() - 1))


class Adam(NamedTuple):
    step_size: float  # lr / (1 - β₁ᵗ)
    gain1: float  # 1 - β₁
    beta2: float
    gain2: float  # 1 - β₂
    correction: float  # 1 / √(1 - β₂ᵗ)
    eps: float
    keep: float  # what decoupled weight decay leaves of the weights

    def apply(self, w: Tensor, g: Tensor, mean: Tensor, square: Tensor, most: Any = None) -> Tensor:
        mean.lerp_(g, self.gain1)
        square.mul_(self.beta2).addcmul_(g, g, value=self.gain2)
        if most is not None:
            square = torch.maximum(most, square, out=most)
        return self.keep * w - self.step_size * mean / (square.sqrt() * self.correction + self.eps)


class AmsGrad(Adam):
    """Adam with a third state, the largest second moment so far."""


class Ftrl(NamedTuple):
    inverse_lr: float
    l1: float
    l2: float
    beta: float

    def apply(self, w: Tensor, g: Tensor, z: Tensor, n: Tensor) -> Tensor:
        inverse_lr, l1, l2, beta = self
        old_root = n.sqrt()
        root = n.addcmul_(g, g).sqrt()
        growth = torch.where(root == 0, 0, g * g / (root + old_root))
        z += g - growth * inverse_lr * w
        divisor = (beta + root) * inverse_lr + l2
        return torch.where((z.abs() <= l1) | (divisor == 0), 0, (z.sign() * l1 - z) / divisor)


Rule = Sgd | Momentum | Adagrad | RowwiseAdagrad | Adam | AmsGrad | Ftrl


class Update(NamedTuple):
    """One step of one parameter. The rule sees ``sign * grad + weight_decay * weight``."""

    parameter: Tensor
    states: tuple[Tensor, ...]
    indices: Tensor | None  # [1, n], sorted and distinct; None for every row
    values: Any  # in the parameter's sum dtype; for `update_at_once`, also a deferred one's parts
    rule: Rule
    sign: float
    weight_decay: float
    seed: int  # for rounding half types
    sweeps: bool = False  # the rows that the parts do not list take a zero gradient
    flushes: bool = False  # denormal numbers may count as zero
    marks: Tensor | None = None  # uint8; each row that the gradient lists gets a 1

    def mark(self) -> None:
        if self.marks is not None and self.indices is not None:
            self.marks.index_fill_(0, self.indices[0], 1)


def round_at_random(x: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """One of the two nearest values of a half type, with the odds that keep the mean exact."""
    near = x.to(dtype)
    far = torch.nextafter(near, torch.where(x > near, torch.inf, -torch.inf).to(dtype))
    odds = (x - near) / (far.float() - near)
    return torch.where(torch.rand(x.shape, generator=generator, device=x.device) < odds, far, near)
