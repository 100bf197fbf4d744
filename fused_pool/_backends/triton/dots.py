"""The gradient of the per-id weights: one dot product for each position of the ids."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from . import launch
from .launch import Variant, integers, kernel, pointer, whole, widen


@kernel
def _dots(
    out: tl.int64,
    count: tl.int64,
    rows: tl.int64,
    rows_are_64: tl.int64,
    bags: tl.int64,
    table: tl.int64,
    stride: tl.int64,
    table_rows: tl.int64,
    grad: tl.int64,
    grad_stride: tl.int64,
    dim: tl.int64,
    STORED: tl.constexpr,
    SUM: tl.constexpr,
    LANES: tl.constexpr,
    IDS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    position = tl.program_id(0).to(tl.int64) * IDS + tl.arange(0, IDS)[:, None]
    row = integers(rows, rows_are_64, position, position < count)
    used = (position < count) & (row < table_rows)
    bag = tl.load(pointer(bags, tl.int32, 1) + position, used, 0).to(tl.int64)
    of_table = pointer(table, STORED, LANES) + row * whole(stride, LANES)
    of_grad = pointer(grad, SUM, LANES) + bag * whole(grad_stride, LANES)
    total, done = tl.zeros((IDS, WIDTH), SUM), tl.zeros((), tl.int64)
    while done * WIDTH < dim:
        column = done * WIDTH + tl.arange(0, WIDTH)[None, :]
        mask = used & (column < whole(dim, LANES))
        total += widen(tl.load(of_table + column, mask, 0)) * tl.load(of_grad + column, mask, 0)
        done += 1
    tl.store(pointer(out, SUM, 1) + position, tl.sum(total, 1, keep_dims=True), position < count)


@functools.cache
def _variant(dtype: torch.dtype, lanes: int) -> Variant:
    return Variant(_dots, **launch.types(dtype, lanes), IDS=32, WIDTH=32, num_warps=4)


VARIANTS = [_variant(*types) for types in launch.TYPES]


def dots(grad: Tensor, table: Tensor, rows: Tensor, bags: Tensor) -> Tensor:
    """The dot product at each position, whose row and bag are as `spread` gives them."""
    grad, table = launch.with_whole_rows(grad), launch.with_whole_rows(table)
    out = grad.new_empty(len(rows))
    run = _variant(table.dtype, launch.lanes(table.dtype, table, grad))
    run(
        *(out.device, -(-len(out) // run.settings["IDS"]), 1),
        *(launch.address(out), len(out), *launch.integers_at(rows), launch.address(bags)),
        *(launch.address(table), table.stride(0), len(table)),
        *(launch.address(grad), grad.stride(0), table.shape[1]),
    )
    return out
