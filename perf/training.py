"""Whole training steps beside FBGEMM's and torch's."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from fused_pool.testing import reference

from . import expected, trainers
from .timing import Benchmark, Call, busy_process, check, on_part
from .workloads import Batch, Workload, joined

PEERS: dict[str, Callable[[Workload, str], Any]] = {
    "fbgemm": trainers.Fbgemm,
    "fbgemm int32": trainers.Fbgemm,
    "torch": trainers.torchs,
    "torch fused": functools.partial(trainers.torchs, fused=True),
}
FBGEMM = ("fbgemm", "fbgemm int32")
_FORMS = {"fbgemm": 1, "fbgemm int32": 2}  # of a batch; the others take form 0


def _forms(batches: Sequence[Batch]) -> tuple[Any, Batch, Batch]:
    """A batch for each table, as our module takes them and as FBGEMM does."""
    ours = batches[0] if len(batches) == 1 else ({f"t{i}": b for i, b in enumerate(batches)},)
    whole = joined(batches)
    return ours, whole, Batch(whole.ids.int(), whole.offsets.int())


class _Inputs:
    """A workload's batches in every form, and checks on the first of them."""

    def __init__(self, workload: Workload) -> None:
        rounds = list(zip(*map(workload.batches, range(workload.tables)), strict=True))
        self.first, self.batches = rounds[0], list(map(_forms, rounds))
        upstreams = trainers.upstream(workload).split(workload.dim, 1)
        self.gradients = list(map(expected.gradient, self.first, upstreams))
        if not workload.sparse:
            self.gradients = [gradient.dense(workload.rows) for gradient in self.gradients]

    def checked_forward(self, name: str, trainer: Any) -> Call:
        call = on_part(torch.no_grad()(trainer.forward), _FORMS.get(name, 0))
        parts = zip(self.first, trainer.tables(), strict=True)
        outputs = [reference(batch.bags(), table).output for batch, table in parts]
        check(f"{name} in forward", call(self.batches[0]), torch.cat(outputs, 1))
        return call

    def checked_step(self, name: str, trainer: Any, rule: str) -> Call:
        call = on_part(trainer.step, _FORMS.get(name, 0))
        step = functools.partial(call, self.batches[0])
        expected.check_first_step(f"{name} in {rule}", rule, step, trainer.tables(), self.gradients)
        return call


_inputs = functools.cache(_Inputs)


def _steps(name: str, workload: Workload, rule: str, *peers: str) -> Benchmark:
    inputs, (deferred, plain) = _inputs(workload), trainers.our_pair(workload, rule)
    calls = {"forward": inputs.checked_forward("fused_pool", plain)}
    for who, trainer in ("deferred", deferred), ("fused_pool", plain):
        calls[who] = inputs.checked_step(who, trainer, rule)
    # One state serves both from here on, which spares Adam 4 GB on `wide`.
    states = deferred.optimizer.state, plain.optimizer.state
    states[0].update(zip(list(states[0]), states[1].values(), strict=True))
    calls |= {who: inputs.checked_step(who, PEERS[who](workload, rule), rule) for who in peers}
    return Benchmark(name, calls, inputs.batches)


def sgd(workload: Workload) -> Iterator[Benchmark]:
    peers = (*FBGEMM, "torch") if workload.tables == 1 else FBGEMM
    yield _steps("sgd", workload, "sgd", *peers)


def rowwise(workload: Workload) -> Iterator[Benchmark]:
    yield _steps("rowwise", workload, "rowwise", *FBGEMM)


def adam(workload: Workload) -> Iterator[Benchmark]:
    yield _steps("adam", workload, "adam", "torch")


def dense_adam(workload: Workload) -> Iterator[Benchmark]:
    yield _steps("dense adam", workload, "adam", "torch", "torch fused")


def dense_adamw(workload: Workload) -> Iterator[Benchmark]:
    yield _steps("dense adamw", workload, "adamw", "torch", "torch fused")


def busy(workload: Workload) -> Iterator[Benchmark]:
    yield replace(_steps("busy", workload, "sgd", *FBGEMM), beside=busy_process)


def forward(workload: Workload) -> Iterator[Benchmark]:
    inputs = _inputs(workload)
    contenders = {"fused_pool": trainers.ours(workload, "rowwise")}
    contenders |= {peer: PEERS[peer](workload, "rowwise") for peer in FBGEMM}
    calls = {who: inputs.checked_forward(who, trainer) for who, trainer in contenders.items()}
    yield Benchmark("forward", calls, inputs.batches)


def aged(workload: Workload) -> Iterator[Benchmark]:
    """Dense Adam, whose first moment turns denormal in a row left idle for some 800 steps."""
    inputs, steps = _inputs(workload), 10 if workload.tiny else 1000
    calls = {
        age: inputs.checked_step(age, trainers.ours(workload, "adam", defer=True), "adam")
        for age in ("early", "late")
    }
    # Other batches first, for no row of those that come round again stays idle so long.
    others = [(batch,) for batch in workload.batches(seed=1)[: steps // 10]]
    for batch in itertools.islice(itertools.chain(others, itertools.cycle(inputs.batches)), steps):
        calls["late"](batch)
    yield Benchmark("aged", calls, inputs.batches, calls=steps // 10)  # or "early" would age too


def rows(workload: Workload) -> Iterator[Benchmark]:
    sizes = {"1×": workload, "10×": replace(workload, rows=10 * workload.rows)}
    calls = {}
    for i, (name, size) in enumerate(sizes.items()):
        trainer = trainers.ours(size, "rowwise", defer=True)
        calls[name] = on_part(_inputs(size).checked_step(name, trainer, "rowwise"), i)
    pairs = zip(*(_inputs(size).batches for size in sizes.values()), strict=True)
    yield Benchmark("rows", calls, list(pairs))


def python_calls(workload: Workload) -> dict[str, dict[str, int]]:
    """The package's Python functions that run in a lookup, its backward and a deferred step."""
    (first, second, *_), counts = _inputs(workload).batches, {}
    for rule in "sgd", "rowwise", "adam":
        trainer = trainers.ours(workload, rule, defer=True)
        for _ in range(2):  # which make its state and its plan
            trainer.step(first[0])
        trainer.optimizer.zero_grad()
        modules: list[str] = []
        sys.setprofile(functools.partial(_note_call, modules))
        try:
            trainer.forward(second[0]).backward(trainer.upstream)
            trainer.optimizer.step()
        finally:
            sys.setprofile(None)
        counts[rule] = sum(name.startswith("fused_pool") for name in modules)
    return {"in the package, target ≤ 35": counts}


def _note_call(modules: list[str], frame: FrameType, event: str, _: Any) -> None:
    if event == "call":
        modules.append(frame.f_globals.get("__name__", ""))
