"""The one line before DDP, against plain DDP."""

import copy
import io
import pickle
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from helpers import T, same_bits
from ranks import on_ranks, scenario
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied
from fused_pool._weight import record

ROWS, WIDTH, STEPS = 1 << 17, 16, 12
OPTIMIZERS = {
    "Adam": partial(torch.optim.Adam, lr=0.05, eps=1e-4),
    "AdamW": partial(torch.optim.AdamW, lr=0.05, eps=1e-4),
    "momentum": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "Adagrad": partial(torch.optim.Adagrad, lr=0.05, eps=1e-4),
    "ours": partial(fp.optim.Adam, lr=0.05, eps=1e-4),
}


class Model(nn.Module):
    """Only the second rank uses ``rare``, and only in every other step."""

    def __init__(self, seed=0, has_layers=True, sparse=False, l2=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.items = nn.Embedding(ROWS, WIDTH, padding_idx=0, sparse=sparse)
        self.rare, self.l2 = nn.EmbeddingBag(ROWS, WIDTH, sparse=sparse), l2
        self.head = nn.Linear(WIDTH, 2) if has_layers else nn.Identity()

    def forward(self, ids, uses_rare=False):
        x = self.items(ids).sum(1) * (self.rare(ids) if uses_rare else 1)
        penalty = self.l2 * self.rare.weight.square().sum() if self.l2 and uses_rare else 0
        return self.head(x).sin().sum() + penalty


def batch(rank, step, micro=0):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    return torch.randint(60, (3 + rank, 2), generator=generator), rank == 1 and step % 2 == 0


def train(wrapped, optimizer, rank, meddle=None, micros=1):
    for step in range(STEPS):
        optimizer.zero_grad()
        for micro in range(micros):
            with wrapped.no_sync() if micro < micros - 1 else nullcontext():
                wrapped(*batch(rank, step, micro)).backward()
        if meddle:
            meddle(wrapped.module, optimizer, step)
        nn.utils.clip_grad_norm_(wrapped.parameters(), 5.0)
        optimizer.step()


def both(rank, make=OPTIMIZERS["Adam"], meddle=None, micros=1, ddp=None, **options):
    """Train with and without the one line. Returns the fusion's report from before any read."""
    plain = Model(rank, **options | {"sparse": False})  # DDP copies the first rank's weights
    wrapped = DistributedDataParallel(plain, find_unused_parameters=True)
    train(wrapped, make(plain.parameters()), rank, None, micros)

    model = Model(rank, **options)
    fusion = fp.fuse(model, optimizer := make(model.parameters()))
    train(DistributedDataParallel(model, **ddp or {}), optimizer, rank, meddle, micros)
    report, is_behind = str(fusion), bool(lagging(model))
    assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)
    assert_same_everywhere(model, optimizer)
    return report, is_behind


def assert_same_everywhere(model, optimizer):
    states = (x for own in optimizer.state.values() for x in own.values() if torch.is_tensor(x))
    for x in (*model.state_dict().values(), *states):
        dist.broadcast(first := x.clone(), 0)
        assert same_bits(x, first)


def lagging(model):
    return (guard := record.read(model.items.weight).guard()) and guard.behind.catch_up


@pytest.mark.parametrize("name", OPTIMIZERS)
@scenario()
def test_it_trains_as_plain_ddp_does_and_stays_deferred(rank, name):
    warnings.simplefilter("error")
    report, is_behind = both(rank, OPTIMIZERS[name])
    assert report.count("deferred; a step costs only the rows that are looked up") == 2
    assert is_behind == (name != "Adagrad")


CASES = {
    "no_sync": {"micros": 3},
    "tables alone": {"has_layers": False},
    "sparse": {"sparse": True, "make": OPTIMIZERS["Adagrad"]},
    "an L2 term on one rank": {"l2": 1e-3},
    "find_unused_parameters": {"ddp": {"find_unused_parameters": True}},
    "static_graph": {"ddp": {"static_graph": True, "gradient_as_bucket_view": True}},
}


@pytest.mark.parametrize("case", CASES)
@scenario()
def test_other_models_and_loops(rank, case):
    assert "not deferred" not in both(rank, **CASES[case])[0]


@scenario(3)
def test_three_ranks(rank):
    assert both(rank, micros=2)[1]


def saves(model, optimizer, step):
    if step % 5 == 3:
        torch.save([model.state_dict(), optimizer.state_dict()], io.BytesIO())


def validates(model, _, step):
    with torch.no_grad():
        model(torch.arange(step, 60, 3)[:, None], True)


def keeps_a_view(model, _, step):
    model.kept = model.items.weight.detach().numpy() if 4 <= step < 7 else None


def reads_the_gradient(model, _, step):
    if step == 6:
        model.items.weight.grad.sum()


@pytest.mark.parametrize("meddle", [saves, validates, keeps_a_view, reads_the_gradient])
@pytest.mark.parametrize("name", ["AdamW", "ours"])
@scenario()
def test_the_bits_stay_equal_whatever_one_rank_does(rank, meddle, name):
    assert both(rank, OPTIMIZERS[name], meddle if rank == 0 else None)[1]


def _fused(**options):
    model = Model(**options)
    return model, (optimizer := torch.optim.Adam(model.parameters())), fp.fuse(model, optimizer)


@scenario()
def test_only_the_touched_rows_travel(rank):
    (model, optimizer, _), sent, gather = _fused(), [], dist.all_gather
    (wrapped := DistributedDataParallel(model))(*batch(rank, 0)).backward()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist, "all_gather", lambda *x, **how: sent.append(x[1].nbytes) or gather(*x, **how)
        )
        patch.setattr(dist, "broadcast", None)
        train(wrapped, optimizer, rank)
    assert 0 < max(sent) < 2000 and unmultiplied(model.items.weight.grad)
    assert wrapped._module_parameters == list(model.head.parameters())


@scenario()
def test_outside_ddp_nothing_is_exchanged(rank):
    model, optimizer, _ = _fused()
    for wrapped in None, DistributedDataParallel(model):
        if wrapped:
            train(wrapped, optimizer, rank)
        if rank:
            model(*batch(0, 0)).backward()
            optimizer.step()
        optimizer.zero_grad()


def rows_with_a_gradient(wrapped, rank, call=None):
    wrapped.zero_grad()
    (call or wrapped)(T([[1 + rank]])).backward()
    return next(wrapped.module.items.parameters()).grad.any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("has_layers", [True, False])
@scenario()
def test_copies_are_plain_and_a_copy_of_ddp_goes_on_averaging(rank, has_layers):
    model, _optimizer, fusion = _fused(has_layers=has_layers)
    keys = list(model.state_dict())
    assert "items.weight" in list(model._ddp_params_and_buffers_to_ignore)
    assert list(model.state_dict()) == keys and not model._forward_pre_hooks
    early = copy.deepcopy(wrapped := DistributedDataParallel(model))
    wrapped(*batch(rank, 0)).backward()
    assert b"fused_pool" not in pickle.dumps(model)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert not DistributedDataParallel(twin).parameters_to_ignore
    fusion.remove()
    for own in early, copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)), wrapped:
        assert rows_with_a_gradient(own, rank) == [1, 2] and list(own.module.state_dict()) == keys


@scenario()
def test_any_ddp_of_the_model_however_it_is_called(rank):
    model, _optimizer, _ = _fused(has_layers=False)
    first, second = DistributedDataParallel(model), DistributedDataParallel(model)
    for wrapped in first, second, second:
        assert rows_with_a_gradient(wrapped, rank, wrapped.forward) == [1, 2]
    prune.identity(model.items, "weight")
    assert rows_with_a_gradient(first, rank) == [1, 2]


class Probed(Model):
    def forward(self, ids):
        return self.head((x := self.items(ids)).detach()).sum(), x.sum()


@scenario()
def test_two_backward_passes_for_one_call(rank):
    fp.fuse(model := Probed(), optimizer := torch.optim.Adam(model.parameters()))
    wrapped = DistributedDataParallel(model)
    for _ in range(3):
        optimizer.zero_grad()
        for loss in wrapped(T([1 + rank])):
            loss.backward()
        optimizer.step()
    assert_same_everywhere(model, optimizer)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.Parameter(torch.randn(ROWS, WIDTH)), nn.Linear(WIDTH, ROWS)

    def forward(self, ids, uses_rows):
        return self.head(self.rows[ids] if uses_rows else torch.ones(WIDTH))[..., :3].sin().sum()


@scenario()
def test_a_bare_parameter_that_one_rank_never_looks_up(rank):
    fp.fuse(model := Bare(), optimizer := torch.optim.Adam(model.parameters()))
    train(wrapped := DistributedDataParallel(model), optimizer, rank)
    assert_same_everywhere(model, optimizer)
    assert "head.weight" not in wrapped.parameters_to_ignore


@pytest.mark.parametrize("by", ["shard_tables", "average_gradients"])
@scenario()
def test_replicas_that_are_averaged_in_another_way(rank, by):
    model, optimizer, _ = _fused(has_layers=False)
    if by == "shard_tables":
        fp.distributed.shard_tables(model, min_rows=2 * ROWS)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(*batch(rank, step)).backward()
        if by == "average_gradients":
            fp.distributed.average_gradients(model.parameters())
        if rank:
            validates(model, optimizer, step)
        optimizer.step()
    assert_same_everywhere(model, optimizer)


@scenario()
def test_sharding_a_fused_model(rank):
    model, optimizer, _ = _fused()
    wrapped = DistributedDataParallel(fp.distributed.shard_tables(model))
    wrapped(*batch(1, 0)).backward()
    optimizer.step()
    assert optimizer.state[next(model.parameters())]["exp_avg"].norm() > 0


@scenario()
def test_it_can_be_compiled_and_exported(rank):
    model = nn.Sequential(nn.EmbeddingBag(ROWS, WIDTH), nn.Linear(WIDTH, 1))
    fp.fuse(model, optimizer := torch.optim.Adam(model.parameters()))
    compiled = partial(torch.compile, backend="eager")
    for wrap in (
        lambda: DistributedDataParallel(compiled(model)),
        lambda: compiled(DistributedDataParallel(model)),
    ):
        wrapped = wrap()
        for _ in range(2):
            optimizer.zero_grad()
            wrapped(T([[1 + rank]])).sum().backward()
            assert unmultiplied(model[0].weight.grad).listed().indices.tolist() == [[1, 2]]
            optimizer.step()
    if hasattr(torch.jit, "script"):  # which torch 2.16 has dropped
        with pytest.raises(AttributeError, match="load it into a new one"):
            torch.jit.script(model)
    ids = T([[1]])
    assert torch.equal(torch.export.export(model, (ids,)).module()(ids), model(ids))


@scenario()
def test_the_users_own_list_and_join(rank):
    model = Model()
    model._ddp_params_and_buffers_to_ignore = ["rare.weight"]
    fp.fuse(model, _optimizer := torch.optim.Adam(model.parameters()))
    (wrapped := DistributedDataParallel(model))(*batch(rank, 0)).backward()
    assert (model.rare.weight.grad is None) == (rank == 0)
    with pytest.raises(NotImplementedError, match="join"), wrapped.join():
        wrapped(*batch(rank, 0))


@scenario()
def test_after_ddp_it_says_what_to_do(rank):
    wrapped = DistributedDataParallel(model := Model(), find_unused_parameters=True)
    fp.fuse(wrapped, optimizer := torch.optim.Adam(model.parameters()))
    with pytest.warns(UserWarning, match="before DistributedDataParallel"):
        train(wrapped, optimizer, rank)


def _saved(rank, world, folder):
    model, optimizer, _ = _fused(seed=rank)
    train(wrapped := DistributedDataParallel(model), optimizer, rank)
    fp.distributed.save(folder, wrapped, optimizer)  # which refuses copies that differ by a bit
    return model.state_dict()


def test_our_own_checkpoints(tmp_path):
    state = on_ranks(2, _saved, tmp_path)[1]
    fp.distributed.load(tmp_path, model := Model(5))
    assert_close(model.state_dict(), state, rtol=0, atol=0)
