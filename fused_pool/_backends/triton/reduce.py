"""The loops of the forward pass, which sum or compare the rows of a tile of bags.

A turn's ids are unrolled, so a thread adds only its own numbers, and has AHEAD loads in flight.
"""

import triton
import triton.language as tl

from .bags import Layout, row_at
from .read import read_rows


@triton.jit
def _fetch(
    source: tl.tuple,
    layout: Layout,
    extent: tl.tuple,
    STORED: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tuple:
    """The rows of each bag's next ids, which of them take part, and whether any id is bad."""
    start, left, step = extent
    rows, used, values, bad = (), (), (), left < left
    for k in tl.static_range(AHEAD):
        row, takes_part, is_outside = row_at(start + k * step, k < left, layout)
        rows += (row,)
        used += (takes_part,)
        bad |= is_outside
    for k in tl.static_range(AHEAD):
        values += (read_rows(source, rows[k], used[k], STORED, LANES, BITS),)
    return values, used, bad


@triton.jit
def add_rows(
    state: tl.tuple,
    source: tl.tuple,
    layout: Layout,
    extent: tl.tuple,
    weights: tl.tensor,
    squares: tl.tensor,
    WEIGHTED: tl.constexpr,
    STORED: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tuple:
    """Add to each bag's total and to its denominator's terms: its weights, or their squares."""
    total, terms = state
    start, left, step = extent
    added = tl.zeros(left.shape, tl.float64 if WEIGHTED else tl.int32)
    most, bad = tl.max(left), left < left
    while most > 0:
        values, used, is_outside = _fetch(
            source, layout, (start, left, step), STORED, LANES, BITS, AHEAD
        )
        for k in tl.static_range(AHEAD):
            if WEIGHTED:
                weight = tl.load(weights + (start + k * step), used[k], 0)
                total += values[k] * weight
                added += weight.to(tl.float64) * tl.where(squares, weight, 1).to(tl.float64)
            else:
                total += values[k]
                added += used[k].to(tl.int32)
        bad |= is_outside
        start, left, most = start + AHEAD * step, left - AHEAD, most - AHEAD
    return total, terms + added.to(tl.float64), bad


@triton.jit
def add_pieces(state: tl.tuple, pieces: tl.tuple, AHEAD: tl.constexpr) -> tl.tuple:
    """Add the totals and the terms of the pieces of long bags."""
    total, terms = state
    totals, notes, slot, left, step, dim = pieces
    most = tl.max(left)
    while most > 0:
        for k in tl.static_range(AHEAD):
            total += tl.load(totals + (slot + k * step) * dim, k < left, 0)
            terms += tl.load(notes + (slot + k * step), k < left, 0)
        slot, left, most = slot + AHEAD * step, left - AHEAD, most - AHEAD
    return total, terms


@triton.jit
def _better(best: tl.tensor, position: tl.tensor, x: tl.tensor, own: tl.tensor) -> tl.tuple:
    """The first maximum or the first NaN, and its position. An absent value's is -1."""
    wins = (own >= 0) & ((position < 0) | (~(x <= best) & (best == best)))
    return tl.where(wins, x, best), tl.where(wins, own, position)


@triton.jit
def compare_rows(
    state: tl.tuple,
    source: tl.tuple,
    layout: Layout,
    extent: tl.tuple,
    STORED: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tuple:
    best, position = state
    start, left, step = extent
    most, bad = tl.max(left), left < left
    while most > 0:
        values, used, is_outside = _fetch(
            source, layout, (start, left, step), STORED, LANES, BITS, AHEAD
        )
        for k in tl.static_range(AHEAD):
            own = tl.where(used[k], start + k * step, -1)
            best, position = _better(best, position, values[k], own)
        bad |= is_outside
        start, left, most = start + AHEAD * step, left - AHEAD, most - AHEAD
    return best, position, bad


@triton.jit
def compare_pieces(state: tl.tuple, pieces: tl.tuple, AHEAD: tl.constexpr) -> tl.tuple:
    best, position = state
    maxima, positions, slot, left, step, dim = pieces
    most = tl.max(left)
    while most > 0:
        for k in tl.static_range(AHEAD):
            at, mask = (slot + k * step) * dim, k < left
            x, own = tl.load(maxima + at, mask, 0), tl.load(positions + at, mask, -1)
            best, position = _better(best, position, x, own)
        slot, left, most = slot + AHEAD * step, left - AHEAD, most - AHEAD
    return best, position
