"""Lazy steps, which update only the rows that the gradient lists, and why a step cannot be one.

The other rows stay behind; see `_weight.behind`. Each row's *stamp* is the step, modulo 2¹⁵, up to
which it is current, and its *age* is the number of steps that it has missed. For each age, a *line*
holds the coefficients that apply that many steps of zero gradient at once. docs/idle-rows.md has
the mathematics.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._backends import default, faults, idle
from .._backends.idle import Lag
from .._backends.rules import Drift, Rule, Update
from .._core.bags import HALF_DTYPES
from .._core.pages import use_huge_pages
from .._extension import accepted, kernels
from .._weight.behind import Behind
from .._weight.gain import Cause
from .._weight.guard import GuardedWeight

STARTING = Cause("its state is new, or the step before was not deferred or not its optimizer's")
_COUPLED = Cause("with weight decay in its gradient, an idle row's steps have no closed form")
_NO_FORM = Cause("with this rule and these settings, an idle row's steps have no closed form")
_HALF = Cause("half precision is rounded at every step, which has no closed form")
_ON_DEVICE = Cause("its steps are counted or checked on the GPU, where the host does not see them")
_OTHER_STREAM = Cause("it is stepped on a stream that a CUDA graph could capture")
_STRIDED = Cause("its state is not contiguous")
_INEXACT = Cause("the series for its idle rows would not have met its error bound")

_MOST_AGE = 1 << 14  # which stamps can still tell apart
_ROW_WORK = 64  # what a row costs to catch up, beside its bytes
_GPU_HASTE = 64  # about how much faster a GPU catches rows up than the host advances lines
_NO_ROWS = range(0)


def oldest_age(table: Tensor) -> int:
    """The most steps that a row may miss.

    For a result of n, each step advances n lines and catches up 1/n of the table. This balances the
    two costs, and keeps the lines within 2 bytes a row, beside the stamps' 2.
    """
    line = 8 * (idle.WIDTH + 1) + table.itemsize * idle.WIDTH  # with its sums
    work = 3 * table.nbytes + _ROW_WORK * len(table)  # in bytes, with two states
    balance = math.isqrt(work // (line * (_GPU_HASTE if table.is_cuda else 1)))
    return max(min(balance, 2 * len(table) // line - 1, _MOST_AGE), 2)


class _Moment(NamedTuple):
    """All that a lazy step changes other than the rows, so that one assignment commits it."""

    steps: int  # since every row was current
    sums: Tensor | None  # from which the next lines are worked out, on the host
    lag: Lag


class Laggard:
    """Holds the memory, stamps and lines of a table whose rows are behind. It is a `CatchUp`."""

    def __init__(self, rule: Rule, drift: Drift, memory: list[Tensor]) -> None:
        weight, kept = memory[0], iter(memory[1:])
        self.states = tuple(kind and next(kept) for kind in rule.kept())  # in the rule's order
        self.oldest = oldest_age(weight)
        self._stream = torch.cuda.default_stream(weight.device) if weight.is_cuda else None
        use_huge_pages(stamps := weight.new_zeros((len(weight) + 1) // 2, dtype=torch.int32))
        states = (*(self.states[i] for i in drift.places), None, None, None)[:3]
        lines = weight.new_empty((0, idle.WIDTH))
        self.moment = _Moment(0, None, Lag(weight, states, stamps, 0, lines, bool(drift.quotient)))

    def __call__(self, ids: Tensor | None) -> Tensor:
        weight = self.moment.lag.weight
        if ids is None:
            self._catch_up([], range(len(weight)))
        else:
            self._catch_up([ids.to(weight.device)], _NO_ROWS)
        return weight

    def _catch_up(self, ids: Sequence[Tensor], rows: range) -> None:
        """Catch up rows on the default stream, as steps do, whatever the caller's stream."""
        lag, own = self.moment.lag, self._stream
        if own is None or (callers := torch.cuda.current_stream(own.device)) == own:
            return default(lag.weight).catch_up(lag, ids, rows)
        # A capture runs nothing, and its graph must neither repeat this nor depend on it.
        is_live = not faults.is_capturing(own.device)
        if is_live:
            own.wait_stream(callers)
        with torch.cuda.stream(own):
            default(lag.weight).catch_up(lag, ids, rows)
        if is_live:
            callers.wait_stream(own)

    def planned(self, sweep: Update, sums: Tensor, lines: Tensor) -> tuple[Update, _Moment]:
        """Turn a sweep into an update of its listed rows, and return it with the moment after it.

        This also catches up the next slice of the table, so that no row grows older than
        `oldest_age`. That is harmless if the step is not taken.
        """
        steps, _, lag = self.moment
        weight, states, stamps, _, _, is_series, _ = lag
        rows, turn = len(weight), steps % self.oldest
        self._catch_up([], range(rows * turn // self.oldest, rows * (turn + 1) // self.oldest))
        update = Update(weight, sweep.grad, sweep.rule, self.states, flushes=sweep.flushes, lag=lag)
        if not weight.is_cpu:
            lines = lines.pin_memory().to(weight.device, non_blocking=True)
        later = Lag(
            weight, states, stamps, (steps + 1) & idle.STAMP_MASK, lines, is_series, sweep.flushes
        )
        return update, _Moment(steps + 1, sums, later)


def why_never(rule: Rule, table: Tensor, is_capturable: bool = False) -> Cause | None:
    """Why every step of a table under this rule is a sweep, if so."""
    if table.dtype in HALF_DTYPES:
        return _HALF
    if rule.drift() is None:
        return _COUPLED if rule.weight_decay else _NO_FORM
    return _ON_DEVICE if is_capturable else None


class LazyStep(NamedTuple):
    """A step of the listed rows, after which the others are one more step behind."""

    update: Update
    behind: Behind
    laggard: Laggard
    moment: _Moment

    def commit(self) -> None:
        """Count the step, once the listed rows have taken it. It is safe to repeat."""
        self.laggard.moment = self.moment
        if self.behind.catch_up is not self.laggard:
            self.laggard(None)  # a signal handler has opened the table in the middle of the step


def lazy_step(behind: Behind, sweep: Update, may_skip: bool) -> LazyStep | Cause:
    """Plan a lazy step in place of a sweep whose rule has a closed form, or return why not.

    The caller holds the lock until it has committed. With ``may_skip``, the optimizer is one whose
    steps the device skips after bad input.
    """
    weight, states = behind.weight, [x for x in sweep.states if x is not None]
    if behind.pinned_by:
        return behind.pinned_by
    if weight.is_cuda and _torch.current_stream(weight.get_device()):  # the default is 0
        return _OTHER_STREAM
    if may_skip and default(weight).is_queued and faults.watch().is_unsettled():
        return _ON_DEVICE
    if not (type(weight) is GuardedWeight and behind.is_watching(states) and _torch.is_eager()):
        return behind.used_by or STARTING
    laggard: Any = behind.catch_up
    if laggard is None:
        if cause := behind.why_exposed():
            return cause
        if not all(x.is_contiguous() for x in states):
            return _STRIDED
    drift: Any = sweep.rule.drift()
    old, oldest = (laggard.moment.sums, laggard.oldest) if laggard else (None, 1)
    if (lines := accepted(kernels.advance(old, drift, oldest, weight.dtype))) is None:
        return _INEXACT
    laggard = laggard or behind.begin(states, partial(Laggard, sweep.rule, drift))
    update, moment = laggard.planned(sweep, *lines)
    return LazyStep(update, behind, laggard, moment)
