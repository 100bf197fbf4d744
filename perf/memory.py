"""Extra memory, measured in a fresh process for each figure. Linux only."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from . import trainers
from .pooling import FUNCTIONS, with_backward
from .workloads import Workload

_TRAINERS: dict[str, Any] = {
    "fused_pool": trainers.ours,
    "fbgemm": trainers.Fbgemm,
    "torch": trainers.torchs,
}
_RULES = {
    "sgd": ("fused_pool", "fbgemm", "torch"),
    "rowwise": ("fused_pool", "fbgemm"),
    "adam": ("fused_pool", "torch"),
}


def status_mib(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def reset_peak() -> float:
    """Start a new peak, and return the resident size that it starts from."""
    Path("/proc/self/clear_refs").write_text("5")
    return status_mib("VmRSS")


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _backward_peak(workload: Workload, contender: str) -> float:
    table, batches = workload.table().requires_grad_(), workload.batches()[:8]
    upstream = torch.randn(workload.bags, workload.dim)
    call = with_backward(FUNCTIONS[contender], table, upstream, sparse=True)
    torch.ones(1, requires_grad=True).clone().backward(torch.ones(1))  # loads torch's lazy imports
    before = reset_peak()
    for batch in batches:
        call(batch)
    return round(status_mib("VmHWM") - before, 1)


def backward_peaks(workload: Workload) -> dict[str, dict[str, float]]:
    """MiB above the table and inputs, for forward and sparse backward."""
    variants = {
        "as it is": workload,
        "10× the batch": replace(workload, bags=10 * workload.bags),
        "4× the rows": replace(workload, rows=4 * workload.rows),
    }
    return {
        name: {who: in_fresh_process(_backward_peak, variant, who) for who in FUNCTIONS}
        for name, variant in variants.items()
    }


def _training_peak(workload: Workload, rule: str, contender: str) -> float:
    batches = workload.batches()[:20]
    # A small run first, so that the libraries' own code is not counted.
    small = workload.shrunk()
    _TRAINERS[contender](small, rule).step(small.batches()[0])
    before = reset_peak()
    trainer = _TRAINERS[contender](workload, rule)
    for batch in batches:
        trainer.step(batch)
    return round(status_mib("VmHWM") - before - workload.rows * workload.dim * 4 / 2**20, 1)


def training_peaks(workload: Workload) -> dict[str, dict[str, float | str]]:
    """MiB above the table, optimizer state included, from construction through 20 steps."""
    return {
        rule: {
            who: in_fresh_process(_training_peak, workload, rule, who) if who in names else ""
            for who in _TRAINERS
        }
        for rule, names in _RULES.items()
    }


def _resident_sizes(workload: Workload) -> dict[str, float]:
    trainer, batches = trainers.ours(workload, "rowwise"), workload.batches()
    sizes = {}
    for step in range(1, 101 if workload.tiny else 10_001):
        trainer.step(batches[step % len(batches)])
        if step in (100, 1000, 5000, 10_000):
            sizes[f"step {step:,}"] = round(status_mib("VmRSS"), 1)
    return sizes


def long_run(workload: Workload) -> dict[str, dict[str, float]]:
    """The whole process's resident size during row-wise Adagrad."""
    return {"resident": in_fresh_process(_resident_sizes, workload)}
