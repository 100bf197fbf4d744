"""Turns pairs of user and item into batches, and scores a ranking of held-out items."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .files import DataError

BATCH, NEGATIVES, LONGEST_HISTORY, TOP = 1024, 256, 50, 20


class Histories:
    """Each user's distinct items, with one of them held out. A repeated pair's weights add up.

    Items are numbered from 1, and 0 is padding.
    """

    def __init__(self, pairs: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.rng = np.random.default_rng(0)
        self.items = int(pairs[:, 1].max()) + 2
        codes, places = np.unique(pairs[:, 0] * self.items + pairs[:, 1] + 1, return_inverse=True)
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
        self.weights = np.ones(len(kept)) if weights is None else np.bincount(places, weights)[kept]
        self.lengths = counts - 1
        self.starts = self.lengths.cumsum() - self.lengths
        # The items that training has, each id's place among them, and how many users have each.
        known, self.places, counts = np.unique(self.ids, return_inverse=True, return_counts=True)
        self.known, self.popularity = torch.from_numpy(known), torch.from_numpy(counts).float()

    def _padded(self, users: np.ndarray, first: Any, lengths: np.ndarray) -> tuple[Tensor, Tensor]:
        """Up to ``lengths`` items a user and their weights, going round from ``first``."""
        steps = np.arange(LONGEST_HISTORY)[:, None]
        places = (self.starts[users] + (first + steps) % self.lengths[users]).T.copy()
        is_listed = (steps < lengths).T
        weights = torch.from_numpy(self.weights[places] * is_listed).float()
        return torch.from_numpy(self.ids[places] * is_listed), weights

    def sample(self) -> tuple[Tensor, ...]:
        """Histories that lack one item, their weights, those items, and random others."""
        users = self.rng.integers(len(self.lengths), size=BATCH)
        target = self.rng.integers(self.lengths[users])
        others = self.ids[self.rng.integers(len(self.ids), size=NEGATIVES)]
        items = map(torch.from_numpy, (self.ids[self.starts[users] + target], others))
        return *self._padded(users, target + 1, self.lengths[users] - 1), *items

    @torch.no_grad()
    def recall(self, scores: Callable[[Tensor, Tensor], Tensor]) -> float:
        """How often the held-out item is among a user's top unseen items, on up to 2,000 users.

        ``scores`` takes histories and their weights, and has a column for each known item.
        """
        everyone = np.random.default_rng(1).permutation(len(self.lengths))[:2000]
        hits = 0
        for users in np.array_split(everyone, -(-len(everyone) // 100)):
            ranking = scores(*self._padded(users, 0, self.lengths[users]))
            for row, start, length in zip(
                ranking, self.starts[users], self.lengths[users], strict=True
            ):
                row[self.places[start : start + length]] = -torch.inf
            best = self.known[ranking.topk(min(TOP, len(self.known))).indices].numpy()
            hits += (best == self.held_out[users, None]).sum()
        return hits / len(everyone)
