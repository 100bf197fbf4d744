"""Times contenders beside each other."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

Call = Callable[[Any], Any]  # takes a batch


@dataclass
class Benchmark:
    """Contenders whose results have been checked, and the batches to time them on."""

    name: str
    contenders: Mapping[str, Call]
    batches: Sequence[Any]
    bytes_gathered: float | None = None
    measured: dict[str, dict[str, float]] | None = None  # if other processes have run it


def run(benchmark: Benchmark, seconds: float) -> dict[str, dict[str, float]]:
    """Percentiles in µs. Contenders take short turns, and no two calls in a row share a batch."""
    batches = itertools.cycle(benchmark.batches)
    samples: dict[str, list[float]] = {name: [] for name in benchmark.contenders}
    gc.collect()
    deadline = time.perf_counter() + seconds * len(samples)
    rounds = 0
    while rounds < 4 or time.perf_counter() < deadline:
        for name, call in benchmark.contenders.items():
            samples[name] += _turn(call, batches, min(seconds / 4, 0.03))
        rounds += 1
    return percentiles(samples)


def percentiles(samples: dict[str, list[float]]) -> dict[str, dict[str, float]]:
    return {
        name: {f"p{p}": round(float(np.percentile(times, p)) * 1e6, 2) for p in (10, 50, 90)}
        for name, times in samples.items()
    }


def _turn(call: Call, batches: Iterator[Any], seconds: float) -> list[float]:
    call(next(batches))  # not timed: it finds the caches as the previous contender left them
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        batch = next(batches)
        start = time.perf_counter()
        call(batch)
        times.append(time.perf_counter() - start)
        if len(times) == 200:
            break
    return times


def on_part(call: Call, index: int) -> Call:
    """For a benchmark whose every batch is a tuple, with a part for each contender."""
    return lambda parts: call(parts[index])


def check(what: str, actual: Any, expected: Tensor, dtype: torch.dtype = torch.float32) -> None:
    """Stop the run if a contender's result is not the float64 reference's."""
    error = (torch.as_tensor(actual).detach().double() - expected).abs().amax(1)
    tolerance = max(4 * torch.finfo(dtype).eps, 2e-4) * expected.abs().amax(1).clamp(min=1)
    if not (error <= tolerance).all():
        raise SystemExit(f"{what} is off by {error.max():.3g}; nothing was timed")
