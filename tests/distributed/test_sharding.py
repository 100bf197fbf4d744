"""Sharded tables against one process that sees every rank's batch."""

import copy
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from helpers import MODES, T, column, own, own_state, powers, random_bags
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._core.bags import Bags
from fused_pool._extension import kernels
from fused_pool.distributed import load, save, shard
from fused_pool.distributed._requests import Asking

RULES = [
    *((getattr(fp.optim, name), {}) for name in ("RowwiseAdagrad", "AdamW", "FTRL")),
    (fp.optim.SGD, {"momentum": 0.9}),
    (torch.optim.SparseAdam, {}),
]


def collection(capacity=160, **options):
    torch.manual_seed(1)
    options = {"sparse": True, "dtype": torch.float64, **options}
    tables = {
        mode: fp.EmbeddingBag(rows, 2 + i, mode=mode, padding_idx=i or None, **options)
        for i, (mode, rows) in enumerate(zip(MODES, (2, 23, 7, 11), strict=True))
    }
    tables["raw"] = fp.HashedEmbeddingBag(capacity, 3, padding_idx=0, **options)
    tables["picky"] = fp.HashedEmbeddingBag(capacity, 2, admit_after=3, **options)
    return fp.EmbeddingBagCollection(tables, {**{x: x for x in tables}, "again": "mean"})


def batch(rank, step):
    torch.manual_seed(100 * step + rank)
    size = (5, 0, 2, 7)[(rank + step) % 4]
    rows = {"sum": 2, "mean": 23, "sqrtn": 7, "max": 11, "raw": 30, "picky": 30, "again": 23}
    inputs = {name: random_bags(torch.randint(5, (size,)), n) for name, n in rows.items()}
    inputs["sqrtn"] += (torch.rand(len(inputs["sqrtn"][0])),)
    inputs["raw"] = inputs["raw"][0] * -(2**40), inputs["raw"][1]
    return inputs


def joined(batches):
    def join(parts):
        ids, offsets, *weights = zip(*parts, strict=True)
        lengths = torch.cat([T([0]), *(x.diff() for x in offsets)])
        return torch.cat(ids), lengths.cumsum(0), *map(torch.cat, weights)

    return {name: join([x[name] for x in batches]) for name in batches[0]}


def train(model, optimizer, batches, world=1):
    outputs = []
    for inputs in batches:
        optimizer.zero_grad()
        outputs.append(model(inputs))
        (outputs[-1].sin().sum() / world).backward()
        outputs.append(fp.optim.clip_grad_norm_(model.parameters(), 2.0))
        optimizer.step()
    return outputs


def every_row(model):
    """Each id's vector, as seen from outside."""
    ids = torch.arange(30)[:, None]
    rows = {"sum": ids % 2, "mean": ids % 23, "sqrtn": ids % 7, "max": ids % 11, "again": ids % 23}
    with torch.no_grad():
        out = model.eval()({**rows, "raw": ids * -(2**40), "picky": ids})
    model.train()
    return out


def _trains_as_one_process(rank, world):
    for kind, options in RULES:
        whole = collection()
        sharded = shard(copy.deepcopy(whole))
        assert sharded.columns == whole.columns
        steps = [[batch(r, step) for r in range(world)] for step in range(4)]
        ours = train(sharded, kind(sharded.parameters(), 0.1, **options), [x[rank] for x in steps])
        theirs = train(whole, kind(whole.parameters(), 0.1, **options), map(joined, steps), world)
        for step, out, expected in zip(steps, ours[::2], theirs[::2], strict=True):
            assert_close(out, expected.split([len(x["sum"][1]) - 1 for x in step])[rank])
        assert_close(ours[1::2], theirs[1::2])
        assert_close(every_row(sharded), every_row(whole))
    assert_close(every_row(shard(copy.deepcopy(whole))), every_row(whole))


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_trains_as_one_process(world):
    on_ranks(world, _trains_as_one_process)


def _single_bags(rank, world):
    bag = shard(fp.EmbeddingBag.from_pretrained(powers().detach()))
    assert column(bag(T([[0, 1, 2]]))) == [37]
    assert bag(T([[[0], [3]]])).tolist() == [[[1], [1000]]]
    assert column(bag(T([0, 1, 3]), T([0, 2]))) == [5.5, 1000]
    assert column(bag(input=T([[3, -7]]), lengths=T([1]))) == [1000]

    whole = fp.EmbeddingBag(9, 3, max_norm=0.5)
    bag, ids = shard(copy.deepcopy(whole)), torch.randint(9, (world, 4, 3))
    weights = [torch.ones(4, 3).cumsum(1).requires_grad_() for _ in range(2)]
    bag(ids[rank], None, weights[0]).sin().sum().backward()
    for r in range(world):
        whole(ids[r], None, weights[1] if r == rank else weights[1].detach()).sin().sum().backward()
    (weight,) = bag.parameters()
    assert_close(own(weight.grad), whole.weight.grad[rank::world] / world, atol=1e-4, rtol=1e-4)
    assert_close(weights[0].grad, weights[1].grad)

    bag = shard(fp.EmbeddingBag(4, 1, mode="sum", sparse=True, dtype=torch.bfloat16))
    for _ in range(2):
        (bag(torch.full((3001, 1), rank)) + bag(torch.full((3001, 1), 3))).sum().backward()
    return column(next(bag.parameters()).grad)


def test_single_bags():
    assert on_ranks(2, _single_bags) == [[3001, 0], [3001, 6002]]


def _create_graph(rank, world):
    bag = shard(fp.EmbeddingBag.from_pretrained(powers().detach(), freeze=False, mode="sum"))
    loss = bag(T([[0, 3]])).square().sum()
    (grad,) = torch.autograd.grad(loss, list(bag.parameters()), create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        grad.to_local().sum().backward()
    return column(grad.detach())


def test_create_graph():
    assert on_ranks(2, _create_graph) == [[2002, 0], [0, 2002]]


def _autocast(rank, world):
    table = fp.EmbeddingBag.from_pretrained(powers().detach().half(), freeze=False, mode="sum")
    tables = shard(fp.EmbeddingBagCollection({"a": table}))
    with torch.autocast("cpu", torch.bfloat16):
        out = tables({"a": (T([1, 2]), T([0, 2]), torch.ones(2, requires_grad=True))})
    return out.dtype, column(out)


def test_learned_weights_of_a_half_table_under_autocast():
    assert on_ranks(2, _autocast) == [(torch.float16, [110])] * 2


def _on_meta(rank, world):
    bag = shard(fp.EmbeddingBag(1001, 64, padding_idx=4, device="meta"))
    assert len(next(bag.parameters())) in (1001 // world, -(-1001 // world))
    raw = shard(fp.HashedEmbeddingBag(1001, 4, device="meta"))
    return bag(torch.arange(1001)[:, None]).detach(), raw(T([[5]])).detach()


def test_meta_tables_start_the_same_on_any_number_of_ranks():
    (one,), three = on_ranks(1, _on_meta), on_ranks(3, _on_meta)
    assert_close(three, [one] * 3, rtol=0, atol=0)
    assert len(one[0].unique(dim=0)) == 1001 and abs(one[0].std() - 1) < 0.02


@pytest.mark.parametrize(("spread", "rows"), [(1, 4000), (1, -1), (2**32, -1)])
def test_low_ids_spread_evenly(spread, rows):
    ids = torch.arange(4000)[:, None] * spread
    asking = Asking([Bags(ids, None, None, False, -1)], rows, 4, None, False, False)
    sizes = kernels.request([asking], 4)[1]
    assert sizes[:, 0, 0].sum() == 4000 and sizes.max() < 1100


def _collectives(rank, world):
    counts = []
    for tables in (2, 20):
        kinds = [fp.EmbeddingBag, fp.HashedEmbeddingBag] * tables
        model = shard(fp.EmbeddingBagCollection({f"t{i}": x(9, 2) for i, x in enumerate(kinds)}))
        before = dist.group.WORLD._get_sequence_number_for_group()
        model({name: T([[rank, 5]]) for name in model.columns}).sum().backward()
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return counts


def test_fixed_number_of_collectives():
    assert on_ranks(2, _collectives) == [[6, 6]] * 2


def _bad_input(rank, world):
    model = shard(collection())
    good = batch(0, 0)
    before = own_state(model)
    for change, error, message in [
        ({"max": torch.full((5, 1), 11)}, IndexError, "rank 1: feature 'max'.* 11 rows"),
        ({"sum": torch.ones(5, 1)}, TypeError, "rank 1: feature 'sum'"),
        ({"raw": None}, ValueError, "rank 1: .*missing"),
        ({"picky": torch.arange(500).view(5, -1)}, ValueError, "rank 0: .*capacity of 54"),
    ]:
        with pytest.raises(error, match=message):
            model({**good, **change} if rank == 1 else good)
    with pytest.raises(RuntimeError, match="same mode"), torch.set_grad_enabled(rank == 1):
        model(good)
    assert_close(own_state(model), before, rtol=0, atol=0)
    model(good).sum().backward()

    torch.manual_seed(0)
    for module, error, message in [
        (nn.Linear(3, 3) if rank else fp.EmbeddingBag(3, 3), TypeError, "rank 1: .*shard_tables"),
        (fp.EmbeddingBag.from_pretrained(torch.ones(3, 3) * rank), ValueError, "same seed"),
        (fp.EmbeddingBag(3 + rank, 3), ValueError, "modules differ"),
        (fp.EmbeddingBag(3, 3, scale_grad_by_freq=True), ValueError, "scale_grad_by_freq"),
    ]:
        with pytest.raises(error, match=message):
            shard(module)


def test_bad_input_raises_on_every_rank():
    on_ranks(3, _bad_input)


def _out_of_step(rank, world, folder):
    bags = [shard(fp.EmbeddingBag.from_pretrained(torch.ones(4, 1), freeze=False)) for _ in "ab"]
    ids = T([[0, 1]])
    with pytest.raises(RuntimeError, match="same module"):
        bags[rank](ids)
    outs = [bag(ids) for bag in bags]
    with pytest.raises(RuntimeError, match="one order"):
        outs[rank].sum().backward()
    with pytest.raises(ValueError, match="mix the rows"):
        nn.parallel.DistributedDataParallel(fp.HashedEmbeddingBag(4, 1, sparse=False))(ids)
    for call in (save, load):
        with pytest.raises(ValueError, match="one folder"):
            call(folder / str(rank), bags[1])
    with pytest.raises(ValueError, match="shard it"):
        save(folder, fp.HashedEmbeddingBag(4, 1))
    with pytest.raises(ValueError, match="is on 2 ranks"):
        save(folder, bags[1], group=dist.new_subgroups(1)[0])


def test_ranks_that_do_different_things(tmp_path):
    on_ranks(2, _out_of_step, tmp_path)


def _survive(rank, world, how):
    bag = shard(fp.EmbeddingBag(9, 2))
    dist.barrier()
    if rank == 1:
        time.sleep(8) if how == "stalls" else os.kill(os.getpid(), signal.SIGKILL)
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        bag(T([[1]]))
    return time.monotonic() - start


@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_lost_rank_fails_the_others(how):
    assert on_ranks(2, _survive, how, timeout=4, dying=[1])[0] < 7


def _checkpointed(rank, world, source, target, capacity=160):
    """Load, take the same step on any number of ranks, and save."""
    tables = collection(capacity) if world is None else shard(collection(capacity))
    dense = nn.Linear(2, 2)
    dense = nn.parallel.DistributedDataParallel(dense) if world == 2 else dense
    model = nn.ModuleDict({"tables": tables, "dense": dense})
    optimizers = [fp.optim.Adam(tables.parameters(), 0.1), torch.optim.SGD(dense.parameters())]
    step = 0 if source is None else load(source, model, optimizers)["step"]
    train(tables, optimizers[0], [batch(rank, 0), batch(rank, 2)] if source is None else [])
    loaded = every_row(tables)
    if target is not None:
        save(target, model, optimizers, extra={"step": step + 1})
        with pytest.raises(FileExistsError):
            save(target, model)
    inputs = batch(3, 4)
    del inputs["picky"]  # its counts would depend on the number of ranks
    train(tables, optimizers[0], [{**inputs, "picky": torch.zeros(7, 0, dtype=torch.long)}])
    return loaded, every_row(tables), step


def _refused(rank, world, path):
    for options, error, message in [
        ({"capacity": 6}, ValueError, "there is room for 2"),
        ({"dtype": torch.float32, "wrong": True}, ValueError, "RowwiseAdagrad keeps"),
    ]:
        kind = fp.optim.RowwiseAdagrad if options.pop("wrong", False) else fp.optim.Adam
        model = nn.ModuleDict({"tables": shard(collection(**options)), "dense": nn.Linear(2, 2)})
        optimizer, before = kind(model.tables.parameters()), own_state(model)
        with pytest.raises(error, match=message):
            load(path, model, optimizer)
        assert_close(own_state(model), before, rtol=0, atol=0)
        assert not optimizer.state
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        load(path / "other", model)


def test_checkpoints_load_on_other_numbers_of_ranks(tmp_path):
    a, b, c = (tmp_path / name for name in "abc")
    first = on_ranks(2, _checkpointed, None, a)[0]
    assert_close(on_ranks(2, _checkpointed, a, None)[0][:2], first[:2], rtol=0, atol=0)
    later = [
        on_ranks(3, _checkpointed, a, b)[2],
        _checkpointed(0, None, b, c),
        on_ranks(4, _checkpointed, c, None)[1],
    ]
    for step, (loaded, trained, extra) in enumerate(later, 1):
        assert torch.equal(loaded, first[0])
        assert_close(trained, first[1])
        assert extra == step
    on_ranks(3, _refused, a)
