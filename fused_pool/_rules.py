"""The optimizers' rules in tensor operations. csrc/cpu/simd/rules.h has the same ones for the CPU.

A rule takes the weights, gradient and states of some rows, and its numbers. It changes the states
in place and returns the new weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Update(NamedTuple):
    """One step of one parameter. The rule sees ``sign * grad + weight_decay * weight``."""

    parameter: Tensor
    states: tuple[Tensor, ...]
    indices: Tensor | None  # [1, n], sorted and distinct; None for every row
    values: Tensor  # in the parameter's sum dtype
    rule: str
    numbers: tuple[float, ...]
    sign: float
    weight_decay: float
    seed: int  # for rounding half types


def sgd(w: Tensor, g: Tensor, lr: float) -> Tensor:
    return w - lr * g


def momentum(
    w: Tensor, g: Tensor, velocity: Tensor, lr: float, momentum: float, gain: float, nesterov: float
) -> Tensor:
    velocity.mul_(momentum).add_(g, alpha=gain)
    return w - lr * (g + momentum * velocity if nesterov else velocity)


def adagrad(w: Tensor, g: Tensor, squares: Tensor, lr: float, eps: float) -> Tensor:
    return w - lr * g / (squares.addcmul_(g, g).sqrt() + eps)


def rowwise_adagrad(w: Tensor, g: Tensor, squares: Tensor, lr: float, eps: float) -> Tensor:
    squares += g.square().flatten(1).mean(1)
    return w - lr * g / (squares.sqrt() + eps).view(-1, *[1] * (g.dim() - 1))


def amsgrad(
    w: Tensor, g: Tensor, mean: Tensor, square: Tensor, most: Tensor | None, *numbers: float
) -> Tensor:
    step_size, gain1, beta2, gain2, correction, eps, keep = numbers
    mean.lerp_(g, gain1)
    square.mul_(beta2).addcmul_(g, g, value=gain2)
    if most is not None:
        square = torch.maximum(most, square, out=most)
    return keep * w - step_size * mean / (square.sqrt() * correction + eps)


def adam(w: Tensor, g: Tensor, mean: Tensor, square: Tensor, *numbers: float) -> Tensor:
    return amsgrad(w, g, mean, square, None, *numbers)


def ftrl(w: Tensor, g: Tensor, z: Tensor, n: Tensor, *numbers: float) -> Tensor:
    inverse_lr, l1, l2, beta = numbers
    old_root = n.sqrt()
    root = n.addcmul_(g, g).sqrt()
    growth = torch.where(root == 0, 0, g * g / (root + old_root))
    z += g - growth * inverse_lr * w
    divisor = (beta + root) * inverse_lr + l2
    return torch.where((z.abs() <= l1) | (divisor == 0), 0, (z.sign() * l1 - z) / divisor)


RULES: dict[str, Callable[..., Tensor]] = {
    rule.__name__: rule for rule in (sgd, momentum, adagrad, rowwise_adagrad, adam, amsgrad, ftrl)
}


def round_at_random(x: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """One of the two nearest values of a half type, with the odds that keep the mean exact."""
    near = x.to(dtype)
    far = torch.nextafter(near, torch.where(x > near, torch.inf, -torch.inf).to(dtype))
    odds = (x - near) / (far.float() - near)
    return torch.where(torch.rand(x.shape, generator=generator, device=x.device) < odds, far, near)
