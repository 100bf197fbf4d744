"""Both directions as torch's CSR × dense product, which on CUDA is ``cusparseSpMM``.

Only `Cusparse.refusal` knows of a device, so the tests run the rest on CPU tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._bags import SCALED_MODES, Bags, Options, sum_dtype
from .._faults import explain
from .grouping import Spread, offsets_of, run_starts, spread
from .tensor_ops import TensorOps, scaled, table_gradient


class _Merged(NamedTuple):
    """A matrix's entries in order, with repeats summed: cuSPARSE does not allow them."""

    lines: Tensor  # the lines that have entries
    offsets: Tensor  # of each of those among the merged entries
    sizes: Tensor  # of each of those, with repeats
    columns: Tensor
    values: Tensor


def _merged(
    entries: Spread, weights: Tensor | None, call: tuple[Bags, int, int], by_row: bool
) -> _Merged:
    """The bags × rows matrix, or with ``by_row`` its transpose. Raises before it is ever used."""
    count, rows = call[0].size(), call[1]
    height, width = (rows, count) if by_row else (count, max(rows, 1))
    line, column = entries[:2] if by_row else entries[1::-1]
    keys = (line * width + column).masked_fill_(entries.row == rows, height * width)
    keys, order = keys.sort(stable=True)
    lines = keys // width
    is_new_key, key_count = run_starts(keys, height * width)
    is_new_line, line_count = run_starts(lines, height)
    nonzeros, filled, is_faulty = torch.stack([key_count, line_count, entries.faulty]).tolist()
    explain(0, is_faulty, [call])

    key_starts, line_starts = offsets_of(is_new_key, nonzeros), offsets_of(is_new_line, filled)
    values = key_starts.diff()
    if weights is not None:
        values = weights.new_zeros(len(keys))
        values.index_add_(0, is_new_key[:-1].cumsum(0) - 1, weights.reshape(-1)[order])
    return _Merged(
        lines[line_starts[:-1]],
        torch.searchsorted(key_starts, line_starts),
        line_starts.diff(),
        keys[key_starts[:-1]] % width,
        values[:nonzeros],
    )


def _product(matrix: _Merged, dense: Tensor) -> Tensor:
    """One row of the sum dtype for each of the matrix's filled lines."""
    columns, dtype = matrix.columns, sum_dtype(dense.dtype)
    if len(columns) == 0:
        return dense.new_zeros((0, dense.shape[1]), dtype=dtype)
    # A half-precision product would round the weights, torch copies a strided operand whole, and
    # the libraries may count in 32 bits. Taking out the rows that are needed avoids all three.
    if dense.dtype is not dtype or not dense.is_contiguous() or dense.numel() >= 2**31:
        needed, columns = columns.unique(return_inverse=True)
        dense = dense.index_select(0, needed).to(dtype)
    sparse = torch.sparse_csr_tensor(
        matrix.offsets,
        columns,
        matrix.values.to(dtype),
        (len(matrix.lines), len(dense)),
        check_invariants=torch.sparse.check_sparse_tensor_invariants.is_enabled(),
    )
    with torch.autocast(dense.device.type, enabled=False):
        return sparse @ dense


def _scaled(sums: Tensor, entries: Spread, rows: int, weights: Tensor | None, mode: str) -> Tensor:
    if mode not in SCALED_MODES:
        return sums
    used = entries.row != rows
    masses = used if weights is None else weights.reshape(-1).where(used, 0)
    return scaled(sums, entries.bag, masses, mode)


class Cusparse(TensorOps):
    """Mode max is no matrix product; it, `dots` and the updates are tensor operations."""

    name = "cusparse"
    deterministic = False

    def unavailable(self) -> str | None:
        return None if torch.cuda.is_available() else "torch sees no CUDA device"

    def refusal(self, table: Tensor, mode: str) -> str | None:
        return None if table.is_cuda else f"it runs on CUDA, and the table is on {table.device}"

    def pool(
        self, table: Tensor, weights: Tensor | None, bags: Bags, mode: str, with_winners: bool
    ) -> tuple[Tensor, Tensor | None]:
        if mode == "max" or bags.is_empty():
            return super().pool(table, weights, bags, mode, with_winners)
        rows, dim = table.shape
        entries = spread(bags, rows, dim)
        matrix = _merged(entries, weights, (bags, rows, dim), by_row=False)
        sums = _product(matrix, table.detach())
        if len(sums) < bags.size():
            sums = sums.new_zeros((bags.size(), dim)).index_copy_(0, matrix.lines, sums)
        return _scaled(sums, entries, rows, weights, mode).to(table.dtype).contiguous(), None

    def accumulate(
        self,
        grad: Tensor,
        weights: Tensor | None,
        winners: Tensor | None,
        bags: Bags,
        options: Options,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        if options.mode == "max" or bags.is_empty():
            return super().accumulate(grad, weights, winners, bags, options, rows, dtype)
        entries = spread(bags, rows, grad.shape[1])
        matrix = _merged(entries, weights, (bags, rows, grad.shape[1]), by_row=True)
        grad = _scaled(grad.to(sum_dtype(dtype)), entries, rows, weights, options.mode)
        sums = _product(matrix, grad.contiguous()).contiguous()
        if options.by_frequency:
            sums /= matrix.sizes[:, None]
        return table_gradient(matrix.lines, sums.to(dtype), rows, options.sparse)
