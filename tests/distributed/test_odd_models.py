"""What `shard_tables` refuses, leaves whole, or must not disturb."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from helpers import T, column, powers
from ranks import scenario
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.testing import assert_close

import fused_pool as fp
from fused_pool.distributed import shard, shard_tables


def bag(**options):
    return fp.EmbeddingBag.from_pretrained(powers().detach(), False, mode="sum", **options)


@scenario()
def test_one_share_is_no_checkpoint(rank):
    model = shard_tables(nn.Sequential(bag(), nn.Linear(1, 1)))
    for write in model.state_dict, lambda: torch.save(model, io.BytesIO()):
        with pytest.raises(RuntimeError, match=r"only this rank's rows.*distributed\.save"):
            write()
    assert column(copy.deepcopy(model)[0](T([[0, 1]]))) == [11]

    with pytest.raises(RuntimeError, match="only this rank's rows"):
        shard(bag()).state_dict()


@scenario()
def test_tables_that_shard_made(rank):
    model = nn.Sequential(shard(bag()), nn.Linear(1, 1))
    for options in {}, {"init_sync": False}:
        with pytest.raises(ValueError, match="shard_tables last"):
            DistributedDataParallel(model, **options)(T([[0]]))
    gc.collect()
    for _ in range(2):
        assert shard_tables(model) is model
    DistributedDataParallel(model)(T([[0]])).sum().backward()
    assert column(model[0](torch.arange(4)[:, None])) == [1, 10, 100, 1000]


@scenario()
def test_a_model_that_is_a_table(rank):
    calls, table = [], bag(sparse=True)
    table.register_forward_hook(lambda *_: calls.append(1))
    wrapped = DistributedDataParallel(shard_tables(table.eval()))
    assert not table.training
    for _ in range(2):
        (out := wrapped(T([[rank, 3]]))).sum().backward()
    assert column(out) == [1000 + 10**rank] and calls == [1, 1]
    assert column(next(table.parameters()).grad) == [[1, 0], [1, 2]][rank]
    with pytest.raises(AttributeError, match="no whole weight"):
        _ = table.weight


@scenario()
def test_a_half_collection_with_whole_tables(rank):
    tables = {"a": bag().half(), "b": fp.EmbeddingBag(2, 1, dtype=torch.half)}
    nn.init.constant_(tables["b"].weight, 4)
    both = shard_tables(fp.EmbeddingBagCollection(tables), min_rows=3)
    with pytest.raises(IndexError, match="rank 1: feature 'b'"):
        both({"a": T([0]), "b": T([2 * rank])})
    out = both({"a": T([[1, 2]]), "b": T([0])})
    assert out.dtype is torch.half and column(out) == [110, 4]

    both = fp.EmbeddingBagCollection({"a": bag(), "b": fp.quantize(bag())})
    assert column(shard_tables(both)({"a": T([1]), "b": T([2])})) == [10, 100]


@scenario()
def test_tables_that_stay_whole(rank):
    class Doubled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    class Own(fp.EmbeddingBagCollection):
        pass

    torch.manual_seed(0)
    tied = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    tied[1].weight = tied[0].weight
    for model, why, ids in [
        (tied, "is tied", T([rank])),
        (Doubled(4, 2, sparse=True), "subclass", T([rank])),
        (prune.identity(bag(), "weight"), "parametrized", T([[rank]])),
        (nn.Embedding(4, 2, scale_grad_by_freq=True), "scale_grad_by_freq", T([rank])),
        (Own({"a": bag()}), "Own", {"a": T([rank])}),
    ]:
        model(ids).sum().backward()
        expected = (weight := next(model.parameters())).grad.to_dense() / 2
        dist.all_reduce(expected)
        weight.grad = None
        with pytest.warns(UserWarning, match=f"{why}.* stays whole"):
            wrapped = DistributedDataParallel(shard_tables(model))
        wrapped(ids).sum().backward()
        assert_close(weight.grad.to_dense(), expected)
    with pytest.warns(UserWarning, match="changed nothing"):
        shard_tables(nn.Linear(1, 1))


@scenario()
def test_bad_models_stay_as_they_are(rank):
    class Own(fp.HashedEmbedding):
        def forward(self, ids):
            return super().forward(ids)

    for extra, options, error, message in [
        (nn.Embedding(3 + rank, 1), {}, ValueError, "modules differ"),
        (
            nn.Embedding.from_pretrained(torch.ones(2, 1) * rank),
            {"min_rows": 3},
            ValueError,
            "seed",
        ),
        (nn.Identity(), {"min_rows": 9 * rank}, ValueError, "modules differ"),
        (nn.Identity(), {"min_rows": -rank}, ValueError, "rank 1: min_rows"),
        (nn.Identity(), {"min_rows": 1.5}, TypeError, "min_rows"),
        (Own(3, 1) if rank else nn.Identity(), {}, ValueError, "rank 1: 1 has raw ids"),
        (DistributedDataParallel(bag()), {}, ValueError, "before"),
    ]:
        model = nn.Sequential(bag(), extra)
        with pytest.raises(error, match=message):
            shard_tables(model, **options)
        assert column(model[0].weight) == [1, 10, 100, 1000]
    with pytest.raises(TypeError, match="Module"):
        shard_tables([bag()])
    alone = shard_tables(nn.Sequential(bag(), nn.Linear(1, 1)), dist.new_subgroups(1)[0])
    with pytest.raises(ValueError, match="same group"):
        DistributedDataParallel(alone)(T([[0]]))


@scenario()
def test_what_else_holds_a_table(rank):
    for spread in shard, shard_tables:
        others = bag(), nn.EmbeddingBag(4, 1), nn.Embedding(4, 1), nn.Linear(1, 4)
        inside = bag()
        for outside in others:
            outside.weight = inside.weight
        spread(inside)
        for outside, given in zip(others, [T([[0]])] * 3 + [T([[1.0]]).double()], strict=True):
            with pytest.raises(ValueError, match="tied to another layer"):
                outside(given)
    wrapped = DistributedDataParallel(nn.Sequential(bag()))
    with pytest.raises(ValueError, match="before"):
        shard_tables(wrapped.module)
    model = nn.Sequential(bag(), nn.Embedding(4, 1, device="meta"))
    held = weakref.ref(model[1].weight)
    with pytest.raises(ValueError, match="weak reference"):
        shard_tables(model)
    assert len(model[0].weight) == 4 and held().is_meta

    table = bag()
    table.purpose, graph = "items", table(T([[0]]))
    shard_tables(table)(T([[0, 1]])).sum().backward()
    assert column(next(table.parameters()).grad) == [1, 0]
    assert table.purpose == "items" and graph.grad_fn

    (both := fp.EmbeddingBagCollection({"a": bag()})).scale = nn.Parameter(T(2.0))
    with pytest.warns(UserWarning, match="more than a plain collection"):
        assert shard_tables(both).scale == 2
    tied = nn.ModuleList([bag(), bag(max_norm=5000)])
    tied[1].weight = tied[0].weight
    assert len(next(shard_tables(tied, min_rows=9).parameters())) == 2
    assert column(tied[0](T([[1], [2]]))) == [10, 100]


@scenario()
def test_other_code_is_left_alone(rank):
    model = shard_tables(nn.Sequential(bag(), nn.Linear(1, 1)))
    compiled = torch.compile(DistributedDataParallel(model), backend="eager")
    assert torch.equal(compiled(T([[rank]])), model(T([[rank]])))
    (layer := nn.Linear(1, 1))._ddp_params_and_buffers_to_ignore = ["bias"]
    nn.init.constant_(layer.bias, rank)
    assert "bias" in DistributedDataParallel(checkpoint_wrapper(layer)).parameters_to_ignore
    assert layer.bias == rank and not hasattr(nn.Linear(1, 1), "_ddp_params_and_buffers_to_ignore")

    layer(torch.ones(1)).backward()
    clip = torch.compile(nn.utils.clip_grad_norm_, backend="eager", fullgraph=True)
    assert float(clip(list(layer.parameters()), 1.0)) == pytest.approx(2**0.5)


def _torch_now():
    owners = (
        torch,
        torch.Tensor,
        nn.Parameter,
        nn.Module,
        nn.modules.module,
        DistributedDataParallel,
    )
    owners += torch.optim.Optimizer, nn.init, nn.utils, nn.utils.clip_grad, dist
    kernels = "linalg_vector_norm", "_amp_foreach_non_finite_check_and_unscale_"
    return {x: torch._C._dispatch_dump(f"aten::{x}") for x in kernels} | {
        (owner, name): len(x) if "hook" in name and isinstance(x, dict) else id(x)
        for owner in owners
        for name, x in vars(owner).items()
        if name != "__slotnames__"  # Python's own cache
    }


@scenario(alone=True)
def test_torch_is_left_as_it_was(rank):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)
        wrapped(T([[0]])).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    train(nn.EmbeddingBag(4, 1))  # which imports more of torch
    before = _torch_now()
    for table in bag(), bag(sparse=True), fp.HashedEmbeddingBag(4, 1):
        train(shard(table))
    train(shard_tables(bag(), min_rows=9))
    assert not (changed := _torch_now().items() ^ before.items()), changed


@scenario()
def test_tables_that_differ_in_one_row_are_refused(rank):
    for spread, rows in (shard, 4096), (shard_tables, 100_003):
        table = nn.Embedding.from_pretrained(torch.zeros(rows, 3))
        table.weight[1, 2] = 7 * (rank == 0)
        with pytest.raises(ValueError, match="modules differ"):
            spread(table)


@scenario()
def test_shard_keeps_the_module_and_its_optimizer(rank):
    optimizer = torch.optim.SGD((table := bag()).parameters(), 1)
    assert shard(table) is table and shard(table) is table
    table(T([[0, 1]])).sum().backward()
    optimizer.step()
    assert column(table(T([[0], [1]]))) == [0, 9]


@scenario()
def test_a_hashed_shard_refuses_another_ranks_ids(rank):
    table = shard(fp.HashedEmbeddingBag(20, 1))
    table(torch.arange(8)[None])
    for buffer in table.buffers():
        dist.broadcast(buffer, 0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"rank 1: .*another rank"):
            table(torch.arange(8)[None])
