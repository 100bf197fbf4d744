"""Replicated tables, and the torchrun example."""

import contextlib
import copy
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sharded as example
import torch
from devices import DEVICE
from helpers import T, own, same_bits
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied
from fused_pool.distributed import average_gradients, shard


def _beside_ddp(rank, world):
    tables = nn.ModuleList(fp.EmbeddingBag(20, 3, sparse=True) for _ in range(3))
    dense, batches = nn.Linear(3, 1), torch.randint(20, (3, world, 2, 4, 2))
    twin = copy.deepcopy((tables, dense))
    wrapped = DistributedDataParallel(dense)
    optimizers = [
        fp.optim.AdamW([*a.parameters(), *b.parameters()]) for a, b in [(tables, dense), twin]
    ]

    def loss(tables, dense, ids, rank):  # one table is used by one rank only, and one by none
        return dense(tables[0](ids) + (tables[1](ids) if rank == 0 else 0)).sin().sum()

    for step in batches:
        for i, ids in enumerate(step[rank]):
            with wrapped.no_sync() if i == 0 else contextlib.nullcontext():
                loss(tables, wrapped, ids, rank).backward()
        average_gradients(tables.parameters())
        sum(loss(*twin, ids, r) / world for r in range(world) for ids in step[r]).backward()
        for ours, theirs in zip(tables[:2], twin[0], strict=False):
            assert torch.equal(ours.weight.grad._indices(), theirs.weight.grad.coalesce().indices())
        assert tables[2].weight.grad is None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close([x.state_dict() for x in (tables, dense)], [x.state_dict() for x in twin])
    return [p.detach() for p in tables.parameters()]


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_beside_ddp_with_accumulation(world):
    first, *others = on_ranks(world, _beside_ddp)
    assert all(all(map(same_bits, first, other)) for other in others)


def _deferred(rank, world):
    batches, results = torch.randint(20, (3, 2, world, 4, 2)), []
    for sparse, defer in itertools.product([False, True], repeat=2):
        torch.manual_seed(0)
        inside, beside = (
            fp.EmbeddingBag(20, 3, sparse=sparse),
            fp.EmbeddingBag(20, 3, sparse=sparse),
        )
        wrapped, sharded = DistributedDataParallel(inside), shard(fp.EmbeddingBag(20, 3))
        model = nn.ModuleList([inside, beside, sharded])
        optimizer = fp.optim.Adam(model.parameters(), lr=0.1, defer=defer)
        for step in batches:
            optimizer.zero_grad()
            for i, ids in enumerate(step[:, rank]):
                with wrapped.no_sync() if i == 0 else contextlib.nullcontext():
                    (wrapped(ids) + beside(ids) + sharded(ids)).sin().sum().backward()
            are_deferred = [bool(unmultiplied(x.weight.grad)) for x in (inside, beside)]
            assert are_deferred == [False, defer]
            average_gradients(beside.parameters())
            optimizer.step()
        results.append([own(p.detach()) for p in model.parameters()])
    assert_close(results[1::2], results[::2])


def test_deferring_changes_nothing():
    on_ranks(2, _deferred)


def _any_gradient(rank, world):
    half = fp.EmbeddingBag(4, 1, mode="sum", sparse=True, dtype=torch.float16)
    theirs, mixed = nn.Embedding(4, 1, sparse=True).double(), fp.EmbeddingBag(4, 1, sparse=rank > 0)
    half(T([[1]] if rank else [[]], dtype=torch.long)).sum().backward()
    (theirs(T([3, rank, 3])).sum() + mixed(T([[rank]])).sum()).backward()
    parameters = [half.weight, theirs.weight, mixed.weight]
    average_gradients(parameters)
    assert [p.grad.is_sparse for p in parameters] == [True, True, False]

    for listed, message in [
        (fp.HashedEmbeddingBag(3, 1).parameters(), "use fused_pool.distributed.shard"),
        (shard(fp.EmbeddingBag(3, 1)).parameters(), "already the mean"),
        (parameters[rank:], "same shapes"),
    ]:
        with pytest.raises(ValueError, match=message):
            average_gradients(listed)
    bad = nn.Parameter(torch.ones(2))
    bad.grad = torch.sparse_coo_tensor([[2 * rank]], [1.0], (2,), check_invariants=False)
    with pytest.raises(IndexError, match="rank 1"):
        average_gradients([*parameters, bad])
    return [p.grad.to_dense().flatten().tolist() for p in parameters]


def test_any_gradient():
    expected = [[0, 0.5, 0, 0], [0.5, 0.5, 0, 2], [0.5, 0.5, 0, 0]]
    assert on_ranks(2, _any_gradient) == [expected] * 2


def _train_example(rank, world, folder):
    example.train(folder, 120)


def torchrun(folder):
    """Runs the example, and kills one of its ranks once."""
    watcher = Path(__file__).with_name("clean_exit.py")
    options = "--nproc-per-node=2", "--max-restarts=1", "--standalone", "--local-addr=127.0.0.1"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        watcher,
        example.__file__,
        folder,
    ]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    lines, kill = [], True
    with subprocess.Popen([*command, "--steps=120"], env=env, cwd=folder.parent, **pipes) as run:
        for line in run.stdout:
            lines.append(line)
            if kill and line.startswith("step 50"):
                workers = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
                os.kill(int(workers[-1]), signal.SIGKILL)
                kill = False
    assert run.returncode == 0, "".join(lines)
    return "".join(lines)


def test_restart_resumes_and_reaches_the_same_weights(tmp_path):
    on_ranks(2, _train_example, tmp_path / "whole")
    output = torchrun(tmp_path / "killed")
    assert re.search(r"Resuming after step [48]0", output)
    assert output.count("Resuming") == 1  # another restart would hide a crash
    losses = [float(x) for x in re.findall(r"step \d+: loss (\S+)", output)]
    assert losses[-1] < losses[0]
    states = []
    for name in ("whole", "killed"):
        dcp_to_torch_save(tmp_path / name / "120", tmp_path / "flat")
        flat = torch.load(tmp_path / "flat", weights_only=False)
        states.append({key: x for key, x in flat.items() if isinstance(x, torch.Tensor)})
    assert any("weight@1of2" in key for key in states[0])
    assert_close(*states, rtol=0, atol=0)


def _on_two_devices(rank, world):
    kinds = [(device, sparse) for device in (DEVICE, "cpu") for sparse in (True, False)]
    tables = [fp.Embedding(2, 1, sparse=sparse, device=device) for device, sparse in kinds]
    for table in tables:
        table(torch.tensor([rank], device=table.weight.device)).sum().backward()
    fp.distributed.average_gradients([table.weight for table in tables])
    return [table.weight.grad.to_dense().flatten().tolist() for table in tables]


@pytest.mark.gpu
def test_tables_on_the_host_and_on_the_device_together():
    assert on_ranks(2, _on_two_devices) == [[[0.5, 0.5]] * 4] * 2
