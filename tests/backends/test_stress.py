"""Threads with changing shapes and bad input mixed in. FUSED_POOL_EXAMPLES makes it longer.

All values are small integers, so every result is exact in any order of summation.
"""

import ctypes
import gc
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import fused_pool as fp
from fused_pool.testing import reference

THREADS, ROWS = 4, 3000


def integers(rng, *shape):
    return torch.from_numpy(rng.integers(-3, 4, shape)).float()


def batch(rng):
    lengths = rng.integers(0, 2 ** rng.integers(1, 7), int(2 ** rng.uniform(0, 9)))
    lengths[0] = rng.choice([1, 1, 1, 5000])
    offsets = np.concatenate([[0], lengths.cumsum()])
    ids = rng.integers(0, rng.choice([1, 30, ROWS]), offsets[-1])
    return np.split(ids, offsets[1:-1]), torch.from_numpy(ids), torch.from_numpy(offsets)


def refuse_bad_input(rng, pool, ids, offsets):
    ids, offsets, damages_ids = ids.clone(), offsets.clone(), rng.random() < 0.5
    victim = ids if damages_ids else offsets
    victim[rng.integers(len(victim))] = int(rng.choice([-2, 2**32, 2**63 - 1]))
    with pytest.raises(IndexError if damages_ids else ValueError):
        pool(ids, offsets)


def train_a_collection(rng):
    start, mode = integers(rng, ROWS, int(2 ** rng.uniform(0, 8))), str(rng.choice(["sum", "max"]))
    options = {"mode": mode, "padding_idx": 7, "sparse": bool(rng.integers(2))}
    bag = fp.EmbeddingBag.from_pretrained(start.clone(), freeze=False, **options)
    model = fp.EmbeddingBagCollection({"table": bag}, {"a": "table", "b": "table"})
    optimizer = fp.optim.SGD(model.parameters(), 1, defer=bool(rng.integers(2)))
    expected = start.double()

    def pool(*pair):
        return model({"a": pair, "b": pair})

    for _ in range(rng.integers(1, 4)):
        bags, ids, offsets = batch(rng)
        upstream = integers(rng, len(bags), start.shape[1])
        result = reference(bags, start, mode=mode, padding_idx=7, grad_output=upstream)
        out = pool(ids, offsets)
        refuse_bad_input(rng, pool, ids, offsets)
        assert torch.equal(out.double(), result.output.repeat(1, 2))
        out.backward(upstream.repeat(1, 2))
        expected[result.rows] -= 2 * result.grad_rows
    optimizer.step()
    assert torch.equal(bag.weight.double(), expected)


def read_shared_tables(rng, table, plain, packed, hashed):
    bags, ids, offsets = batch(rng)
    expected = reference(bags, table).output.float()
    for bag in (plain, packed):
        refuse_bad_input(rng, bag, ids, offsets)
        assert torch.equal(bag(ids, offsets), expected)
    assert torch.equal(hashed(ids << 40, offsets), expected)


def evict(rng):
    hashed = fp.HashedEmbeddingBag(64, 5, mode="sum", seed=0)
    for _ in range(10):
        ids = torch.from_numpy(rng.integers(-200, 200, (40, 1)))
        out, counts = hashed(ids), hashed.counts()
        with pytest.raises(ValueError, match="65"):
            hashed(torch.arange(65)[None])
        known, vectors = hashed.resident()
        assert hashed.counts() == counts
        assert torch.equal(out, (ids == known).float() @ vectors)


def shared_tables():
    table = integers(np.random.default_rng(0), ROWS, 24)
    table[:, :2] = torch.tensor([-3, 12])  # so that the 16 levels are whole numbers
    options = {"mode": "sum", "include_last_offset": True}
    plain = fp.EmbeddingBag.from_pretrained(table, **options)
    hashed = fp.HashedEmbeddingBag(ROWS, 24, **options)
    hashed(torch.arange(ROWS)[None] << 40)
    hashed.requires_grad_(False).weight.copy_(table[hashed.resident()[0] >> 40])
    return table, plain, fp.QuantizedEmbeddingBag.from_float(plain, 4), hashed.eval()


def resident_mib():
    """Without the idle memory that our cache and malloc hold."""
    fp.empty_cache()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def stress(rounds):
    shared, seeds, sizes = shared_tables(), itertools.count(), []

    def work(seed):
        rng = np.random.default_rng(seed)
        train_a_collection(rng)
        read_shared_tables(rng, *shared)
        evict(rng)

    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(4):
            list(threads.map(work, itertools.islice(seeds, rounds // 4)))
            sizes.append(resident_mib())
    print(*map(round, sizes))


@pytest.mark.cache  # the sanitizer keeps freed memory
def test_every_bit_is_right_and_memory_is_flat():
    from helpers import run_python  # which this file lacks when it is run as a script

    # malloc_trim does not release the free top of a thread's own arena.
    env = os.environ | {"MALLOC_ARENA_MAX": "1"}
    sizes = run_python(__file__, settings().max_examples, env=env).stdout.split()
    print("resident MiB after each quarter:", *sizes)
    assert int(sizes[-1]) < int(sizes[0]) + 20


if __name__ == "__main__":
    stress(int(sys.argv[1]))
