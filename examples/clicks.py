"""Trains a DLRM-style click model, whose 26 tables take raw ids and need no vocabulary."""

import argparse
import copy
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from support import criteo, twins
from support.criteo import COUNTS, FIELDS, MISSING, Log
from support.files import DataError
from torch import Tensor, nn

import fused_pool as fp

DIM, LEARNING_RATE = 16, 0.02
NAMES = [f"C{i + 1}" for i in range(FIELDS)]
PAIRS = torch.ones(FIELDS + 1, FIELDS + 1).triu(1).flatten().nonzero()[:, 0]


class Clicks(nn.Module):
    def __init__(self, tables: nn.Module) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tables = tables
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.top = nn.Sequential(nn.Linear(DIM + len(PAIRS), 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, counts: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(counts)
        pooled = self.tables(dict(zip(NAMES, ids.split(1, dim=1), strict=True)))
        vectors = torch.cat([dense, pooled], 1).view(-1, FIELDS + 1, DIM)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, PAIRS)
        return self.top(torch.cat([dense, products], 1))[:, 0]

    def loss(self, counts: Tensor, ids: Tensor, clicks: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(self(counts, ids), clicks)


class TwinTables(nn.ModuleList):
    """torch's tables need a vocabulary. They start from the vectors that ours will draw."""

    def __init__(self, ours: dict[str, fp.HashedEmbeddingBag], ids: Tensor) -> None:
        super().__init__()
        self.vocabularies = [F.pad(column, (1, 0), value=MISSING).unique() for column in ids.T]
        for table, known in zip(ours.values(), self.vocabularies, strict=True):
            drawn = torch.cat(list(map(copy.deepcopy(table), known[:, None].split(table.capacity))))
            bag = nn.EmbeddingBag.from_pretrained(drawn, mode="sum", sparse=True, padding_idx=0)
            self.append(bag.requires_grad_())

    def encode(self, log: Log) -> Log:
        columns = [
            torch.searchsorted(known, column.contiguous()) * torch.isin(column, known)
            for known, column in zip(self.vocabularies, log.ids.T, strict=True)
        ]
        return log._replace(ids=torch.stack(columns, 1))

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        return torch.cat([bag(ids) for bag, ids in zip(self, features.values(), strict=True)], 1)


@torch.no_grad()
def quality(model: Clicks, log: Log) -> tuple[float, float]:
    """The log loss, and the area under the ROC curve."""
    in_order = log.clicks[model.eval()(log.counts, log.ids).argsort()].double()
    wins = (in_order * (1 - in_order).cumsum(0)).sum()
    return float(model.loss(*log)), float(wins / (in_order.sum() * (1 - in_order).sum()))


def compare(log: Log, capacity: int, batch: int) -> None:
    """One pass over the first four fifths of the rows; the rest are held out."""
    cut = len(log.clicks) * 4 // 5
    tables = {
        name: fp.HashedEmbeddingBag(capacity, DIM, padding_idx=MISSING, init_std=0.05, seed=i)
        for i, name in enumerate(NAMES)
    }
    twin_tables = TwinTables(tables, log.ids[:cut])
    ours, twin = Clicks(fp.EmbeddingBagCollection(tables)), Clicks(twin_tables)
    logs = log, twin_tables.encode(log)
    batches = torch.arange(cut).split(batch)
    twins.train(
        (ours, fp.optim.Adagrad(ours.parameters(), LEARNING_RATE, eps=1e-6)),
        (twin, torch.optim.Adagrad(twin.parameters(), LEARNING_RATE, eps=1e-6)),
        len(batches),
        lambda step: [x.rows(batches[step]) for x in logs],
    )
    held_out = [x.rows(slice(cut, None)) for x in logs]
    losses, areas = zip(*map(quality, (ours, twin), held_out), strict=True)
    twins.show("held-out log loss", *losses)
    twins.show("held-out AUC", *areas)
    evictions = sum(table.counts()["evictions"] for table in tables.values())
    twins.show("evictions", f"{evictions:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE", help="in Criteo's format; read whole")
    parser.add_argument("--capacity", type=int, default=100_000, help="rows of each table")
    parser.add_argument("--batch", type=int, default=512)
    args = parser.parse_args()
    if not 1 <= args.batch <= args.capacity:
        parser.error("--batch must be from 1 to --capacity")
    try:
        if args.data is None:
            print("Using made-up data; pass --data FILE to use your own.")
        log = criteo.make_up() if args.data is None else criteo.read(args.data)
        if len(log.clicks) < 5:
            raise DataError("it has fewer than 5 rows")
    except DataError as error:
        sys.exit(f"Cannot use {args.data}: {error}")
    print(f"{len(log.clicks):,} rows, {log.clicks.mean():.1%} of them clicks.")
    compare(log, args.capacity, args.batch)


if __name__ == "__main__":
    main()
