"""The tables and batches that every figure is measured on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ZIPF_EXPONENT = 1.05


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor  # B+1

    def bags(self) -> list[np.ndarray]:
        return np.split(self.ids.numpy(), self.offsets[1:-1].numpy())


def joined(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    lengths = np.concatenate([[0], *(batch.offsets.diff() for batch in batches)])
    return Batch(torch.cat([batch.ids for batch in batches]), torch.from_numpy(lengths.cumsum()))


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    dim: int
    bags: int
    longest: int  # lengths are uniform from 1 to this
    zipf: bool  # else uniform ids
    skewed: bool = False  # log-normal lengths of median 10, and three of `longest`
    distinct: int | None = None  # the uniform ids come from only this many rows
    dtype: torch.dtype = torch.float32
    tables: int = 1  # of this size, each with a batch of its own
    sparse: bool = True  # the gradient, in training
    tiny: bool = False  # only to see that it runs, so long runs are cut short too

    def shrunk(self) -> "Workload":
        rows, bags = max(self.rows // 500, 50), max(self.bags // 32, 8)
        return replace(self, rows=rows, bags=bags, tables=min(self.tables, 26), tiny=True)

    def table(self, dtype: torch.dtype | None = None) -> Tensor:
        return fill(torch.empty(self.rows, self.dim, dtype=dtype or self.dtype))

    def batches(self, seed: int = 0) -> list[Batch]:
        """Enough batches that a row has left the caches before its batch comes round again."""
        rng = np.random.default_rng(seed)
        count = min(2**17 // self.bags, 2**24 // (self.bags * self.longest))
        most = max(2048 // self.tables, 16)
        return [self._batch(rng) for _ in range(int(np.clip(count, 8, most)))]

    def _batch(self, rng: np.random.Generator) -> Batch:
        if self.skewed:
            lengths = np.ceil(rng.lognormal(np.log(10), 1, self.bags)).astype(np.int64)
            lengths[rng.choice(self.bags, 3, replace=False)] = self.longest
        else:
            lengths = rng.integers(1, self.longest + 1, self.bags)
        offsets = np.concatenate([[0], lengths.cumsum()])
        if self.zipf:
            cumulative, permutation = _zipf(self.rows)
            ids = permutation[np.searchsorted(cumulative, rng.random(offsets[-1]))]
        else:
            ids = rng.integers(0, min(self.distinct or self.rows, self.rows), offsets[-1])
        return Batch(torch.from_numpy(ids), torch.from_numpy(offsets))


@functools.lru_cache(1)
def _zipf(rows: int) -> tuple[np.ndarray, np.ndarray]:
    cumulative = np.cumsum(np.arange(1, rows + 1) ** -ZIPF_EXPONENT)
    return cumulative / cumulative[-1], np.random.default_rng(0).permutation(rows)


@torch.no_grad()
def fill(table: Tensor) -> Tensor:
    """The same random values in every table of a width, faster than drawing them all."""
    block = torch.randn(10_007, table.shape[1], generator=torch.Generator().manual_seed(0))
    for part in table.split(len(block)):
        part.copy_(block[: len(part)])
    return table


LARGE = [
    Workload("wide", 4_000_000, 128, 2048, 79, zipf=False),
    Workload("history", 2_000_000, 64, 4096, 59, zipf=True),
    Workload("vocab", 1_000_000, 50, 1024, 39, zipf=True),
    Workload("narrow", 4_000_000, 16, 4096, 39, zipf=False),
    Workload("cached", 20_000, 128, 512, 79, zipf=True),
]
HISTORY = LARGE[1]
CATALOGUE = Workload("catalogue", 1_000_000, 64, 256, 1, zipf=False)
ONLINE = Workload("online", 100_000, 32, 8, 39, zipf=True)
TABLES = Workload("tables", 100_000, 32, 2048, 3, zipf=True, tables=26)
MANY = Workload("many", 20_000, 32, 128, 3, zipf=True, tables=260)
USUAL = Workload("usual", 200_000, 64, 1024, 59, zipf=True, sparse=False)
TOWERS = Workload("towers", 1_000_000, 32, 1024, 50, zipf=True, sparse=False)
DEEP_FM = Workload("fm", 1_000_000, 16, 1024, 1, zipf=True, sparse=False)
DLRM = Workload("dlrm", 100_000, 16, 128, 1, zipf=True, tables=26)
SMALL_TOWERS = replace(TOWERS, name="small towers", rows=10_000)
TINY_TOWERS = replace(TOWERS, name="tiny towers", rows=1_000, bags=64)
LARGE_TOWERS = replace(TOWERS, name="towers, 10M", rows=10_000_000)
TOWER_SIZES = [
    SMALL_TOWERS,
    replace(TOWERS, name="towers, 100k", rows=100_000),
    TOWERS,
    LARGE_TOWERS,
]
SOFTMAX = replace(TOWERS, name="softmax", rows=100_000, bags=128)
GPU_WIDE, GPU_HISTORY = (replace(workload, bags=65_536) for workload in LARGE[:2])
GPU_TOWERS = replace(TOWERS, name="large towers", rows=10_000_000, dim=64)
GPU_SMALL = replace(HISTORY, name="small history")
RAW = replace(HISTORY, name="raw", rows=4_000_000)  # the ids; a quarter of them have rows
SKEWED = Workload("skewed", 2_000_000, 64, 1024, 20_000, zipf=True, skewed=True)
