"""The GPU back ends beside torch. Without a GPU, a rehearsal on tiny batches."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_pool as fp
from fused_pool.testing import reference

from . import models
from .timing import Benchmark, Call, check
from .trainers import EPS, LR, Ordinary
from .workloads import Batch, Workload

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
DTYPES = ("float32", "float16")
# Calls or steps for each wait, so that the host works ahead as it does in a model.
RUN = 8 if HAS_GPU else 1
CHECKED = 256  # bags


def _waiting(call: Call) -> Call:
    def run(batches: list[Any]) -> None:
        for batch in batches:
            call(batch)
        if HAS_GPU:
            torch.cuda.synchronize()

    return run


def _in_runs(batches: list[Batch]) -> list[list[Batch]]:
    return [batches[i : i + RUN] for i in range(0, len(batches), RUN)]


def _head(batch: Batch) -> Batch:
    offsets = batch.offsets[: CHECKED + 1]
    return Batch(batch.ids[: int(offsets[-1])], offsets)


def _expected(batch: Batch, table: Tensor, upstream: Tensor | None = None) -> tuple[Any, Tensor]:
    """The reference on just the rows that the batch names, and their numbers."""
    rows, ids = batch.ids.unique(return_inverse=True)
    bags = Batch(ids.cpu(), batch.offsets.cpu()).bags()
    grad = None if upstream is None else upstream.cpu()
    return reference(bags, table.detach()[rows].cpu(), grad_output=grad), rows


def _pool(function: Any, table: Tensor, batch: Batch, **options: Any) -> Tensor:
    return function(
        batch.ids, table, batch.offsets, mode="sum", include_last_offset=True, **options
    )


def _forward(name: str, table: Tensor, batches: list[Batch]) -> Benchmark:
    ours = functools.partial(_pool, fp.embedding_bag, table)
    calls: dict[str, Call] = {
        "torch": functools.partial(_pool, F.embedding_bag, table),
        "checked": functools.partial(ours, backend="triton"),
    }
    if HAS_GPU:
        calls["cusparse"] = functools.partial(ours, backend="cusparse")
    head = _head(batches[0])
    expected = _expected(head, table)[0].output
    for who, call in calls.items():
        check(f"{who} in {name}", call(batches[0])[:CHECKED].cpu(), expected, table.dtype)

    ids, offsets = batches[0]
    moved = (len(ids) + len(offsets) - 1) * table[0].nbytes + ids.nbytes
    source, target = torch.empty(2, moved // 256 * 128, dtype=torch.uint8, device=DEVICE)
    runs = {who: _waiting(call) for who, call in calls.items()}
    runs["fused_pool"] = fp.deferred_checks()(runs["checked"])
    runs["copy"] = _waiting(lambda _: target.copy_(source))
    return Benchmark(name, runs, _in_runs(batches))


def _step(name: str, table: Tensor, batches: list[Batch], upstream: Tensor) -> Benchmark:
    runs, head = {}, _head(batches[0])
    result, rows = _expected(head, table, upstream[:CHECKED])
    g = result.grad_rows
    deferring = functools.partial(fp.optim.RowwiseAdagrad, defer=True)
    contenders: list[tuple[str, Any, Any, Tensor]] = [
        ("checked", fp.EmbeddingBag, deferring, g.square().mean(1, True)),
        ("torch", nn.EmbeddingBag, torch.optim.Adagrad, g.square()),
    ]
    for who, kind, rule, squares in contenders:
        options = {"mode": "sum", "sparse": True, "include_last_offset": True}
        bag = kind.from_pretrained(torch.zeros_like(table), freeze=False, **options)
        if who == "torch" and table.dtype is torch.float16 and not HAS_GPU:
            bag.float()  # torch cannot add sparse float16 tensors on the CPU
        # A starting sum of 1 keeps torch's float16 state from dividing by zero.
        optimizer = rule(bag.parameters(), LR, initial_accumulator_value=1, eps=EPS)
        upstream = upstream.to(bag.weight.dtype)
        Ordinary(bag, optimizer, upstream[:CHECKED]).step(head)
        moved = -LR * g / ((squares + 1).sqrt() + EPS)
        check(f"{who} in {name}", bag.weight[rows].cpu() * 10, moved * 10, table.dtype)
        runs[who] = _waiting(Ordinary(bag, optimizer, upstream).step)
    runs["fused_pool"] = fp.deferred_checks()(runs["checked"])
    return Benchmark(name, runs, _in_runs(batches))


def _hot_rows(name: str, table: Tensor, offsets: Tensor, upstream: Tensor) -> Benchmark:
    def backward(out: Tensor, _: Any) -> Tensor:
        return torch.autograd.grad(out, table, upstream[: len(out)], retain_graph=True)[0]

    table, runs = table.detach().requires_grad_(), {}
    distinct = torch.randperm(len(table), device=DEVICE)[: int(offsets[-1])]
    for who, ids in {"all distinct": distinct, "four distinct": distinct % 4}.items():
        pool = functools.partial(_pool, fp.embedding_bag, table, sparse=True, backend="triton")
        head = _head(Batch(ids, offsets))
        expected = _expected(head, table, upstream[:CHECKED])[0].grad_rows
        check(f"{who} in {name}", backward(pool(head), None)._values().cpu(), expected, table.dtype)
        runs[who] = _waiting(functools.partial(backward, pool(Batch(ids, offsets))))
    return Benchmark(name, runs, [[None]])


def towers(workload: Workload) -> Iterator[Benchmark]:
    model, batches = models.towers_and_batches(workload)
    on_device = [[x.to(DEVICE) for x in batch] for batch in batches]
    steps = models.with_adam(model.to(DEVICE), on_device).contenders
    yield Benchmark(
        "adam", {who: _waiting(x) for who, x in steps.items()}, [[x] for x in on_device]
    )


def benchmarks(workload: Workload) -> Iterator[Benchmark]:
    if not HAS_GPU:
        workload = replace(workload, bags=2, longest=3)
    batches = [Batch(*(x.to(DEVICE) for x in batch)) for batch in workload.batches()[:8]]
    for dtype in DTYPES:
        table = torch.randn(workload.rows, workload.dim, dtype=getattr(torch, dtype), device=DEVICE)
        upstream = torch.randn_like(table[: workload.bags])
        yield _forward(f"forward {dtype}", table, batches)
        yield _step(f"step {dtype}", table, batches, upstream)
        if not workload.zipf:
            yield _hot_rows(f"backward {dtype}", table, batches[0].offsets, upstream)
