"""Raw ids: the map beside TorchRec's, and a whole step beside a plain table's."""

import copy
import functools
import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import fused_pool as fp
from fused_pool.testing import reference

from . import memory, trainers
from .timing import Benchmark, Call, check, on_part
from .workloads import Batch, Workload

GROUP = 10  # batches in a timed call, so that occasional work counts too


def rows_of(table: fp.HashedEmbeddingBag, ids: Tensor) -> Tensor:
    """A training call's stage of mapping, which has no public name. It draws the new rows."""
    return table._prepare_rows(ids)().rows


def full_table(workload: Workload, dim: int) -> fp.HashedEmbeddingBag:
    """A full table, with a row for a quarter of the workload's ids."""
    capacity = workload.rows // 4
    table = fp.HashedEmbeddingBag(capacity, dim, mode="sum", include_last_offset=True)
    rows_of(table, -1 - torch.arange(capacity))
    return table


def long_stream(workload: Workload) -> list[list[Batch]]:
    """So long that most ids have been evicted before their batch comes round again."""
    batches: list[Batch] = []
    while len(batches) < 300:
        batches += workload.batches(seed=len(batches))
    return [batches[i : i + GROUP] for i in range(0, 300, GROUP)]


def _warmed(call: Call, groups: list[list[Any]]) -> Call:
    def run(group: list[Any]) -> None:
        for item in group:
            call(item)

    for group in groups[len(groups) // 2 :]:
        run(group)
    return run


def _torchrec(capacity: int, interval: int) -> Call:
    from torchrec import JaggedTensor
    from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

    module = MCHManagedCollisionModule(
        capacity, torch.device("cpu"), LRU_EvictionPolicy(), interval
    )

    def call(ids: Tensor) -> Tensor:
        rows = module({"f": JaggedTensor(ids, lengths=torch.tensor([len(ids)]))})["f"].values()
        module.evict()
        return rows

    return call


def _ours(table: fp.HashedEmbeddingBag) -> Call:
    return functools.partial(rows_of, table)


def _check_one_to_one(what: str, ids: Tensor, rows: Tensor) -> None:
    pairs = torch.stack([ids, rows.long()]).unique(dim=1)
    if not len(ids.unique()) == len(rows.unique()) == pairs.shape[1]:
        raise SystemExit(f"{what} does not give each id a row of its own")


def benchmarks(workload: Workload) -> Iterator[Benchmark]:
    stream, capacity = long_stream(workload), workload.rows // 4
    groups = [[batch.ids for batch in group] for group in stream]
    first = groups[0][0]
    maps = {"fused_pool": _ours(full_table(workload, 1)), "torchrec": _torchrec(capacity, 1)}
    for name, call in maps.items():
        _check_one_to_one(name, first, call(first))
    maps["torchrec, every 10"] = _torchrec(capacity, GROUP)
    yield Benchmark("map", {name: _warmed(call, groups) for name, call in maps.items()}, groups)

    table = full_table(workload, workload.dim)
    optimizer = fp.optim.RowwiseAdagrad(table.parameters(), trainers.LR)
    hashed = trainers.Ordinary(table, optimizer, trainers.upstream(workload))
    out, (ids, vectors) = hashed.forward(stream[0][0]), table.resident()
    places = ids.argsort()[torch.searchsorted(ids.sort().values, first)]
    check("hashed", out, reference(Batch(places, stream[0][0].offsets).bags(), vectors).output)
    plain = trainers.ours(replace(workload, rows=capacity), "rowwise")
    folded = [[Batch(b.ids % capacity, b.offsets) for b in group] for group in stream]
    steps = {
        "plain": on_part(_warmed(plain.step, folded), 0),
        "fused_pool": on_part(_warmed(hashed.step, stream), 1),
    }
    yield Benchmark("step", steps, list(zip(folded, stream, strict=True)))

    scattered = torch.randint(-(2**63), 2**63 - 1, (workload.rows,))
    ranks = torch.cat([x for group in groups for x in group]).bincount(minlength=workload.rows)
    ranks = ranks.argsort(descending=True).argsort()
    spellings = {"random": scattered, "sequential": ranks, "multiples of 2³²": ranks << 32}
    streams = [[[ids[x] for x in group] for group in groups] for ids in spellings.values()]
    calls = {
        name: on_part(_warmed(_ours(full_table(workload, 1)), streams[i]), i)
        for i, name in enumerate(spellings)
    }
    yield Benchmark("patterns", calls, list(zip(*streams, strict=True)))


def small_calls(workload: Workload) -> Iterator[Benchmark]:
    """The forward call alone, on a batch so small that Python's share is most of it."""
    options: Any = {"mode": "sum", "include_last_offset": True, "sparse": True}
    batches, shape = workload.batches(), (workload.rows, workload.dim)
    plain, known, full = (
        kind(*shape, **options) for kind in (fp.EmbeddingBag, *[fp.HashedEmbeddingBag] * 2)
    )
    known.assign(torch.arange(workload.rows), plain.weight)
    check("hashed", known(*batches[0]), plain(*batches[0]).double())

    def beside_plain(name: str, ours: Any, theirs: Any, **more: Any) -> Benchmark:
        calls = {"plain": lambda x: theirs(*x), "fused_pool": lambda x: ours(*x)}
        return Benchmark(name, calls, batches, **more)

    yield beside_plain("training call", known, plain)
    served = copy.deepcopy(known).eval()
    yield beside_plain("serving call", served, plain, beside=torch.no_grad)
    yield beside_plain("quantised call", fp.quantize(known), fp.quantize(plain))

    # A tenth of a batch's ids are new, and evict others.
    rows_of(full, torch.arange(workload.rows))
    stream, fresh = list[Batch](), itertools.count(workload.rows)
    for batch in batches * (
        2 * workload.rows // len(batches) // (len(batches[0].ids) // 10 + 1) + 1
    ):
        stream.append(Batch(ids := batch.ids.clone(), batch.offsets))
        ids[::10] = torch.tensor([next(fresh) for _ in ids[::10]])
    optimizer = fp.optim.RowwiseAdagrad(full.parameters())
    full(*batches[0]).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    calls = {"plain": on_part(lambda x: plain(*x), 0), "fused_pool": on_part(lambda x: full(*x), 1)}
    pairs = list(zip(itertools.cycle(batches), stream))
    yield Benchmark("evicting call", calls, pairs, beside=lambda: nullcontext(optimizer))


def eviction(workload: Workload) -> Iterator[Benchmark]:
    """Every id is new."""

    def evict(table: fp.HashedEmbeddingBag, _: None) -> None:
        for _step in range(GROUP):
            rows_of(table, torch.arange(count) + table.counts()["insertions"])

    count = workload.rows // 400
    sizes = {"1×": workload, "10×": replace(workload, rows=10 * workload.rows)}
    calls = {name: functools.partial(evict, full_table(size, 1)) for name, size in sizes.items()}
    yield Benchmark("capacity", calls, [None])


def _bytes_a_row(capacity: int, admit_after: int) -> float:
    parts = torch.arange(3 * capacity).repeat_interleave(admit_after).split(min(capacity, 1000))
    fp.HashedEmbeddingBag(1, 1)(parts[0][None, :1])  # so that the code is not counted
    before = memory.status_mib("VmRSS")
    table = fp.HashedEmbeddingBag(capacity, 1, admit_after=admit_after)
    for ids in parts:
        table(ids[None])
    return round(
        (memory.status_mib("VmRSS") - before) * 2**20 / capacity - table.weight[0].nbytes, 1
    )


def bytes_a_row(workload: Workload) -> dict[str, dict[str, float]]:
    measure = functools.partial(memory.in_fresh_process, _bytes_a_row, workload.rows // 4)
    return {"beside the weights": {f"admit_after={k}": measure(k) for k in (1, 2)}}
