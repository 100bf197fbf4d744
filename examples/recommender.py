"""Trains an ordinary two-tower recommender, beside the same model with one line added."""

import argparse
import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from support import interactions, twins
from support.files import DataError
from support.histories import TOP, Histories
from torch import Tensor, nn

import fused_pool as fp

DIM, LEARNING_RATE = 32, 0.03


class Tower(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(DIM, 64, bias=False), nn.GELU(), nn.Linear(64, DIM, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class TwoTowers(nn.Module):
    """Plain torch. One table serves the histories, the targets and the negatives."""

    def __init__(self, items: int) -> None:
        super().__init__()
        self.items = nn.Embedding(items, DIM, padding_idx=0)
        self.user_tower, self.item_tower = Tower(), Tower()
        nn.init.normal_(self.items.weight, std=0.1)

    def users(self, history: Tensor, weights: Tensor) -> Tensor:
        """The weights are 0 where the history is padding."""
        shares = weights / weights.sum(1, keepdim=True).clamp(min=1e-30)
        return self.user_tower((self.items(history) * shares[..., None]).sum(1))

    def loss(self, history: Tensor, weights: Tensor, target: Tensor, negatives: Tensor) -> Tensor:
        """Softmax over each user's own item and the shared negatives."""
        users = self.users(history, weights)
        own, others = self.item_tower(self.items(target)), self.item_tower(self.items(negatives))
        scores = torch.cat([(users * own).sum(1, keepdim=True), users @ others.T], dim=1)
        return F.cross_entropy(scores, torch.zeros_like(target))


@torch.no_grad()
def ranker(model: Any, data: Histories) -> Callable[[Tensor, Tensor], Tensor]:
    # Negatives are drawn by popularity, so the model learns what popularity leaves unexplained.
    items, prior = model.item_tower(model.items(data.known)), data.popularity.log()
    return lambda history, weights: torch.addmm(prior, model.users(history, weights), items.T)


def compare(data: Histories, steps: int, backend: str | None) -> None:
    torch.manual_seed(0)
    twin = TwoTowers(data.items)
    ours = copy.deepcopy(twin)
    if backend is not None:  # only our own modules take one
        print(f'    fp.convert(model, embeddings=True, backend="{backend}")')
        fp.convert(ours, embeddings=True, backend=backend)
    optimizer = torch.optim.Adam(ours.parameters(), lr=LEARNING_RATE)
    print("    fp.fuse(model, optimizer)\n")
    print(fp.fuse(ours, optimizer))
    twins.train(
        (ours, optimizer),
        (twin, torch.optim.Adam(twin.parameters(), lr=LEARNING_RATE)),
        steps,
        lambda _: (data.sample(),) * 2,
    )
    twins.show(f"held-out recall@{TOP}", *(data.recall(ranker(x, data)) for x in (ours, twin)))
    for bits in (8, 4):
        small = fp.quantize(copy.deepcopy(ours), bits, embeddings=True)
        twins.show(f"  with {bits}-bit rows", data.recall(ranker(small, data)))
    popular = data.recall(lambda history, _: data.popularity.repeat(len(history), 1))
    twins.show("  of the most popular", popular)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE", help="a CSV or TSV of users and items")
    parser.add_argument("--user-column", metavar="COL", help="a name, or a number from 1")
    parser.add_argument("--item-column", metavar="COL", help="likewise")
    parser.add_argument("--weight-column", metavar="COL", help="likewise; weighs the mean")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--backend", metavar="NAME", help="such as mkl; the default is native")
    args = parser.parse_args()
    columns = {role: getattr(args, f"{role}_column") for role in ("user", "item", "weight")}
    if args.steps < 1 or (args.data is None and any(columns.values())):
        parser.error("--steps must be 1 or more, and choosing a column needs --data")
    try:
        fp.embedding(torch.tensor([0]), torch.ones(1, 1), backend=args.backend)
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))
    try:
        if args.data is None:
            print("Using made-up data; pass --data FILE to use your own.")
            data = Histories(interactions.make_up())
        else:
            data = Histories(*interactions.read(args.data, **columns))
    except DataError as error:
        sys.exit(f"Cannot use {args.data}: {error}")
    print(
        f"{len(data.lengths):,} users, {data.items - 1:,} items, {len(data.ids):,} training pairs."
    )
    print("The model and its Adam are plain torch. Beside them trains a copy with this added:\n")
    compare(data, args.steps, args.backend)


if __name__ == "__main__":
    main()
