"""The kernels of an optimizer's step. A row's gradient is read, or is summed on the way."""

import functools
from itertools import product
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.bags import sum_dtype
from ..rules import RULES, RowwiseAdagrad
from . import accumulate, launch
from .accumulate import GROUPS_STAGE, nth_group, sum_entries
from .bags import BAD_BOUNDS, BAD_ID, SKIPPED_STEP
from .jobs import Fields, own_job, pointer_in
from .launch import Variant, divide, kernel, narrow, own_vector, pointer, root, whole, widen
from .rules import apply_rule, at_step, mix, round_at_random

# The stages, after those of the pieces.
TICK, LISTED, IDLE = range(GROUPS_STAGE, GROUPS_STAGE + 3)
_IDLE, _GROUPS = map(tl.constexpr, (IDLE, GROUPS_STAGE))
_MOST_ACROSS = 32  # threads on one row, which a warp can add up by itself


class Job(NamedTuple):
    """One parameter's step, as a matrix. An address is 0 for what it does not have.

    The float64 `NUMBERS` follow it.
    """

    table: int
    stride: int
    rows: int
    dim: int
    state0: int
    state1: int
    state2: int
    seed: int
    rounds: int  # sums are rounded to the table's dtype, as a written gradient's would be
    marks: int  # `Update.marks`
    flags: int
    clock: int  # `Clock.steps`
    lr: int
    is_skipped: int  # which `_tick` sets
    listed: int  # a byte for each row, by which the sweep passes the rows that have been stepped
    stamps: int  # `Lag.stamps`
    stamp: int  # which the listed rows get there
    # The gradient: the place of the job of its sums, or its values, with any indices.
    sums: int
    values: int
    indices: int
    count: int


NUMBERS = 10  # the rule's sign and weight decay, seven of its own, and `Clock.lr_decay`
_JOB, _FIRST_NUMBER = Fields(Job), tl.constexpr(len(Job._fields))


@triton.jit
def _numbers(job: tl.tensor) -> tl.tensor:
    return (job + _FIRST_NUMBER).to(tl.pointer_type(tl.float64))


@kernel
def _tick(
    words: tl.int64, listed: tl.int64, count: tl.int64, stage: tl.int64, RULE: tl.constexpr
) -> None:
    """Decide whether a job is skipped, count it, and work out the numbers that follow the count."""
    job, _ = own_job(words, listed, count)
    flags, clock = pointer_in(job + _JOB.flags, tl.int32, 1), tl.load(job + _JOB.clock)
    is_skipped = (tl.load(flags + BAD_BOUNDS) | tl.load(flags + BAD_ID)) != 0
    tl.store(flags + SKIPPED_STEP, 1, is_skipped)
    at, rate = pointer(clock, tl.float64, 1), tl.load(job + _JOB.lr)
    t = tl.load(at, clock != 0, 0) + 1
    tl.store(at, t, (clock != 0) & (is_skipped == (rate == 0)))
    if rate != 0:
        own, given, lr = _numbers(job) + 2, (), tl.load(pointer(rate, tl.float64, 1))
        for i in tl.static_range(7):
            given += (tl.load(own + i),)
        n = at_step(given, lr, t, tl.load(own + 7), RULE)
        for i in tl.static_range(7):
            tl.store(own + i, n[i])
        seed, step = tl.load(job + _JOB.seed), t.to(tl.int64)
        tl.store(job + _JOB.seed, seed ^ mix(step.to(tl.uint32)).to(tl.int64) ^ (step >> 32 << 32))
        if RULE == "Ftrl":
            is_skipped |= lr == 0
    tl.store(job + _JOB.is_skipped, is_skipped.to(tl.int64))


@triton.jit
def _read(
    job: tl.tensor,
    source: tl.tuple,
    vector: tl.tuple,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tuple:
    """The address of each thread's weights, those weights, and the gradient that the rule sees."""
    row, first, used = vector
    column, stride = first + tl.arange(0, LANES)[None, :], whole(tl.load(job + _JOB.stride), LANES)
    at = pointer_in(job + _JOB.table, STORED, LANES) + row * stride + column
    w = widen(tl.load(at, used, 0))
    if AHEAD:
        sums, begin, length = source
        g = sum_entries(
            sums, (begin, tl.where(used, length, 0)), column, _GROUPS, SUM, LANES, AHEAD
        )
    else:
        values, place = source
        start = pointer(values, SUM, LANES) + place * whole(tl.load(job + _JOB.dim), LANES)
        g = tl.load(start + column, used & (values != 0), 0)
    if STORED != SUM:
        g = tl.where(tl.load(job + _JOB.rounds) != 0, widen(narrow(g, STORED)), g)
    g *= tl.load(_numbers(job)).to(SUM)
    weight_decay = tl.load(_numbers(job) + 1).to(SUM)
    return at, w, tl.where(weight_decay != 0, g + weight_decay * w, g)


@triton.jit
def _write(
    job: tl.tensor, vector: tl.tuple, at: tl.tensor, w: tl.tensor, LANES: tl.constexpr
) -> None:
    """Store new weights. A half type's random bits follow from the seed and the element alone."""
    row, first, used = vector
    if at.dtype.element_ty != w.dtype:
        element = row * tl.load(job + _JOB.dim) + first + tl.arange(0, LANES)[None, :]
        seed = tl.load(job + _JOB.seed)
        key = mix((element >> 32).to(tl.uint32) + seed.to(tl.uint32)) + (seed >> 32).to(tl.uint32)
        noise = mix(mix(element.to(tl.uint32)) ^ key) >> 16
        tl.store(at, round_at_random(w, noise, at.dtype.element_ty), used)
    else:
        tl.store(at, w, used)


@triton.jit
def _step_elements(
    job: tl.tensor,
    source: tl.tuple,
    vector: tl.tuple,
    RULE: tl.constexpr,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    at, w, g = _read(job, source, vector, STORED, SUM, LANES, AHEAD)
    row, first, used = vector
    element = row * whole(tl.load(job + _JOB.dim), LANES) + first + tl.arange(0, LANES)[None, :]
    n, states = (), ()
    for i in tl.static_range(7):
        n += (tl.full((1, 1), tl.load(_numbers(job) + 2 + i), SUM),)
    for i in tl.static_range(3):
        states += (pointer_in(job + _JOB.state0 + i, SUM, LANES) + element,)
    _write(job, vector, at, apply_rule(w, g, states, used, n, RULE), LANES)


@triton.jit
def _step_rowwise(
    job: tl.tensor,
    source: tl.tuple,
    vector: tl.tuple,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
    ACROSS: tl.constexpr,
    IS_WIDE: tl.constexpr,
) -> None:
    """Row-wise Adagrad, with ACROSS threads on a row. The rest of a wider one is read twice."""
    row, first, used = vector
    dim, state = tl.load(job + _JOB.dim), pointer_in(job + _JOB.state0, SUM, 1) + row
    total, own = tl.load(state, used, 0), (row, first, used & (first < dim))
    at, w, g = _read(job, source, own, STORED, SUM, LANES, AHEAD)
    squares, block = tl.sum(g * g, 1, keep_dims=True), tl.full((), 1, tl.int64)
    if IS_WIDE:
        while block * ACROSS * LANES < dim:
            column = first + block * (ACROSS * LANES)
            far = _read(
                job, source, (row, column, used & (column < dim)), STORED, SUM, LANES, AHEAD
            )
            squares += tl.sum(far[2] * far[2], 1, keep_dims=True)
            block += 1
    BY_ROW: tl.constexpr = (row.shape[0] // ACROSS, ACROSS)
    squares = tl.sum(squares.reshape(BY_ROW), 1, keep_dims=True).broadcast_to(BY_ROW)
    total += divide(squares.reshape(row.shape), dim.to(SUM))
    tl.debug_barrier()  # several threads read each row's state, and one of them writes it
    tl.store(state, total, used & (first == 0))
    lr, eps = tl.load(_numbers(job) + 2).to(SUM), tl.load(_numbers(job) + 3).to(SUM)
    rate = divide(lr, root(total) + eps)
    _write(job, own, at, w - rate * g, LANES)
    if IS_WIDE:
        while block > 1:
            block -= 1
            column = first + block * (ACROSS * LANES)
            rest = row, column, used & (column < dim)
            far = _read(job, source, rest, STORED, SUM, LANES, AHEAD)
            _write(job, rest, far[0], far[1] - rate * far[2], LANES)


@kernel
def _update(
    words: tl.int64,
    listed: tl.int64,
    count: tl.int64,
    stage: tl.int64,
    RULE: tl.constexpr,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    THREADS: tl.constexpr,
    AHEAD: tl.constexpr,  # 0 if the gradient is not summed here
    ACROSS: tl.constexpr,  # 0 unless the rule is row-wise
    IS_WIDE: tl.constexpr,
) -> None:
    job, tile = own_job(words, listed, count)
    width = tl.full((), ACROSS * LANES, tl.int64) if ACROSS else tl.load(job + _JOB.dim)
    place, first = own_vector(tile, width, LANES, THREADS)
    stepped, marks = tl.load(job + _JOB.listed), tl.load(job + _JOB.marks)
    if AHEAD:
        sums = pointer(words, tl.int64, 1) + tl.load(job + _JOB.sums)
        row, begin, length = nth_group(sums, place)
        used, source = length > 0, (sums, begin, length)
        is_needed = tl.max(length) > 0
    else:
        rows, is_idle = tl.load(job + _JOB.rows), stage == _IDLE
        indices = tl.where(is_idle, 0, tl.load(job + _JOB.indices))
        used = place < tl.where(is_idle, rows, tl.load(job + _JOB.count))
        index = tl.load(pointer(indices, tl.int64, 1) + place, used & (indices != 0), 0)
        row = tl.where(indices != 0, index, place)
        used &= row < rows
        used &= tl.load(pointer(stepped, tl.uint8, 1) + row, used & is_idle, 0) == 0
        source, is_needed = (tl.where(is_idle, 0, tl.load(job + _JOB.values)), place), tile >= 0
    if is_needed & (tl.load(job + _JOB.is_skipped) == 0):
        vector = row, first, used
        if ACROSS:
            _step_rowwise(job, source, vector, STORED, SUM, LANES, AHEAD, ACROSS, IS_WIDE)
        else:
            _step_elements(job, source, vector, RULE, STORED, SUM, LANES, AHEAD)
        is_marked = used & (first == 0) & (stage != _IDLE)
        tl.store(pointer(stepped, tl.uint8, 1) + row, 1, is_marked & (stepped != 0))
        tl.store(pointer(marks, tl.uint8, 1) + row, 1, is_marked & (marks != 0))
        stamps, stamp = tl.load(job + _JOB.stamps), tl.load(job + _JOB.stamp).to(tl.int16)
        tl.store(pointer(stamps, tl.int16, 1) + row, stamp, is_marked & (stamps != 0))


@functools.cache
def _variant(rule: str, dtype: torch.dtype, lanes: int, across: int, sums: bool) -> Variant:
    tile = accumulate.TILE if sums else accumulate.TILE | {"AHEAD": 0}
    of_rows = {"ACROSS": min(across, _MOST_ACROSS), "IS_WIDE": across > _MOST_ACROSS}
    if of_rows["IS_WIDE"]:  # it holds two vectors of the row
        tile = tile | {"maxnreg": 168}
    return Variant(_update, RULE=rule, **launch.types(dtype, lanes), **tile, **of_rows)


def kernel_for(
    rule: str, dtype: torch.dtype, lanes: int, dim: int, sums: bool
) -> tuple[Variant, int]:
    """The kernel that steps rows from their entries, or else from a written gradient or from none.

    With it comes the number of columns that its tiles give a row.
    """
    if rule != RowwiseAdagrad.__name__:
        return _variant(rule, dtype, lanes, 0, sums), dim
    across = min(1 << (dim // lanes - 1).bit_length(), 2 * _MOST_ACROSS)
    return _variant(rule, dtype, lanes, across, sums), min(across, _MOST_ACROSS) * lanes


def most_lanes(dtype: torch.dtype) -> int:
    """A vector is that of the sums and the states, so a half type's is 8 bytes."""
    return launch.VECTOR_BYTES // sum_dtype(dtype).itemsize


TICKS = {rule.__name__: Variant(_tick, RULE=rule.__name__, num_warps=1) for rule in RULES}
VARIANTS = [
    *TICKS.values(),
    *dict.fromkeys(
        kernel_for(rule, dtype, lanes, lanes << log, sums)[0]
        for rule, dtype, log, sums in product(TICKS, launch.STORED, range(7), (False, True))
        for lanes in (most_lanes(dtype), 1)
    ),
]
