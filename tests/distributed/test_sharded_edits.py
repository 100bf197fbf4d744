"""A sharded hashed table's ids are edited as those of one table would be."""

import copy

import pytest
import torch
from helpers import T, own_state
from ranks import on_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fused_pool as fp

ALL = torch.arange(40)[:, None]


def build(capacity=120, **options):
    return fp.HashedEmbeddingBag(capacity, 2, mode="sum", seed=0, **options)


def _beside_one_table(rank, world, defer):
    whole, sharded = build(), fp.distributed.shard(build())
    optimizers = [fp.optim.Adagrad(x.parameters(), 0.5, defer=defer) for x in (whole, sharded)]

    def backward(first):
        ids = torch.arange(first, first + 6 * world).view(world, 2, 3)
        (whole(ids).square().sum() / world).backward()
        sharded(ids[rank]).square().sum().backward()

    def step():
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_close(sharded.eval()(ALL), whole.eval()(ALL))
        sharded.train(), whole.train()

    backward(0), step(), backward(4)
    assert sharded.remove([5, 6, 99] if rank == 0 else [6]) == whole.remove([5, 6]) == 2
    vectors = torch.arange(8.0).view(4, 2)
    sharded.assign([7, 30, 31, 32][: 4 * rank or 2], vectors[: 4 * rank or 2])
    whole.assign([7, 30, 31, 32], vectors)
    step(), backward(5), step()
    assert sharded.expire(2) == whole.expire(2) == 4
    sharded.freeze(), whole.freeze()
    before = sharded.misses()
    backward(20)
    missed = sharded.misses() - before
    step()
    return missed


@pytest.mark.parametrize(("world", "defer"), [(2, False), (3, True)])
def test_beside_one_table(world, defer):
    assert sum(on_ranks(world, _beside_one_table, defer)) == {2: 10, 3: 12}[world]


def _errors(rank, world):
    tables = {"raw": build(8), "more": build(8), "plain": fp.EmbeddingBag(4, 2)}
    sharded = fp.distributed.shard(fp.EmbeddingBagCollection(tables))
    sharded.assign([1, 2], torch.ones(2, 2), table="raw")
    before = own_state(sharded)
    for name in (None, "plain"):
        with pytest.raises(ValueError, match=r"which has \['raw', 'more'\]"):
            sharded.remove([1], table=name if rank else "raw")
    with pytest.raises(RuntimeError, match="same table"):
        sharded.assign([3], torch.ones(1, 2), table=["raw", "more"][rank])
    with pytest.raises(RuntimeError, match="same change"):
        sharded.expire(rank, table="raw")
    with pytest.raises(TypeError, match=r"rank 1: .*integer"):
        sharded.remove([1.5 if rank else 1], table="raw")
    with pytest.raises(ValueError, match="two different vectors"):
        sharded.assign([3], torch.full((1, 2), float(rank)), table="raw")
    with pytest.raises(ValueError, match="capacity of 4"):
        sharded.assign(range(9), torch.ones(9, 2), table="raw")
    sharded.freeze(rank == 0, table="raw")
    with pytest.raises(RuntimeError, match="same mode"):
        sharded({"raw": T([[9]]), "more": T([[9]]), "plain": T([[1]])})
    assert_close(own_state(sharded), before)
    shard, _ = (x for x in sharded.modules() if isinstance(x, fp.HashedEmbeddingBag))
    assert shard.remove([1, 2][: 2 * rank]) == 2


def test_errors_are_raised_on_all_ranks():
    on_ranks(2, _errors)


def _in_a_group(rank, world):
    group = torch.distributed.new_group([1, 2])
    if rank:
        sharded = fp.distributed.shard(build(), group)
        sharded.load_state_dict(own_state(sharded), assign=True)
        sharded.assign([rank], torch.ones(1, 2))
        copy.deepcopy(next(sharded.children()))
        return sharded.remove([1, 2])


def test_a_group_of_some_ranks():
    assert on_ranks(3, _in_a_group) == [None, 2, 2]


def _save(rank, world, folder):
    sharded = fp.distributed.shard(build())
    optimizer = fp.optim.RowwiseAdagrad(sharded.parameters())
    for first in (0, 10, 20):
        (sharded(ALL[first : first + 10]) * ALL[first : first + 10]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    sharded.remove([0, 11, 22])
    fp.distributed.save(folder, sharded, optimizer)
    return sharded.eval()(ALL).detach()


def _load(rank, world, folder):
    fp.distributed.load(folder, sharded := fp.distributed.shard(build()))
    return [sharded.expire(batches) for batches in (3, 2, 1)]


def test_ages_move_to_other_ranks_and_into_a_smaller_table(tmp_path):
    rows = on_ranks(2, _save, tmp_path)[0]
    assert on_ranks(3, _load, tmp_path) == [[0, 9, 9]] * 3
    with pytest.raises(ValueError, match="room for 18"):
        fp.distributed.load(tmp_path, build(18))
    small = build(18, shrink_on_load=True)
    fp.distributed.load(tmp_path, small, optimizer := fp.optim.RowwiseAdagrad(small.parameters()))
    ids, vectors = small.resident()
    assert sorted(ids.tolist()) == [x for x in range(10, 30) if x not in (11, 22)]
    assert torch.equal(vectors, rows[ids])
    assert_close(optimizer.state[small.weight]["sum"], ids.float().square())


def _frozen_in_ddp(rank, world):
    table = build(4, sparse=False)
    table.assign([8, 9], torch.zeros(2, 2))
    model = DistributedDataParallel(table.freeze())
    model(T([[8 + rank, 77]])).sum().backward()
    with pytest.raises(ValueError, match="mix the rows"):
        table.remove([8 + rank])
    return table.weight.grad[:, 0].tolist()


def test_a_frozen_table_trains_in_ddp():
    assert on_ranks(2, _frozen_in_ddp) == [[0.5, 0.5, 0, 0]] * 2
