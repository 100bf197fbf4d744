"""Ranks of one thread each, over gloo on loopback."""

import copy
import functools
import logging
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_pool as fp
from fused_pool._core.bags import Bags
from fused_pool._extension import accepted, kernels
from fused_pool.distributed._requests import Asking
from fused_pool.testing import reference

from . import memory, models, trainers
from .timing import Benchmark, Call, Spreads, check, percentiles
from .trainers import EPS, LR
from .workloads import ZIPF_EXPONENT, Batch, Workload

RANKS = 2


def _rank(
    function: Callable[..., Any], rank: int, ranks: int, folder: str, workload: Workload
) -> Any:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(ranks)}
    logging.disable(logging.WARNING)  # TorchRec
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    result = function(workload)
    dist.barrier()
    dist.destroy_process_group()
    return result


def _on_ranks(function: Callable[..., Any], workload: Workload, ranks: int = RANKS) -> Any:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        jobs = [pool.submit(_rank, function, x, ranks, folder, workload) for x in range(ranks)]
        return next(iter([job.result() for job in jobs]))


def _batches(workload: Workload) -> list[list[Batch]]:
    """This rank's, each with one for every table."""
    first = dist.get_rank() * workload.tables
    own = (workload.batches(first + i)[:16] for i in range(workload.tables))
    return [list(batch) for batch in zip(*own, strict=True)]


def _named(batch: list[Batch]) -> list[dict[str, Batch]]:
    return [{f"t{i}": x for i, x in enumerate(batch)}]


def _in_turns(steps: dict[str, Call], inputs: list[Any], rounds: int = 24) -> Spreads:
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step(inputs[0])
            for batch in inputs[1:]:
                start = time.perf_counter()
                step(batch)
                samples[name].append(time.perf_counter() - start)
    return percentiles(samples)


def _ours(workload: Workload) -> trainers.Ordinary:
    options: dict[str, Any] = {"mode": "sum", "sparse": True, "device": "meta"}
    tables = {
        f"t{i}": fp.EmbeddingBag(workload.rows, workload.dim, **options)
        for i in range(workload.tables)
    }
    model = fp.distributed.shard(fp.EmbeddingBagCollection(tables))
    optimizer = fp.optim.RowwiseAdagrad(model.parameters(), LR, eps=EPS, defer=True)
    return trainers.Ordinary(model, optimizer, trainers.upstream(workload))


def _torchrec(workload: Workload, count: int, sharding: str) -> Any:
    import torchrec
    from torchrec.distributed import planner
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    names = [f"t{i}" for i in range(count)]
    configs = [
        torchrec.EmbeddingBagConfig(*(workload.rows, workload.dim), x, feature_names=[x])
        for x in names
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(
        torchrec.optim.RowWiseAdagrad, tables.parameters(), {"lr": LR, "eps": EPS}
    )
    options = {"sharding_types": [sharding], "min_partition": workload.dim // RANKS}
    options |= {"bounds_check_mode": torchrec.distributed.types.BoundsCheckMode.NONE}
    constraints = {name: planner.ParameterConstraints(**options) for name in names}
    sharders = [EmbeddingBagCollectionSharder()]
    plan = planner.EmbeddingShardingPlanner(planner.Topology(RANKS, "cpu"), constraints=constraints)
    return torchrec.distributed.DistributedModelParallel(
        tables,
        device=torch.device("cpu"),
        plan=plan.collective_plan(tables, sharders, dist.group.WORLD),
        sharders=sharders,
    )


def _check_pooling(name: str, forward: Call, batch: list[Batch]) -> None:
    """Against the reference on the first table's rows, as the model gives them one by one."""
    rows, ids = batch[0].ids.unique(return_inverse=True)
    size, out = len(batch[0].offsets) - 1, forward(batch).detach()
    parts = torch.tensor(-(-len(rows) // size))
    dist.all_reduce(parts, dist.ReduceOp.MAX)
    padded = torch.cat([rows, rows.new_zeros(int(parts) * size - len(rows))]).view(-1, size)
    table = torch.cat([forward([Batch(x, torch.arange(size + 1))] * len(batch)) for x in padded])
    dim = out.shape[1] // len(batch)
    check(name, out[:, :dim], reference(Batch(ids, batch[0].offsets).bags(), table[:, :dim]).output)


def _steps(workload: Workload) -> dict[str, dict[str, float]]:
    from torchrec import KeyedJaggedTensor

    def keyed(batch: list[Batch]) -> Any:
        ids, lengths = (
            torch.cat([b.ids for b in batch]),
            torch.cat([b.offsets.diff() for b in batch]),
        )
        return KeyedJaggedTensor([f"t{i}" for i in range(count)], ids, lengths=lengths).sync()

    count, batches = workload.tables, _batches(workload)
    inputs, ours = list(map(keyed, batches)), _ours(workload)
    steps: dict[str, Call] = {"fused_pool": lambda x: ours.step([x])}
    _check_pooling("fused_pool", lambda b: ours.model(keyed(b)), batches[0])
    for sharding in ("table_wise", "column_wise"):
        model = _torchrec(workload, count, sharding)
        _check_pooling(sharding, lambda b, model=model: model(keyed(b)).values(), batches[0])  # type: ignore[misc]
        steps[f"torchrec {sharding}"] = lambda x, model=model: (
            model(x).values().backward(ours.upstream)
        )  # type: ignore[misc]
    return _in_turns(steps, inputs)


def steps(workload: Workload) -> Iterator[Benchmark]:
    yield Benchmark("rowwise", {}, [], measured=_on_ranks(_steps, workload))


def _in_ddp(workload: Workload) -> Spreads:
    model, batches = models.towers_and_batches(workload, count=32)
    own = batches[dist.get_rank() :: RANKS]

    def plain(twin: nn.Module, **options: Any) -> tuple[nn.Module, torch.optim.Optimizer]:
        wrapped = DistributedDataParallel(twin, gradient_as_bucket_view=True)
        return wrapped, torch.optim.Adam(twin.parameters(), **options)

    def one_line(twin: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer]:
        fp.fuse(twin, optimizer := torch.optim.Adam(twin.parameters()))
        return DistributedDataParallel(twin), optimizer

    makers = {
        "torch": plain,
        "torch fused": functools.partial(plain, fused=True),
        "one line": one_line,
    }
    steps: dict[str, Call] = {}
    curves = []
    for who, make in makers.items():
        steps[who] = functools.partial(models.step, *make(copy.deepcopy(model)))  # type: ignore[operator]
        curves.append(models.loss_curve(steps[who], own))
        check(f"{who}'s loss", curves[-1], curves[0])
    return _in_turns(steps, own, 3)


def in_ddp(workload: Workload) -> Iterator[Benchmark]:
    """A whole step of the model with Adam, whose table every rank has."""
    yield Benchmark("ddp", {}, [], measured=_on_ranks(_in_ddp, workload))


def _alone(workload: Workload) -> Spreads:
    inputs, sharded, whole = (
        list(map(_named, _batches(workload))),
        _ours(workload),
        trainers.ours(workload, "rowwise", defer=True),
    )
    for ours, theirs in zip(sharded.tables(), whole.tables(), strict=True):
        ours.copy_(theirs)
    check("fused_pool", sharded.forward(inputs[0]), whole.forward(inputs[0]).detach().double())
    return _in_turns({"fused_pool": sharded.step, "unsharded": whole.step}, inputs)


def alone(workload: Workload) -> Iterator[Benchmark]:
    """What sharding costs on one rank, where nothing is sent."""
    yield Benchmark("one rank", {}, [], measured=_on_ranks(_alone, workload, 1))


def _load_times(workload: Workload) -> dict[str, int]:
    times, folder = {}, [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    for tables in (workload.tables // 10, workload.tables):
        small = replace(workload, rows=100, tables=tables)
        (ours := _ours(small)).step(_named(_batches(small)[0]))
        fp.distributed.save(path := f"{folder[0]}/{tables}", ours.model, ours.optimizer)
        load = functools.partial(fp.distributed.load, path, ours.model, ours.optimizer)
        times[f"{tables} tables"] = round(statistics.median(timeit.repeat(load, number=1)) * 1e3)
    if dist.get_rank() == 0:
        shutil.rmtree(str(folder[0]))
    return times


def load_in_ms(workload: Workload) -> dict[str, dict[str, float]]:
    return {"100 rows each": _on_ranks(_load_times, workload)}


def _sent_mib(step: Call, batches: list[Any]) -> float:
    """By one rank in one step, as the loopback interface counts it."""

    def total() -> int:
        dist.barrier()
        found = re.search(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())
        dist.barrier()
        return int(found[1]) if found else 0

    sizes = []
    for batch in batches:
        before = total()
        step(batch)
        sizes.append(total() - before)
    return round(statistics.median(sizes) / RANKS / 2**20, 2)


def _traffic(workload: Workload) -> dict[str, float]:
    batches = workload.batches(dist.get_rank())[:5]
    _ours(workload.shrunk())  # so that the code is not counted
    before = memory.reset_peak()
    sharded = _ours(workload)
    share = memory.status_mib("VmHWM") - before
    replica = trainers.ours(workload, "sgd")
    replica.optimizer.register_step_pre_hook(
        lambda *_: fp.distributed.average_gradients(replica.model.parameters())
    )
    return {
        "table": round(workload.rows * workload.dim * 4 / 2**20, 1),
        "peak a rank, building its shard": round(share, 1),
        "sent, sharded": _sent_mib(lambda batch: sharded.step([{"t0": batch}]), batches),
        "sent, replicated": _sent_mib(replica.step, batches),
        "sent, dense all-reduce": _sent_mib(dist.all_reduce, replica.tables()),
    }


def a_step_on_one_rank(workload: Workload) -> dict[str, dict[str, float]]:
    larger = replace(workload, rows=4 * workload.rows)
    return {"as it is": _on_ranks(_traffic, workload), "4× the rows": _on_ranks(_traffic, larger)}


def counted_for_a_billion_rows(workload: Workload) -> dict[str, dict[str, float]]:
    """What a rank would send in a step, from the requests that its batch makes of the others."""
    rows, row_bytes, (ids, offsets) = 10**9, 4 * workload.dim, workload.batches()[0]
    rng = np.random.default_rng(0)
    drawn = rng.zipf(ZIPF_EXPONENT, 4 * len(ids))
    distinct, inverse = np.unique(drawn[drawn <= rows][: len(ids)], return_inverse=True)
    zipf = torch.from_numpy(rng.choice(rows, len(distinct), replace=False)[inverse])
    uniform = torch.from_numpy(rng.integers(rows, size=len(ids)))

    def mib(ids: torch.Tensor, ranks: int, may_sum: bool) -> float:
        asking = Asking(
            [Bags(ids, offsets, None, False, -1)], rows, row_bytes, None, False, may_sum
        )
        requests, words = accepted(kernels.request([asking], ranks))[1][1:, 0].sum(0).tolist()
        return round((8 * words + 2 * row_bytes * requests) / 2**20, 1)

    return {
        f"{name} ids, {way}": {f"{ranks} ranks": mib(own, ranks, may_sum) for ranks in (2, 8, 64)}
        for name, own in (("Zipf", zipf), ("uniform", uniform))
        for way, may_sum in (("as chosen", True), ("rows only", False))
    }
