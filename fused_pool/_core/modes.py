"""The ways to pool a bag. Tensor operations read all of a mode from its record here."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Denominator:
    """What a bag's sum is divided by: ``root(Σ term(weight))``."""

    term: Callable[[Tensor], Tensor]
    root: Callable[[Tensor], Tensor]
    inverse_root: Callable[[Tensor], Tensor]

    def divide(self, sums: Tensor, totals: Tensor) -> Tensor:
        """Each bag's row over the root of its total, or zeros where that is zero."""
        denominators = self.root(totals).to(sums.dtype)[:, None]
        return torch.where(denominators == 0, 0, sums / denominators)


@dataclass(frozen=True, eq=False)
class Mode:
    """A reduction: a weighted sum, which may have a denominator, or a maximum."""

    name: str
    code: int  # as in csrc/cpu/types.h; a kernel refuses a code that it does not know
    denominator: Denominator | None = None
    is_max: bool = False  # it takes no weights, and its gradient follows the argmax


SUM = Mode("sum", 0)
MEAN = Mode("mean", 1, Denominator(lambda w: w, lambda total: total, torch.reciprocal))
SQRTN = Mode("sqrtn", 2, Denominator(lambda w: w * w, torch.sqrt, torch.rsqrt))
MAX = Mode("max", 3, is_max=True)
MODES = {mode.name: mode for mode in (SUM, MEAN, SQRTN, MAX)}
# A copy of the row of a bag of one. The padding row is read too, but gets no gradient.
UNPOOLED = Mode("none", 4)


def mode_named(name: str) -> Mode:
    if not isinstance(name, str) or name not in MODES:
        *others, last = map(repr, MODES)
        raise ValueError(f"mode is {name!r}; expected {', '.join(others)} or {last}")
    return MODES[name]
