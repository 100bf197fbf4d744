"""Takes all the steps that some idle rows have missed, at once. docs/idle-rows.md has the formula.

One launch both claims a row and writes it, so no interrupt can come between the two.
"""

from collections.abc import Sequence
from itertools import product

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import idle
from ..idle import Lag
from . import launch
from .launch import Variant, address, divide, integers, kernel, own_vector, pointer, root, whole

_KEEP, _PUSH, _PULL, _SCALE0 = map(tl.constexpr, (idle.KEEP, idle.PUSH, idle.PULL, idle.SCALE0))
_LOSS, _CENTRE, _SERIES = map(tl.constexpr, (idle.LOSS, idle.CENTRE, idle.SERIES))
_TERMS, _WIDTH, _MASK = map(tl.constexpr, (idle.TERMS, idle.WIDTH, idle.STAMP_MASK))
_BUSY = tl.constexpr(idle.STAMP_MASK + 1)  # a stamp's spare bit


@triton.jit
def _claim(
    stamps: tl.tensor, row: tl.tensor, used: tl.tensor, now: tl.tensor, ages: tl.tensor
) -> tl.tensor:
    """Stamp the rows, and return their ages. Of several that name one row, all but one get 0."""
    # Atomics take whole words. Whoever sets the spare bit has the row until it clears that.
    word, shift = pointer(stamps, tl.uint32, 1) + (row >> 1), (row & 1).to(tl.uint32) * 16
    age = (now - (tl.load(word, used, 0) >> shift)) & _MASK
    used &= (age > 0) & (age < ages)  # one that has taken a step which is yet to be counted is not
    old = tl.atomic_or(word, tl.full((), _BUSY, tl.uint32) << shift, used, sem="relaxed") >> shift
    used &= old & _BUSY == 0
    tl.atomic_xor(word, (((old & _MASK) ^ now) | _BUSY) << shift, used, sem="relaxed")
    return tl.where(used, (now - old) & _MASK, 0).to(tl.int32)


@triton.jit
def _sum_series(line: tl.tensor, used: tl.tensor, r: tl.tensor) -> tl.tensor:
    """The sum of u / (r + e) over the missed steps, by Clenshaw's recurrence."""
    centre = tl.load(line + _CENTRE, used, 1)
    inverse = divide(tl.full((1, 1), 1, r.dtype), r + centre)
    q = 1 - 2 * centre * inverse
    near, far = tl.zeros_like(r), tl.zeros_like(r)
    for p in tl.static_range(_TERMS - 1, 0, -1):
        near, far = 2 * q * near + (tl.load(line + _SERIES + p, used, 0) - far), near
    return (q * near + (tl.load(line + _SERIES, used, 0) - far)) * inverse


@triton.jit
def _scaled(
    line: tl.tensor, used: tl.tensor, x: tl.tensor, STATE: tl.constexpr, IS_MEAN: tl.constexpr
) -> tl.tensor:
    """A mean loses a share of itself, as in torch: a rounded scale near 1 errs one way."""
    result = tl.load(line + _SCALE0 + STATE, used, 0) * x
    if IS_MEAN:
        loss = tl.load(line + _LOSS, used, 0)
        result = tl.where(loss < 0.5, x - loss * x, result)
    return result


@kernel
def _catch_up(
    table: tl.int64,
    state0: tl.int64,
    state1: tl.int64,
    state2: tl.int64,
    rows: tl.int64,
    dim: tl.int64,
    stamps: tl.int64,
    now: tl.int64,
    lines: tl.int64,
    ages: tl.int64,
    ids: tl.int64,  # or 0, for the rows from `first` on
    is_64: tl.int64,
    first: tl.int64,
    count: tl.int64,
    IS_SERIES: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,  # and as many threads
) -> None:
    own = tl.arange(0, ROWS)
    place = tl.program_id(0).to(tl.int64) * ROWS + own
    is_given = place < count
    row = tl.where(ids != 0, integers(ids, is_64, place, is_given & (ids != 0)), first + place)
    age = _claim(stamps, row, is_given & (row >= 0) & (row < rows), now.to(tl.uint32), ages)
    # Those rows make a matrix, which the threads go through a tile at a time.
    tile, tiles = tl.zeros((), tl.int64), tl.where(tl.max(age) > 0, dim // LANES, 0)
    while tile < tiles:
        whose, column = own_vector(tile, dim, LANES, ROWS)
        whose = whose.to(tl.int32).reshape(ROWS)
        its_row, its_age = tl.gather(row, whose, 0)[:, None], tl.gather(age, whose, 0)[:, None]
        line, used = pointer(lines, SUM, 1) + its_age * _WIDTH, its_age > 0
        at = its_row * whole(dim, LANES) + column + tl.arange(0, LANES)[None, :]
        weights, means = pointer(table, SUM, LANES) + at, pointer(state0, SUM, LANES) + at
        w, m = tl.load(weights, used, 0), tl.load(means, used & (state0 != 0), 0)
        v = tl.load(pointer(state1, SUM, LANES) + at, used & (state1 != 0), 0)
        moved = tl.load(line + _KEEP, used, 0) * w
        shrunk = _scaled(line, used, m, 0, IS_SERIES)
        if IS_SERIES:
            moved -= m * _sum_series(line, used, root(v))
        else:
            pull = tl.load(line + _PULL, used, 0)
            moved += tl.load(line + _PUSH, used, 0) * m
            shrunk += tl.where(pull != 0, pull * w, 0)  # an infinite weight must not spread
        tl.store(weights, moved, used)
        tl.store(means, shrunk, used & (state0 != 0))
        v = _scaled(line, used, v, 1, False)
        tl.store(pointer(state1, SUM, LANES) + at, v, used & (state1 != 0))
        third, has_third = pointer(state2, SUM, LANES) + at, used & (state2 != 0)
        x = _scaled(line, used, tl.load(third, has_third, 0), 2, not IS_SERIES)
        tl.store(third, x, has_third)
        tile += 1


_VARIANTS = {
    (is_series, dtype, lanes): Variant(
        _catch_up,
        IS_SERIES=is_series,
        SUM=launch.STORED[dtype],
        LANES=lanes,
        ROWS=32,
        num_warps=1,
    )
    for is_series, (dtype, lanes) in product((False, True), launch.TYPES)
    if dtype in (torch.float32, torch.float64)
}
VARIANTS = list(_VARIANTS.values())


def catch_up(lag: Lag, all_ids: Sequence[Tensor], rows: range) -> None:
    """`Backend.catch_up`. For a range, it allocates nothing."""
    weight, states, stamps, now, lines, is_series, _ = lag
    lanes = launch.lanes(weight.dtype, weight, *(x for x in states if x is not None))
    run = _VARIANTS[is_series, weight.dtype, lanes]
    table = *map(address, (weight, *states)), *weight.shape, address(stamps), now
    table += address(lines), len(lines)
    for ids in None, *map(launch.flat, all_ids):
        if count := len(rows) if ids is None else ids.numel():
            wanted = address(ids), int(ids is not None and ids.dtype is torch.int64), rows.start
            run(weight.device, launch.tiles(count, run.settings["ROWS"]), *table, *wanted, count)
