"""What all the kernels share, on the host and on the device.

Kernels take plain addresses and 64-bit integers, and Triton is told not to specialise on them. So a
new shape never compiles anything: the only variants are those of each file's ``VARIANTS``.

A tile of rows is THREADS × LANES: each thread has one vector of one row, and neighbouring threads
have neighbouring vectors. What belongs to a row is THREADS × 1, so each thread has its own copy.
That leaves Triton no choice of layout, and makes one variant serve every width.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import _torch

# bfloat16 is converted by hand, from its bits: Triton's interpreter would round it wrongly.
STORED = {
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.float16: tl.float16,
    torch.bfloat16: tl.uint16,
}
VECTOR_BYTES = 16

# Triton 3.9 stops fusing by default, and TRITON_DEBUG=1 would assert on the hashes' overflow.
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}

_interpreter_lock = threading.RLock()


def kernel(function: Callable[..., None]) -> Any:
    kinds = function.__annotations__
    numbers = [name for name, kind in kinds.items() if kind in (tl.int64, tl.float64)]
    return triton.jit(function, do_not_specialize=numbers)


class Variant:
    """A kernel with its constants. Call it with a device, a number of tiles, and the rest."""

    def __init__(self, function: Any, **settings: Any) -> None:
        self.function, self.settings = function, _OPTIONS | settings
        self._constants = [settings[name] for name in function.arg_names if name in settings]
        self._compiled: dict[int | None, Any] = {}  # by the device's index

    def tiles(self, rows: int, dim: int) -> int:
        """The number of its tiles that cover a matrix."""
        return -(-rows * dim // (self.settings["THREADS"] * self.settings["LANES"]))

    def __call__(self, device: torch.device, tiles: int, *arguments: Any) -> None:
        index = device.index
        if index is None:
            with _interpreter_lock, np.errstate(all="ignore"):
                self.function[tiles, 1, 1](*arguments, **self.settings)
        elif (own := self._compiled.get(index)) is None or index != _torch.current_device():
            with torch.cuda.device(device):
                self._compiled[index] = self.function[tiles, 1, 1](*arguments, **self.settings)
        else:
            # Triton's search for the compiled kernel, and its hooks, outlast many of these kernels.
            head = tiles, 1, 1, _torch.current_stream(index), own.function, own.packed_metadata
            own.run(*head, None, None, None, *arguments, *self._constants)


def address(tensor: Tensor | None) -> int:
    """A tensor's address. It must live until the launch; the stream's order protects it after."""
    return 0 if tensor is None else tensor.data_ptr()


def with_whole_rows(matrix: Tensor) -> Tensor:
    is_usable = (matrix.stride(1) == 1 or matrix.shape[1] == 1) and not matrix.is_neg()
    return matrix if is_usable else matrix.resolve_neg().contiguous()


def flat(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.is_contiguous() and not tensor.is_neg()):
        return tensor
    return tensor.resolve_neg().contiguous()


def lanes(dtype: torch.dtype, *matrices: Tensor) -> int:
    """The elements of ``dtype`` in one vector, if all the rows are whole vectors; else 1."""
    count = VECTOR_BYTES // dtype.itemsize
    for x in matrices:
        if x.data_ptr() % VECTOR_BYTES or x.stride(0) % count or x.shape[1] % count:
            return 1
    return count


def tiles(count: int, tile: int) -> int:
    return -(-count // tile)


def types(dtype: torch.dtype, lane_count: int) -> dict[str, Any]:
    wide = tl.float64 if dtype is torch.float64 else tl.float32
    return {"STORED": STORED[dtype], "SUM": wide, "LANES": lane_count}


TYPES = [(dtype, count) for dtype in STORED for count in (VECTOR_BYTES // dtype.itemsize, 1)]


@triton.jit
def pointer(at: tl.tensor, TYPE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    result = at.to(tl.int64).to(tl.pointer_type(TYPE))
    if LANES > 1:
        result = tl.multiple_of(result, 16)
    return result


@triton.jit
def integers(at: tl.tensor, is_64: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    long = tl.load(pointer(at, tl.int64, 1) + index, mask & (is_64 != 0), 0)
    return long | tl.load(pointer(at, tl.int32, 1) + index, mask & (is_64 == 0), 0).to(tl.int64)


@triton.jit
def whole(count: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """``count`` itself, in a form that shows the compiler that LANES divides it."""
    return count.to(tl.int64) // LANES * LANES


@triton.jit
def own_vector(
    tile: tl.tensor, dim: tl.tensor, LANES: tl.constexpr, THREADS: tl.constexpr
) -> tl.tuple:
    """Each thread's row and first column, in one of the tiles that cover a matrix of this width."""
    vector = (tile.to(tl.int64) * THREADS + tl.arange(0, THREADS)[:, None]).to(tl.uint64)
    across = dim.to(tl.uint64) // LANES
    row = vector // across
    return row.to(tl.int64), (vector - row * across).to(tl.int64) * LANES


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.uint16:
        x = (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def narrow(x: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Round to nearest, ties to even."""
    if tl.uint16 == STORED:
        bits = x.to(tl.uint32, bitcast=True)
        x = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
    return x.to(STORED)


# In float32, Triton's plain forms of these two are approximate.


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)
