"""The one line with AdamW, whose step should depend neither on the table's size nor on its age."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn, optim
from torch.utils.data import DataLoader

import fused_pool as fp

from . import models
from .timing import Benchmark, Call, on_part
from .workloads import DEEP_FM, Workload

BATCHES = 128  # so that most rows have left the caches, and missed many steps, when they are wanted
ONE_LINE = "one line"


def _lazy(model: nn.Module) -> optim.Optimizer:
    return fp.optim.AdamW(fp.convert(model, embeddings=True, sparse=True).parameters(), defer=True)


PEERS: dict[str, Callable[[Any], Any]] = {
    "torch": lambda model: optim.AdamW(model.parameters()),
    "torch fused": lambda model: optim.AdamW(model.parameters(), fused=True),
}
_one_line: Callable[[Any], Any] = functools.partial(models.one_line, PEERS["torch"])


def _model_and_batches(workload: Workload) -> tuple[nn.Module, list[Any]]:
    make: Any = (
        models.fm_and_batches if workload.name == DEEP_FM.name else models.towers_and_batches
    )
    return make(workload, count=16 if workload.tiny else BATCHES)


def _trained(model: nn.Module, make: Callable[[Any], Any], batches: list[Any], steps: int) -> Call:
    """The step of a copy of the model, which has taken so many."""
    own = copy.deepcopy(model)
    step = functools.partial(models.step, own, make(own))
    for batch in itertools.islice(itertools.cycle(batches), steps):
        step(batch)
    return step


def adamw(workload: Workload) -> Iterator[Benchmark]:
    """Each of torch's has a benchmark of its own, since the largest would not fit in memory."""
    model, batches = _model_and_batches(workload)
    for name, make in PEERS.items():
        makers = {name: make, ONE_LINE: _one_line}
        yield models.checked(f"adamw, {name}", model, makers, batches, {ONE_LINE: len(batches)})


def lazy_adamw(workload: Workload) -> Iterator[Benchmark]:
    """Ours on a sparse gradient, which leaves idle rows alone, and so has other results."""
    model, batches = _model_and_batches(workload)
    makers = {"lazy": _lazy, ONE_LINE: _one_line}
    calls = {name: _trained(model, make, batches, len(batches)) for name, make in makers.items()}
    yield Benchmark("adamw, lazy", calls, batches)


def ten_times_the_rows(workload: Workload) -> Iterator[Benchmark]:
    calls, all_batches = {}, []
    for number, factor in enumerate((1, 10)):
        model, batches = _model_and_batches(replace(workload, rows=factor * workload.rows))
        calls[f"{factor}×"] = on_part(_trained(model, _one_line, batches, len(batches)), number)
        all_batches.append(batches)
    yield Benchmark("rows", calls, list(zip(*all_batches, strict=True)))


def ten_thousand_steps(workload: Workload) -> Iterator[Benchmark]:
    """The early one takes its steps from 50 to 150 while it is timed, on two thread counts."""
    model, batches = _model_and_batches(workload)
    early, late = (2, 20) if workload.tiny else (50, 10_000)
    ages = {"early": early, "late": late}
    calls = {name: _trained(model, _one_line, batches, steps) for name, steps in ages.items()}
    yield Benchmark("steps", calls, batches, calls=early)


def after_a_fork(workload: Workload) -> Iterator[Benchmark]:
    """One model has had an epoch from a `DataLoader`'s worker. The other is made after that."""
    model, batches = _model_and_batches(workload)
    forked = _trained(model, _one_line, batches, 2)
    for number in DataLoader(range(len(batches)), None, num_workers=1):  # type: ignore[arg-type]
        forked(batches[number])
    unforked = _trained(model, _one_line, batches, len(batches) + 2)
    yield Benchmark("fork", {"forked": forked, "unforked": unforked}, batches)
