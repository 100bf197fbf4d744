"""The SIMD kernels in csrc/."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from .._bags import MODES, Bags, Lookup, Options, Part, sum_dtype
from .._checks import checked_entries
from .._extension import direct_update, ops
from .._packed import Packed
from .._rules import Update
from .base import row_sparse
from .tensor_ops import TensorOps


def _explain(error: Exception, bags: Bags, rows: int, dim: int) -> NoReturn:
    """Replace a kernel's brief refusal by one that names the culprit."""
    try:
        checked_entries(bags, rows, dim)
    except (IndexError, ValueError) as explained:
        raise explained from None
    raise error


class Native(TensorOps):
    """Parameters whose rows the kernels cannot walk are updated by tensor operations."""

    name = "native"
    use_mkl = False

    def refusal(self, table: Tensor, mode: str) -> str | None:
        return None if table.is_cpu else f"it runs on the CPU, and the table is on {table.device}"

    def pool(
        self, table: Tensor, weights: Tensor | None, bags: Bags, mode: str, with_winners: bool
    ) -> tuple[Tensor, Tensor | None]:
        try:
            return ops._cpu_pool(table, weights, *bags, MODES[mode], with_winners, self.use_mkl)
        except (IndexError, ValueError) as error:
            _explain(error, bags, table.shape[0], table.shape[1])

    def pool_packed(self, table: Packed, weights: Tensor | None, bags: Bags, mode: str) -> Tensor:
        try:
            return ops._cpu_pool_packed(*table, weights, *bags, MODES[mode])
        except (IndexError, ValueError) as error:
            _explain(error, bags, *table.shape)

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
        settings = MODES[options.mode], rows, dtype, options.sparse, options.by_frequency
        try:
            values, indices = ops._cpu_accumulate(
                grad, weights, winners, *bags, *settings, self.use_mkl
            )
        except (IndexError, ValueError) as error:
            _explain(error, bags, rows, grad.shape[1])
        return values if indices is None else row_sparse(indices, values, (rows, grad.shape[1]))

    def dots(self, grad: Tensor, table: Tensor, bags: Bags) -> Tensor:
        try:
            return ops._cpu_dots(grad, table, *bags)
        except (IndexError, ValueError) as error:
            _explain(error, bags, table.shape[0], table.shape[1])

    def pool_many(
        self, lookups: Sequence[Lookup], with_winners: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        # Laid out as csrc/ops/many.cpp reads them.
        tensors: list[Tensor | None] = []
        integers: list[int] = []
        wanted = []
        for table, weights, (ids, offsets, lengths, _, padding), options in lookups:
            wanted.append(with_winners and options.mode == "max")
            tensors += table, ids, offsets, lengths, weights
            integers += offsets is not None, lengths is not None, weights is not None
            integers += padding, MODES[options.mode], wanted[-1]
        out, winners = ops._cpu_pool_many([x for x in tensors if x is not None], integers)
        return out, [winners.pop(0) if wants else None for wants in wanted]

    def accumulate_many(self, grad: Tensor, parts: Sequence[Part]) -> list[Tensor]:
        if not all(part.options.sparse for part in parts):
            return super().accumulate_many(grad, parts)
        tensors: list[Tensor | None] = []
        integers: list[int] = []
        shapes = []
        for columns, weights, winners, rows, dtype, bags, options in parts:
            ids, offsets, lengths, _, padding = bags
            shapes.append((rows, columns.stop - columns.start))
            tensors += ids, offsets, lengths, weights, winners
            integers += rows, columns.start, shapes[-1][1]
            integers += offsets is not None, lengths is not None, weights is not None
            integers += padding, MODES[options.mode], winners is not None
            integers += options.by_frequency, dtype is torch.float32
        results = ops._cpu_accumulate_many(grad, [x for x in tensors if x is not None], integers)
        return list(map(row_sparse, results[::2], results[1::2], shapes))

    def coalesce(self, indices: Tensor, values: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        if values.numel() == 0:
            return super().coalesce(indices, values, rows)
        new_indices, sums = ops._cpu_coalesce(indices, values.reshape(len(values), -1), rows)
        if sums is None:
            return indices, values
        return new_indices, sums.view(-1, *values.shape[1:])

    def update_at_once(self, updates: tuple[Update, ...]) -> bool:
        if not direct_update(updates):
            return False
        torch._C._increment_version([update.parameter for update in updates])
        return True


def merge(a: Tensor, b: Tensor) -> Tensor | None:
    """``a + b`` if both are float32 or float64 CPU matrices of sorted, distinct rows; else None."""
    for x in (a, b):
        if not (x.is_sparse and x.is_cpu and x.sparse_dim() == 1 and x.dtype is sum_dtype(b.dtype)):
            return None
    indices, values = ops._cpu_merge(
        a._indices(), a._values(), b._indices(), b._values(), a.shape[0]
    )
    return None if values is None else row_sparse(indices, values, a.shape)
