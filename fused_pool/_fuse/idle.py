"""Steps that leave a table's idle rows behind, and the reasons why a step cannot."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from .._backends import default, faults, idle
from .._backends.idle import Lag, Lines
from .._backends.rules import Drift, Rule, Stamp, Update
from .._core.bags import HALF_DTYPES
from .._core.parts import Product, Rows
from .._extension import use_huge_pages
from .._weight.gain import Cause
from .._weight.guard import Guard

STARTING = Cause("it is the first step, or its state is new")
_COUPLED = Cause("with weight decay in its gradient, an idle row's steps have no closed form")
_NO_FORM = Cause("with this rule and these settings, an idle row's steps have no closed form")
_HALF = Cause("half precision is rounded at every step, which has no closed form")
_ON_DEVICE = Cause("its steps are counted or checked on the GPU, where the host does not see them")
_STRIDED = Cause("its state is not contiguous")
_BUSY = Cause("a batch has more ids than half its rows")
_INEXACT = Cause("the series for its idle rows would not have met its error bound")

_MOST_IDS_A_ROW = 0.5  # of a step, beyond which a sweep is faster
_MOST_AGE = 1 << 14  # which stamps can still tell apart
_GPU_HASTE = 64  # about how much faster a GPU catches rows up than the host advances lines
_LIMITS = {torch.float32: np.finfo(np.float32), torch.float64: np.finfo(np.float64)}
_NO_ROWS = range(0)


def oldest_age(table: Tensor) -> int:
    """The most steps that a row may miss.

    Each step advances that many lines, and catches up that share of the table. This balances the
    two, and keeps the lines within 2 bytes a row, beside the stamps' 2.
    """
    line = idle.WIDTH * (8 + table.itemsize)
    balance = math.isqrt(3 * table.nbytes // (line * (_GPU_HASTE if table.is_cuda else 1)))
    return max(min(balance, 2 * len(table) // line - 1, _MOST_AGE), 2)


class _Moment(NamedTuple):
    """All that a step changes beside the rows, so that one assignment commits it."""

    steps: int  # since every row was current
    lines: Lines
    lag: Lag


class Laggard:
    """The memory of a table whose rows are behind, and the `CatchUp` that its guard calls."""

    def __init__(self, rule: Rule, drift: Drift, memory: list[Tensor]) -> None:
        weight, kept = memory[0], iter(memory[1:])
        self.states = tuple(kind and next(kept) for kind in rule.kept())  # in the rule's order
        self.oldest = oldest_age(weight)
        self._stream = torch.cuda.current_stream(weight.device) if weight.is_cuda else None
        use_huge_pages(stamps := weight.new_zeros((len(weight) + 1) // 2, dtype=torch.int32))
        states = (*(self.states[i] for i in drift.places), None, None, None)[:3]
        lines = _for_kernels(idle.NO_STEPS, weight)
        lag = Lag(weight, states, Stamp(stamps, 0), lines, drift.quotient is not None, False)
        self.moment = _Moment(0, idle.NO_STEPS, lag)

    def __call__(self, ids: Tensor | None) -> Tensor:
        weight = self.moment.lag.weight
        if ids is None:
            self._catch_up([], range(len(weight)))
        else:
            self._catch_up([ids.to(weight.device)], _NO_ROWS)
        return weight

    def _catch_up(self, ids: Sequence[Tensor], rows: range) -> None:
        """Lookups on any stream come here, so the writes all go to the stream of the steps."""
        lag, own = self.moment.lag, self._stream
        work = partial(default(lag.weight).catch_up, lag, ids, rows)
        if own is None or (callers := torch.cuda.current_stream(own.device)) == own:
            return work()
        # A capture runs nothing, and its graph must neither repeat this nor depend on it.
        is_live = not faults.is_capturing(own.device)
        if is_live:
            own.wait_stream(callers)
        with torch.cuda.stream(own):
            work()
        if is_live:
            callers.wait_stream(own)

    def planned(self, update: Update, lines: Lines) -> tuple[Update, _Moment]:
        """A sweep's update for its listed rows alone, and the moment that follows it.

        It catches up those rows, which their lookups have mostly done, and this step's share of
        the others. Whether or not the step is taken, that changes no row's value.
        """
        steps, _, lag = self.moment
        rows, turn = len(lag.weight), steps % self.oldest
        share = range(rows * turn // self.oldest, rows * (turn + 1) // self.oldest)
        self._catch_up(_ids_of(update.grad), share)
        stamp = Stamp(lag.stamp.stamps, (steps + 1) & idle.STAMP_MASK)
        lag = lag._replace(stamp=stamp, lines=_for_kernels(lines, lag.weight), flushes=update.flushes)
        own = {"parameter": lag.weight, "states": self.states, "sweeps": False, "stamp": stamp}
        return update._replace(**own), _Moment(steps + 1, lines, lag)


def _for_kernels(lines: Lines, table: Tensor) -> Tensor:
    with np.errstate(all="ignore"):
        on_host = torch.from_numpy(lines.astype(_LIMITS[table.dtype].dtype))
    return on_host if table.is_cpu else on_host.pin_memory().to(table.device, non_blocking=True)


def _ids_of(gradient: Any) -> list[Tensor]:
    listed = [x for x in gradient.parts if isinstance(x, Product | Rows)]
    return [x.bags.ids if isinstance(x, Product) else x.indices for x in listed]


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
    laggard: Laggard
    moment: _Moment

    def commit(self) -> None:
        self.laggard.moment = self.moment


def lazy_step(guard: Guard, sweep: Update, may_skip: bool) -> LazyStep | Cause:
    """What takes the place of a sweep whose rule has a closed form, or why nothing can.

    The caller holds the lock until it has committed. With ``may_skip``, the optimizer is one whose
    steps the device skips after bad input.
    """
    weight, states = guard.weight, [x for x in sweep.states if x is not None]
    watch = faults.watch()
    if guard.pinned_by:
        return guard.pinned_by
    if may_skip and default(weight).is_queued and (watch.depth or watch.unchecked()):
        return _ON_DEVICE
    if sum(map(Tensor.numel, _ids_of(sweep.grad))) > _MOST_IDS_A_ROW * len(weight):
        return _BUSY
    if not (guard.is_watching(states) and _torch.is_eager()):
        return guard.opened_by or STARTING
    laggard = guard.catch_up
    if not isinstance(laggard, Laggard):
        if cause := guard.why_exposed():
            return cause
        if not all(x.is_contiguous() for x in states):
            return _STRIDED
    rule = type(sweep.rule)(*map(float, vars(sweep.rule).values()))  # a setting may be a tensor
    drift: Any = rule.drift()
    if isinstance(laggard, Laggard):
        lines, oldest = laggard.moment.lines, laggard.oldest
    else:
        lines, oldest = idle.NO_STEPS, 1
    if (advanced := idle.advanced(lines, drift, oldest, _LIMITS[weight.dtype])) is None:
        return _INEXACT
    if not isinstance(laggard, Laggard):
        laggard = guard.fall_behind(partial(Laggard, rule, drift))
    update, moment = laggard.planned(sweep, advanced)
    return LazyStep(update, laggard, moment)
