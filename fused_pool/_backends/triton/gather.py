"""The forward pass of an unpooled lookup: a copy of each id's row."""

import functools

import triton.language as tl
from torch import Tensor

from . import launch, read
from .bags import SKIPPED_STEP, Layout, flag, row_at
from .launch import Variant, address, kernel, narrow, own_vector, pointer, whole
from .read import read_rows


@kernel
def _gather(
    ids: tl.int64,
    ids_are_64: tl.int64,
    padding: tl.int64,
    limit: tl.int64,
    count: tl.int64,
    table: tl.int64,
    stride: tl.int64,
    dim: tl.int64,
    out: tl.int64,
    flags: tl.int64,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,
    THREADS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    layout = Layout(ids, ids_are_64, padding, limit, 0, 0, 0, count, 1, count)
    has_stalled = tl.load(pointer(flags, tl.int32, 1) + SKIPPED_STEP) != 0
    vectors, rows, found = (), (), ()  # a loop for each kind of load, so that they overlap
    for k in tl.static_range(AHEAD):
        vectors += (own_vector(tl.program_id(0) * AHEAD + k, dim, LANES, THREADS),)
    for k in tl.static_range(AHEAD):
        rows += (row_at(vectors[k][0], vectors[k][0] < count, layout),)
    for k in tl.static_range(AHEAD):
        source = table, stride, dim, vectors[k][1]
        found += (read_rows(source, rows[k][0], rows[k][1], STORED, LANES, BITS),)
    for k in tl.static_range(AHEAD):
        position, first = vectors[k]
        x, bad_id = found[k], rows[k][2]
        at = pointer(out, STORED, LANES) + (position * whole(dim, LANES) + first)
        x = narrow(tl.where(bad_id | has_stalled, float("nan"), x), STORED)
        tl.store(at + tl.arange(0, LANES)[None, :], x, position < count)
        flag(flags, position < 0, bad_id)


@functools.cache
def _variant(kind: read.Kind) -> Variant:
    return Variant(_gather, **read.settings(kind), THREADS=128, AHEAD=2, num_warps=4)


VARIANTS = [_variant(kind) for kind in read.KINDS + read.PACKED_KINDS]


def gather(layout: Layout, table: Tensor, kind: read.Kind, out: Tensor, flags: Tensor) -> None:
    """Fill ``out`` with the rows of bags of one id."""
    run, (count, dim) = _variant(kind), out.shape
    tiles = launch.tiles(run.tiles(count, dim), run.settings["AHEAD"])
    rest = address(table), table.stride(0), dim, address(out), address(flags)
    run(out.device, tiles, *layout[:4], count, *rest)
