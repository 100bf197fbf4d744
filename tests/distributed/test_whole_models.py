"""Models whose tables `shard_tables` has spread, against one process that sees every batch."""

import copy
import cProfile
import itertools
from contextlib import nullcontext

import pytest
import torch
from helpers import T
from ranks import on_ranks
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fused_pool as fp
from fused_pool.distributed import load, save, shard_tables

ROWS, FEW = 41, 5


class Model(nn.Module):
    """Every kind of table, shared in every way. Only some batches use the two small ones."""

    def __init__(self, sparse=True, has_layers=True, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        how = {"dtype": torch.float64, "device": device}
        self.items = nn.Embedding(ROWS, 3, padding_idx=2, sparse=sparse, **how)
        self.history = nn.EmbeddingBag(ROWS, 3, sparse=sparse, **how)
        self.history.weight = self.items.weight
        self.users = fp.HashedEmbedding(4 * ROWS, 3, sparse=sparse, **how)
        self.tags = fp.EmbeddingBag(ROWS, 3, mode="max", sparse=sparse, **how)
        small = fp.EmbeddingBag(FEW, 3, sparse=sparse, **how)
        self.many = fp.EmbeddingBagCollection({"small": small, "tags": self.tags})
        self.again = nn.Sequential(self.items)
        self.unlisted = [self.tags]
        self.rare = nn.ModuleList(nn.Embedding(FEW, 3, sparse=x, **how) for x in (sparse, False))
        self.head = nn.Linear(3, 3, dtype=torch.float64) if has_layers else nn.Identity()

    def forward(self, ids, uses_rare):
        x = self.items(ids[:, 0]) * self.history(ids) + self.users(ids[:, 1] * -(2**40))
        x = x + self.again(ids[:, 2]) * self.unlisted[0](ids)
        x = x + self.many({"small": ids % FEW, "tags": ids[:, 1:]}).view(-1, 2, 3).prod(1)
        for table in self.rare if uses_rare else ():
            x = x * table(ids[:, 0] % FEW)
        return self.head(x).sin().sum()


def batch(rank, step, micro=0):
    """In step 0 only the first rank uses the rare tables, in step 1 the last, and then none."""
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    ids = torch.randint(ROWS, ((4, 0, 7)[(rank + step + micro) % 3], 3), generator=generator)
    return ids, (rank, step, micro) in ((0, 0, 0), (1, 1, 0))


def optimizer_of(model, sparse):
    """Momentum tells a gradient of zeros from none."""
    if sparse:
        return fp.optim.Adam(model.parameters(), 0.1, eps=1e-3)
    return fp.optim.AdamW(model.parameters(), 0.1, eps=1e-3, defer=sparse is None)


def train(model, optimizer, ranks, clip=fp.optim.clip_grad_norm_, steps=range(3)):
    norms = []
    for step in steps:
        optimizer.zero_grad()
        for micro in range(2):
            with getattr(model, "no_sync", nullcontext)() if micro == 0 else nullcontext():
                (sum(model(*batch(rank, step, micro)) for rank in ranks) / len(ranks)).backward()
        norms.append(float(clip(model.parameters(), 0.5)))
        optimizer.step()
    return norms


@torch.no_grad()
def seen(model):
    ids = torch.arange(ROWS)
    rows = [model.items(ids), model.history(ids[:, None]), model.users.eval()(ids * -(2**40))]
    rows += [model.many({"small": ids % FEW, "tags": ids}), *(x(ids % FEW) for x in model.rare)]
    model.train()
    return torch.cat(rows, 1)


def _in_ddp(rank, world, cases):
    for sparse, has_layers, min_rows, options in cases:
        whole, model = (Model(bool(sparse), has_layers) for _ in range(2))
        whole = fp.convert(whole, embeddings=True)
        names, optimizer = len(list(model.parameters())), optimizer_of(model, sparse)
        assert shard_tables(model, min_rows=min_rows) is model
        assert len(list(model.parameters())) == names
        wrapped = DistributedDataParallel(model, **options)
        norms = train(wrapped, optimizer, [rank], nn.utils.clip_grad_norm_)
        assert norms == pytest.approx(train(whole, optimizer_of(whole, sparse), range(world)))
        assert_close(seen(model), seen(whole))
        assert_close(model.head.state_dict(), whole.head.state_dict())
        assert len(list(model.modules())) == len(list(copy.deepcopy(model).modules()))
        assert not [name for name, _ in model.named_modules() if "stand_in" in name]
    return [len(x) for x in model.parameters()]


@pytest.mark.parametrize("world", [1, 2, 3])
def test_it_trains_in_ddp_as_one_process_does(world):
    unused = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    cases = list(itertools.product([True, False, None], [False, True], [FEW + 1], [{}]))
    cases += [(True, False, FEW + 1, unused), (True, True, FEW + 1, unused)]
    cases += [(True, False, ROWS + 1, {}), (True, True, FEW + 1, {})]
    for rank, rows in enumerate(on_ranks(world, _in_ddp, cases)):
        own = len(range(rank, ROWS, world))
        assert rows == [own, -(-4 * ROWS // world), own, FEW, FEW, FEW, 3, 3]


def _other_wrappers(rank, world):
    whole, mesh = Model(sparse=False), init_device_mesh("cpu", (2,))
    expected = train(whole, optimizer_of(whole, False), range(world))
    for wrapper in fully_shard, replicate, None:
        model = shard_tables(Model(sparse=False), min_rows=FEW + 1)
        tables = nn.ModuleList([model.items, model.users, model.many, model.rare])
        if wrapper is fully_shard:
            fully_shard(model, mesh=mesh, ignored_params=set(tables.parameters()))
        elif wrapper is replicate:
            replicate(model, ignored_modules=[*tables, model.history, model.tags])
        else:
            model.head = DistributedDataParallel(model.head)
        assert train(model, optimizer_of(model, False), [rank]) == pytest.approx(expected), wrapper
        assert_close(seen(model), seen(whole))
    with pytest.raises(ValueError, match="ignored_params"):
        fully_shard(shard_tables(Model()), mesh=mesh)


def test_under_fsdp_and_beside_ddp():
    on_ranks(2, _other_wrappers, timeout=20)


def _resumed(rank, world, source, target, device):
    model = shard_tables(Model(device=device), min_rows=FEW + 1 if world < 3 else 0)
    wrapped, optimizer = DistributedDataParallel(model), optimizer_of(model, True)
    if source:
        load(source, wrapped, optimizer)
    else:
        train(wrapped, optimizer, [rank])
        save(target, wrapped, optimizer)
    before = seen(model)
    optimizer.zero_grad()
    wrapped(batch(0, 0)[0], True).backward()
    optimizer.step()
    return before, seen(model)


def test_checkpoints_fit_other_ranks_and_the_unsharded_model(tmp_path):
    first = on_ranks(2, _resumed, None, tmp_path, "cpu")[0]
    for world in 1, 3:
        assert_close(on_ranks(world, _resumed, tmp_path, None, "meta")[-1], first)
    load(tmp_path, whole := Model())
    assert torch.equal(seen(whole), first[0])


def _renamed(rank, world, folder):
    with pytest.raises(ValueError, match="a wrapper has renamed"):
        save(folder, checkpoint_wrapper(shard_tables(Model())))


def test_a_wrapper_that_renames_shards_is_not_saved(tmp_path):
    on_ranks(2, _renamed, tmp_path)
    assert not list(tmp_path.iterdir())


def _from_meta(rank, world):
    return seen(shard_tables(Model(device="meta"), min_rows=FEW + 1))


def test_meta_tables_start_the_same_on_any_number_of_ranks():
    (one,), two = on_ranks(1, _from_meta), on_ranks(2, _from_meta)
    assert_close(two, [one] * 2, rtol=0, atol=0)
    assert not one[2, :3].any() and len(one[:, -3:].unique(dim=0)) == FEW


def _calls_to_load(rank, world, folder):
    counts = []
    for tables in 2, 10, 100:  # the first also imports
        kinds = itertools.islice(itertools.cycle([fp.Embedding, fp.HashedEmbedding]), tables)
        model = shard_tables(nn.ModuleList(kind(4, 2) for kind in kinds))
        optimizer = fp.optim.Adam(model.parameters())
        sum(table(T([rank])).sum() for table in model).backward()
        optimizer.step()
        save(folder / str(tables), model, optimizer)
        with cProfile.Profile(builtins=False) as profile:
            load(folder / str(tables), model, optimizer)
        counts.append(sum(x.callcount for x in profile.getstats()))
    return counts[2] / counts[1]


def test_a_load_makes_as_many_calls_for_each_of_many_tables(tmp_path):
    assert max(on_ranks(2, _calls_to_load, tmp_path)) <= 10
