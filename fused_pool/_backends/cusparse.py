"""Both directions as torch's CSR × dense product, which on CUDA is ``cusparseSpMM``.

No size depends on a value until `_merged` reads every count and fault in one transfer. Only
`Cusparse.refusal` knows of a device, so the tests run the rest on CPU tensors.
"""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.bags import NO_PADDING, Bags, Lookup, Matrix, sum_dtype
from .._core.checks import check_sizes
from .._core.entries import locate
from .._core.modes import UNPOOLED, Mode
from .._core.packed import Packed
from .._core.parts import Product, Rows
from .base import Backend, scaled
from .faults import Suspect, explain

_MOST_ELEMENTS = 2**31 - 1  # of a dense operand or a result: the libraries may count in 32 bits


class _Spread(NamedTuple):
    """The row and the bag at each position of the flattened ids, and the number of faults."""

    row: Tensor  # the number of rows where an id takes no part, so that it sorts last
    bag: Tensor
    faults: Tensor


class _Merged(NamedTuple):
    """A matrix's entries in order, with repeats summed: cuSPARSE does not allow them."""

    lines: Tensor  # the lines that have entries
    offsets: Tensor  # of each of those among the merged entries
    sizes: Tensor  # of each of those, with repeats
    columns: Tensor
    values: Tensor


def _spread(bags: Bags, rows: int, dim: int) -> _Spread:
    check_sizes(bags, rows, dim)
    (bag, faults), ids, listed = locate(bags), bags.ids.long(), bags.listed()
    outside = (ids < 0) | (ids >= bags.id_limit(rows))
    unused = outside if bags.padding == NO_PADDING else outside | (ids == bags.padding)
    if listed is not None:
        outside, unused = outside & listed, unused | ~listed
    return _Spread(ids.masked_fill(unused, rows).flatten(), bag, faults + outside.any())


def _run_starts(keys: Tensor, end: int) -> tuple[Tensor, Tensor]:
    """A mask of the starts of runs of equal sorted keys, and the count of runs below ``end``.

    The mask has one more True at its end, which closes the last run.
    """
    true = keys.new_ones(1, dtype=torch.bool)
    mask = torch.cat([true, keys[1:] != keys[:-1], true])
    return mask, mask.sum() - 1 - (keys[-1] == end).long()


def _merged(entries: _Spread, weights: Tensor | None, call: Suspect, by_row: bool) -> _Merged:
    """The bags × rows matrix, or with ``by_row`` its transpose. Raises before it is ever used."""
    count, rows = call[0].size(), call[1]
    height, width = (rows, count) if by_row else (count, max(rows, 1))
    line, column = entries[:2] if by_row else entries[1::-1]
    keys = (line * width + column).masked_fill_(entries.row == rows, height * width)
    keys, order = keys.sort(stable=True)
    lines = keys // width
    is_new_key, key_count = _run_starts(keys, height * width)
    is_new_line, line_count = _run_starts(lines, height)
    nonzeros, filled, is_faulty = torch.stack([key_count, line_count, entries.faults]).tolist()
    explain(0, is_faulty, [call])

    key_starts = torch.nonzero_static(is_new_key, size=nonzeros + 1).flatten()
    line_starts = torch.nonzero_static(is_new_line, size=filled + 1).flatten()
    values = key_starts.diff()
    if weights is not None:
        values = weights.new_zeros(len(keys))
        values.index_add_(0, is_new_key[:-1].cumsum(0) - 1, weights.reshape(-1)[order])
    offsets, columns = torch.searchsorted(key_starts, line_starts), keys[key_starts[:-1]] % width
    return _Merged(lines[line_starts[:-1]], offsets, line_starts.diff(), columns, values[:nonzeros])


@functools.cache
def _spend_beta_warning() -> None:
    """Trigger, in silence, torch's one warning about CSR tensors: the user asked for none."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.zeros(0, 0, device="cpu").to_sparse_csr()


def _product(matrix: _Merged, dense: Matrix) -> Tensor:
    """One row of the sum dtype for each of the matrix's filled lines."""
    columns, dtype = matrix.columns, sum_dtype(dense.dtype)
    if len(columns) == 0:
        return columns.new_zeros((0, dense.shape[1]), dtype=dtype)
    # A half-precision product would round the weights, and a strided or huge operand would be
    # copied whole. Taking out the rows that are needed avoids both.
    if isinstance(dense, Packed) or not (
        dense.dtype is dtype and dense.is_contiguous() and dense.numel() <= _MOST_ELEMENTS
    ):
        needed, columns = columns.unique(return_inverse=True)
        dense = dense.index_select(0, needed).to(dtype)
    parts = matrix.offsets, columns, matrix.values.to(dtype), (len(matrix.lines), len(dense))
    is_checked = torch.sparse.check_sparse_tensor_invariants.is_enabled()
    _spend_beta_warning()
    sparse = torch.sparse_csr_tensor(*parts, check_invariants=is_checked)
    width = _MOST_ELEMENTS // max(sparse.shape)
    with torch.autocast(dense.device.type, enabled=False):
        if width >= dense.shape[1]:
            return sparse @ dense.detach()
        return torch.cat([sparse @ x.contiguous() for x in dense.detach().split(width, 1)], 1)


def _scaled(
    sums: Tensor, entries: _Spread, rows: int, weights: Tensor | None, mode: Mode
) -> Tensor:
    if mode.denominator is None:
        return sums
    used = entries.row != rows
    weights = used if weights is None else weights.reshape(-1).where(used, 0)
    return scaled(sums, entries.bag, weights, mode)


class Cusparse(Backend):
    """The GPU back end without Triton. Mode max, `dots` and the updates are tensor operations."""

    name = "cusparse"
    deterministic = False

    def unavailable(self) -> str | None:
        return None if torch.cuda.is_available() else "torch sees no CUDA device"

    def refusal(self, table: Tensor, mode: Mode) -> str | None:
        return None if table.is_cuda else f"it runs on CUDA, and the table is on {table.device}"

    def _pool_one(self, lookup: Lookup, with_argmax: bool) -> tuple[Tensor, Tensor | None]:
        (table, weights, bags, options), (rows, dim) = lookup, lookup.table.shape
        if (mode := options.mode).is_max or bags.is_empty() or rows == 0:
            return super()._pool_one(lookup, with_argmax)
        entries = _spread(bags, rows, dim)
        if mode is UNPOOLED:
            explain(0, int(entries.faults), [(bags, rows, dim)])
            out = table.index_select(0, entries.row.clamp(max=rows - 1))
            return out.masked_fill_(entries.row[:, None] == rows, 0), None
        matrix = _merged(entries, weights, (bags, rows, dim), by_row=False)
        sums = _product(matrix, table)
        if len(sums) < bags.size():
            sums = sums.new_zeros((bags.size(), dim)).index_copy_(0, matrix.lines, sums)
        return _scaled(sums, entries, rows, weights, mode).to(table.dtype).contiguous(), None

    def _multiply_one(self, product: Product) -> Rows:
        (grad, bags, weights, _, options, rows), dim = product, product.grad.shape[1]
        if options.mode.is_max or bags.is_empty():
            return super()._multiply_one(product)
        entries = _spread(bags, rows, dim)
        matrix = _merged(entries, weights, (bags, rows, dim), by_row=True)
        grad = _scaled(grad.to(sum_dtype(grad.dtype)), entries, rows, weights, options.mode)
        sums = _product(matrix, grad.contiguous()).contiguous()
        if options.by_frequency:
            sums /= matrix.sizes[:, None]
        return Rows(matrix.lines[None], sums)
