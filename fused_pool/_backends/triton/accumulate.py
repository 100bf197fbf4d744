"""The backward product, over entries that are sorted by row. It uses no atomics.

The entries are cut into aligned pieces of 64 and of 4096. Each piece that lies within one group is
summed first, all in parallel; a group then adds its few loose entries and its pieces, in a fixed
order. So a hot row is spread over the whole device, and gives the same bits in every run.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch
from .group import Groups
from .launch import Variant, integers, kernel, pointer, whole

_PIECE = tl.constexpr(64)
_LONG = 3  # entries a group, on average


@triton.jit
def _loose(begin: tl.tensor, end: tl.tensor, has_pieces: tl.tensor) -> tl.tuple:
    """Divide a range into its loose ends, and the whole pieces between them."""
    first, last = (begin + _PIECE - 1) // _PIECE, end // _PIECE
    pieces = tl.where(has_pieces & (last > first), last - first, 0)
    return (begin, end - begin - pieces * _PIECE, first * _PIECE, pieces * _PIECE), first, pieces


@triton.jit
def _nth(loose: tl.tuple, n: tl.tensor) -> tl.tuple:
    begin, count, gap_at, gap = loose
    return (begin + n + tl.where(begin + n >= gap_at, gap, 0)).to(tl.int64), n < count


@triton.jit
def _add_entries(
    total: tl.tensor, loose: tl.tuple, source: tl.tuple, details: tl.tuple, AHEAD: tl.constexpr
) -> tl.tensor:
    columns, column, in_row, stride, dim = source
    sources, order, weights, argmax = details
    done, most = tl.zeros((), tl.uint32), tl.max(loose[1])
    while done < most:
        entry, used = _nth(loose, done + tl.arange(0, AHEAD)[:, None, None].to(tl.uint32))
        bag = tl.load(pointer(sources, tl.int32, 1) + entry, used, 0).to(tl.int64)
        x = tl.load(columns + bag * stride, used & in_row, 0)
        if weights != 0:
            position = tl.load(pointer(order, tl.int64, 1) + entry, used, 0)
            x *= tl.load(pointer(weights, total.dtype, 1) + position, used, 0)
        if argmax != 0:
            own = tl.load(pointer(order, tl.int64, 1) + entry, used, 0).to(tl.int32)
            at = pointer(argmax, tl.int32, 1) + bag * dim + column
            x = tl.where(tl.load(at, used & in_row, -1) == own, x, 0)
        total += tl.sum(x, 0, keep_dims=True)
        done += AHEAD
    return total


@triton.jit
def _add_pieces(
    total: tl.tensor,
    loose: tl.tuple,
    columns: tl.tensor,
    in_row: tl.tensor,
    dim: tl.tensor,
    AHEAD: tl.constexpr,
) -> tl.tensor:
    done, most = tl.zeros((), tl.uint32), tl.max(loose[1])
    while done < most:
        piece, used = _nth(loose, done + tl.arange(0, AHEAD)[:, None, None].to(tl.uint32))
        total += tl.sum(tl.load(columns + piece * dim, used & in_row, 0), 0, keep_dims=True)
        done += AHEAD
    return total


@kernel
def _sum_groups(
    out: tl.int64,
    count: tl.int64,
    span: tl.int64,  # of the pieces to sum, or 0 for the groups
    offsets: tl.int64,
    keys: tl.int64,
    keys_are_64: tl.int64,
    last_key: tl.int64,
    source: tl.int64,
    stride: tl.int64,
    dim: tl.int64,
    sources: tl.int64,
    order: tl.int64,
    weights: tl.int64,
    argmax: tl.int64,
    small: tl.int64,
    large: tl.int64,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    AHEAD: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    dim = whole(dim, LANES)
    blocks = ((dim + WIDTH - 1) // WIDTH).to(tl.int32)
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    group = tile.to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[None, :, None]
    column = block.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    wanted, in_row = group < count, column < dim
    if span == 0:
        begin = tl.load(pointer(offsets, tl.uint32, 1) + group, wanted, 0)
        end = tl.load(pointer(offsets, tl.uint32, 1) + group + 1, wanted, 0)
    else:
        key = integers(keys, keys_are_64, group * span, wanted)
        is_whole = key == integers(keys, keys_are_64, (group + 1) * span - 1, wanted)
        wanted &= is_whole & (key != last_key)
        begin = (group * span).to(tl.uint32)
        end = tl.where(wanted, begin + span.to(tl.uint32), begin)

    entries, first, pieces = _loose(begin, end, small != 0)
    rows = pointer(source, SUM, LANES) + column, column, in_row, whole(stride, LANES), dim
    total = tl.zeros((1, GROUPS, WIDTH), SUM)
    total = _add_entries(total, entries, rows, (sources, order, weights, argmax), AHEAD)
    if tl.max(pieces) > 0:
        smalls, start, more = _loose(first, first + pieces, large != 0)
        larges = start, more, start, more - more
        total = _add_pieces(total, smalls, pointer(small, SUM, LANES) + column, in_row, dim, AHEAD)
        total = _add_pieces(total, larges, pointer(large, SUM, LANES) + column, in_row, dim, AHEAD)
    tl.store(pointer(out, STORED, LANES) + group * dim + column, total, wanted & in_row)


@functools.cache
def _variant(dtype: torch.dtype, lanes: int, width: int, are_long: bool) -> Variant:
    """A thread has four loads of one group in flight, or one each of several."""
    ahead, vectors = (4, 1) if are_long else (1, min(lanes, 2))
    tile = {"AHEAD": ahead, "GROUPS": max(32 * vectors * lanes // width, 1), "WIDTH": width}
    return Variant(_sum_groups, **launch.types(dtype, lanes), **tile, num_warps=1)


VARIANTS = [
    _variant(dtype, lanes, width, are_long)
    for dtype, lanes in launch.TYPES
    if dtype.itemsize > 2
    for width in launch.WIDTHS
    for are_long in (False, True)
]


def sum_groups(
    source: Tensor, groups: Groups, count: int, weights: Tensor | None, argmax: Tensor | None
) -> Tensor:
    """Sum the rows of ``source``, which is float32 or float64, that each group lists."""
    source, dim, size = launch.with_whole_rows(source), source.shape[1], groups.keys.shape[0]
    kind = source.dtype, launch.lanes(source.dtype, source), launch.tile_width(dim)
    details = groups.sources, groups.order, launch.flat(weights), launch.flat(argmax)
    grouping = launch.address(groups.offsets), *launch.integers_at(groups.keys), groups.end
    shared = *grouping, launch.address(source), source.stride(0), dim, *map(launch.address, details)
    pieces: list[Tensor | None] = [None, None]

    def run(rows: int, span: int) -> Tensor:
        out, variant = source.new_empty((rows, dim)), _variant(*kind, size >= _LONG * rows)
        tiles = -(-rows // variant.settings["GROUPS"]) * -(-dim // variant.settings["WIDTH"])
        if tiles:
            head = launch.address(out), rows, span
            variant(out.device, tiles, 1, *head, *shared, *map(launch.address, pieces))
        return out

    for level, span in enumerate((_PIECE.value, _PIECE.value**2)):
        if size - count >= span - 1:  # else no group is that long
            pieces[level] = run(size // span, span)
    return run(count, 0)
