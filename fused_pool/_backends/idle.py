"""Any number of idle steps in closed form. docs/idle-rows.md derives it.

A row's *age* is the number of steps that it has missed, and each age has a *line* of numbers that
takes a row through all of them. The lines are float64 and on the host, whatever the table.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .rules import Drift, Quotient, Stamp

Lines: TypeAlias = NDArray[np.float64]  # by age, from 0

# A line's numbers, in the kernels' order. The first six are those of a `Drift`. SLACK is by how
# much the series' error is still below its bound, and the series' coefficients start at SERIES.
KEEP, PUSH, PULL, SCALE0, SCALE1, SCALE2, CENTRE, SLACK, SERIES = range(9)
TERMS = 16
WIDTH = SERIES + TERMS
STAMP_MASK = 0x7FFF

NO_STEPS = np.zeros((1, WIDTH))
NO_STEPS[0, [KEEP, SCALE0, SCALE1, SCALE2]] = 1
_NEGLIGIBLE = 2**-10  # the share of a line's slack below which a step's move is left out


class Lag(NamedTuple):
    """A contiguous table whose rows may be behind, as the kernels take it."""

    weight: Tensor
    states: tuple[Tensor | None, ...]  # three, in the order of their `Drift`
    stamp: Stamp
    lines: Tensor  # in the table's dtype, and on its device
    is_series: bool
    flushes: bool  # denormal numbers may count as zero


def advanced(lines: Lines, drift: Drift, oldest: int, limits: np.finfo) -> Lines | None:
    """The lines after one more step, up to an age. None if the series would not be exact enough.

    ``limits`` are those of the table's dtype, whose ``eps`` bounds the series' relative error.
    """
    keep, scales, old = drift.keep, (*drift.scales, 1, 1, 1)[:3], lines[:oldest]
    new = np.empty((len(old) + 1, WIDTH))
    new[0], aged = NO_STEPS, new[1:]
    with np.errstate(all="ignore"):  # what is not finite fails the bound
        factors = keep, keep, scales[0], *scales, 1, abs(keep), *[keep] * TERMS
        np.multiply(old, factors, out=aged)
        if drift.push or drift.pull:
            aged[:, KEEP : PUSH + 1] += drift.push * old[:, PULL : SCALE0 + 1]
            aged[:, PULL : SCALE0 + 1] += drift.pull * old[:, KEEP : PUSH + 1]
        for column in aged[:, SCALE1], aged[:, SCALE2]:  # an infinite square must stay so
            np.copysign(np.maximum(abs(column), limits.tiny), column, out=column)
        if drift.quotient:
            aged[0, CENTRE] = limits.dtype.type(_centre(drift.quotient, *scales[:2]))
            _add_move(aged, drift.quotient, float(limits.eps))
    return new if aged[:, SLACK].min() >= 0 else None


def _centre(quotient: Quotient, beta1: float, beta2: float) -> float:
    """A value of e that is near those of the coming steps, for as long as they matter."""
    memory, decay = 1 / (1 - np.float64(beta1)), np.float64(beta2)
    bias = 1 - (1 - quotient.correction**-2) * decay ** (memory / 2)
    return quotient.eps * np.sqrt(bias / decay ** (2.5 * memory))


def _add_move(lines: Lines, quotient: Quotient, tolerance: float) -> None:
    """Add this step's ``u / (r + e)`` to each line's Chebyshev series, and count its error."""
    size, correction, eps = quotient
    e = (eps / correction) / np.sqrt(lines[:, SCALE1])
    u, ratio = (size / eps) * lines[:, SCALE0] * e, lines[:, CENTRE] / e
    errors = abs(u) * np.maximum(ratio, 1)  # if the move is left out, as old lines' are
    (needed,) = np.nonzero(errors > _NEGLIGIBLE * lines[:, SLACK])
    count = needed[-1] + 1 if len(needed) else 0
    u, ratio, root = u[:count], ratio[:count], np.sqrt(ratio[:count])
    rho = (1 - root) / (1 + root)
    terms = np.empty((TERMS + 1, count))
    terms[0], terms[1:] = 2 * u * root, rho
    np.multiply.accumulate(terms, out=terms)
    terms[0] /= 2
    lines[:count, SERIES:] += terms[:TERMS].T
    errors[:count] = abs(terms[TERMS]) / (1 - abs(rho)) - tolerance * abs(u) * np.minimum(ratio, 1)
    lines[:, SLACK] -= errors
