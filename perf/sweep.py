"""Looks for cliffs: shapes far from the workloads', each beside torch."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fused_pool.testing import reference

from . import trainers
from .pooling import FUNCTIONS
from .timing import Benchmark, Call, check
from .workloads import Batch, Workload

_BASE = Workload("", 100_000, 64, 512, 39, zipf=False)
_CHECKED_IDS = 20_000


def _cell(name: str, **changes: Any) -> Workload:
    cell = replace(_BASE, name=name, **changes)
    return replace(cell, rows=min(cell.rows, 2**23 // cell.dim))


CELLS = [
    *(_cell(f"width {n}", dim=n) for n in (1, 2, 3, 7, 8, 17, 33, 64, 100, 129, 256, 513, 1024)),
    *(_cell(f"ids a bag ≤ {n:,}", longest=n) for n in (1, 3, 300)),
    _cell("ids a bag ≤ 10,000, 16 bags", longest=10_000, bags=16),
    *(_cell(f"one id a bag, width {n}", longest=1, dim=n, bags=8192) for n in (1, 16, 256)),
    *(_cell(f"batch of {n:,}", bags=n) for n in (1, 16, 128, 4096, 65_536)),
    _cell("batch of 1, width 1024", bags=1, dim=1024),
    _cell("Zipf", zipf=True),
    *(_cell(f"{n:,} distinct", distinct=n) for n in (1000, 16, 1)),
    *(
        _cell(f"{dtype}, width {n}", dtype=getattr(torch, dtype), dim=n)
        for dtype in ("float64", "float16", "bfloat16")
        for n in (3, 64, 513)
    ),
]


def _pool(function: Any, table: Tensor, mode: str, weights: Tensor | None, batch: Batch) -> Tensor:
    ids, offsets = batch
    own = None if weights is None else weights[: ids.shape[0]]
    return function(
        ids, table, offsets, mode=mode, per_sample_weights=own, include_last_offset=True
    )


def _gradient(pool: Call, table: Tensor, upstream: Tensor, batch: Batch) -> Tensor:
    return torch.autograd.grad(pool(batch), table, upstream)[0]


def _head(batch: Batch) -> Batch:
    """The same number of bags, but few enough ids for the reference."""
    return Batch(batch.ids[:_CHECKED_IDS], batch.offsets.clamp(max=_CHECKED_IDS))


def benchmarks(cell: Workload) -> Iterator[Benchmark]:
    table, batches, upstream = cell.table(), cell.batches(), trainers.upstream(cell)
    head, ramp = _head(batches[0]), torch.rand(max(len(b.ids) for b in batches), dtype=cell.dtype)
    # torch rounds some half-precision sums at every id, and would fail.
    checked = list(FUNCTIONS) if cell.dtype.itemsize > 2 else ["fused_pool"]
    for name in ("sum", "mean", "max", "weighted"):
        mode, weights = ("sum", ramp) if name == "weighted" else (name, None)
        calls = {w: functools.partial(_pool, f, table, mode, weights) for w, f in FUNCTIONS.items()}
        own = (
            None if weights is None else Batch(ramp[: len(head.ids)].double(), head.offsets).bags()
        )
        expected = reference(head.bags(), table, mode=mode, per_sample_weights=own).output
        for who in checked:
            check(f"{who} in {name}, {cell.name}", calls[who](head), expected, cell.dtype)
        yield Benchmark(name, calls, batches)

    result = reference(head.bags(), table, grad_output=upstream)
    assert result.grad_rows is not None
    learner = table.detach().requires_grad_()
    calls = {
        who: functools.partial(
            _gradient, functools.partial(_pool, function, learner, "sum", None), learner, upstream
        )
        for who, function in FUNCTIONS.items()
    }
    for who in checked:
        grad = calls[who](head)[result.rows]
        check(f"{who} in backward, {cell.name}", grad, result.grad_rows, cell.dtype)
    yield Benchmark("dense backward", calls, batches)

    if cell.dtype is not torch.float16:  # torch cannot add sparse float16 tensors on the CPU
        steppers = {"torch": trainers.torchs(cell, "sgd"), "fused_pool": trainers.ours(cell, "sgd")}
        moved = table[result.rows].double() - trainers.LR * result.grad_rows
        for who in checked:
            steppers[who].step(head)
            after = steppers[who].tables()[0][result.rows]
            check(f"{who} in SGD, {cell.name}", after, moved, cell.dtype)
        yield Benchmark("sparse SGD step", {who: x.step for who, x in steppers.items()}, batches)
