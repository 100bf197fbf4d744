"""The backward product, over entries that are sorted by row. It uses no atomics.

A *group*, the entries of one row, is cut from its start into pieces of 64 entries and of 4096. The
pieces are summed first, all in parallel; a group then adds its pieces and its last few entries, in
a fixed order. So a hot row is spread over the whole device, and gives the same bits in every run.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..._core.parts import PaddedRows, Rows
from . import launch
from .group import Span
from .jobs import Fields, Jobs, own_job, pointer_in
from .launch import Variant, address, divide, integers, kernel, own_vector, pointer, whole

_PIECE = tl.constexpr(64)
# The stages. Each may use the pieces of those before it.
_SMALL, _LARGE, GROUPS_STAGE = range(3)
_GROUPS = tl.constexpr(GROUPS_STAGE)
TILE = {"THREADS": 128, "AHEAD": 4, "num_warps": 4, "maxnreg": 128}


class _Job(NamedTuple):
    """One table's sums. It starts with the addresses of the `Entries`."""

    keys: int
    groups: int
    offsets: int
    sources: int
    order: int
    weights: int
    argmax: int
    positions: int
    keys_are_64: int
    first: int
    size: int
    base: int
    rows: int
    dim: int
    small: int  # the pieces, each at the slot that its first entry falls in
    large: int
    # Where the sums are written out, if they are.
    indices: int = 0
    values: int = 0
    places: int = 0
    by_frequency: int = 0


_JOB = Fields(_Job)


@triton.jit
def _extent(job: tl.tensor, group: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """Each group's row, its first entry, and its length, which is 0 if it takes no part."""
    offsets = pointer_in(job + _JOB.offsets, tl.int32, 1) + group
    begin, end = tl.load(offsets, wanted, 0), tl.load(offsets + 1, wanted, 0)
    key = integers(tl.load(job + _JOB.keys), tl.load(job + _JOB.keys_are_64), begin, wanted)
    row = key - tl.load(job + _JOB.base)
    return row, begin, tl.where(row < tl.load(job + _JOB.rows), end - begin, 0)


@triton.jit
def nth_group(job: tl.tensor, place: tl.tensor) -> tl.tuple:
    """The row, the first entry and the length of the table's groups with these numbers."""
    groups = pointer_in(job + _JOB.groups, tl.int32, 1) + tl.load(job + _JOB.first)
    group = tl.load(groups) + place
    return _extent(job, group, group <= tl.load(groups + tl.load(job + _JOB.size) - 1))


@triton.jit
def _piece_in(job: tl.tensor, slot: tl.tensor, span: tl.tensor) -> tl.tuple:
    """The first entry and the length of the piece, if any, that starts in each slot."""
    last = slot * span + span - 1
    inside, at = last < tl.load(job + _JOB.size), tl.load(job + _JOB.first) + last
    group = tl.load(pointer_in(job + _JOB.groups, tl.int32, 1) + at, inside, 0)
    _, begin, length = _extent(job, group, inside)
    before = (at.to(tl.int32) - begin) // span * span
    return begin + before, tl.where(inside & (length - before >= span), span, 0)


@triton.jit
def _add_entries(
    total: tl.tensor,
    job: tl.tensor,
    extent: tl.tuple,
    column: tl.tensor,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tensor:
    entry, left = extent
    sources, most = pointer_in(job + _JOB.sources, tl.int64, 1), tl.max(left)
    weights, argmax = tl.load(job + _JOB.weights), tl.load(job + _JOB.argmax)
    if (weights | argmax) == 0:
        while most > 0:
            rows = ()
            for k in tl.static_range(AHEAD):
                rows += (_row(tl.load(sources + entry + k, k < left, 0), total.dtype, LANES),)
            for k in tl.static_range(AHEAD):
                total += tl.load(rows[k] + column, k < left, 0)
            entry, left, most = entry + AHEAD, left - AHEAD, most - AHEAD
    else:
        order = pointer_in(job + _JOB.order, tl.int64, 1)
        while most > 0:
            used = left > 0
            row = _row(tl.load(sources + entry, used, 0), total.dtype, LANES)
            x, own = tl.load(row + column, used, 0), tl.load(order + entry, used, 0)
            x *= tl.load(pointer(weights, total.dtype, 1) + own, used & (weights != 0), 1)
            if argmax != 0:
                winners = tl.load(pointer(argmax, tl.int64, 1) + own, used, 0)
                position = tl.load(pointer_in(job + _JOB.positions, tl.int32, 1) + own, used, 0)
                at = _row(winners, tl.int32, LANES) + column
                winner = tl.load(at, winners != 0, 0)
                x = tl.where((winners == 0) | (winner == position), x, 0)
            total += x
            entry, left, most = entry + 1, left - 1, most - 1
    return total


@triton.jit
def _row(at: tl.tensor, TYPE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """A column of addresses, as pointers."""
    result = at.to(tl.pointer_type(TYPE))
    if LANES > 1:
        BYTES: tl.constexpr = TYPE.primitive_bitwidth // 8 * LANES
        result = tl.multiple_of(result, [BYTES, BYTES])
    return result


@triton.jit
def sum_entries(
    job: tl.tensor,
    extent: tl.tuple,
    column: tl.tensor,
    levels: tl.tensor,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tensor:
    """Some columns of the sums of runs of entries, from so many sizes of piece."""
    entry, left = extent
    dim = whole(tl.load(job + _JOB.dim), LANES)
    total = tl.zeros(column.shape, SUM)
    level = tl.where(tl.max(left) >= _PIECE, levels, 0).to(tl.int32)
    while level > 0:
        level -= 1
        bits = 6 * (level + 1)  # of a piece's length
        pieces = pointer_in(job + _JOB.small + level, SUM, LANES) + column
        slot, count = (entry - tl.load(job + _JOB.first)) >> bits, left >> bits
        entry, left = entry + (count << bits), left - (count << bits)
        most = tl.max(count)
        while most > 0:
            for k in tl.static_range(AHEAD):
                total += tl.load(pieces + (slot + k) * dim, k < count, 0)
            slot, count, most = slot + AHEAD, count - AHEAD, most - AHEAD
    return _add_entries(total, job, (entry, left), column, LANES, AHEAD)


@kernel
def _sum(
    words: tl.int64,
    listed: tl.int64,
    count: tl.int64,
    stage: tl.int64,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    job, tile = own_job(words, listed, count)
    dim = whole(tl.load(job + _JOB.dim), LANES)
    place, first = own_vector(tile, dim, LANES, THREADS)
    column = first + tl.arange(0, LANES)[None, :]
    if stage == _GROUPS:
        row, begin, length = nth_group(job, place)
        is_wanted, target = place < tl.load(job + _JOB.places), tl.load(job + _JOB.values)
        index = tl.where(length > 0, row, tl.load(job + _JOB.rows))
        tl.store(
            pointer_in(job + _JOB.indices, tl.int64, 1) + place, index, is_wanted & (first == 0)
        )
    else:
        begin, length = _piece_in(job, place, tl.where(stage == 0, _PIECE, _PIECE * _PIECE))
        is_wanted, target = length > 0, tl.load(job + _JOB.small + stage)
    total = sum_entries(job, (begin, length), column, stage, SUM, LANES, AHEAD)
    if (stage == _GROUPS) & (tl.load(job + _JOB.by_frequency) != 0):
        total = divide(total, tl.maximum(length, 1).to(SUM))
    at = pointer(target, STORED, LANES) + place * dim + column
    tl.store(at, total, is_wanted)


@functools.cache
def _variant(dtype: torch.dtype, lanes: int) -> Variant:
    return Variant(_sum, **launch.types(dtype, lanes), **TILE)


VARIANTS = [_variant(*types) for types in launch.TYPES if types[0].itemsize > 2]


def _variant_for(span: Span) -> Variant:
    grads = [x.grad for x in span.products]
    return _variant(grads[0].dtype, launch.lanes(grads[0].dtype, *grads))


def add_sums(jobs: Jobs, span: Span, *output: int) -> int:
    """Add a table's job, queue the summing of its pieces, and return the job's place."""
    like, run = span.products[0].grad, _variant_for(span)
    dim, slots = like.shape[1], (span.size // _PIECE.value, span.size // _PIECE.value**2)
    pieces = like.new_empty((sum(slots), dim)) if slots[0] else None
    jobs.alive += span, pieces
    small = address(pieces)
    shared = *map(address, span.entries), span.entries.keys.dtype is torch.int64
    large = small + slots[0] * dim * like.itemsize
    place = jobs.add(_Job(*shared, *span[1:5], dim, small, large, *output))
    for stage in _SMALL, _LARGE:
        jobs.queue(run, place, run.tiles(slots[stage], dim), stage)
    return place


def write_sums(spans: Sequence[Span], counts: Sequence[int] | None) -> list[Rows]:
    """Sum each row of each table. Without ``counts`` of their rows, the results are padded."""
    jobs, results = Jobs(spans[0].entries.keys.device), []
    for number, span in enumerate(spans):
        count = min(span.size, span.rows) if counts is None else counts[number]
        (like, *_, options, _), run = span.products[0], _variant_for(span)
        indices, values = (
            span.entries.order.new_empty((1, count)),
            like.new_empty((count, like.shape[1])),
        )
        results.append((PaddedRows if counts is None else Rows)(indices, values))
        place = add_sums(jobs, span, address(indices), address(values), count, options.by_frequency)
        jobs.queue(run, place, run.tiles(*values.shape), GROUPS_STAGE)
    jobs.run()
    return results
