"""Sharded tables that do not pool, against one process that sees every rank's batch."""

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool.distributed import load, save, shard


def build(kind):
    torch.manual_seed(1)
    if kind == "hashed":
        return fp.HashedEmbedding(60, 3, padding_idx=4, dtype=torch.float64)
    table = (nn if kind == "torch" else fp).Embedding(11, 3, 4, sparse=kind == "sparse").double()
    nn.init.normal_(table.weight)  # the padding row too
    return table


def batch(rank, step):
    torch.manual_seed(10 * step + rank)
    return torch.randint(11, ((3, 0, 5)[(rank + step) % 3], 4))


def train(table, batches, world=1):
    optimizer, outputs = fp.optim.SGD(table.parameters(), 0.5), []
    for ids in batches:
        optimizer.zero_grad()
        ((out := table(ids)).sin().sum() / world).backward()
        optimizer.step()
        outputs.append(out.detach())
    return outputs, table.eval()(torch.arange(11)).detach()


def _train_shards(rank, world, folder):
    results = {}
    for kind in "dense", "sparse", "hashed":
        results[kind] = train(table := shard(build(kind)), [batch(rank, i) for i in range(3)])
        save(folder / kind, table)
        load(folder / kind, whole := build(kind))
        assert torch.equal(whole.eval()(torch.arange(11)), results[kind][1])
        assert table(input=torch.tensor(2)).shape == (3,)
    zeros = shard(fp.Embedding.from_pretrained(-torch.zeros(4, 3)))
    assert zeros(torch.arange(4)).signbit().all()
    with pytest.raises(IndexError, match="rank 1"):
        shard(build("sparse"))(torch.tensor([11 * rank]))
    return results


def test_shards_train_as_the_whole_table_does(tmp_path):
    ranks = on_ranks(2, _train_shards, tmp_path)
    for kind in ranks[0]:
        batches = [torch.cat([batch(0, i), batch(1, i)]) for i in range(3)]
        outputs, rows = train(build(kind if kind == "hashed" else "torch"), batches, 2)
        assert_close(list(map(torch.cat, zip(*(x[kind][0] for x in ranks), strict=True))), outputs)
        assert_close([x[kind][1] for x in ranks], [rows, rows])
