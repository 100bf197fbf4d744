"""The forward product. A tile is AHEAD ids × BAGS bags × WIDTH columns, summed over the first."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core import modes
from ..._core.bags import Lookup, stored
from ..._core.packed import Packed
from ..faults import is_capturing
from . import launch
from .bags import describe, extent_of
from .launch import Variant, divide, integers, kernel, narrow, pointer, whole, widen

_MODES = modes.SUM, modes.MEAN, modes.SQRTN, modes.MAX, modes.UNPOOLED  # those that it has
_SUM, _MEAN, _SQRTN, _MAX, _UNPOOLED = (tl.constexpr(mode.code) for mode in _MODES)
_JOB_FIELDS = tl.constexpr(16)
_LONG = 128  # ids a bag, on average


@triton.jit
def _number(at: tl.tensor, used: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """A float at any address."""
    word = tl.zeros(used.shape, tl.uint32)
    for i in tl.static_range(BYTES):
        word |= tl.load(at + i, used, 0).to(tl.uint32) << 8 * i
    if BYTES == 4:
        number = word.to(tl.float32, bitcast=True)
    else:
        number = word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return number


@triton.jit
def _fetch(
    source: tl.tuple, position: tl.tensor, listed: tl.tensor, BITS: tl.constexpr
) -> tl.tuple:
    table, column, in_row, stride, rows, dim, ids, is_64, padding = source
    row = integers(ids, is_64, position, listed)
    is_outside = row.to(tl.uint64) >= rows.to(tl.uint64)
    used = listed & ~is_outside & (row != padding)
    start = table + row * stride
    if BITS == 0:
        x = widen(tl.load(start + column, used & in_row, 0))
    else:
        byte = tl.load(start + column * BITS // 8, used & in_row, 0).to(tl.int32)
        level = byte >> (column * BITS % 8).to(tl.int32) & (2**BITS - 1)
        trailer = start + (dim.to(tl.int64) * BITS + 7) // 8
        scale = _number(trailer, used, BITS // 2)
        minimum = _number(trailer + BITS // 2, used, BITS // 2)
        x = level.to(tl.float32) * scale + minimum
    return x, used, _any(listed & is_outside)


@triton.jit
def _any(x: tl.tensor) -> tl.tensor:
    return tl.max(x.to(tl.int32), 0, keep_dims=True) != 0


@triton.jit
def _sum(
    total: tl.tensor,
    source: tl.tuple,
    extent: tl.tuple,
    weights: tl.tensor,
    mode: tl.tensor,
    WEIGHTED: tl.constexpr,
    BITS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tuple:
    start, left, step = extent
    ahead, most = tl.arange(0, AHEAD)[:, None, None], tl.max(left)
    terms, bad = tl.zeros(left.shape, tl.float64 if WEIGHTED else tl.int32), left < left
    while most > 0:
        x, used, is_outside = _fetch(source, start + ahead * step, ahead < left, BITS)
        if WEIGHTED:
            weight = tl.load(weights + (start + ahead * step), used, 0)
            x *= weight
            added = weight.to(tl.float64) * tl.where(mode == _SQRTN, weight, 1).to(tl.float64)
        else:
            added = used.to(tl.int32)
        total += tl.sum(x, 0, keep_dims=True)
        terms += tl.sum(added, 0, keep_dims=True)
        bad |= is_outside
        start, left, most = start + AHEAD * step, left - AHEAD, most - AHEAD
    if mode != _SUM:
        exact = terms.to(tl.float64)
        denominator = tl.where(mode == _SQRTN, tl.sqrt(exact), exact).to(total.dtype)
        total = tl.where(denominator == 0, 0, divide(total, denominator))
    return total, bad


@triton.jit
def _max(
    best: tl.tensor, source: tl.tuple, extent: tl.tuple, BITS: tl.constexpr, AHEAD: tl.constexpr
) -> tl.tuple:
    start, left, step = extent
    ahead, most = tl.arange(0, AHEAD)[:, None, None], tl.max(left)
    position, bad = tl.full(best.shape, -1, tl.int32), left < left
    while most > 0:
        x, used, is_outside = _fetch(source, start + ahead * step, ahead < left, BITS)
        top = tl.max(tl.where(used & (x == x), x, -float("inf")), 0, keep_dims=True)
        top = tl.where(_any(x != x), float("nan"), top)
        first = tl.min(tl.where(used & ((x == top) | (x != x)), ahead, AHEAD), 0, keep_dims=True)
        wins = (first < AHEAD) & ((position < 0) | (~(top <= best) & (best == best)))
        best, position = tl.where(wins, top, best), tl.where(wins, start + first * step, position)
        bad |= is_outside
        start, left, most = start + AHEAD * step, left - AHEAD, most - AHEAD
    return best, position, bad


@triton.jit
def _pool_tile(
    job: tl.tuple,
    shared: tl.tuple,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,  # of a quantised table, or 0
    AHEAD: tl.constexpr,
    BAGS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    table, stride, rows, dim, out, argmax, weights, mode = job[:8]
    ids, ids_are_64, padding = job[8:11]
    count, out_stride, blocks, flags = shared
    tile, block = tl.program_id(0) // blocks.to(tl.int32), tl.program_id(0) % blocks.to(tl.int32)
    bag = tile.to(tl.int64) * BAGS + tl.arange(0, BAGS)[None, :, None]
    column = block.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    in_row = column < whole(dim, LANES)
    in_tile = in_row & (bag < count)

    start, length, step, bad_bounds = extent_of(bag, count, job[11:])
    extent = start, tl.where(block * WIDTH < dim, length, 0), step
    first = pointer(table, tl.uint8 if BITS else STORED, LANES)
    source = first, column, in_row, whole(stride, LANES), rows.to(tl.int64), dim
    source += ids, ids_are_64, padding
    result, factors = tl.zeros((1, BAGS, WIDTH), SUM), pointer(weights, SUM, 1)
    if mode == _MAX:
        result, position, bad_id = _max(result, source, extent, BITS, AHEAD // 2)
        at = pointer(argmax, tl.int32, 1) + bag * dim + column
        tl.store(at, position, in_tile & (argmax != 0))
    elif mode == _UNPOOLED:
        result, _, bad_id = _fetch(source, start, extent[1] > 0, BITS)
    elif weights != 0:
        result, bad_id = _sum(result, source, extent, factors, mode, True, BITS, AHEAD // 2)
    else:
        result, bad_id = _sum(result, source, extent, factors, mode, False, BITS, AHEAD)

    result = narrow(tl.where(bad_bounds | bad_id, float("nan"), result), STORED)
    tl.store(pointer(out, STORED, LANES) + bag * whole(out_stride, LANES) + column, result, in_tile)
    tl.store(pointer(flags, tl.int32, 1) + bad_id.to(tl.int32), 1, bad_bounds | bad_id)


@kernel
def _pool_one(
    table: tl.int64,
    stride: tl.int64,
    rows: tl.int64,
    dim: tl.int64,
    out: tl.int64,
    argmax: tl.int64,
    weights: tl.int64,
    mode: tl.int64,
    ids: tl.int64,
    ids_are_64: tl.int64,
    padding: tl.int64,
    bounds: tl.int64,
    bounds_are_64: tl.int64,
    kind: tl.int64,
    lines: tl.int64,
    width: tl.int64,
    count: tl.int64,
    out_stride: tl.int64,
    blocks: tl.int64,
    flags: tl.int64,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,  # of a quantised table, or 0
    AHEAD: tl.constexpr,
    BAGS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    job = table, stride, rows, dim, out, argmax, weights, mode, ids, ids_are_64, padding
    layout = bounds, bounds_are_64, kind, lines, width
    shared = count, out_stride, blocks, flags
    _pool_tile(job + layout, shared, STORED, SUM, LANES, BITS, AHEAD, BAGS, WIDTH)


@kernel
def _pool_many(
    jobs: tl.int64,
    count: tl.int64,
    out_stride: tl.int64,
    blocks: tl.int64,
    flags: tl.int64,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,  # of a quantised table, or 0
    AHEAD: tl.constexpr,
    BAGS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    job = ()
    for i in tl.static_range(_JOB_FIELDS):
        job += (tl.load(pointer(jobs, tl.int64, 1) + tl.program_id(1) * _JOB_FIELDS + i),)
    shared = count, out_stride, blocks, flags
    _pool_tile(job, shared, STORED, SUM, LANES, BITS, AHEAD, BAGS, WIDTH)


@functools.cache
def _variant(singly: bool, dtype: torch.dtype, lanes: int, width: int | None, bits: int) -> Variant:
    """The kernel for a tile's width, or without one for long bags, which several warps share."""
    if width is None:
        tile = {"AHEAD": 256 // dtype.itemsize, "BAGS": 1, "WIDTH": 64, "num_warps": 8}
    else:  # a thread has one vector of one bag, and eight loads in flight
        bags = max(32 * max(lanes, 2) // width, 1)
        tile = {"AHEAD": 8, "BAGS": bags, "WIDTH": width, "num_warps": 1}
    tile["maxnreg"] = 128  # left to itself, ptxas spills a few registers to fit more warps
    function = _pool_one if singly else _pool_many
    return Variant(function, **launch.types(dtype, lanes), BITS=bits, **tile)


_WIDTHS = (*launch.WIDTHS, None)
VARIANTS = [_variant(x, *t, w, 0) for x in (True, False) for t in launch.TYPES for w in _WIDTHS]
VARIANTS += [_variant(True, torch.float32, 1, w, bits) for w in _WIDTHS for bits in (8, 4)]


def pool(
    lookups: Sequence[Lookup], with_argmax: bool, flags: Tensor
) -> tuple[Tensor, list[Tensor | None]]:
    """Pool one or more bags of each lookup, side by side."""
    first = lookups[0].table
    bits = first.bits if isinstance(first, Packed) else 0  # then it is the only one
    tables = [launch.with_whole_rows(stored(x.table)) for x in lookups]
    count, dims = lookups[0].bags.size(), [lookup.table.shape[1] for lookup in lookups]
    out = tables[0].new_empty((count, sum(dims)), dtype=first.dtype)
    device, dtype, place, total = out.device, out.dtype, launch.address(out), 0
    jobs, all_argmax, alive = [], [], []
    for table, dim, (_, weights, bags, options) in zip(tables, dims, lookups, strict=True):
        if options.mode not in _MODES:
            raise ValueError(f"the Triton kernels have no mode {options.mode.name!r}")
        wanted = with_argmax and options.mode.is_max
        argmax = out.new_empty((count, dim), dtype=torch.int32) if wanted else None
        weights, (tensors, layout) = launch.flat(weights), describe(bags)
        all_argmax.append(argmax)
        alive.append((weights, tensors))
        source = launch.address(table), table.stride(0), bags.id_limit(table.shape[0]), dim
        rest = place, launch.address(argmax), launch.address(weights), options.mode.code
        jobs.append(source + rest + layout)
        place += dim * dtype.itemsize
        total += bags.ids.numel()

    # A graph could not replay the copy of the jobs from the host, and launches cost it little.
    singly = len(jobs) == 1 or is_capturing(device)
    width = None if total >= _LONG * count * len(jobs) else launch.tile_width(max(dims))
    kind = dtype, 1 if bits else launch.lanes(dtype, out, *tables), width, bits
    run = _variant(singly, *kind)
    blocks = -(-max(dims) // run.settings["WIDTH"])
    tiles = -(-count // run.settings["BAGS"]) * blocks
    shared = count, sum(dims), blocks, launch.address(flags)
    if singly:
        for job in jobs:
            run(device, tiles, 1, *job, *shared)
    else:
        listed = torch.tensor(jobs, device="cpu")
        if out.is_cuda:
            listed = listed.pin_memory().to(device, non_blocking=True)
        run(device, tiles, len(jobs), launch.address(listed), *shared)
        # This call may be a capture's warm-up, and some drivers load nothing during a capture.
        _variant(True, *kind).load(device, *jobs[0], *shared)
    return out, all_argmax
