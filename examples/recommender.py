"""Trains a recommender that describes a user by the mean of the items in their history."""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import interactions
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import fused_pool as fp

DIM, BATCH, NEGATIVES, LONGEST_HISTORY, TOP = 64, 1024, 256, 200, 20
LEARNING_RATE = 0.1


class Histories:
    """Each user's distinct items, with one of them held out."""

    def __init__(self, pairs: np.ndarray) -> None:
        self.rng = np.random.default_rng(0)
        self.items = int(pairs[:, 1].max()) + 1
        codes = np.unique(pairs[:, 0] * self.items + pairs[:, 1])
        user, item = np.divmod(self.rng.permutation(codes), self.items)
        counts = np.bincount(user)
        order = np.argsort(user, kind="stable")
        item, counts = item[order[counts[user[order]] >= 3]], counts[counts >= 3]
        if len(counts) == 0:
            raise interactions.DataError("no user has the 3 distinct items that the demo needs")
        firsts = counts.cumsum() - counts
        self.held_out, self.ids = item[firsts], np.delete(item, firsts)
        self.lengths = counts - 1
        self.starts = self.lengths.cumsum() - self.lengths
        self.popularity = torch.from_numpy(np.bincount(self.ids, minlength=self.items)).float()

    def bags(
        self, users: np.ndarray, first: np.ndarray, lengths: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Ids and offsets of ``lengths`` items a user, going round each history from ``first``."""
        offsets = lengths.cumsum() - lengths
        places = np.arange(lengths.sum()) + np.repeat(first - offsets, lengths)
        owners = np.repeat(users, lengths)
        ids = self.ids[self.starts[owners] + places % self.lengths[owners]]
        return torch.from_numpy(ids), torch.from_numpy(offsets)

    def sample(self) -> tuple[Tensor, Tensor, Tensor]:
        """Histories that lack one item, then those items followed by random others."""
        users = self.rng.integers(len(self.lengths), size=BATCH)
        target = self.rng.integers(self.lengths[users])
        others = self.ids[self.rng.integers(len(self.ids), size=NEGATIVES)]
        candidates = np.concatenate([self.ids[self.starts[users] + target], others])
        lengths = np.minimum(self.lengths[users] - 1, LONGEST_HISTORY)
        return *self.bags(users, target + 1, lengths), torch.from_numpy(candidates)


class Recommender(nn.Module):
    def __init__(self, bag: type[nn.EmbeddingBag], popularity: Tensor) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.history = bag(len(popularity), DIM, mode="mean", sparse=True)
        self.item = bag(len(popularity), DIM, mode="sum", sparse=True)
        for table in (self.history, self.item):
            nn.init.normal_(table.weight, std=0.01)
        self.log_popularity = popularity.log()

    def loss(self, ids: Tensor, offsets: Tensor, candidates: Tensor) -> Tensor:
        """Softmax over each user's own item and the shared negatives."""
        users = self.history(ids, offsets)
        own, others = self.item(candidates[:, None]).split([BATCH, NEGATIVES])
        scores = torch.cat([(users * own).sum(1, keepdim=True), users @ others.T], dim=1)
        return F.cross_entropy(scores, torch.zeros(BATCH, dtype=torch.long))

    def scores(self, ids: Tensor, offsets: Tensor) -> Tensor:
        items = self.item(torch.arange(len(self.log_popularity))[:, None])
        # Negatives are drawn by popularity, so the model learns what popularity leaves unexplained.
        return self.history(ids, offsets) @ items.T + self.log_popularity


@torch.no_grad()
def recall(data: Histories, scores: Callable[[Tensor, Tensor], Tensor]) -> float:
    """How often the held-out item is among a user's top unseen items, on up to 2,000 users."""
    everyone = np.random.default_rng(1).permutation(len(data.lengths))[:2000]
    hits = 0
    for users in np.array_split(everyone, -(-len(everyone) // 100)):
        lengths = data.lengths[users]
        ids, offsets = data.bags(users, np.zeros_like(users), lengths)
        ranking = scores(ids, offsets)
        ranking[np.repeat(np.arange(len(users)), lengths), ids] = -torch.inf
        best = ranking.topk(min(TOP, data.items)).indices.numpy()
        hits += (best == data.held_out[users, None]).sum()
    return hits / len(everyone)


def train(data: Histories, steps: int) -> None:
    ours = Recommender(fp.EmbeddingBag, data.popularity)
    theirs = Recommender(nn.EmbeddingBag, data.popularity)
    runs = {
        "fp.EmbeddingBag": (ours, fp.optim.Adagrad(ours.parameters(), LEARNING_RATE)),
        "nn.EmbeddingBag": (theirs, torch.optim.Adagrad(theirs.parameters(), LEARNING_RATE)),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    progress = trange(steps, desc="Training both")
    for _ in progress:
        batch = data.sample()
        for name, (model, optimizer) in runs.items():
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = model.loss(*batch)
            loss.backward()
            optimizer.step()
            times[name].append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    milliseconds = [statistics.median(seconds) * 1000 for seconds in times.values()]
    print(f"\n{'':18}{f'recall@{TOP}':>10}{'step':>12}")
    for (name, (model, _)), step in zip(runs.items(), milliseconds, strict=True):
        print(f"{name:18}{recall(data, model.scores):10.3f}{step:9.1f} ms")
    for bits in (8, 4):
        small: Any = fp.quantize(copy.deepcopy(ours), bits)
        print(f"{f'fp, {bits}-bit rows':18}{recall(data, small.scores):10.3f}")
    baseline = recall(data, lambda _, offsets: data.popularity.repeat(len(offsets), 1))
    print(f"{'most popular':18}{baseline:10.3f}")
    print(f"\nA whole training step is {milliseconds[1] / milliseconds[0]:.1f}× as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE", help="a CSV or TSV of users and items")
    parser.add_argument("--user-column", metavar="NAME", help="if it is not found by itself")
    parser.add_argument("--item-column", metavar="NAME", help="likewise")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    try:
        if args.data is None:
            print("Using made-up data; pass --data FILE to use your own.")
            data = Histories(interactions.make_up())
        else:
            data = Histories(interactions.read(args.data, args.user_column, args.item_column))
    except interactions.DataError as error:
        sys.exit(f"Cannot use {args.data}: {error}")
    print(
        f"{len(data.lengths):,} users, {data.items:,} items, {len(data.ids):,} pairs to train on."
    )
    torch.sparse.check_sparse_tensor_invariants.disable()  # else torch's Adagrad warns about it
    train(data, args.steps)


if __name__ == "__main__":
    main()
