"""Reads a table's rows, plain or quantised, in the widest loads that they allow."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch
from .launch import pointer, whole, widen

# By the bits of a level. A row ends in 8 or 4 bytes of scale and minimum, so at best 8 levels are
# aligned. With 8 levels of 4 bits, Triton would pass every word on to another thread.
_PACKED_LANES = {8: (8, 4, 1), 4: (4, 1)}
Kind = tuple[torch.dtype, int, int]  # the result's dtype, a vector's lanes, a level's bits or 0
KINDS: list[Kind] = [(*types, 0) for types in launch.TYPES]
PACKED_KINDS: list[Kind] = [
    (torch.float32, x, bits) for bits in (8, 4) for x in _PACKED_LANES[bits]
]


def packed_lanes(data: Tensor, bits: int, dim: int) -> int:
    """The levels in one load of a quantised table's rows."""
    for count in _PACKED_LANES[bits][:-1]:
        if not (data.data_ptr() % 16 or dim % count or data.stride(0) % (count * bits // 8)):
            return count
    return 1


def settings(kind: Kind) -> dict[str, Any]:
    dtype, lanes, bits = kind
    return {**launch.types(dtype, lanes), "BITS": bits}


@triton.jit
def _number(at: tl.tensor, used: tl.tensor, BYTES: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """A float32 or a float16, which is aligned only if the rows are."""
    WORD: tl.constexpr = tl.uint32 if BYTES == 4 else tl.uint16
    if LANES > 1:
        word = tl.load(at.to(tl.pointer_type(WORD)), used, 0)
    else:
        word = tl.zeros(used.shape, WORD)
        for i in tl.static_range(BYTES):
            word |= (tl.load(at + i, used, 0).to(tl.uint32) << 8 * i).to(WORD)
    return word.to(tl.float32 if BYTES == 4 else tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def read_rows(
    source: tl.tuple,
    row: tl.tensor,
    used: tl.tensor,
    STORED: tl.constexpr,
    LANES: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Each thread's vector of its row in the sum dtype, or zeros if the row is not used."""
    table, stride, dim, first = source
    if BITS == 0:
        start = pointer(table, STORED, LANES) + (row * whole(stride, LANES) + first)
        x = widen(tl.load(start + tl.arange(0, LANES)[None, :], used, 0))
    else:
        BYTES: tl.constexpr = (LANES * BITS + 7) // 8  # of a vector
        start = pointer(table, tl.uint8, LANES) + row * whole(stride, BYTES)
        at, lane = start + whole(first * BITS // 8, BYTES), tl.arange(0, LANES)[None, :]
        if BITS == 8:
            level = tl.load(at + lane, used, 0)
        else:
            WORD: tl.constexpr = tl.uint16 if BYTES == 2 else tl.uint8
            word = tl.load(at.to(tl.pointer_type(WORD)), used, 0).to(tl.uint32)
            level = word >> (4 * (lane if LANES > 1 else first % 2)).to(tl.uint32) & 15
        trailer = start + (dim.to(tl.int64) * BITS + 7) // 8
        scale = _number(trailer, used, BITS // 2, LANES)
        x = level.to(tl.float32) * scale + _number(trailer + BITS // 2, used, BITS // 2, LANES)
    return x
