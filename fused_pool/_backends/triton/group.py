"""Sorts entries by row, and finds the groups, without waiting for the device."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import launch
from .launch import Variant, integers, kernel, pointer


class Groups(NamedTuple):
    """Entries grouped by row. Only the device knows how many, so the lists have room to spare."""

    keys: Tensor  # each entry's row, sorted
    order: Tensor  # its position before sorting
    sources: Tensor  # its bag
    rows: Tensor
    offsets: Tensor
    end: int  # the key of the entries that take no part


@triton.jit
def _heads(keys: tl.tuple, size: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Where a key differs from the one before. One more, with the key ``end``, closes them."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = tl.where(at < size, integers(keys[0], keys[1], at, at < size), end.to(tl.int64))
    before = integers(keys[0], keys[1], at - 1, (at > 0) & (at <= size))
    return at, key, (at <= size) & ((at == 0) | (key != before))


@kernel
def _count(
    keys: tl.int64,
    are_64: tl.int64,
    size: tl.int64,
    end: tl.int64,
    counts: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    _, _, is_head = _heads((keys, are_64), size, end, BLOCK)
    tl.store(pointer(counts, tl.int64, 1) + tl.program_id(0), tl.sum(is_head.to(tl.int32)))


@kernel
def _list(
    keys: tl.int64,
    are_64: tl.int64,
    size: tl.int64,
    end: tl.int64,
    totals: tl.int64,
    order: tl.int64,
    bags: tl.int64,
    sources: tl.int64,
    rows: tl.int64,
    offsets: tl.int64,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    at, key, is_head = _heads((keys, are_64), size, end, BLOCK)
    earlier = tl.load(pointer(totals, tl.int64, 1) + tl.program_id(0) - 1, tl.program_id(0) > 0, 0)
    group = earlier + tl.cumsum(is_head.to(tl.int32), 0) - 1
    tl.store(pointer(rows, tl.int64, 1) + group, key, is_head)
    tl.store(pointer(offsets, tl.int32, 1) + group, at.to(tl.int32), is_head)
    tl.store(pointer(count, tl.int32, 1) + at * 0, group.to(tl.int32), is_head & (key == end))

    source = tl.load(pointer(order, tl.int64, 1) + at, at < size, 0)
    bag = tl.load(pointer(bags, tl.int32, 1) + source, at < size, 0)
    tl.store(pointer(sources, tl.int32, 1) + at, bag, at < size)


@kernel
def _check(
    rows: tl.int64, size: tl.int64, limit: tl.int64, flag: tl.int64, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(pointer(rows, tl.int64, 1) + at, at < size, 0)
    before = tl.load(pointer(rows, tl.int64, 1) + at - 1, (at > 0) & (at < size), -1)
    is_bad = (at < size) & ((row <= before) | (row >= limit))
    tl.store(pointer(flag, tl.int32, 1) + at * 0, 1, is_bad)


VARIANTS = [Variant(function, BLOCK=1024, num_warps=8) for function in (_count, _list, _check)]


def by_row(rows: Tensor, bags: Tensor, end: int, count: Tensor) -> Groups:
    """Writes the number of groups to the int32 ``count``."""
    keys, order = rows.sort(stable=True)
    size, device = keys.shape[0], keys.device
    tiles = size // VARIANTS[0].settings["BLOCK"] + 1
    head, counts = (*launch.integers_at(keys), size, end), order.new_empty(tiles)
    VARIANTS[0](device, tiles, 1, *head, launch.address(counts))
    lists = count.new_empty(size), order.new_empty(size + 1), count.new_empty(size + 1)
    rest = map(launch.address, (counts.cumsum_(0), order, bags, *lists, count))
    VARIANTS[1](device, tiles, 1, *head, *rest)
    return Groups(keys, order, *lists, end)


def check_rows(indices: Tensor, limit: int, flag: Tensor) -> None:
    """Set the flag unless the indices are sorted, distinct, and inside ``limit`` rows."""
    rows, run = launch.flat(indices), VARIANTS[2]
    if size := indices.numel():
        tiles = -(-size // run.settings["BLOCK"])
        run(flag.device, tiles, 1, launch.address(rows), size, limit, launch.address(flag))
