"""Turns pairs of user and item into batches, and scores a ranking of held-out items."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .files import DataError

BATCH, NEGATIVES, LONGEST_HISTORY, TOP = 1024, 256, 200, 20


class Bags(NamedTuple):
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None


class Histories:
    """Each user's distinct items, with one of them held out. A repeated pair's weights add up."""

    def __init__(self, pairs: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.rng = np.random.default_rng(0)
        self.items = int(pairs[:, 1].max()) + 1
        codes, places = np.unique(pairs[:, 0] * self.items + pairs[:, 1], return_inverse=True)
        user, item = np.divmod(codes, self.items)
        counts = np.bincount(user)
        order = self.rng.permutation(len(codes))
        order = order[np.argsort(user[order], kind="stable")]
        order, counts = order[counts[user[order]] >= 3], counts[counts >= 3]
        if len(counts) == 0:
            raise DataError("no user has the 3 distinct items that the demo needs")
        firsts = counts.cumsum() - counts
        kept = np.delete(order, firsts)
        self.held_out, self.ids = item[order[firsts]], item[kept]
        self.weights = None if weights is None else np.bincount(places, weights)[kept]
        self.lengths = counts - 1
        self.starts = self.lengths.cumsum() - self.lengths
        self.popularity = torch.from_numpy(np.bincount(self.ids, minlength=self.items)).float()

    def _bags(self, users: np.ndarray, first: np.ndarray, lengths: np.ndarray) -> Bags:
        """``lengths`` items a user, going round each history from ``first``."""
        offsets = lengths.cumsum() - lengths
        places = np.arange(lengths.sum()) + np.repeat(first - offsets, lengths)
        owners = np.repeat(users, lengths)
        places = self.starts[owners] + places % self.lengths[owners]
        weights = None if self.weights is None else torch.from_numpy(self.weights[places]).float()
        return Bags(torch.from_numpy(self.ids[places]), torch.from_numpy(offsets), weights)

    def sample(self) -> tuple[Bags, Tensor]:
        """Histories that lack one item, then those items followed by random others."""
        users = self.rng.integers(len(self.lengths), size=BATCH)
        target = self.rng.integers(self.lengths[users])
        others = self.ids[self.rng.integers(len(self.ids), size=NEGATIVES)]
        candidates = np.concatenate([self.ids[self.starts[users] + target], others])
        lengths = np.minimum(self.lengths[users] - 1, LONGEST_HISTORY)
        return self._bags(users, target + 1, lengths), torch.from_numpy(candidates)

    @torch.no_grad()
    def recall(self, scores: Callable[[Bags], Tensor]) -> float:
        """How often the held-out item is among a user's top unseen items, on up to 2,000 users."""
        everyone = np.random.default_rng(1).permutation(len(self.lengths))[:2000]
        hits = 0
        for users in np.array_split(everyone, -(-len(everyone) // 100)):
            lengths = self.lengths[users]
            bags = self._bags(users, np.zeros_like(users), lengths)
            ranking = scores(bags)
            ranking[np.repeat(np.arange(len(users)), lengths), bags.ids] = -torch.inf
            best = ranking.topk(min(TOP, self.items)).indices.numpy()
            hits += (best == self.held_out[users, None]).sum()
        return hits / len(everyone)
