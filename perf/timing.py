"""Times contenders beside each other."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

Call = Callable[[Any], Any]  # takes a batch
Spreads = dict[str, dict[str, float]]  # percentiles in µs, by contender


@dataclass
class Benchmark:
    """Contenders whose results have been checked, and the batches to time them on."""

    name: str
    contenders: Mapping[str, Call]
    batches: Sequence[Any]
    bytes_gathered: float | None = None
    measured: Spreads | None = None  # if other processes have run it
    calls: int | None = None  # time exactly so many of each, with no warm-up
    setups: Mapping[str, Call] = field(default_factory=dict)  # not timed, before each of those
    beside: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def run(benchmark: Benchmark, seconds: float, threads: Sequence[int]) -> dict[int, Spreads]:
    """Contenders and thread counts take short turns, and no two calls in a row share a batch."""
    batches = itertools.cycle(benchmark.batches)
    samples = {n: {name: list[float]() for name in benchmark.contenders} for n in threads}
    gc.collect()
    with benchmark.beside():
        for _ in _rounds(benchmark, seconds * len(benchmark.contenders) * len(samples)):
            for count, times in samples.items():
                torch.set_num_threads(count)
                for name, call in benchmark.contenders.items():
                    if benchmark.calls:
                        benchmark.setups.get(name, id)(batch := next(batches))
                        times[name].append(_timed(call, batch))
                    else:
                        times[name] += _turn(call, batches, min(seconds / 4, 0.03))
    return {count: percentiles(times) for count, times in samples.items()}


def _rounds(benchmark: Benchmark, seconds: float) -> Iterator[None]:
    deadline = time.perf_counter() + seconds
    yield from [None] * (benchmark.calls or 4)
    while not benchmark.calls and time.perf_counter() < deadline:
        yield None


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    """Spins on the cores that this process may use, and ends by itself if this one is killed."""
    code = f"import os; print(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    with subprocess.Popen([sys.executable, "-ISc", code], stdout=subprocess.PIPE) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise SystemExit("the busy process did not start")
            yield
        finally:
            process.kill()


def percentiles(samples: dict[str, list[float]]) -> Spreads:
    return {
        name: {f"p{p}": round(float(np.percentile(times, p)) * 1e6, 2) for p in (10, 50, 90)}
        for name, times in samples.items()
    }


def _timed(call: Call, batch: Any) -> float:
    start = time.perf_counter()
    call(batch)
    return time.perf_counter() - start


def _turn(call: Call, batches: Iterator[Any], seconds: float) -> list[float]:
    call(next(batches))  # not timed: it finds the caches as the previous contender left them
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        times.append(_timed(call, next(batches)))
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
