"""Reads and checks every input form on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.bags import Bags, new
from .. import faults
from .launch import address, flat, integers, pointer

# What the bounds are. Starts lack the last offset, and ends the first.
_NONE, _LENGTHS, _OFFSETS, _STARTS, _ENDS = map(tl.constexpr, range(5))
BAD_BOUNDS, BAD_ID = map(tl.constexpr, (faults.BAD_BOUNDS, faults.BAD_ID))
SKIPPED_STEP = tl.constexpr(faults.SKIPPED_STEP)
_IS_64 = {torch.int32: 0, torch.int64: 1}


class Layout(NamedTuple):
    """A batch of bags as kernels see it: integers on the host, and scalars on the device.

    A job that reads bags starts with one.
    """

    ids: Any
    ids_are_64: Any
    padding: Any
    limit: Any  # of the ids' values
    bounds: Any
    bounds_are_64: Any
    kind: Any
    lines: Any  # the ids are lines × width
    width: Any
    bags: Any

    def step_and_most(self) -> tuple[int, int]:
        """On the host: the distance between one bag's ids, and the most that a bag can have."""
        return (1, self.width) if self.kind <= _LENGTHS.value else (self.width, self.lines)


LAYOUT_WORDS = len(Layout._fields)
_WORDS = tl.constexpr(LAYOUT_WORDS)


def describe(bags: Bags, rows: int, alive: list[Any], ends: Tensor | None = None) -> Layout:
    """The layout of bags of a table's rows. Tensors that must outlive the launch join ``alive``."""
    ids, offsets, lengths, open_end, padding = bags
    shape, bounds, kind = ids.shape, lengths, _NONE if lengths is None else _LENGTHS
    if offsets is not None:
        bounds, kind = offsets, _STARTS if open_end else _OFFSETS
    elif lengths is not None and len(shape) == 1:
        bounds, kind = lengths.cumsum(0) if ends is None else ends, _ENDS
    alive += (own_ids := flat(ids)), (bounds := flat(bounds))
    width = shape[-1] if len(shape) > 1 else 1
    lines = shape[0] if len(shape) < 3 else shape[:-1].numel()
    of_ids = address(own_ids), _IS_64[ids.dtype], padding, bags.id_limit(rows)
    of_bounds = address(bounds), 0 if bounds is None else _IS_64[bounds.dtype], kind.value
    return new(Layout, (*of_ids, *of_bounds, lines, width, bags.size()))


def describe_all(calls: Sequence[tuple[Bags, int]], alive: list[Any]) -> list[Layout]:
    """`describe` each, with one running sum for all the flat lengths of one size."""
    by_size: dict[int, dict[int, Tensor]] = {}
    for number, ((ids, offsets, lengths, _, _), _) in enumerate(calls):
        if offsets is None and lengths is not None and ids.dim() == 1:
            by_size.setdefault(len(lengths), {})[number] = lengths
    ends: dict[int, Tensor] = {}
    for alike in by_size.values():
        ends.update(zip(alike, torch.stack([*alike.values()]).cumsum(1), strict=True))
    return [describe(*call, alive, ends.get(number)) for number, call in enumerate(calls)]


@triton.jit
def layout_in(job: tl.tensor) -> Layout:
    words = ()
    for i in tl.static_range(_WORDS):
        words += (tl.load(job + i),)
    return Layout(*words)


@triton.jit
def step_of(layout: Layout) -> tl.tensor:
    """The distance between one bag's ids."""
    return tl.where(layout.kind <= _LENGTHS, 1, layout.width).to(tl.int32)


@triton.jit
def extent_of(bag: tl.tensor, layout: Layout) -> tl.tuple:
    """Each bag's first position and length, and whether its bounds are bad, which empties it."""
    bounds, is_64, kind, lines, width, count = layout[4:]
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
    return start.to(tl.int32), tl.where(inside & ~bad, length, 0).to(tl.int32), inside & bad


@triton.jit
def bag_at(position: tl.tensor, layout: Layout) -> tl.tuple:
    """The bag at each position of the ids, and whether the position lies within its length."""
    bounds, is_64, kind, lines, width, count = layout[4:]
    inside = position < lines * width
    line = (position.to(tl.uint32) // width.to(tl.uint32)).to(tl.int64)
    bag, place = line, position - line * width
    length = integers(bounds, is_64, line, inside & (kind == _LENGTHS))
    if kind > _LENGTHS:
        # Bisects for the last group that starts at or before the line.
        group, span = line * 0, (count.to(tl.uint32) // width.to(tl.uint32)).to(tl.int32)
        while span > 1:
            middle = group + span // 2
            start = integers(bounds, is_64, middle - (kind == _ENDS).to(tl.int64), inside)
            group, span = tl.where(start <= line, middle, group), span - span // 2
        bag = group * width + place
    return bag, inside & ((place < length) | (kind != _LENGTHS))


@triton.jit
def row_at(position: tl.tensor, listed: tl.tensor, layout: Layout) -> tl.tuple:
    """The id at each position, whether it takes part, and whether it is outside the table."""
    row = integers(layout.ids, layout.ids_are_64, position, listed)
    is_inside = row.to(tl.uint64) < layout.limit.to(tl.uint64)
    return row, listed & is_inside & (row != layout.padding), listed & ~is_inside


@triton.jit
def flag(flags: tl.tensor, bad_bounds: tl.tensor, bad_id: tl.tensor) -> None:
    which = tl.where(bad_bounds, BAD_BOUNDS, BAD_ID)
    tl.store(pointer(flags, tl.int32, 1) + which, 1, bad_bounds | bad_id)
