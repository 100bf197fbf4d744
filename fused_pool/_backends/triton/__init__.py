"""Fused GPU kernels. This file does not import Triton; the others are imported on first use."""

import functools
import importlib
import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.bags import Bags, Lookup, Options, sum_dtype
from ..._core.checks import check_sizes
from ..._core.modes import SUM, Mode
from ..._core.parts import Product, Rows
from ..base import Backend, Pooled
from ..faults import explain, flags_for, new_flags, raise_if_set
from ..rules import Update

_OLDEST = (3, 6)


@functools.cache
def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")


@functools.cache
def _problem() -> str | None:
    if not (_is_interpreted() or torch.cuda.is_available()):
        return "torch sees no CUDA device"
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton did not load ({error}): run `pip install triton`"
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    if version < _OLDEST:
        return f"it needs Triton 3.6 or later, not {triton.__version__}"
    return None if _is_interpreted() else _driver_problem(triton, version)


def _driver_problem(triton: Any, version: tuple[int, ...]) -> str | None:
    """Triton compiles C at its first use, so that importing it proves nothing."""
    try:
        _ = triton.runtime.driver.active
    except Exception as error:  # of any kind: it also asserts
        return f"Triton could not build its driver, which needs a C compiler and Python.h ({error})"
    # That may have come from the cache, and 3.6 compiles a launcher for each kernel too.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if version < (3, 7) and not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
        return f"Triton 3.6 needs a C compiler, and there is no {' or '.join(compilers)}"
    return None


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def _kernels(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _scaled(product: Product) -> Tensor:
    """Each bag's gradient over its denominator, which comes from pooling a column of ones."""
    grad, bags, weights, _, options, rows = product
    grad, denominator = grad.to(sum_dtype(grad.dtype)), options.mode.denominator
    if denominator is None:
        return grad
    terms = None if weights is None else denominator.term(weights.double())
    ones = grad.new_ones((1, 1), dtype=torch.float64).expand(rows, 1)
    lookup = Lookup(ones, terms, bags, Options(SUM))
    totals, _ = _kernels("pool").pool([lookup], False, new_flags(grad.device))
    return denominator.divide(grad, totals[:, 0])


class Triton(Backend):
    """The GPU back end: fused kernels. Empty calls and odd layouts take tensor operations."""

    name = "triton"

    def unavailable(self) -> str | None:
        return _problem()

    def refusal(self, table: Tensor, mode: Mode) -> str | None:
        if _is_interpreted():
            return None if table.is_cpu else "with TRITON_INTERPRET=1 it takes only CPU tensors"
        if not table.is_cuda:
            return f"it runs on CUDA, and the table is on {table.device}"
        if torch.version.hip or _capability(table.device) < (8, 0):
            return "it needs an NVIDIA GPU of compute capability 8.0 or more"
        return None

    def pool(self, lookups: Sequence[Lookup], with_argmax: bool) -> Pooled:
        if lookups[0].bags.size() <= 0:
            return super().pool(lookups, with_argmax)
        lookups = [x.as_product() for x in lookups]
        calls = [(x.bags, x.table.shape[0], x.table.shape[1]) for x in lookups]
        for call in calls:
            check_sizes(*call)
        flags, is_deferred = flags_for(calls, lookups[0].table.device)
        results = _kernels("pool").pool(lookups, with_argmax, flags)
        if not is_deferred:
            raise_if_set(flags, calls)
        return results

    def multiply(self, products: Sequence[Product]) -> list[Rows]:
        filled = [x for x in products if not x.bags.is_empty()]
        results = iter(self._multiply_filled(filled) if filled else ())
        return [self._multiply_one(x) if x.bags.is_empty() else next(results) for x in products]

    def _multiply_filled(self, products: Sequence[Product]) -> list[Rows]:
        calls = [(x.bags, x.rows, x.grad.shape[1]) for x in products]
        # For each product, its two flags and then its number of groups.
        status, all_groups = products[0].grad.new_zeros((len(calls), 3), dtype=torch.int32), []
        for i, call in enumerate(calls):
            check_sizes(*call)
            row, bag = _kernels("bags").spread(*call[:2], status[i])
            all_groups.append(_kernels("group").by_row(row, bag, call[1], status[i, 2]))

        results = []
        for x, groups, (*flags, count) in zip(products, all_groups, status.tolist(), strict=True):
            explain(flags[0], flags[1], calls)
            sums = _kernels("accumulate").sum_groups(_scaled(x), groups, count, x.weights, x.argmax)
            if x.options.by_frequency:
                sums /= groups.offsets[: count + 1].diff()[:, None]
            results.append(Rows(groups.rows[None, :count], sums))
        return results

    def dots(self, grad: Tensor, table: Tensor, bags: Bags) -> Tensor:
        if bags.is_empty():
            return super().dots(grad, table, bags)
        flags = new_flags(table.device)
        out = _kernels("dots").dots(grad, table, *_kernels("bags").spread(bags, len(table), flags))
        # The forward pass has checked these ids, and a second wait is not worth a better message.
        return out.masked_fill_(flags.any(), torch.nan).view(bags.ids.shape)

    def update_at_once(self, updates: Sequence[Update]) -> bool:
        kernels, first = _kernels("update"), updates[0].parameter
        if not all(kernels.can_update(update, first.device) for update in updates):
            return False
        sparse, flag = [x for x in updates if isinstance(x.grad, Rows)], new_flags(first.device)
        for update in sparse:
            _kernels("group").check_rows(update.written()[0], update.parameter.shape[0], flag)
        if sparse and any(flag.tolist()):
            return False
        for update in updates:
            kernels.update(update)
            update.mark()
        torch.autograd.graph.increment_version([update.parameter for update in updates])
        return True
