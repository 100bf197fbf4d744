"""Whole training steps beside FBGEMM's and torch's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_pool.testing import reference

from . import trainers
from .timing import Benchmark, Call, check, on_part
from .trainers import EPS, LR
from .workloads import TABLE_COUNT, Batch, Workload

CONTENDERS: dict[str, Callable[[Workload, str], Any]] = {
    "fused_pool": trainers.ours,
    "fbgemm": trainers.Fbgemm,
    "torch": trainers.torchs,
}
BENCHMARKS = {
    "sgd": ("fused_pool", "fbgemm", "torch"),
    "rowwise": ("fused_pool", "fbgemm"),
    "adam": ("fused_pool", "torch"),
}


def _check_first_step(
    what: str, rule: str, step: Callable[[], Any], parts: Sequence[tuple[Tensor, list[Any], Tensor]]
) -> None:
    """Compare the change in each (table, bags, upstream gradient) with the rule's formula."""
    expected = []
    for table, bags, upstream in parts:
        result = reference(bags, table, grad_output=upstream)
        g = result.grad_rows
        assert g is not None
        root = g.square().mean(1, True).sqrt()
        sizes = {"sgd": torch.ones(()), "rowwise": root + EPS, "adam": g.abs() + EPS}
        # Adam's first step is a sign, which rounding decides where the gradient is about 0.
        decided = (g.abs() > 1e-2) | (rule != "adam")
        expected.append((table, result.rows, table[result.rows].double(), g / sizes[rule], decided))
    step()
    for table, rows, before, direction, decided in expected:
        check(what, (before - table[rows]) / LR * decided, direction * decided)


def _checked(name: str, trainer: Any, workload: Workload, rule: str, batch: Batch) -> Call:
    parts = [(trainer.tables()[0], batch.bags(), trainers.upstream(workload))]
    _check_first_step(f"{name} in {rule}", rule, lambda: trainer.step(batch), parts)
    return trainer.step


def _narrowed(batch: Batch) -> Batch:
    return Batch(batch.ids.int(), batch.offsets.int())


def steps(workload: Workload) -> Iterator[Benchmark]:
    pairs = [(batch, _narrowed(batch)) for batch in workload.batches()]
    for rule, names in BENCHMARKS.items():
        calls: dict[str, Call] = {}
        for name in names:
            trainer = CONTENDERS[name](workload, rule)
            calls[name] = on_part(_checked(name, trainer, workload, rule, pairs[0][0]), 0)
        if "fbgemm" in names:
            trainer = trainers.Fbgemm(workload, rule)
            calls["fbgemm int32"] = on_part(
                _checked("fbgemm", trainer, workload, rule, pairs[0][1]), 1
            )
        yield Benchmark(rule, calls, pairs)


def _plain_steps(trainer: trainers.Ordinary, batches: Sequence[Batch]) -> None:
    for batch in batches:
        trainer.step(batch)


def _micro_batches(trainer: trainers.Ordinary, batches: Sequence[Batch]) -> None:
    trainer.optimizer.zero_grad()
    for batch in batches:
        trainer.forward(batch).backward(trainer.upstream)
    trainer.optimizer.step()


def _one_backward(trainer: trainers.Ordinary, batches: Sequence[Batch]) -> None:
    trainer.optimizer.zero_grad()
    torch.autograd.backward(
        [trainer.forward(b) for b in batches], [trainer.upstream] * len(batches)
    )
    trainer.optimizer.step()


def accumulation(workload: Workload) -> Iterator[Benchmark]:
    batches = workload.batches()
    for name, count, joint in [("four", 4, _micro_batches), ("twice", 2, _one_backward)]:
        groups = [batches[i : i + count] for i in range(0, len(batches), count)]
        trainer = trainers.ours(workload, "sgd")
        calls = {
            "steps": functools.partial(_plain_steps, trainer),
            "fused_pool": functools.partial(joint, trainer),
        }
        bags = [bag for batch in groups[0] for bag in batch.bags()]
        parts = [(trainer.tables()[0], bags, trainer.upstream.repeat(count, 1))]
        for contender, call in calls.items():
            _check_first_step(
                f"{contender} in {name}", "sgd", functools.partial(call, groups[0]), parts
            )
        yield Benchmark(name, calls, groups)


def many_tables(workload: Workload) -> Iterator[Benchmark]:
    rounds = list(zip(*(workload.batches(seed) for seed in range(TABLE_COUNT)), strict=True))
    inputs = []
    for batches in rounds:
        lengths = np.concatenate([[0], *(batch.offsets.diff() for batch in batches)])
        joined = Batch(
            torch.cat([batch.ids for batch in batches]), torch.from_numpy(lengths.cumsum())
        )
        inputs.append((({f"t{i}": b for i, b in enumerate(batches)},), joined, _narrowed(joined)))

    contenders: dict[str, Any] = {
        "fused_pool": trainers.our_collection(workload, "rowwise", TABLE_COUNT),
        "fbgemm": trainers.Fbgemm(workload, "rowwise", TABLE_COUNT),
        "fbgemm int32": trainers.Fbgemm(workload, "rowwise", TABLE_COUNT),
    }
    forwards, whole_steps = {}, {}
    upstreams = trainers.upstream(workload, TABLE_COUNT).split(workload.dim, 1)
    for i, (name, trainer) in enumerate(contenders.items()):
        forwards[name] = on_part(torch.no_grad()(trainer.forward), i)
        whole_steps[name] = on_part(trainer.step, i)
        parts = list(zip(trainer.tables(), (b.bags() for b in rounds[0]), upstreams, strict=True))
        expected = torch.cat([reference(bags, table).output for table, bags, _ in parts], 1)
        check(f"{name} in forward", forwards[name](inputs[0]), expected)
        _check_first_step(name, "rowwise", functools.partial(whole_steps[name], inputs[0]), parts)
    yield Benchmark("forward", forwards, inputs)
    yield Benchmark("rowwise", whole_steps, inputs)


def ten_times_the_rows(workload: Workload) -> Iterator[Benchmark]:
    sizes = {"1×": workload, "10×": replace(workload, rows=10 * workload.rows)}
    pairs = list(zip(*(size.batches() for size in sizes.values()), strict=True))
    calls = {
        name: on_part(
            _checked(name, trainers.ours(size, "rowwise"), size, "rowwise", pairs[0][i]), i
        )
        for i, (name, size) in enumerate(sizes.items())
    }
    yield Benchmark("rows", calls, pairs)
