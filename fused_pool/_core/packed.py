"""The layout of quantised rows, which is torch's.

A row is its levels, then its scale, then its minimum. With 8 bits those two are float32. With 4
they are float16, the first level of a byte is its low half, and an odd width gets one spare level.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .pages import use_huge_pages

TRAILERS = {8: torch.float32, 4: torch.float16}
_CHUNK = 1 << 20  # elements quantised at once


class Packed(NamedTuple):
    """The rows of a quantised table. To code that only reads rows, it is a float32 matrix."""

    data: Tensor  # uint8, [rows, row_bytes]
    bits: int
    dim: int
    dtype: torch.dtype = torch.float32
    requires_grad: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.dim

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def is_cpu(self) -> bool:
        return self.data.is_cpu

    def index_select(self, axis: Literal[0], rows: Tensor) -> Tensor:
        """The listed rows, dequantised."""
        data, bits = self.data.index_select(axis, rows), self.bits
        levels, trailer = data[:, :-bits].int(), data[:, -bits:].split(bits // 2, 1)
        if bits == 4:
            levels = torch.stack([levels % 16, levels // 16], 2).flatten(1)[:, : self.dim]
        scale, minimum = (_number(x, 8 if bits == 8 else 5) for x in trailer)
        return levels.float() * scale + minimum


def row_bytes(dim: int, bits: int) -> int:
    return -(-dim * bits // 8) + bits


def check_packed(table: Packed) -> None:
    data, bits, dim = table[:3]
    if data.dtype is not torch.uint8:
        raise TypeError(f"a packed table must be uint8, not {data.dtype}")
    if bits not in TRAILERS or dim < 1 or data.dim() != 2 or data.shape[1] != row_bytes(dim, bits):
        raise ValueError(f"shape {list(data.shape)} is not that of {dim} columns of {bits} bits")


def _pack(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The packed float32 rows, and which of them could not be represented."""
    if bits == 4 and rows.shape[1] % 2:
        rows = torch.cat([rows, rows[:, -1:]], 1)
    least, most = rows.aminmax(dim=1, keepdim=True)
    kind, top = TRAILERS[bits], 2**bits - 1
    minimum = least.to(kind)
    scale = ((most - minimum) / top).to(kind)
    is_bad = ~(most.to(kind).isfinite() & minimum.isfinite() & scale.isfinite())
    levels = torch.where(scale == 0, 0, (rows - minimum) / scale).round_().clamp_(0, top).byte()
    if bits == 4:
        levels = levels[:, ::2] | levels[:, 1::2] << 4
    return torch.cat([levels, torch.cat([scale, minimum], 1).view(torch.uint8)], 1), is_bad[:, 0]


def pack_table(
    table: Tensor,
    bits: int,
    renorm: Sequence[float] | None,
    rows: Tensor | None,
    unread: Tensor | None,
    name: Callable[[int], str],
) -> Tensor:
    """The listed rows of a float table, or all, packed.

    ``unread`` marks rows that no call reads. If one cannot be quantised, it becomes zeros.
    ``renorm`` is ``max_norm`` and ``norm_type``, which every lookup would have applied. ``name``
    says what an error calls a row of the result.
    """
    count, dim = len(table if rows is None else rows), table.shape[1]
    use_huge_pages(packed := table.new_empty((count, row_bytes(dim, bits)), dtype=torch.uint8))
    step = max(_CHUNK // dim, 1)
    for start in range(0, 0 if table.is_meta else count, step):
        part = slice(start, start + step)
        chunk = table[part] if rows is None else table.index_select(0, rows[part])
        chunk = chunk.to(torch.float32, copy=rows is None, memory_format=torch.contiguous_format)
        if renorm is not None:
            torch.embedding_renorm_(chunk, torch.arange(len(chunk), device=table.device), *renorm)
        packed[part], is_bad = _pack(chunk, bits)
        if unread is not None and (is_spared := is_bad & unread[part].to(table.device)).any():
            packed[part][is_spared], is_bad = 0, is_bad & ~is_spared
        if is_bad.any():
            row, limit = start + int(is_bad.nonzero()[0]), "float16" if bits == 4 else "float32"
            raise ValueError(f"{name(row)} has NaN or infinity, or lies outside {limit}'s range")
    return packed


def _number(data: Tensor, exponent_bits: int) -> Tensor:
    """The float in each row of little-endian bytes, by arithmetic: ONNX cannot reinterpret."""
    size = data.shape[1]
    unit, top = 2 ** (8 * size - 1 - exponent_bits), 2**exponent_bits
    steps = [2.0 ** (max(e, 1) - top // 2 + 1) / unit for e in range(top - 1)] + [float("inf")]
    word = sum((data[:, i].long() * 256**i for i in range(1, size)), data[:, 0].long())
    head = word // unit
    exponent, fraction = head % top, word % unit
    mantissa = torch.where(exponent > 0, fraction + unit, fraction).float()
    value = mantissa * torch.tensor(steps, dtype=torch.float32, device=data.device)[exponent]
    return torch.where(head >= top, -value, value)[:, None]
