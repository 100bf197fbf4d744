"""Entries are grouped by row with the same bits, and in even shares, on up to 64 threads."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import same_bits
from torch.testing import assert_close

import fused_pool as fp

ROOT, ROWS, COUNT = Path(__file__).parents[2], 300_000, 160_000
IDS = {
    "uniform": lambda: torch.randint(ROWS, (COUNT,)),
    "sorted": lambda: torch.arange(COUNT),
    "Zipf, not shuffled": lambda: (ROWS ** torch.rand(COUNT) - 1).long(),
    "one hot row": lambda: torch.randint(ROWS, (COUNT,)).where(torch.rand(COUNT) < 0.2, 77),
    "only the last row": lambda: torch.full((COUNT,), ROWS - 1),
}


def stepped(ids, upstream, defer):
    """Zeros, after a step that adds two calls' gradients."""
    weight = torch.zeros(ROWS, upstream.shape[1], requires_grad=True)
    optimizer = fp.optim.SGD([weight], lr=1, maximize=True, defer=defer)
    for half, grad in zip(ids.chunk(2), upstream.chunk(2), strict=True):
        fp.embedding_seq_pool(half, weight, sparse=True).backward(grad)
    optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("kind", IDS)
def test_same_bits(kind, defer):
    ids, upstream, results = IDS[kind]().view(-1, 20), torch.rand(COUNT // 20, 24), []
    expected = torch.zeros(ROWS, 24, dtype=torch.float64)
    expected.index_add_(0, ids.flatten(), upstream.double().repeat_interleave(20, 0))
    for threads in (1, 3, 64):
        torch.set_num_threads(threads)
        results.append(stepped(ids, upstream, defer))
    torch.set_num_threads(1)
    assert_close(results[0], expected.float(), rtol=1e-5, atol=0)
    assert all(same_bits(results[0], other) for other in results[1:])


@pytest.mark.cache  # no part of the sanitized build
def test_no_task_is_much_more_than_a_threads_share(tmp_path):
    sources = [
        "tests/grouping_test.cpp",
        *(f"csrc/cpu/{x}.cpp" for x in ("group", "memory", "pages")),
    ]
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-Icsrc"]
    subprocess.run([*compiler, *sources, "-o", tmp_path / "test"], cwd=ROOT, check=True)
    result = subprocess.run([tmp_path / "test"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
