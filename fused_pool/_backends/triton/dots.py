"""The gradient of the per-id weights: one dot product for each position of the ids."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..._core.bags import Bags
from . import launch
from .bags import LAYOUT_WORDS, bag_at, describe, layout_in, row_at
from .jobs import Fields, Jobs, own_job, pointer_in
from .launch import Variant, address, kernel, whole, widen


class _Job(NamedTuple):
    """One lookup, after its layout."""

    table: int
    stride: int
    grad: int
    grad_stride: int
    dim: int
    out: int


_JOB = Fields(_Job, LAYOUT_WORDS)


@kernel
def _dots(
    words: tl.int64,
    listed: tl.int64,
    count: tl.int64,
    stage: tl.int64,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    IDS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    job, tile = own_job(words, listed, count)
    layout, dim = layout_in(job), tl.load(job + _JOB.dim)
    position = tile.to(tl.int64) * IDS + tl.arange(0, IDS)[:, None]
    bag, is_listed = bag_at(position, layout)
    row, used, bad_id = row_at(position, is_listed, layout)
    stride, grad_stride = tl.load(job + _JOB.stride), tl.load(job + _JOB.grad_stride)
    of_table = pointer_in(job + _JOB.table, STORED, LANES) + row * whole(stride, LANES)
    of_grad = pointer_in(job + _JOB.grad, SUM, LANES) + bag * whole(grad_stride, LANES)
    total, done = tl.zeros((IDS, WIDTH), SUM), tl.zeros((), tl.int64)
    while done * WIDTH < dim:
        column = done * WIDTH + tl.arange(0, WIDTH)[None, :]
        mask = used & (column < whole(dim, LANES))
        total += widen(tl.load(of_table + column, mask, 0)) * tl.load(of_grad + column, mask, 0)
        done += 1
    # The forward pass has checked these ids, and a wait is not worth a better message.
    result = tl.where(bad_id, float("nan"), tl.sum(total, 1, keep_dims=True))
    out = pointer_in(job + _JOB.out, SUM, 1) + position
    tl.store(out, result, position < layout.lines * layout.width)


@functools.cache
def _variant(dtype: torch.dtype, lanes: int) -> Variant:
    tile = {"IDS": 32, "WIDTH": 32, "num_warps": 4, "maxnreg": 128}
    return Variant(_dots, **launch.types(dtype, lanes), **tile)


VARIANTS = [_variant(*types) for types in launch.TYPES]


def dots(grad: Tensor, table: Tensor, bags: Bags) -> Tensor:
    """`Backend.dots`, which is NaN for an id that is outside the table."""
    grad, table = launch.with_whole_rows(grad), launch.with_whole_rows(table)
    jobs, out = Jobs(grad.device), grad.new_empty(bags.ids.shape)
    matrices = address(table), table.stride(0), address(grad), grad.stride(0)
    job = _Job(*matrices, table.shape[1], address(out))
    place = jobs.add((*describe(bags, len(table), jobs.alive), *job))
    run = _variant(table.dtype, launch.lanes(table.dtype, table, grad))
    jobs.queue(run, place, launch.tiles(out.numel(), run.settings["IDS"]))
    jobs.run()
    return out
