"""The data with which rows take any number of missed steps at once. docs/idle-rows.md derives it.

A row's *stamp* is the step up to which it is current, and its *age* is the number of steps that it
has missed. Each age has a *line* of coefficients that takes a row through all of them.
"""

from typing import NamedTuple

from torch import Tensor

# The places of a line's numbers, as in csrc/cpu/kernels.h. Its coefficients start at SERIES.
KEEP, PUSH, PULL, SCALE0, SCALE1, SCALE2, LOSS, CENTRE, SERIES = range(9)
TERMS = 16
WIDTH = SERIES + TERMS
STAMP_MASK = 0x7FFF  # stamps count steps in 15 bits


class Lag(NamedTuple):
    """A contiguous table whose rows may be behind. A row's age is ``now`` less its stamp."""

    weight: Tensor
    states: tuple[Tensor | None, ...]  # three, in the order of their `rules.Drift`
    stamps: Tensor  # int32, each of which holds those of two rows
    now: int
    lines: Tensor  # by age, in the table's dtype and on its device
    is_series: bool
    flushes: bool = False  # denormal numbers may count as zero
