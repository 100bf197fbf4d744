"""Several batches for one SGD step, beside a step for each."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from . import expected, trainers
from .timing import Benchmark, Call
from .trainers import Ordinary
from .workloads import Batch, Workload, joined

_CHECKED = 4  # distinct batches, of which a longer check is repeats


def _plain_steps(trainer: Ordinary, batches: Sequence[Batch]) -> None:
    for batch in batches:
        trainer.step(batch)


def _micro_batches(trainer: Ordinary, batches: Sequence[Batch]) -> None:
    trainer.optimizer.zero_grad()
    for batch in batches:
        trainer.forward(batch).backward(trainer.upstream)
    trainer.optimizer.step()


def _one_backward(trainer: Ordinary, batches: Sequence[Batch]) -> None:
    trainer.optimizer.zero_grad()
    torch.autograd.backward(
        [trainer.forward(b) for b in batches], [trainer.upstream] * len(batches)
    )
    trainer.optimizer.step()


def _benchmark(
    name: str,
    workload: Workload,
    count: int,
    joint: Callable[[Ordinary, Sequence[Batch]], None],
    without: str | None = None,
) -> Benchmark:
    batches, (deferred, plain) = workload.batches(), trainers.our_pair(workload, "sgd")
    calls: dict[str, Call] = {
        "deferred": functools.partial(joint, deferred),
        "fused_pool": functools.partial(joint, plain),
        "steps": functools.partial(_plain_steps, plain),
        "deferred steps": functools.partial(_plain_steps, deferred),
    }
    calls = {who: call for who, call in calls.items() if who != without}
    first = batches[: min(count, _CHECKED)]
    repeats = count // len(first)
    gradient = expected.gradient(joined(first), repeats * plain.upstream.repeat(len(first), 1))
    # A hot row then sums millions of terms, whose rounding errors repeat too.
    precision = torch.float16 if repeats > 1 else torch.float32
    for who, call in calls.items():
        step = functools.partial(call, first * repeats)
        what = f"{who} in {name}"
        expected.check_first_step(what, "sgd", step, plain.tables(), [gradient], precision)
    cycle = itertools.cycle(batches)
    groups = [list(itertools.islice(cycle, count)) for _ in range(0, len(batches), count)]
    return Benchmark(name, calls, groups)


def twice(workload: Workload) -> Iterator[Benchmark]:
    yield _benchmark("twice", workload, 2, _one_backward, without="deferred steps")


def four(workload: Workload) -> Iterator[Benchmark]:
    yield _benchmark("four", workload, 4, _micro_batches)


def four_hundred(workload: Workload) -> Iterator[Benchmark]:
    # Without defer the time is quadratic in the count.
    count = 8 if workload.tiny else 400
    benchmark = _benchmark("four hundred", workload, count, _micro_batches, without="fused_pool")
    yield replace(benchmark, calls=2)  # each takes seconds, and the check has warmed it up
