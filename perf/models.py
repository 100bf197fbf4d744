"""Whole steps of models in the usual style, in torch, with the one line, and with our classes."""

import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_pool as fp

from .timing import Benchmark, Call, check
from .workloads import Workload

NEGATIVES, FIELDS, COUNTS = 256, 20, 13


def _network(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


class TwoTowers(nn.Module):
    """One table serves the histories, which a mask pools, the targets and the negatives."""

    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.items = nn.Embedding(rows, dim, padding_idx=0)
        self.user_tower, self.item_tower = _network(dim, 64, dim), _network(dim, 64, dim)

    def forward(self, history: Tensor, target: Tensor, negatives: Tensor) -> Tensor:
        mask = (history != 0).unsqueeze(-1)
        users = self.user_tower((self.vectors(history) * mask).sum(1) / mask.sum(1).clamp(min=1))
        return self.loss(users, target, negatives)

    def vectors(self, ids: Tensor) -> Tensor:
        return self.items(ids)

    def loss(self, users: Tensor, target: Tensor, negatives: Tensor) -> Tensor:
        own, others = (self.item_tower(self.vectors(ids)) for ids in (target, negatives))
        scores = torch.cat([(users * own).sum(1, keepdim=True), users @ others.T], 1)
        return F.cross_entropy(scores, torch.zeros_like(target))


class IndexedTowers(TwoTowers):
    """It never calls its table, but uses the weight."""

    def vectors(self, ids: Tensor) -> Tensor:
        weight = self.items.weight
        return weight[ids] if ids.dim() == 1 else F.embedding(ids, weight, padding_idx=0)


class PenalisedTowers(IndexedTowers):
    def loss(self, users: Tensor, target: Tensor, negatives: Tensor) -> Tensor:
        return super().loss(users, target, negatives) + 1e-7 * self.items.weight.pow(2).sum()


class SoftmaxTowers(TwoTowers):
    """It scores every item, so every row has a gradient."""

    def loss(self, users: Tensor, target: Tensor, negatives: Tensor) -> Tensor:
        return F.cross_entropy(users @ self.items.weight.T, target)


class DeepFM(nn.Module):
    """A factorisation machine beside a small network. All the fields share a table."""

    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.linear, self.factors = nn.Embedding(rows, 1), nn.Embedding(rows, dim)
        self.network = _network(FIELDS * dim, 64, 32, 1)
        for table in self.linear, self.factors:
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, ids: Tensor, clicks: Tensor) -> Tensor:
        x = self.factors(ids)
        pairs = 0.5 * (x.sum(1).square() - x.square().sum(1)).sum(1, keepdim=True)
        scores = self.linear(ids).sum(1) + pairs + self.network(x.flatten(1))
        return F.binary_cross_entropy_with_logits(scores[:, 0], clicks)


class DLRM(nn.Module):
    """A table for each field, called one by one, and the dot products of all pairs."""

    def __init__(self, tables: list[Any], dim: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(tables)
        self.pairs = torch.triu_indices(len(tables) + 1, len(tables) + 1, 1)
        self.bottom = _network(COUNTS, 64, dim)
        self.top = _network(dim + self.pairs.shape[1], 64, 1)
        for table in tables:
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, counts: Tensor, fields: list[tuple[Tensor, ...]], clicks: Tensor) -> Tensor:
        dense = self.bottom(counts)
        rows = [table(*field) for table, field in zip(self.tables, fields, strict=True)]
        x = torch.stack([dense, *rows], 1)
        products = (x @ x.mT)[:, self.pairs[0], self.pairs[1]]
        scores = self.top(torch.cat([dense, products], 1))
        return F.binary_cross_entropy_with_logits(scores[:, 0], clicks)


def _ids(workload: Workload, *shape: int, seed: int = 0, count: int = 16) -> list[Tensor]:
    """So many batches of ids in this shape."""
    flat = replace(workload, bags=torch.Size(shape).numel(), longest=1)
    seeds = range(seed * count // 8, (seed + 1) * count // 8)
    return [x.ids.view(shape) for own in seeds for x in flat.batches(own)[:8]]


def _clicks(workload: Workload) -> Tensor:
    return (torch.rand(workload.bags) < 0.25).float()


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Any) -> Tensor:
    optimizer.zero_grad()
    loss = model(*batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


def loss_curve(call: Call, batches: list[Any]) -> Tensor:
    """Six steps' losses, scaled by how far they fall, so that contenders' can be compared."""
    losses = torch.stack([call(batch) for batch in batches[:2] * 3]).double()
    return (losses - losses[0])[None] / (losses[4] - losses[0]).abs() * 0.1


def checked(
    name: str,
    model: nn.Module,
    makers: dict[str, Callable[[Any], Any]],
    batches: list[Any],
    more_steps: dict[str, int] | None = None,
) -> Benchmark:
    """Each maker gives its copy of the model an optimizer. All must follow the first's loss.

    After that, some take ``more_steps`` before they are timed.
    """
    calls: dict[str, Call] = {}
    curves = {}
    for who, make in makers.items():
        own = copy.deepcopy(model)
        calls[who] = functools.partial(step, own, make(own))
        curves[who] = loss_curve(calls[who], batches)
        check(f"{who}'s loss in {name}", curves[who], next(iter(curves.values())))
        for batch in batches[: (more_steps or {}).get(who, 0)]:
            calls[who](batch)
    return Benchmark(name, calls, batches)


def one_line(make: Callable[[Any], Any], model: nn.Module) -> torch.optim.Optimizer:
    fp.fuse(model, optimizer := make(model))
    return optimizer


def with_adam(model: nn.Module, batches: list[Any], name: str = "adam", **shared: Any) -> Benchmark:
    def ours(own: nn.Module, **options: Any) -> torch.optim.Optimizer:
        return fp.optim.Adam(fp.convert(own, embeddings=True).parameters(), **shared, **options)

    makers: dict[str, Callable[[Any], Any]] = {
        "torch": lambda own: torch.optim.Adam(own.parameters(), **shared),
        "torch fused": lambda own: torch.optim.Adam(own.parameters(), **shared, fused=True),
        "deferred": functools.partial(ours, defer=True),
    }
    makers["one line"] = functools.partial(one_line, makers["torch"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has lost its speed-up")
        return checked(name, model, makers, batches)


def towers_and_batches(
    workload: Workload, kind: type = TwoTowers, count: int = 16
) -> tuple[nn.Module, list[Any]]:
    torch.manual_seed(0)
    size, longest = workload.bags, workload.longest
    histories = [
        ids * (torch.arange(longest) < torch.randint(1, longest + 1, (size, 1)))
        for ids in _ids(workload, size, longest, count=count)
    ]
    items = (
        _ids(workload, size, seed=1, count=count),
        _ids(workload, NEGATIVES, seed=2, count=count),
    )
    return kind(workload.rows, workload.dim), list(zip(histories, *items, strict=True))


def towers(workload: Workload) -> Iterator[Benchmark]:
    yield with_adam(*towers_and_batches(workload))


def indexed_towers(workload: Workload) -> Iterator[Benchmark]:
    for name, kind in ("indexed", IndexedTowers), ("l2", PenalisedTowers):
        yield with_adam(*towers_and_batches(workload, kind), name)


def softmax(workload: Workload) -> Iterator[Benchmark]:
    yield with_adam(*towers_and_batches(workload, SoftmaxTowers))


def fm_and_batches(workload: Workload, count: int = 16) -> tuple[nn.Module, list[Any]]:
    torch.manual_seed(0)
    all_ids = _ids(workload, workload.bags, FIELDS, count=count)
    batches = [(ids, _clicks(workload)) for ids in all_ids]
    return DeepFM(workload.rows, workload.dim), batches


def factorisation(workload: Workload) -> Iterator[Benchmark]:
    yield with_adam(*fm_and_batches(workload))


def coupled_decay(workload: Workload) -> Iterator[Benchmark]:
    yield with_adam(*towers_and_batches(workload), "coupled", weight_decay=1e-6)


def dlrm(workload: Workload) -> Iterator[Benchmark]:
    torch.manual_seed(0)
    size, shape = workload.bags, (workload.rows, workload.dim)
    kinds: dict[str, tuple[Any, tuple[Tensor, ...]]] = {
        "bags": (functools.partial(nn.EmbeddingBag, mode="sum"), (torch.arange(size),)),
        "embeddings": (nn.Embedding, ()),
    }

    def converted(own: nn.Module) -> Any:
        return fp.convert(own, embeddings=True).parameters()

    makers: dict[str, Callable[[Any], Any]] = {
        "torch": lambda own: torch.optim.SGD(own.parameters(), lr=0.1),
        "converted": lambda own: torch.optim.SGD(converted(own), lr=0.1),
        "deferred": lambda own: fp.optim.SGD(converted(own), lr=0.1, defer=True),
    }
    makers["one line"] = functools.partial(one_line, makers["torch"])
    for name, (kind, offsets) in kinds.items():
        model = DLRM([kind(*shape, sparse=True) for _ in range(workload.tables)], workload.dim)
        batches = [
            (torch.rand(size, COUNTS), [(field, *offsets) for field in ids], _clicks(workload))
            for ids in _ids(workload, workload.tables, size)
        ]
        yield checked(f"sgd, {name}", model, makers, batches)
