"""Each rank of a sharded model publishes its rows, and one process serves them all."""

import pytest
import torch
from helpers import T
from mirrors import assert_same, fresh_copy, shipped
from ranks import on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fused_pool as fp

STEPS = 8


def build():
    tables = {
        "items": fp.EmbeddingBag(101, 3, sparse=True, padding_idx=4),
        "raw": fp.HashedEmbeddingBag(60, 2),
    }
    return nn.Sequential(fp.EmbeddingBagCollection(tables), nn.Linear(5, 1))


def _train(rank, world, folder, bits):
    model = build()
    model = nn.Sequential(fp.distributed.shard(model[0]), DistributedDataParallel(model[1]))
    optimizer, publisher = fp.optim.Adagrad(model.parameters()), fp.sync.Publisher(model, bits=bits)
    torch.manual_seed(rank)
    stream = []
    for step in range(STEPS):
        ids = torch.randint(101, (2, 3))
        optimizer.zero_grad()
        model({"items": ids, "raw": ids << 50}).sum().backward()
        optimizer.step()
        model[0].expire(3, table="raw")
        if step == 4 and rank == 1:  # so that it alone sends whole tables
            for weight in model[0].parameters():
                weight.detach().mul_(2)
        stream.append(shipped(publisher.changes(full=step == 6)))
        fp.distributed.save(folder / str(step), model)
    return stream


@pytest.mark.parametrize(("world", "bits"), [(2, None), (3, 4)])
def test_a_sharded_model(tmp_path, world, bits):
    streams = on_ranks(world, _train, tmp_path, bits)
    assert all(("1.bias" in x[1]) == (rank == 0) for rank, x in enumerate(streams))
    assert sum(len(x[1]["0.embedding_bags.items.weight"]) for x in streams) <= 6 * world
    for own in (bits,) if bits else (None, 8):
        served, whole = fresh_copy(build(), own), build()
        subscriber, expected = fp.sync.Subscriber(served), fresh_copy(served)
        for step in range(STEPS):
            *early, last = (streams[(rank + step) % world][step] for rank in range(world))
            assert not any(map(subscriber.apply, early))
            with pytest.raises(ValueError, match="repeated"):
                subscriber.apply(early[0])
            if step == 2:
                with pytest.raises(ValueError, match="gap"):
                    subscriber.apply(streams[0][3])
            assert_same(served, expected)
            if step != 5:  # which the next, full ones make up for
                assert subscriber.apply(last)
                fp.distributed.load(tmp_path / str(step), whole)
                assert_same(served, expected := fresh_copy(whole, own))


def _fail_on_one_rank(rank, world):
    table = fp.distributed.shard(fp.HashedEmbeddingBag(10, 2))
    publisher = fp.sync.Publisher(table, bits=8)
    table.assign([5], T([[1, torch.inf]]))
    with pytest.raises(ValueError, match="id 5"):
        publisher.changes()
    with pytest.raises(TypeError, match="sharded"):
        fp.sync.Subscriber(table)
    table.assign([5], T([[1.0, 1.0]]))
    return shipped(publisher.changes())


def test_ranks_fail_together():
    served = fp.quantize(fp.HashedEmbeddingBag(10, 2))
    subscriber, both = fp.sync.Subscriber(served), on_ranks(2, _fail_on_one_rank)
    owner, other = sorted(both, key=lambda x: -len(x["weight"]))
    assert not subscriber.apply(owner)
    owner["weight"].zero_()  # as a buffer that is used again
    assert subscriber.apply(other)
    assert served(T([[5]])).tolist() == [[1, 1]]
