"""Trains a recommender that describes a user by the mean of the items in their history."""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from support import interactions, twins
from support.files import DataError
from support.histories import BATCH, NEGATIVES, TOP, Bags, Histories
from torch import Tensor, nn

import fused_pool as fp

DIM, LEARNING_RATE = 64, 0.1


class Recommender(nn.Module):
    def __init__(self, bag: type[nn.EmbeddingBag], popularity: Tensor) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.history = bag(len(popularity), DIM, mode="mean", sparse=True)
        self.item = bag(len(popularity), DIM, mode="sum", sparse=True)
        for table in (self.history, self.item):
            nn.init.normal_(table.weight, std=0.01)
        self.log_popularity = popularity.log()

    def users(self, bags: Bags) -> Tensor:
        return self.history(*bags)

    def loss(self, bags: Bags, candidates: Tensor) -> Tensor:
        """Softmax over each user's own item and the shared negatives."""
        users = self.users(bags)
        own, others = self.item(candidates[:, None]).split([BATCH, NEGATIVES])
        scores = torch.cat([(users * own).sum(1, keepdim=True), users @ others.T], dim=1)
        return F.cross_entropy(scores, torch.zeros(BATCH, dtype=torch.long))

    def scores(self, bags: Bags) -> Tensor:
        items = self.item(torch.arange(len(self.log_popularity))[:, None])
        # Negatives are drawn by popularity, so the model learns what popularity leaves unexplained.
        return self.users(bags) @ items.T + self.log_popularity


class Twin(Recommender):
    def users(self, bags: Bags) -> Tensor:
        """torch takes weights only in a sum."""
        ids, offsets, weights = bags
        if weights is None:
            return self.history(ids, offsets)
        table = self.history.weight
        sums = F.embedding_bag(ids, table, offsets, None, 2, False, "sum", True, weights)
        ends = F.pad(offsets, (0, 1), value=len(ids))
        return sums / torch.segment_reduce(weights, "sum", offsets=ends).clamp(min=1e-30)[:, None]


def compare(data: Histories, steps: int) -> None:
    ours = Recommender(fp.EmbeddingBag, data.popularity)
    twin = Twin(nn.EmbeddingBag, data.popularity)
    twins.train(
        (ours, fp.optim.Adagrad(ours.parameters(), LEARNING_RATE)),
        (twin, torch.optim.Adagrad(twin.parameters(), LEARNING_RATE)),
        steps,
        lambda _: (data.sample(),) * 2,
    )
    twins.show(f"held-out recall@{TOP}", data.recall(ours.scores), data.recall(twin.scores))
    for bits in (8, 4):
        small: Any = fp.quantize(copy.deepcopy(ours), bits)
        twins.show(f"  with {bits}-bit rows", data.recall(small.scores))
    popular = data.recall(lambda bags: data.popularity.repeat(len(bags.offsets), 1))
    twins.show("  of the most popular", popular)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE", help="a CSV or TSV of users and items")
    parser.add_argument("--user-column", metavar="NAME", help="if it is not found by itself")
    parser.add_argument("--item-column", metavar="NAME", help="likewise")
    parser.add_argument("--weight-column", metavar="NAME", help="weigh the mean, as by play counts")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    columns = {role: getattr(args, f"{role}_column") for role in ("user", "item", "weight")}
    if args.steps < 1 or (args.data is None and any(columns.values())):
        parser.error("--steps must be 1 or more, and naming a column needs --data")
    try:
        if args.data is None:
            print("Using made-up data; pass --data FILE to use your own.")
            data = Histories(interactions.make_up())
        else:
            data = Histories(*interactions.read(args.data, **columns))
    except DataError as error:
        sys.exit(f"Cannot use {args.data}: {error}")
    print(f"{len(data.lengths):,} users, {data.items:,} items, {len(data.ids):,} training pairs.")
    compare(data, args.steps)


if __name__ == "__main__":
    main()
