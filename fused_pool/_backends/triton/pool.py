"""The forward product. A thread pools one vector of one bag.

So that a long bag does not hold one warp while the device idles, a large call runs the kernel
twice. The first stage pools, all in parallel, each whole piece of 256 ids from a bag's start. The
second gives each bag its pieces, in order, and then its last few ids.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core import modes
from ..._core.bags import Lookup, stored, sum_dtype
from ..._core.packed import Packed, check_packed
from . import launch, read
from .bags import (
    LAYOUT_WORDS,
    SKIPPED_STEP,
    Layout,
    bag_at,
    describe,
    describe_all,
    extent_of,
    flag,
    layout_in,
    row_at,
    step_of,
)
from .gather import gather
from .jobs import Jobs, own_job
from .launch import Variant, address, divide, kernel, narrow, own_vector, pointer, whole
from .read import read_rows
from .reduce import add_pieces, add_rows, compare_pieces, compare_rows

_MODES = modes.SUM, modes.MEAN, modes.SQRTN, modes.MAX, modes.UNPOOLED  # those that it has
_SUM, _MEAN, _SQRTN, _MAX, _UNPOOLED = (tl.constexpr(mode.code) for mode in _MODES)
_PIECES, _BAGS = map(tl.constexpr, range(2))  # the stages
_PIECE = tl.constexpr(256)
_SMALL = 8192  # ids. Such a call has one stage, unless its bags average a piece or more


class _Job(NamedTuple):
    """One lookup, after its layout. An address is 0 for what it does not have."""

    table: Any
    stride: Any
    dim: Any
    weights: Any
    mode: Any
    out: Any
    out_stride: Any
    argmax: Any
    pieces: Any  # each piece's row
    notes: Any  # its denominator's terms, or its maxima's positions
    flags: Any


_FIRST_WORD, _END_WORD = map(tl.constexpr, (LAYOUT_WORDS, LAYOUT_WORDS + len(_Job._fields)))


@triton.jit
def _piece_in(slot: tl.tensor, layout: Layout) -> tl.tuple:
    """The extent of the piece, if any, that starts among the 256 ids of each slot."""
    step = step_of(layout)
    line = slot.to(tl.int32) // step
    last = (line.to(tl.int64) * _PIECE + _PIECE - 1) * step + slot.to(tl.int32) % step
    bag, is_listed = bag_at(last, layout)
    start, length, _ = extent_of(tl.where(is_listed, bag, layout.bags), layout)
    before = (last.to(tl.int32) - start) // step // _PIECE * _PIECE
    is_whole = (last >= start) & (length - before >= _PIECE)
    return start + before * step, tl.where(is_whole, _PIECE, 0)


@triton.jit
def _pool_tile(
    layout: Layout,
    job: _Job,
    tile: tl.tensor,
    stage: tl.tensor,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,
    AHEAD: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    slot, first = own_vector(tile, job.dim, LANES, THREADS)
    column, dim = first + tl.arange(0, LANES)[None, :], whole(job.dim, LANES)
    step = step_of(layout)
    if stage == _PIECES:
        start, length = _piece_in(slot, layout)
        bad_bounds, is_wanted = length < 0, length > 0
    else:
        start, length, bad_bounds = extent_of(slot, layout)
        is_wanted = slot < layout.bags

    count = tl.where((stage == _BAGS) & (job.pieces != 0), length // _PIECE, 0)
    own = (start // step // _PIECE * step + start % step).to(tl.int64), count, step, dim
    extent = start + count * _PIECE * step, length - count * _PIECE, step
    source, pieces = (job.table, job.stride, job.dim, first), pointer(job.pieces, SUM, LANES)
    result = tl.zeros((THREADS, LANES), SUM)
    if job.mode == _MAX:
        state = result, tl.full((THREADS, LANES), -1, tl.int32)
        positions = pointer(job.notes, tl.int32, LANES)
        state = compare_pieces(state, (pieces + column, positions + column) + own, AHEAD // 4)
        result, position, bad_id = compare_rows(
            state, source, layout, extent, STORED, LANES, BITS, AHEAD // 2
        )
        target = tl.where(stage == _PIECES, job.notes, job.argmax)
        at = pointer(target, tl.int32, LANES) + slot * dim + column
        position = tl.where(bad_id, start, position)  # so that the NaN of a piece counts
        tl.store(at, position, is_wanted & (target != 0))
    elif job.mode == _UNPOOLED:
        row, used, bad_id = row_at(start, length > 0, layout)
        result = read_rows(source, row, used, STORED, LANES, BITS)
    else:
        notes, squares = pointer(job.notes, tl.float64, 1), job.mode == _SQRTN
        sums = result, tl.zeros((THREADS, 1), tl.float64)
        sums = add_pieces(sums, (pieces + column, notes) + own, AHEAD // 2)
        how = sums, source, layout, extent, pointer(job.weights, SUM, 1), squares
        if job.weights != 0:
            result, terms, bad_id = add_rows(*how, True, STORED, LANES, BITS, AHEAD // 2)
        else:
            result, terms, bad_id = add_rows(*how, False, STORED, LANES, BITS, AHEAD)
        if stage == _PIECES:
            tl.store(notes + slot, terms, is_wanted & (first == 0))
        elif job.mode != _SUM:
            denominator = tl.where(squares, tl.sqrt(terms), terms).to(SUM)
            result = tl.where(denominator == 0, 0, divide(result, denominator))

    # Once a step has been skipped, all is NaN. Otherwise replays could stop learning unnoticed.
    has_stalled = tl.load(pointer(job.flags, tl.int32, 1) + SKIPPED_STEP) != 0
    result = tl.where(bad_bounds | bad_id | has_stalled, float("nan"), result)
    if stage == _PIECES:
        tl.store(pieces + slot * dim + column, result, is_wanted)
    else:
        out = pointer(job.out, STORED, LANES) + slot * whole(job.out_stride, LANES)
        tl.store(out + column, narrow(result, STORED), is_wanted)
    flag(job.flags, bad_bounds, bad_id)


@kernel
def _pool_one(
    stage: tl.int64,
    ids: tl.int64,
    ids_are_64: tl.int64,
    padding: tl.int64,
    limit: tl.int64,
    bounds: tl.int64,
    bounds_are_64: tl.int64,
    kind: tl.int64,
    lines: tl.int64,
    width: tl.int64,
    bags: tl.int64,
    table: tl.int64,
    stride: tl.int64,
    dim: tl.int64,
    weights: tl.int64,
    mode: tl.int64,
    out: tl.int64,
    out_stride: tl.int64,
    argmax: tl.int64,
    pieces: tl.int64,
    notes: tl.int64,
    flags: tl.int64,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,
    AHEAD: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    layout = Layout(
        ids, ids_are_64, padding, limit, bounds, bounds_are_64, kind, lines, width, bags
    )
    job = _Job(table, stride, dim, weights, mode, out, out_stride, argmax, pieces, notes, flags)
    _pool_tile(layout, job, tl.program_id(0), stage, STORED, SUM, LANES, BITS, AHEAD, THREADS)


@kernel
def _pool_many(
    words: tl.int64,
    listed: tl.int64,
    count: tl.int64,
    stage: tl.int64,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,
    AHEAD: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    at, tile = own_job(words, listed, count)
    fields = ()
    for i in tl.static_range(_FIRST_WORD, _END_WORD):
        fields += (tl.load(at + i),)
    job = _Job(*fields)
    _pool_tile(layout_in(at), job, tile, stage, STORED, SUM, LANES, BITS, AHEAD, THREADS)


@functools.cache
def _variant(is_alone: bool, kind: read.Kind) -> Variant:
    tile = {"AHEAD": 8, "THREADS": 32, "num_warps": 1}
    tile["maxnreg"] = 128  # left to itself, ptxas spills a few registers to fit more warps
    return Variant(_pool_one if is_alone else _pool_many, **read.settings(kind), **tile)


VARIANTS = [_variant(is_alone, kind) for is_alone in (True, False) for kind in read.KINDS]
VARIANTS += [_variant(True, kind) for kind in read.PACKED_KINDS]


def _slots(layout: Layout, total: int) -> int:
    """The places for a lookup's pieces, in a call of ``total`` ids."""
    size = layout.lines * layout.width
    if total <= _SMALL and size < _PIECE.value * layout.bags:
        return 0
    step, most = layout.step_and_most()
    return size // step // _PIECE.value * step if most >= _PIECE.value else 0


def _job(
    lookup: Lookup, table: Tensor, out: tuple[int, ...], slots: int, alive: list[Any]
) -> tuple[int, ...]:
    """A `_Job` without its flags. ``out`` has its fields ``out``, ``out_stride`` and ``argmax``."""
    mode, weights, dim = lookup.options.mode, lookup.weights, lookup.table.shape[1]
    if mode not in _MODES:
        raise ValueError(f"the Triton kernels have no mode {mode.name!r}")
    if weights is not None:
        alive.append(weights := launch.flat(weights))
    source = address(table), table.stride(0), dim, address(weights), mode.code
    if not slots:
        return *source, *out, 0, 0
    pieces = table.new_empty((slots, dim), dtype=sum_dtype(lookup.table.dtype))
    notes = table.new_empty((slots, dim if mode.is_max else 2), dtype=torch.int32)
    alive += pieces, notes
    return *source, *out, address(pieces), address(notes)


def pool(
    lookups: Sequence[Lookup], with_argmax: bool, flags: Tensor
) -> tuple[Tensor, list[Tensor | None]]:
    """Pool one or more bags of each lookup, side by side."""
    if len(lookups) == 1:
        return _pool_alone(lookups[0], with_argmax, flags)
    tables = [launch.with_whole_rows(stored(x.table)) for x in lookups]
    jobs, dims = Jobs(flags.device), [table.shape[1] for table in tables]
    layouts = describe_all([(x.bags, x.table.shape[0]) for x in lookups], jobs.alive)
    out = tables[0].new_empty((count := layouts[0].bags, stride := sum(dims)))
    dtype, target, all_argmax = out.dtype, address(out), []
    total = sum(x.lines * x.width for x in layouts)
    run = _variant(False, (dtype, launch.lanes(dtype, out, *tables), 0))
    for lookup, table, dim, layout in zip(lookups, tables, dims, layouts, strict=True):
        all_argmax.append(argmax := _argmax(lookup, out, with_argmax))
        slots = _slots(layout, total)
        job = _job(lookup, table, (target, stride, address(argmax)), slots, jobs.alive)
        place = jobs.add((*layout, *job, address(flags)))
        for stage, rows in (_PIECES.value, slots), (_BAGS.value, count):
            jobs.queue(run, place, run.tiles(rows, dim), stage)
        target += dim * dtype.itemsize
    jobs.run()
    return out, all_argmax


def _argmax(lookup: Lookup, out: Tensor, is_wanted: bool) -> Tensor | None:
    if is_wanted and lookup.options.mode.is_max:
        return out.new_empty((len(out), lookup.table.shape[1]), dtype=torch.int32)
    return None


def _pool_alone(
    lookup: Lookup, with_argmax: bool, flags: Tensor
) -> tuple[Tensor, list[Tensor | None]]:
    """One lookup, whose job goes in the launch's arguments and so needs no copy."""
    matrix, _, bags, (mode, _, _, _) = lookup
    alive: list[Any] = []
    (rows, dim), dtype, device = matrix.shape, matrix.dtype, flags.device
    if isinstance(matrix, Packed):
        check_packed(matrix)
        table = launch.with_whole_rows(matrix.data)
        kind = dtype, read.packed_lanes(table, matrix.bits, dim), matrix.bits
    else:
        table = launch.with_whole_rows(matrix)
        kind = dtype, launch.lanes(dtype, table), 0
    layout = describe(bags, rows, alive)
    out = torch.empty(count := layout.bags, dim, dtype=dtype, device=device)
    if mode is modes.UNPOOLED and layout.width == 1 and not layout.bounds:
        gather(layout, table, kind, out, flags)
        return out, [None]
    argmax = _argmax(lookup, out, with_argmax)
    slots, run = _slots(layout, layout.lines * layout.width), _variant(True, kind)
    job = _job(lookup, table, (address(out), dim, address(argmax)), slots, alive)
    if slots:
        run(device, run.tiles(slots, dim), _PIECES.value, *layout, *job, address(flags))
    run(device, run.tiles(count, dim), _BAGS.value, *layout, *job, address(flags))
    return out, [argmax]
