"""Sorts the entries of many tables by row, all at once and without waiting for the device.

An entry's key is its row plus its table's base. One that takes no part, such as padding, gets the
row after its table's last. So each table's entries stay within a range that the host knows.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.checks import check_count
from ..._core.parts import Product
from . import launch
from .bags import LAYOUT_WORDS, bag_at, describe_all, extent_of, flag, layout_in, row_at
from .jobs import Fields, Jobs, own_job, pointer_in, upload
from .launch import Variant, address, integers, kernel, pointer


class Entries(NamedTuple):
    """The sorted entries of all the tables. A group is the run of those that have one key."""

    keys: Tensor
    groups: Tensor  # each entry's number of its group
    offsets: Tensor  # each group's first entry; only the device knows how many there are
    sources: Tensor  # the address of each entry's row of the upstream gradient
    order: Tensor  # each entry's place before sorting, by which the rest are listed
    weights: Tensor | None
    argmax: Tensor | None  # the address of each entry's bag's row of the argmax, or 0
    positions: Tensor | None  # each entry's position in its ids, to compare with the argmax


class Span(NamedTuple):
    """One table's share of the entries."""

    entries: Entries
    first: int
    size: int
    base: int  # of its keys
    rows: int
    products: Sequence[Product]


class _Job(NamedTuple):
    """One product, after its layout. From ``keys`` on, it says where its entries go."""

    rows: int
    base: int
    flags: int
    grad: int
    row_bytes: int  # from one row of `grad` to the next
    dim: int
    weights: int
    argmax: int
    keys: int
    sources: int
    all_weights: int
    all_argmax: int
    positions: int
    first: int


_JOB = Fields(_Job, LAYOUT_WORDS)


@kernel
def _spread(
    words: tl.int64,
    listed: tl.int64,
    count: tl.int64,
    stage: tl.int64,
    KEY: tl.constexpr,
    SUM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    job, tile = own_job(words, listed, count)
    layout, position = layout_in(job), tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    entry, inside = tl.load(job + _JOB.first) + position, position < layout.lines * layout.width
    bag, is_listed = bag_at(position, layout)
    row, used, bad_id = row_at(position, is_listed, layout)
    key = tl.load(job + _JOB.base) + tl.where(used, row, tl.load(job + _JOB.rows))
    tl.store(pointer_in(job + _JOB.keys, KEY, 1) + entry, key.to(KEY), inside)
    source = tl.load(job + _JOB.grad) + bag * tl.load(job + _JOB.row_bytes)
    tl.store(pointer_in(job + _JOB.sources, tl.int64, 1) + entry, source, inside)

    all_weights, all_argmax = tl.load(job + _JOB.all_weights), tl.load(job + _JOB.all_argmax)
    if all_weights != 0:
        weights = tl.load(job + _JOB.weights)
        weight = tl.load(pointer(weights, SUM, 1) + position, inside & (weights != 0), 1)
        tl.store(pointer(all_weights, SUM, 1) + entry, weight, inside)
    if all_argmax != 0:
        argmax = tl.load(job + _JOB.argmax)
        own = tl.where(argmax != 0, argmax + bag * tl.load(job + _JOB.dim) * 4, 0)
        tl.store(pointer(all_argmax, tl.int64, 1) + entry, own, inside)
        at = pointer_in(job + _JOB.positions, tl.int32, 1) + entry
        tl.store(at, position.to(tl.int32), inside)
    _, _, bad_bounds = extent_of(position, layout)
    flag(tl.load(job + _JOB.flags), bad_bounds, bad_id)


@triton.jit
def _heads(keys: tl.tensor, are_64: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Where a key differs from the one before. One more, at the end, closes the last group."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key = integers(keys, are_64, at, at < size)
    before = integers(keys, are_64, at - 1, (at > 0) & (at < size))
    return at, (at == 0) | (at == size) | ((at < size) & (key != before))


@kernel
def _count(
    keys: tl.int64, are_64: tl.int64, size: tl.int64, counts: tl.int64, BLOCK: tl.constexpr
) -> None:
    _, is_head = _heads(keys, are_64, size, BLOCK)
    tl.store(pointer(counts, tl.int64, 1) + tl.program_id(0), tl.sum(is_head.to(tl.int32)))


@kernel
def _list(
    keys: tl.int64,
    are_64: tl.int64,
    size: tl.int64,
    totals: tl.int64,
    order: tl.int64,
    unsorted: tl.int64,
    sources: tl.int64,
    groups: tl.int64,
    offsets: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    at, is_head = _heads(keys, are_64, size, BLOCK)
    earlier = tl.load(pointer(totals, tl.int64, 1) + tl.program_id(0) - 1, tl.program_id(0) > 0, 0)
    group = earlier + tl.cumsum(is_head.to(tl.int32), 0) - 1
    tl.store(pointer(groups, tl.int32, 1) + at, group.to(tl.int32), at < size)
    tl.store(pointer(offsets, tl.int32, 1) + group, at.to(tl.int32), is_head)
    entry = tl.load(pointer(order, tl.int64, 1) + at, at < size, 0)
    source = tl.load(pointer(unsorted, tl.int64, 1) + entry, at < size, 0)
    tl.store(pointer(sources, tl.int64, 1) + at, source, at < size)


_SPREAD = {
    (key, dtype): Variant(_spread, KEY=kind, SUM=launch.STORED[dtype], BLOCK=256, num_warps=4)
    for key, kind in ((torch.int32, tl.int32), (torch.int64, tl.int64))
    for dtype in (torch.float32, torch.float64)
}
_COUNT, _LIST = (Variant(function, BLOCK=1024, num_warps=8) for function in (_count, _list))
VARIANTS = [*_SPREAD.values(), _COUNT, _LIST]
_MOST_SHORT_KEYS = 2**31


def by_row(tables: Sequence[Sequence[Product]], flags: Tensor) -> list[Span | None]:
    """Each table's sorted entries, or None if it has none. Bad ids are flagged and left out.

    The products are as `as_sums` gives them, and not empty. Those of one dtype share a sort.
    """
    spans: dict[int, Span] = {}
    for dtype in torch.float32, torch.float64:
        if own := {i: x for i, x in enumerate(tables) if x and x[0].grad.dtype is dtype}:
            spans.update(zip(own, _sorted([*own.values()], dtype, flags), strict=True))
    return [spans.get(number) for number in range(len(tables))]


def _sorted(tables: Sequence[Sequence[Product]], dtype: torch.dtype, flags: Tensor) -> list[Span]:
    jobs, products = Jobs(flags.device), [x for own in tables for x in own]
    layouts = describe_all([(x.bags, x.rows) for x in products], jobs.alive)
    check_count(size := sum(x.lines * x.width for x in layouts), "ids in one step")

    def new(kind: torch.dtype, is_needed: bool = True) -> Any:
        return flags.new_empty(size, dtype=kind) if is_needed else None

    is_short = sum(own[0].rows + 1 for own in tables) <= _MOST_SHORT_KEYS
    keys, sources = new(torch.int32 if is_short else torch.int64), new(torch.int64)
    has_max = any(x.argmax is not None for x in products)
    weights = new(dtype, any(x.weights is not None for x in products))
    details = weights, new(torch.int64, has_max), new(torch.int32, has_max)
    targets, run = [*map(address, (keys, sources, *details))], _SPREAD[keys.dtype, dtype]
    entry, base, ranges, each_layout = 0, 0, [], iter(layouts)
    for own in tables:
        first, rows = entry, own[0].rows
        for x, layout in zip(own, each_layout, strict=False):
            jobs.alive += (extras := (launch.flat(x.weights), launch.flat(x.argmax)))
            grad = address(x.grad), x.grad.stride(0) * dtype.itemsize, x.grad.shape[1]
            job = rows, base, address(flags), *grad, *map(address, extras), *targets, entry
            entry += (count := layout.lines * layout.width)
            tiles = launch.tiles(max(count, layout.bags), run.settings["BLOCK"])
            jobs.queue(run, jobs.add(layout + job), tiles)
        ranges.append((first, entry - first, base, rows, own))
        base += rows + 1
    jobs.run()

    keys, order = keys.sort(stable=True)
    tiles, head = size // _COUNT.settings["BLOCK"] + 1, (address(keys), int(not is_short), size)
    counts, offsets = order.new_empty(tiles), flags.new_empty(size + 1)
    entries = Entries(keys, new(torch.int32), offsets, new(torch.int64), order, *details)
    _COUNT(jobs.device, tiles, *head, address(counts))
    lists = counts.cumsum_(0), order, sources, entries.sources, entries.groups, offsets
    _LIST(jobs.device, tiles, *head, *map(address, lists))
    return [Span(entries, *own) for own in ranges]


def row_counts(spans: Sequence[Span], flags: Tensor) -> tuple[list[int], list[int]]:
    """The number of rows that each table of one sort lists, and the flags, in one wait."""
    places = array("q", [i for x in spans for i in (x.first, x.first + x.size - 1)])
    ends, entries = upload(places, flags.device), spans[0].entries
    read = torch.cat([entries.groups[ends], entries.keys[ends], flags]).tolist()
    groups, keys = read[: len(ends)], read[len(ends) : 2 * len(ends)]
    each = zip(spans, groups[::2], groups[1::2], keys[1::2], strict=True)
    counts = [last - first + (key < x.base + x.rows) for x, first, last, key in each]
    return counts, read[2 * len(ends) :]
