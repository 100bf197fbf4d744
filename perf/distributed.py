"""Two ranks of one thread each, over gloo on loopback."""

import logging
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fused_pool as fp
from fused_pool.testing import reference

from . import memory, trainers
from .timing import Benchmark, Call, check, percentiles
from .trainers import EPS, LR
from .workloads import Batch, Workload

RANKS = 2


def _rank(function: Callable[..., Any], rank: int, folder: str, workload: Workload) -> Any:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(RANKS)}
    logging.disable(logging.WARNING)  # TorchRec
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    result = function(workload)
    dist.barrier()
    dist.destroy_process_group()
    return result


def _on_ranks(function: Callable[..., Any], workload: Workload) -> Any:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, context) as pool:
        jobs = [pool.submit(_rank, function, rank, folder, workload) for rank in range(RANKS)]
        return next(iter([job.result() for job in jobs]))


def _ours(workload: Workload) -> trainers.Ordinary:
    options: dict[str, Any] = {"mode": "sum", "sparse": True, "device": "meta"}
    tables = {
        f"t{i}": fp.EmbeddingBag(workload.rows, workload.dim, **options)
        for i in range(workload.tables)
    }
    model = fp.distributed.shard(fp.EmbeddingBagCollection(tables))
    optimizer = fp.optim.RowwiseAdagrad(model.parameters(), LR, eps=EPS)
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

    count = workload.tables
    own = (workload.batches(dist.get_rank() * count + i)[:16] for i in range(count))
    batches = [list(batch) for batch in zip(*own, strict=True)]
    inputs, ours = list(map(keyed, batches)), _ours(workload)
    steps: dict[str, Call] = {"fused_pool": lambda x: ours.step([x])}
    _check_pooling("fused_pool", lambda b: ours.model(keyed(b)), batches[0])
    for sharding in ("table_wise", "column_wise"):
        model = _torchrec(workload, count, sharding)
        _check_pooling(sharding, lambda b, model=model: model(keyed(b)).values(), batches[0])  # type: ignore[misc]
        steps[f"torchrec {sharding}"] = lambda x, model=model: (
            model(x).values().backward(ours.upstream)
        )  # type: ignore[misc]

    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(4):
        for name, step in steps.items():
            step(inputs[0])
            for batch in inputs[1:]:
                start = time.perf_counter()
                step(batch)
                samples[name].append(time.perf_counter() - start)
    return percentiles(samples)


def steps(workload: Workload) -> Iterator[Benchmark]:
    yield Benchmark("rowwise", {}, [], measured=_on_ranks(_steps, workload))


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
