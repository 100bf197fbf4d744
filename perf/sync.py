"""Refreshing a quantised server with 1 % of a table's rows, beside quantising and loading all."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import fused_pool as fp

from . import hashed, trainers
from .timing import Benchmark, Call
from .workloads import ONLINE, Batch, Workload, fill

KINDS = "plain", "hashed"


def _table(workload: Workload, kind: str, device: str = "cpu") -> Any:
    make: Any = fp.EmbeddingBag if kind == "plain" else fp.HashedEmbeddingBag
    options = {"mode": "sum", "include_last_offset": True, "sparse": True, "device": "meta"}
    table = make(workload.rows, workload.dim, **options)
    if device == "meta":
        return table
    table.to_empty(device=device)
    if kind == "hashed":
        hashed.rows_of(table, torch.arange(workload.rows))
    fill(table.weight)
    return table


class _Trainer:
    """Its steps change ``count`` rows. In a hashed table, a tenth of them go to new ids."""

    def __init__(self, workload: Workload, kind: str, count: int) -> None:
        self.workload, self.kind, self.table = workload, kind, _table(workload, kind)
        self._optimizer = fp.optim.SGD(self.table.parameters(), trainers.LR, defer=True)
        self._count, self._new, self._next = count, count // 10 * (kind == "hashed"), workload.rows

    def step(self) -> Tensor:
        # Eviction begins with the lowest ids, so the upper half stays.
        low, rows = self.workload.rows // 2 * (self.kind == "hashed"), self.workload.rows
        known = torch.randint(low, rows, (2 * self._count,)).unique()
        known = known[torch.randperm(len(known))[: self._count - self._new]]
        ids, self._next = (
            torch.cat([known, self._next + torch.arange(self._new)]),
            self._next + self._new,
        )
        self.table(ids[:, None]).sum().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return ids


class _Link:
    """A publisher and a quantised server, which have been checked to agree."""

    def __init__(self, trainer: _Trainer, bits: int | None) -> None:
        self.trainer, self.publisher = trainer, fp.sync.Publisher(trainer.table, bits=bits)
        self.served = fp.quantize(_table(trainer.workload, trainer.kind, "meta"))
        self.subscriber = fp.sync.Subscriber(self.served)
        self.refresh()
        ids = trainer.step()[:, None]
        self.refresh()
        expected = fp.quantize(fp.EmbeddingBag.from_pretrained(trainer.table(ids).detach()))
        if not torch.equal(self.served(ids), expected(torch.arange(len(ids))[:, None])):
            raise SystemExit(f"the {trainer.kind} server differs; nothing was timed")

    def refresh(self, _: Any = None) -> None:
        self.subscriber.apply(self.publisher.changes())

    def step(self, _: Any = None) -> None:
        self.refresh()  # with other contenders' steps
        self.trainer.step()


def _calls(link: _Link, name: str, batches: list[Batch]) -> Benchmark:
    def warm(_: Batch) -> None:
        for batch in batches[:3]:
            link.served(*batch)

    def refreshed(batch: Batch) -> None:
        link.trainer.step()
        changes = link.publisher.changes()
        warm(batch)  # a server has no trainer to empty its caches
        link.subscriber.apply(changes)

    setups = {"usual": warm, "first": refreshed, "after 3 ms idle": lambda _: time.sleep(0.003)}
    calls = dict.fromkeys(setups, lambda batch: link.served(*batch))
    return Benchmark(name, calls, batches[3:], calls=41, setups=setups)


def _refresh(workload: Workload, kind: str) -> Iterator[Benchmark]:
    trainer = _Trainer(workload, kind, workload.rows // 100)
    links, other = (
        {"float": _Link(trainer, None), "packed": _Link(trainer, 8)},
        fp.quantize(trainer.table),
    )
    calls: dict[str, Call] = {name: link.refresh for name, link in links.items()}
    calls["all"] = lambda _: other.load_state_dict(fp.quantize(trainer.table).state_dict())
    setups = {name: link.step for name, link in links.items()}
    yield Benchmark(f"{kind} refresh", calls, [None], calls=11, setups=setups)
    small = replace(workload, bags=ONLINE.bags)
    yield _calls(links["packed"], f"{kind} call", workload.batches())
    yield _calls(links["packed"], f"{kind} small call", small.batches())


def refresh(workload: Workload) -> Iterator[Benchmark]:
    for kind in KINDS:
        yield from _refresh(workload, kind)


def _capacity(workload: Workload, kind: str) -> Benchmark:
    sizes = {"1×": workload, "10×": replace(workload, rows=10 * workload.rows)}
    links = {name: _Link(_Trainer(x, kind, workload.rows // 100), 8) for name, x in sizes.items()}
    calls, setups = ({k: getattr(x, f) for k, x in links.items()} for f in ("refresh", "step"))
    return Benchmark(f"{kind} capacity", calls, [None], calls=21, setups=setups)


def capacity(workload: Workload) -> Iterator[Benchmark]:
    """The same number of rows changes in a table of ten times the size."""
    return (_capacity(workload, kind) for kind in KINDS)


def _step(workload: Workload, kind: str, defer: bool) -> Benchmark:
    if kind == "plain":  # on one storage, so that its place in memory favours neither
        first = trainers.ours(workload, "sgd", defer=defer)
        both = first, trainers.ours(workload, "sgd", defer=defer, tables=first.tables())
        batches = workload.batches()
    else:
        raw, upstream = replace(workload, rows=4 * workload.rows), trainers.upstream(workload)
        tables = (hashed.full_table(raw, workload.dim) for _ in range(2))
        optimizers = ((x, fp.optim.SGD(x.parameters(), trainers.LR, defer=defer)) for x in tables)
        first, second = (trainers.Ordinary(*pair, upstream) for pair in optimizers)
        both, batches = (first, second), [x for group in hashed.long_stream(raw) for x in group]
    (publisher := fp.sync.Publisher(both[1].model)).changes()
    calls = {"bare": both[0].step, "tracked": both[1].step}
    name = f"{kind} {'deferred ' * defer}step"
    return Benchmark(name, calls, batches, beside=lambda: nullcontext(publisher))  # keeps it alive


def step(workload: Workload) -> Iterator[Benchmark]:
    """SGD, whose step is the shortest, with and without a publisher."""
    return (_step(workload, kind, defer) for kind in KINDS for defer in (False, True))


def bytes_sent(workload: Workload) -> dict[str, dict[str, float]]:
    """As safetensors files, beside the state dict of the same precision."""
    figures = {}
    for kind in KINDS:
        trainer = _Trainer(workload, kind, workload.rows // 100)
        for bits in (None, 8):
            (publisher := fp.sync.Publisher(trainer.table, bits=bits)).changes()
            trainer.step()
            sent = len(safetensors.torch.save(publisher.changes()))
            table = fp.quantize(trainer.table, bits) if bits else trainer.table
            whole = sum(x.nbytes for x in table.state_dict().values())
            figures[f"{kind}, {'`bits=8`' if bits else 'float32'}"] = {
                "changes": sent,
                "whole table": whole,
                "%, target ≤ 1.5": round(100 * sent / whole, 2),
            }
    return figures
