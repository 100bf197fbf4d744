"""A shard's weight, gradient and optimizer state are right or refused, whoever handles them."""

import copy
import cProfile
import io
import itertools
import math
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import T, column, own, powers
from ranks import on_ranks, scenario
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.linalg import vector_norm
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied
from fused_pool._weight import shard_tensor
from fused_pool.distributed import shard, shard_tables

KINDS = ["sparse", "dense", "deferred", "deferred sparse"]
REFUSED = partial(pytest.raises, ValueError, match="only this rank's rows")
WHOLE = torch.arange(1.0, 16, dtype=torch.float64).view(5, 3).sin()


def after_backward(kind, factors=(3.0, 4.0), rows=4, spread=shard):
    """Row i has a gradient of factors[i]."""
    table = fp.Embedding.from_pretrained(powers().detach()[:rows], False, sparse="sparse" in kind)
    (weight,) = (table := spread(table)).parameters()
    optimizer = fp.optim.SGD([weight], 1, defer="deferred" in kind)
    (table(torch.arange(len(factors)))[:, 0] @ T(factors).to(weight.dtype)).backward()
    return table, weight, optimizer


def sharded(**options):
    table = shard(fp.Embedding.from_pretrained(WHOLE.clone(), False, **options))
    return table, next(table.parameters())


@pytest.mark.parametrize("kind", KINDS)
@scenario(3)
def test_clipping_takes_the_norm_over_all_ranks(rank, kind):
    each = itertools.product([shard, shard_tables], [None, False, True], [2, 1, math.inf])
    for spread, foreach, order in each:
        table, weight, optimizer = after_backward(kind, rows=2, spread=spread)  # rank 2 has none
        whole = float(vector_norm(T([3.0, 4.0]), order))
        assert get_total_norm([weight.grad], order, foreach=foreach) == whole
        assert clip_grad_norm_(table.parameters(), whole / 2, order, foreach=foreach) == whole
        if len(weight) and not foreach:
            assert bool(unmultiplied(weight.grad)) == ("deferred" in kind)
        both = [weight.grad.detach(), weight.grad.data]
        assert float(get_total_norm(both, 1)) == pytest.approx(7)
        assert float(fp.optim.clip_grad_norm_(weight, 100, 1)) == pytest.approx(3.5)
        optimizer.step()
        assert column(table(T([0, 1]))) == pytest.approx([-0.5, 8], abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@scenario()
def test_every_spelling_of_a_norm_is_global(rank, kind):
    for norm in (
        torch.Tensor.norm,
        torch.norm,
        vector_norm,
        lambda x: x.data.norm(2),
        lambda x: x.detach().float().norm(),
        lambda x: (2 * x).norm() / 2,
        lambda x: x.to_dense().view(-1).norm(),
        lambda x: x.to_dense().norm(dim=1).norm(),
        lambda x: torch.linalg.norm(x.to_dense(), "fro"),
        lambda x: (x.coalesce().values() if x.is_sparse else x).norm(),
        lambda x: copy.deepcopy(x).norm(),
    ):
        assert norm(after_backward(kind)[1].grad) == 5
    _, weight, _ = after_backward(kind)
    weight.grad = 2 * own(weight.grad).to_dense()
    assert clip_grad_norm_(weight, 1.0) == 10
    (grad,) = torch.autograd.grad((table := sharded()[0])(T([0, 1])).sum(), [*table.parameters()])
    assert grad.norm(1) == 6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@scenario()
def test_arithmetic_within_rows_is_the_whole_tables(rank, mode):
    _, weight = sharded()
    for work in (
        lambda x: (x * 2 - x.exp()).clamp(max=0.5).float(),
        lambda x: x / x.norm(dim=1, keepdim=True),
        lambda x: nn.functional.normalize(x, dim=-1),
        lambda x: x.softmax(1) + T([1, 2, 3]),
        lambda x: torch.cat([x[:, :1], x.cumsum(1)], 1),
        lambda x: x.mean(1)[:, None].expand(-1, 2).contiguous(),
        lambda x: torch.where(x > 0, x, x.amax(1, True)),
        lambda x: x[:].clone().mul_(3),
        lambda x: x / x.detach().norm(),
    ):
        with mode():
            result = work(weight)
        assert type(result) is type(weight)
        assert_close(own(result), work(WHOLE)[rank::2])
    assert (weight == WHOLE[1, 0]).any() and not (weight != WHOLE[1, 0]).all()
    assert isinstance(weight, nn.Parameter) and weight.size(0) == 5 and len(weight) == 3 - rank


@scenario()
def test_whatever_takes_the_rows_for_the_table_is_refused(rank, tmp_path):
    table, weight = sharded()
    table(T([0, 1])).sum().backward()
    (optimizer := torch.optim.Adam([weight], 0)).step()
    for x in weight, weight.data, weight.grad, optimizer.state[weight]["exp_avg"]:
        for use in (
            *(torch.sum, torch.mean, torch.max, torch.std, torch.t),
            lambda x: x.tolist(),
            lambda x: x.detach().numpy(),
            lambda x: x.norm(dim=0),
            lambda x: x.pow(2).sum(),
            lambda x: x[0],
            lambda x: x[:1],
            lambda x: x[T([0])],
            lambda x: x[None],
            lambda x: x + torch.zeros(2, 1, 1),
            lambda x: WHOLE @ x.T,
            lambda x: x.equal(x),
            lambda x: x.bernoulli(),
            lambda x: torch.empty(x.shape).copy_(x),
            lambda x: torch.zeros(99)[: x.numel()].view(x.shape).add_(x),
            lambda x: nn.utils.parameters_to_vector([x, WHOLE]),
            lambda x: setattr(x, "data", WHOLE),
            lambda x: nn.utils.vector_to_parameters(WHOLE.flatten(), [x]),
            lambda x: dist.broadcast(x, 0),
            lambda x: dist.all_reduce(x.detach().clone().view(-1)),
            lambda x: dist.all_gather([WHOLE.clone(), WHOLE.clone()], x),
        ):
            with REFUSED():
                use(x)
    with REFUSED():
        weight.norm().backward()
    with pytest.raises(AttributeError, match="before sharding"):
        table.weight = nn.Parameter(WHOLE)
    with pytest.raises(dcp.CheckpointException, match="only this rank's rows"):
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(table(torch.arange(5)), WHOLE)
    next(table.children()).weight = nn.Parameter(WHOLE)
    with REFUSED():
        table(T([0]))
    assert repr(weight).startswith(f"Rows of rank {rank} of 2")


@scenario()
def test_an_l2_term_on_the_local_rows(rank):
    table, weight = sharded()
    (table(T([0])).sum() + weight.to_local().square().sum()).backward()
    assert_close(own(weight.grad), (2 * WHOLE + (torch.arange(5) == 0)[:, None])[rank::2])
    assert type(weight.grad) is type(weight)


@scenario()
def test_zero_redundancy_is_refused(rank):
    model = shard_tables(
        nn.ModuleList(nn.Embedding.from_pretrained(WHOLE + i, False) for i in (0, 1))
    )
    sum(table(T([0, 1])).sum() for table in model).backward()
    for as_view in False, True:
        with REFUSED():
            ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.SGD, lr=0, parameters_as_bucket_view=as_view
            ).step()
    assert torch.equal(model[0](torch.arange(5)), WHOLE)


OPTIMIZERS = [
    *(partial(torch.optim.Adam, **{way: True}) for way in ("foreach", "fused", "amsgrad")),
    partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1, foreach=True),
    *(getattr(torch.optim, x) for x in ("Adagrad", "RMSprop", "Adadelta", "NAdam", "Rprop")),
    *(getattr(fp.optim, x) for x in ("AdamW", "RowwiseAdagrad", "FTRL")),
]


def _stepped(table, make, state=None):
    head = nn.Parameter(torch.ones(3, dtype=torch.float64))
    optimizer = make([*table.parameters(), head], 0.1)
    if state is not None:
        optimizer.load_state_dict(state)
    for step in range(2):
        optimizer.zero_grad()
        (table(T([step, 3, 3])) @ head).sin().sum().backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("sparse", [False, True])
@scenario()
def test_optimizers_keep_state_that_says_whose_it_is(rank, sparse):
    momentum = partial(torch.optim.SGD, momentum=0.9)
    for make in [momentum, torch.optim.Adagrad, *OPTIMIZERS[-3:]] if sparse else OPTIMIZERS:
        whole = fp.Embedding.from_pretrained(WHOLE.clone(), False, sparse=sparse)
        table, weight = sharded(sparse=sparse)
        optimizers = [_stepped(x, make) for x in (table, whole)]
        assert all(type(x) is type(weight) for x in optimizers[0].state[weight].values() if x.dim())

        torch.save(optimizers[0].state_dict(), file := io.BytesIO())
        states = [
            torch.load(io.BytesIO(file.getvalue())),
            copy.deepcopy(optimizers[1].state_dict()),
        ]
        dist.broadcast_object_list(first := [states[0]])
        if rank:
            with pytest.raises(ValueError, match="belong to rank 0 of 2"):
                optimizers[0].load_state_dict(first[0])
        plain = own(states[0])  # as released versions stored it
        if (
            make is torch.optim.Rprop
        ):  # which copies into its state, and so needs the changelog's step
            rows = plain["state"][0]
            rows |= {k: torch.empty_like(weight).copy_(x) for k, x in rows.items() if x.dim()}
        for state in states[0], plain:
            _stepped(again := copy.deepcopy(table), make, copy.deepcopy(state))
            _stepped(expected := copy.deepcopy(whole), make, copy.deepcopy(states[1]))
            assert_close(again(torch.arange(5)), expected.weight)


@scenario()
def test_optimizers_that_mix_rows_are_refused(rank):
    with REFUSED():
        _stepped(sharded()[0], torch.optim.Adafactor)


@scenario()
def test_a_ranks_own_state_dict_loads_there_alone(rank):
    (table, _), (other, weight) = sharded(), sharded()
    nn.init.zeros_(weight)
    other.load_state_dict(state := pickle.loads(pickle.dumps(table.state_dict(keep_vars=True))))
    assert torch.equal(other(torch.arange(5)), WHOLE)
    dist.broadcast_object_list(first := list(state.values()))
    if rank:
        with pytest.raises(ValueError, match="belong to rank 0 of 2"), torch.no_grad():
            weight.add_(first[0])
    with pytest.raises(ValueError, match="version 2: upgrade"):
        shard_tensor.restored(2, WHOLE, 0, 2)


@scenario()
def test_averages_and_casts(rank):
    table, weight = sharded()
    average = AveragedModel(table, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        average.update_parameters(table)
        weight.data.mul_(3)
    assert_close(average(torch.arange(5)), 2 * WHOLE)
    table(T([0])).sum().backward()
    assert_close(table.float()(torch.arange(5)), 9 * WHOLE.float())
    assert next(table.parameters()) is weight and weight.grad.norm(1) == 3


def _initialised(rank, world, seed):
    results = []
    for initialise in (
        lambda x: x.reset_parameters(),
        lambda x: nn.init.normal_(x.weight, 1, 0.1),
        lambda x: x.weight.data.uniform_(-2, -1),
        lambda x: nn.init.xavier_uniform_(x.weight),
        lambda x: nn.init.xavier_normal_(x.weight.data),
        lambda x: nn.init.kaiming_uniform_(x.weight),
        lambda x: nn.init.trunc_normal_(x.weight, a=-1, b=1),
        lambda x: x.weight.data.copy_(torch.randn_like(x.weight)),
    ):
        torch.manual_seed(seed)
        table = shard(nn.Embedding(1001, 16, padding_idx=4))
        initialise(next(table.children()))
        initialise(theirs := nn.Embedding(1001, 16, padding_idx=4))
        results.append((table(torch.arange(1001)).detach(), theirs.weight.detach()))
    return results


def test_initialisation_gives_one_table_on_any_number_of_ranks():
    (one,), three = on_ranks(1, _initialised, 0), on_ranks(3, _initialised, 0)
    assert_close(three, [one] * 3, rtol=0, atol=0)
    assert not one[0][0][4].any() and not on_ranks(1, _initialised, 1)[0][0][0].equal(one[0][0])
    for ours, theirs in one:
        assert len(ours.unique(dim=0)) == 1001
        levels = T([0.05, 0.3, 0.5, 0.7, 0.95])
        assert_close(
            *(x.quantile(levels) for x in (ours, theirs)), rtol=0, atol=0.08 * theirs.std()
        )


@pytest.mark.parametrize("kind", KINDS)
@scenario()
def test_an_overflow_on_one_rank_skips_the_step_on_all(rank, kind):
    for bad, fused in itertools.product(
        [math.inf, math.nan], [False, True][: 1 + (kind == "dense")]
    ):
        table, weight, optimizer = after_backward(kind)
        optimizer = torch.optim.SGD([weight], 1, fused=True) if fused else optimizer
        scaler, outcomes = torch.amp.GradScaler("cpu", init_scale=64), []
        for factor in bad, 1:  # of a row that only the second rank has
            optimizer.zero_grad()
            scaler.scale(table(T([0, 1]))[:, 0] @ T([1, factor], dtype=weight.dtype)).backward()
            scaler.step(optimizer)
            scaler.update()
            outcomes.append((scaler.get_scale(), column(table(T([0, 1])))))
        assert outcomes == [(32, [1, 10]), (32, [0, 9])]

    if rank:  # a scaler that sees no shard needs no other rank
        optimizer, scaler = fp.optim.SGD([alone := powers()], 1), torch.amp.GradScaler("cpu")
        scaler.scale(alone.sum()).backward()
        scaler.step(optimizer)
        assert column(alone) == [0, 9, 99, 999]


@scenario(1)
def test_on_one_rank_nothing_is_refused(rank):
    table, weight = sharded()
    assert weight.sum() == WHOLE.sum() and weight.tolist() == WHOLE.tolist()
    assert [type(x) for x in table.state_dict().values()] == [torch.Tensor]
    assert type(pickle.loads(pickle.dumps(weight))) is nn.Parameter
    assert torch.equal(pickle.loads(pickle.dumps(table))(torch.arange(5)), WHOLE)


@scenario()
def test_clipping_makes_as_many_calls_for_each_of_many_tables(rank):
    counts = []
    for tables in 2, 10, 100:  # the first also fills caches
        model = shard_tables(nn.ModuleList(nn.Embedding(4, 2, sparse=True) for _ in range(tables)))
        sum(table(T([0, 1])).sum() for table in model).backward()
        with cProfile.Profile(builtins=False) as profile:
            clip_grad_norm_(model.parameters(), 1.0)
        counts.append(sum(x.callcount for x in profile.getstats()))
    assert counts[2] <= 10 * counts[1]
