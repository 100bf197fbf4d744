"""The host's share of a call on the ``triton`` back end, which needs Triton but no GPU.

CPU tensors take the GPU's route, and launches do nothing. torch's few operators on the way still
run, on batches so small that their time is that of calling them. The same holds for the yardstick,
which is torch's own table on the CPU.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

import torch
from torch import nn

import fused_pool as fp
from fused_pool._backends import BACKENDS

from . import timing, trainers
from .workloads import Workload


@contextlib.contextmanager
def _without_launches() -> Iterator[None]:
    with (
        mock.patch.dict(BACKENDS, native=BACKENDS["triton"]),
        mock.patch("fused_pool._backends.triton.launch.Variant.__call__", lambda *_: None),
        fp.deferred_checks(),
    ):
        yield


def host_time(workload: Workload) -> dict[str, dict[str, int]]:
    one = replace(workload, rows=1000, longest=3)
    many, batch = replace(one, tables=26), one.batches()[0]
    bag = nn.EmbeddingBag(one.rows, one.dim, mode="sum", sparse=True, include_last_offset=True)
    contenders = {
        "one table": trainers.ours(one, "rowwise", defer=True),
        "torch's table and Adagrad, on the CPU": trainers.Ordinary(
            bag, torch.optim.Adagrad(bag.parameters()), trainers.upstream(one)
        ),
        "a collection of 26": trainers.ours(many, "rowwise", defer=True),
    }
    inputs = [(batch, batch, ({f"t{i}": batch for i in range(many.tables)},))]
    results: dict[str, dict[str, int]] = {who: {} for who in contenders}
    for method, learns in ("forward", False), ("step", True):
        each = enumerate(contenders.items())
        calls = {who: timing.on_part(getattr(x, method), i) for i, (who, x) in each}
        with _without_launches(), torch.set_grad_enabled(learns):
            times = timing.run(timing.Benchmark(method, calls, inputs), 0 if one.tiny else 2, [1])
        for who, spread in times[1].items():
            results[who][method] = round(spread["p50"])
    return results
