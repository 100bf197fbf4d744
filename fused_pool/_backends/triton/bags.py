"""Reads and checks every input form on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.bags import Bags
from . import launch
from .launch import Variant, integers, kernel, pointer

# What the bounds are. Starts lack the last offset, and ends the first.
_NONE, _LENGTHS, _OFFSETS, _STARTS, _ENDS = map(tl.constexpr, range(5))


def describe(bags: Bags) -> tuple[tuple[Tensor | None, ...], tuple[int, ...]]:
    """Tensors that must outlive the launch, and eight arguments. The last five are a layout."""
    ids, offsets, lengths, open_end, padding = bags
    shape, bounds, kind = ids.shape, lengths, _NONE if lengths is None else _LENGTHS
    if offsets is not None:
        bounds, kind = offsets, _STARTS if open_end else _OFFSETS
    elif lengths is not None and len(shape) == 1:
        bounds, kind = lengths.cumsum(0), _ENDS
    tensors = launch.flat(ids), launch.flat(bounds)
    width = shape[-1] if len(shape) > 1 else 1
    layout = *launch.integers_at(tensors[1]), kind.value, shape[0], width
    return tensors, (*launch.integers_at(tensors[0]), padding, *layout)


@triton.jit
def extent_of(bag: tl.tensor, count: tl.tensor, layout: tl.tuple) -> tl.tuple:
    """Each bag's first position, length and step. One with bad bounds is empty."""
    bounds, is_64, kind, lines, width = layout
    inside = bag < count
    if kind <= _LENGTHS:
        given = integers(bounds, is_64, bag, inside & (kind == _LENGTHS))
        start, length = bag * width, tl.where(kind == _LENGTHS, given, width)
        bad = (length < 0) | (length > width)
    else:
        group = (bag.to(tl.uint32) // width.to(tl.uint32)).to(tl.int64)
        is_last = (group + 1) * width == count
        is_open = is_last & (kind == _STARTS)
        at = tl.where(kind == _ENDS, group - 1, group)
        begin = integers(bounds, is_64, at, inside & (at >= 0))
        end = tl.where(is_open, lines, integers(bounds, is_64, at + 1, inside & ~is_open))
        start, length = (begin - group) * width + bag, end - begin
        bad = (begin < 0) | (end < begin) | (end > lines)
        bad |= ((group == 0) & (begin != 0)) | (is_last & (end != lines))
    length = tl.where(inside & ~bad, length, 0)
    step = tl.where(kind <= _LENGTHS, 1, width)
    return start.to(tl.int32), length.to(tl.int32), step.to(tl.int32), inside & bad


@kernel
def _spread(
    out_rows: tl.int64,
    out_bags: tl.int64,
    size: tl.int64,
    count: tl.int64,
    rows: tl.int64,
    limit: tl.int64,
    flags: tl.int64,
    ids: tl.int64,
    ids_are_64: tl.int64,
    padding: tl.int64,
    bounds: tl.int64,
    bounds_are_64: tl.int64,
    kind: tl.int64,
    lines: tl.int64,
    width: tl.int64,
    ROW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = position < size
    line = (position.to(tl.uint32) // width.to(tl.uint32)).to(tl.int64)
    bag, place = line, position - line * width
    length = integers(bounds, bounds_are_64, line, inside & (kind == _LENGTHS))
    listed = inside & ((place < length) | (kind != _LENGTHS))
    if kind > _LENGTHS:
        # Bisects for the last group that starts at or before the line.
        group, span = line * 0, count.to(tl.int64) // width
        while span > 1:
            middle = group + span // 2
            start = integers(bounds, bounds_are_64, middle - (kind == _ENDS).to(tl.int64), inside)
            group, span = tl.where(start <= line, middle, group), span - span // 2
        bag = group * width + place

    row = integers(ids, ids_are_64, position, listed)
    bad_id = listed & (row.to(tl.uint64) >= limit.to(tl.uint64))
    row = tl.where(listed & ~bad_id & (row != padding), row, rows.to(tl.int64))
    tl.store(pointer(out_rows, ROW, 1) + position, row.to(ROW), inside)
    tl.store(pointer(out_bags, tl.int32, 1) + position, bag.to(tl.int32), inside)
    _, _, _, bad_bounds = extent_of(position, count, (bounds, bounds_are_64, kind, lines, width))
    tl.store(pointer(flags, tl.int32, 1) + (~bad_bounds).to(tl.int32), 1, bad_bounds | bad_id)


VARIANTS = [Variant(_spread, ROW=row, BLOCK=256, num_warps=4) for row in (tl.int32, tl.int64)]


def spread(bags: Bags, rows: int, flags: Tensor) -> tuple[Tensor, Tensor]:
    """The row and bag at each position of the ids. The row is ``rows`` where it takes no part."""
    is_wide, size, count = rows >= 2**31, bags.ids.numel(), bags.size()
    row = flags.new_empty(size, dtype=torch.int64 if is_wide else torch.int32)
    bag, run, (_alive, layout) = flags.new_empty(size), VARIANTS[is_wide], describe(bags)
    head = launch.address(row), launch.address(bag), size, count, rows, bags.id_limit(rows)
    tiles = -(-max(size, count) // run.settings["BLOCK"])
    run(flags.device, tiles, 1, *head, launch.address(flags), *layout)
    return row, bag
