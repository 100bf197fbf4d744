"""torch's own `clip_grad_norm_`, which trainers call, on sparse and deferred gradients."""

import math

import pytest
import torch
from helpers import T, powers
from ranks import on_ranks
from torch import nn
from torch.linalg import vector_norm
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied
from fused_pool._grad.norm import SERVED_BY_TORCH, of_sparse


def after_backward(kind, sparse, defer=False, dtype=torch.float32, third=0):
    torch.manual_seed(0)
    tables = [kind(30, 4, sparse=sparse) for _ in range(3)]
    model = nn.ModuleList([*tables, nn.Linear(4, 1)]).to(dtype)
    optimizer = fp.optim.SGD(model.parameters(), 0.5, defer=defer)
    for ids in torch.randint(30, (2, 20)):
        # A sum gives torch's sparse gradients the same values. The third table may get no rows.
        loss = model[3](model[0](ids) + model[1](ids)).sin().sum() + model[2](ids[:third]).sum()
        loss.backward()
    return model, optimizer


@pytest.mark.parametrize("foreach", [None, False, True])
@pytest.mark.parametrize("order", [2, 1, 0.5, math.inf])
@pytest.mark.parametrize("most", [0.1, 1e9])
@pytest.mark.parametrize(
    ("kind", "sparse", "defer"),
    [
        (nn.Embedding, True, False),
        (fp.Embedding, True, False),
        (fp.Embedding, True, True),
        (fp.Embedding, False, True),
    ],
)
def test_it_clips_as_it_does_dense_gradients(parts, kind, sparse, defer, most, order, foreach):
    results = []
    third = 1 if SERVED_BY_TORCH and order == math.inf else 0  # torch's kernel raises without rows
    for how in (nn.Embedding, False, False), (kind, sparse, defer):
        model, optimizer = after_backward(*how, torch.float64, third)
        norm = clip_grad_norm_(model.parameters(), most, order, foreach=foreach)
        optimizer.step()
        results.append((norm, model.state_dict()))
    assert_close(*results)
    assert bool(unmultiplied(model[0].weight.grad)) == defer


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sparse", [False, True])
def test_half_tables(sparse, dtype, defer):
    model, _ = after_backward(fp.Embedding, sparse, defer, dtype)
    assert clip_grad_norm_(model.parameters(), 0.5) > 1
    grads = torch.cat([p.grad.to_dense().double().flatten() for p in model.parameters()])
    assert float(grads.norm()) == pytest.approx(0.5, rel=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_norm_that_is_not_finite_acts_as_in_torch(bad):
    grads = []
    for defer in False, True:
        optimizer = fp.optim.SGD([table := powers()], defer=defer)
        (fp.embedding(T([0, 2]), table) * T([[1], [bad]])).sum().backward()
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, error_if_nonfinite=True)
        clip_grad_norm_(table, 1.0)
        grads.append(table.grad.clone())
    assert_close(*grads, equal_nan=True)


@pytest.mark.parametrize("sparse_axes", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_norm_of_any_sparse_tensor(dtype, sparse_axes):
    ours = of_sparse if SERVED_BY_TORCH else vector_norm
    values = torch.randint(-3, 4, (9, *[3] * (2 - sparse_axes))).to(dtype)
    indices = torch.randint(3, (sparse_axes, 9))
    sparse = torch.sparse_coo_tensor(indices, values, (3, 3), check_invariants=True)
    wide = torch.promote_types(dtype, torch.float64)
    for options in {}, {"ord": 3, "keepdim": True}, {"ord": math.inf, "dtype": wide}:
        assert_close(ours(sparse, **options), vector_norm(sparse.to_dense(), **options))
        assert ours(torch.zeros_like(sparse), **options) == 0
    for options in {"dim": 0}, {"ord": 0}, {"ord": -math.inf}:
        with pytest.raises(NotImplementedError, match="takes no dim"):
            ours(sparse, **options)


def _clip_a_shard(rank, world):
    table = fp.distributed.shard(fp.Embedding(6, 2, sparse=True))
    table(T([0, 2])).sum().backward()  # rank 1 gets no rows
    assert vector_norm(T([3.0, 0.0, -4.0]).to_sparse(), 1) == 7  # which is no rank's share
    return float(clip_grad_norm_(table.parameters(), 1.0))


def test_one_ranks_share_is_not_taken_for_the_whole():
    assert on_ranks(2, _clip_a_shard) == [pytest.approx(2)] * 2
