"""Tables under DDP and FSDP are right or refused, and shards keep their hooks."""

import copy

import pytest
import torch
from helpers import T, column, powers
from ranks import scenario
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fused_pool as fp
from fused_pool.distributed import shard

EVERY_ROW = torch.arange(4)[:, None]


def bag(**options):
    return fp.EmbeddingBag.from_pretrained(powers().detach(), False, mode="sum", **options)


def hashed(*ids):
    table = fp.HashedEmbeddingBag(4, 1, sparse=False, seed=0)
    table(T([ids], dtype=torch.long))
    return table


def with_head(table):
    return nn.Sequential(table, nn.Linear(1, 1))


def under_fsdp(model, **options):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)), **options)


@scenario()
def test_hashed_under_fsdp(rank):
    with pytest.raises(ValueError, match="ignored_params"):
        under_fsdp(nn.Sequential(hashed()))(T([[111 * (rank + 1)]]))
    with pytest.raises(ValueError, match="Load the table again"):
        under_fsdp(nn.Sequential(hashed(111 * (rank + 1)))).eval()(T([[111]]))

    with pytest.raises(ValueError, match="Load the table again"):
        under_fsdp(nn.Sequential(hashed(111 * (rank + 1)))).state_dict()

    model, twin = under_fsdp(nn.Sequential(hashed(7, 8, 9))), hashed(7, 8, 9)
    optimizer = fp.optim.SGD([*model.parameters(), twin.weight], 1)
    (model(T([[7 + 2 * rank]])).sum() + twin(T([[7], [9]])).mean()).backward()
    optimizer.step()
    assert_close(model(EVERY_ROW[1:] + 6), twin(EVERY_ROW[1:] + 6))

    with torch.device("meta"):
        blank = under_fsdp(nn.Sequential(fp.HashedEmbeddingBag(4, 1, sparse=False)))
    model.reshard()
    blank.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_close(blank.eval()(T([[7, 9]])), twin(T([[7, 9]])))
    blank.reshard()
    others = nn.Sequential(hashed(7, 8, 9 + rank)).state_dict()
    blank.load_state_dict(others | {"0.weight": model.state_dict()["0.weight"]})
    with pytest.raises(ValueError, match="Load the table again"):
        blank(T([[7]]))


@scenario()
def test_shards_under_wrappers(rank):
    model = with_head(shard(bag()))
    with pytest.raises(ValueError, match="ignored_params"):
        under_fsdp(model)
    assert column(model[0](EVERY_ROW)) == [1, 10, 100, 1000]
    model = with_head(shard(bag()))
    under_fsdp(model, ignored_params=set(model[0].parameters()))(EVERY_ROW).sum().backward()
    assert column(model[0](EVERY_ROW)) == [1, 10, 100, 1000]

    for wrap in (DistributedDataParallel, lambda x: replicate(x)(torch.ones(1))):
        (model := nn.Linear(1, 1)).table = shard(bag().float())
        with pytest.raises(ValueError, match="shard_tables last"):
            wrap(model)
        assert column(model.table(EVERY_ROW)) == [1, 10, 100, 1000]

    table = shard(bag())
    prune.identity(next(table.children()), "weight")
    DistributedDataParallel(table)(EVERY_ROW).sum().backward()
    assert column(next(table.parameters()).grad) == [1, 1]
    with pytest.raises(ValueError, match="ignored_params"):
        under_fsdp(shard(bag()))


@scenario()
def test_fsdp_on_one_table_of_a_collection(rank):
    both = fp.EmbeddingBagCollection({"a": bag(), "b": bag()})
    under_fsdp(both.embedding_bags["a"])
    with pytest.raises(ValueError, match=r"'a' by itself.*the whole collection"):
        both({"a": EVERY_ROW, "b": EVERY_ROW})


@scenario()
def test_hashed_under_ddp(rank):
    ids, expected = T([[5]]), hashed(5)(T([[5]]))
    assert torch.equal(DistributedDataParallel(hashed(5).eval())(ids), expected)
    own = DistributedDataParallel(hashed(*[6] * rank, 5).eval(), init_sync=False)
    if rank:  # its call gives it the first rank's ids, without their rows
        with pytest.raises(RuntimeError, match="its rows were not"):
            own(ids)
    else:
        assert torch.equal(own(ids), expected)

    wrapped = DistributedDataParallel(hashed(*[5] * (rank == 0)).eval())  # one rank has loaded it
    assert torch.equal(wrapped(ids), expected)
    assert torch.equal(wrapped.module.train()(ids), expected)  # which DDP takes no part in
    with pytest.raises(ValueError, match="mix the rows"):
        wrapped(ids)

    wrapped = DistributedDataParallel(hashed(5 + rank).eval(), broadcast_buffers=False)
    with pytest.raises(ValueError, match="Load the table again"):
        wrapped(ids)
    wrapped.module.load_state_dict(hashed(5).state_dict())
    assert torch.equal(wrapped(ids), expected)

    (model := nn.Linear(1, 1)).table = hashed()
    wrapped = DistributedDataParallel(model)
    with pytest.raises(ValueError, match="mix the rows"):
        model.table(ids)  # beside DDP's call, whose backward pass would average it


@scenario()
def test_optimizers_on_fsdp(rank):
    for name, dtype in ("Adam", torch.bfloat16), ("RowwiseAdagrad", None), ("FTRL", None):
        twin = nn.Sequential(fp.EmbeddingBag(5, 3), nn.Linear(3, 1)).to(dtype)
        model, results = under_fsdp(copy.deepcopy(twin)), []
        for module in (model, twin):
            optimizer = getattr(fp.optim, name)(module.parameters(), 0.1)
            for _ in range(2):
                state = copy.deepcopy(get_state_dict(module, optimizer))
                optimizer = getattr(fp.optim, name)(module.parameters())
                set_state_dict(
                    module, optimizer, model_state_dict=state[0], optim_state_dict=state[1]
                )
                module(T([[0, 4], [3, 3]])).sum().backward()
                fp.optim.clip_grad_value_(module.parameters(), 1.5)
                results.append(fp.optim.clip_grad_norm_(module.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
        assert_close(results[0].full_tensor(), results[2])
        for ours, whole in zip(model.parameters(), twin.parameters(), strict=True):
            # Each step rounds bfloat16 up or down at random, by an element's place in its piece.
            assert_close(
                ours.full_tensor(), whole, **{"rtol": 2**-6, "atol": 2**-7} if dtype else {}
            )

    for size in (0, 1e31):  # the second rank's pieces are empty
        (head := under_fsdp(nn.Linear(1, 1)))(torch.ones(1)).mul(size).backward()
        norm = fp.optim.clip_grad_norm_(head.parameters(), 1).full_tensor()
        assert float(norm) == pytest.approx(size * 2**0.5)

    pieces, table = under_fsdp(nn.Linear(1, 2, bias=False)), shard(bag(sparse=True))
    (3e30 * pieces(torch.ones(1)).sum() + 4e30 * table(T([[0], [1]])).sum()).backward()
    norm = fp.optim.clip_grad_norm_([pieces.weight, *table.parameters()], 2**0.5)
    assert float(norm) == pytest.approx(5e30 * 2**0.5)
    assert column(pieces.weight.grad.full_tensor()) == pytest.approx([0.6, 0.6])


@scenario()
def test_hooks_and_resets(rank):
    table, seen = bag(), []
    table.register_forward_pre_hook(lambda _, call: call[0] + 1)
    table.register_full_backward_pre_hook(lambda _, grads: (3 * grads[0],))
    table.weight.register_hook(seen.append)
    sharded = shard(table)
    (out := sharded(T([[0, 1]]))).sum().backward()
    assert column(out) == [110]
    assert column(next(sharded.parameters()).grad) == [[0, 3], [3, 0]][rank]
    sharded.mode = "mean"
    assert column(sharded(T([[0, 1]]))) == [55]
    assert list(map(column, seen)) == [[[0, 3], [3, 0]][rank]]

    class Doubled(fp.EmbeddingBagCollection):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    with pytest.raises(ValueError, match=r"cannot be sharded.*Doubled"):
        shard(Doubled({"a": bag()}))

    for padding in (0, 9):
        (table := shard(fp.EmbeddingBag(10, 2, padding_idx=padding))).reset_parameters()
        zeros = (next(table.parameters()).to_local() == 0).all(1).nonzero()[:, 0] * 2 + rank
        assert zeros.tolist() == [padding] * (padding % 2 == rank)


@scenario()
def test_errors_and_modes(rank):
    with pytest.raises(RuntimeError, match="rank 1: ids") as caught:
        shard(bag())(T([[4 * rank]]))
    assert isinstance(caught.value, IndexError)
    table = shard(hashed())
    with FlopCounterMode(display=False):
        (out := table(T([[5]]))).sum().backward()
    assert torch.equal(out, hashed(5)(T([[5]])))
