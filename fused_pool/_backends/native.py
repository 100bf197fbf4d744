"""The SIMD kernels in csrc/."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _torch
from .._core import pages
from .._core.bags import Bags, Lookup, row_sparse, sum_dtype
from .._core.checks import checked_entries
from .._core.modes import Mode
from .._core.parts import Gradient, Product, Rows
from .._extension import accepted, kernels
from .base import Backend, Pooled
from .idle import Lag
from .rules import Update

_T = TypeVar("_T")
_parameter = attrgetter("parameter")


def _explained(result: _T | str, calls: Iterable[tuple[Any, ...]]) -> _T:
    """A kernel's result. In place of its brief refusal, it raises one that names the culprit."""
    for call in calls if isinstance(result, str) else ():
        checked_entries(*call)
    return accepted(result)


class Native(Backend):
    """The CPU back end: our SIMD kernels. Strided parameters fall back to tensor operations."""

    name = "native"
    use_mkl = False

    def refusal(self, table: Tensor, mode: Mode) -> str | None:
        return None if table.is_cpu else f"it runs on the CPU, and the table is on {table.device}"

    def pool(self, lookups: Sequence[Lookup], with_argmax: bool) -> Pooled:
        with _torch.profiled(f"fused_pool::{self.name}_pool"):
            result = kernels.pool(lookups, with_argmax, self.use_mkl, False)
        return _explained(result, ((x.as_product().bags, *x.table.shape) for x in lookups))

    def multiply(self, products: Sequence[Product]) -> list[Rows]:
        alone = [
            Gradient((x,), (x.rows, x.grad.shape[1]), sum_dtype(x.grad.dtype), True)
            for x in products
        ]
        calls = ((x.bags, x.rows, x.grad.shape[1]) for x in products)
        return [Rows(*x) for x in _explained(kernels.accumulate(alone, self.use_mkl), calls)]

    def keep(self, gradients: Sequence[Gradient]) -> Sequence[Gradient]:
        if not (self.use_mkl or isinstance(copies := kernels.keep(gradients), str)):
            return copies
        if self.use_mkl or len(gradients) == 1:
            return super().keep(gradients)
        return [self.keep([x])[0] for x in gradients]

    def accumulate(self, gradients: Sequence[Gradient]) -> list[Tensor]:
        if isinstance(results := kernels.accumulate(gradients, self.use_mkl), str):
            return super().accumulate(gradients)
        each = zip(results, gradients, strict=True)
        return [row_sparse(x[0], x[1], own.shape) if own.sparse else x for x, own in each]

    def dots(self, grad: Tensor, table: Tensor, bags: Bags) -> Tensor:
        return _explained(kernels.dots(grad, table, bags), [(bags, len(table), table.shape[1])])

    def catch_up(self, lag: Lag, ids: Sequence[Tensor], rows: range) -> None:
        accepted(kernels.catch_up(lag, ids, rows.start, rows.stop))

    def update_at_once(self, updates: Sequence[Update]) -> bool:
        if pages.are_split:
            pages.before_sweep(x for u in updates if u.sweeps for x in (u.parameter, *u.states))
        parameters = list(map(_parameter, updates))
        refusals: list[str | None] = []
        try:
            refusals.extend(map(kernels.step, [updates]))  # no interrupt parts call and record
            if refusals == [None]:
                increment_version(parameters)
        except BaseException:
            if refusals == [None]:
                increment_version(parameters)
            raise
        return refusals == [None]
