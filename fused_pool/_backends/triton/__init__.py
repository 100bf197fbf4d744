"""Fused GPU kernels. This file does not import Triton; the others are imported on first use."""

import functools
import importlib
import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.bags import Bags, Lookup, sum_dtype
from ..._core.checks import check_bounds, check_sizes
from ..._core.modes import Mode
from ..._core.parts import Gradient, Product, Rows
from .. import faults
from ..base import Backend, Pooled, written
from ..idle import Lag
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


class Triton(Backend):
    """The GPU back end: fused kernels, which read back only what their caller needs."""

    name = "triton"
    is_queued = True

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
        products, calls = [], []
        for lookup in lookups:
            products.append(product := lookup.as_product())
            rows, dim = product.table.shape
            if check_sizes(product.bags, rows, dim) <= 0:
                return super().pool(lookups, with_argmax)
            calls.append((product.bags, rows, dim))
        watch, device = faults.watch(), lookups[0].table.device
        results = _kernels("pool").pool(products, with_argmax, watch.flags_for_call(calls, device))
        if not watch.depth:
            watch.check(device, calls)
        return results

    def multiply(self, products: Sequence[Product]) -> list[Rows]:
        shapes = ((x.rows, x.grad.shape[1]) for x in products)
        each = zip(products, shapes, strict=True)
        return self._exact(
            [Gradient((x,), shape, sum_dtype(x.grad.dtype), True) for x, shape in each]
        )

    def _exact(self, gradients: Sequence[Gradient]) -> list[Rows]:
        for part in (part for x in gradients for part in x.parts):
            if isinstance(part, Product) and part.bags.is_empty():  # no kernel will see it
                check_bounds(part.bags, part.rows, part.grad.shape[1])
        return _kernels("sums").exact(gradients, gradients[0].device())

    def keep(self, gradients: Sequence[Gradient]) -> Sequence[Gradient]:
        products = [part for x in gradients for part in x.parts if isinstance(part, Product)]
        kept = iter(_kernels("keep").as_sums(products, copy=True))
        return [
            x._replace(parts=tuple(next(kept) if isinstance(p, Product) else p for p in x.parts))
            for x in gradients
        ]

    def summed(self, gradients: Sequence[Gradient]) -> list[Rows]:
        return _kernels("sums").summed(gradients, faults.watch().flags_on(gradients[0].device()))

    def accumulate(self, gradients: Sequence[Gradient]) -> list[Tensor]:
        if not gradients:
            return []
        if not faults.is_capturing(gradients[0].device()):
            return list(map(written, self._exact(gradients), gradients))
        if any(x.sparse for x in gradients):
            raise RuntimeError(
                "a CUDA graph cannot write a sparse gradient, whose size differs from batch to "
                "batch. Give the table's optimizer capturable=True, and leave its .grad unread"
            )
        # The spare places all go to one more row.
        longer = [x._replace(shape=(x.shape[0] + 1, x.shape[1])) for x in gradients]
        return [x[:-1] for x in map(written, self.summed(gradients), longer)]

    def dots(self, grad: Tensor, table: Tensor, bags: Bags) -> Tensor:
        if bags.is_empty():
            return super().dots(grad, table, bags)
        return _kernels("dots").dots(grad, table, bags)

    def catch_up(self, lag: Lag, ids: Sequence[Tensor], rows: range) -> None:
        _kernels("idle").catch_up(lag, ids, rows)

    def update_at_once(self, updates: Sequence[Update]) -> bool:
        return _kernels("step").step(updates)

    def update(self, update: Update) -> None:
        if not self.update_at_once([update]):
            super().update(update)
