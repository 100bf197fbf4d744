"""Ordinary training loops: accumulation, sharing, clipping, scaling, hooks and schedulers."""

import copy
import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import DTYPES, T, column, powers
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_pool as fp


def pool(table, *ids):
    return fp.embedding_seq_pool(T([ids]), table, sparse=True).sum()


def assert_rows(grad, expected):
    assert grad.is_sparse
    assert grad._indices().tolist() == [[row for row, value in enumerate(expected) if value]]
    assert column(grad) == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("one_pass", [False, True])
def test_gradients_add_up_to_sorted_distinct_rows(dtype, one_pass):
    bag = fp.EmbeddingBag(20_000, 5, mode="sum", sparse=True, dtype=dtype)
    batches = [torch.randint(20_000, (n, 3)) for n in (4000, 1, 0, 9000)]
    losses = [bag(ids).sum(dtype=torch.float32) for ids in batches]
    for loss in [sum(losses)] if one_pass else losses:
        loss.backward()
    counts = torch.bincount(torch.cat(batches).flatten(), minlength=20_000)
    assert torch.equal(bag.weight.grad._indices()[0], counts.nonzero()[:, 0])
    assert torch.equal(bag.weight.grad.to_dense().long(), counts[:, None].expand(-1, 5))


def test_several_losses_and_retained_graphs():
    table = powers()
    a, b, unused = pool(table, 0, 1), pool(table, 1, 3), pool(table, 2)
    a.backward(retain_graph=True)
    assert_rows(table.grad, [1, 1, 0, 0])
    (a + b).backward(retain_graph=True)
    assert_rows(table.grad, [2, 3, 0, 1])
    (grad,) = torch.autograd.grad(a + b + unused, table, retain_graph=True)
    assert column(grad) == [1, 2, 1, 1]
    assert_rows(table.grad, [2, 3, 0, 1])
    (b + pool(table, 0) + a).backward()
    assert column(table.grad) == [4, 5, 0, 2]


def test_backward_that_stops_between_two_uses():
    table = powers()
    first = pool(table, 0)
    middle = first * 2
    torch.autograd.backward(middle + pool(table, 3), inputs=[table], retain_graph=True)
    assert_rows(table.grad, [2, 0, 0, 1])

    table.grad = None
    first = pool(table, 0)
    handle = first.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first + pool(table, 3)).backward(retain_graph=True)
    handle.remove()
    first.backward()
    assert_rows(table.grad, [1, 0, 0, 0])


def test_sharing_with_other_kinds_of_use():
    table = powers()
    weights = torch.ones(1, 1, requires_grad=True)
    for step in (1, 2):
        loss = pool(table, 0) + nn.functional.embedding(T([3, 1, 3]), table, sparse=True).sum()
        loss += fp.embedding_seq_pool(
            T([[2]]), table, per_sample_weights=weights, sparse=True
        ).sum()
        loss += checkpoint(pool, table, 0, use_reentrant=True) + pool(table, 2)
        loss += checkpoint(pool, table, 0, use_reentrant=False)
        loss.backward()
        assert column(table.grad) == [3 * step, step, 2 * step, 2 * step]
    (pool(table, 0) + table.sum()).backward()
    pool(table, 1).backward()
    assert column(table.grad) == [8, 4, 5, 5]


def test_gradient_hooks_see_what_they_would_with_torch():
    table, increments, totals = powers(), [], []
    table.register_hook(lambda grad: increments.append(column(grad)))
    table.register_post_accumulate_grad_hook(lambda p: totals.append(column(p.grad)))
    (pool(table, 0) + pool(table, 1)).backward()
    pool(table, 1).backward()
    assert increments == [[1, 1, 0, 0], [0, 1, 0, 0]]
    assert totals == [[1, 1, 0, 0], [1, 2, 0, 0]]


def test_threads_accumulate_into_one_table():
    table = powers()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda i: (pool(table, i % 4) + pool(table, 0)).backward(), range(400)))
    assert column(table.grad) == [500, 100, 100, 100]


def test_threads_share_a_table_with_torchs_lookup():
    table, ids = torch.zeros(3000, 8, requires_grad=True), torch.randint(3000, (30, 1, 2000))
    lookups = fp.embedding_seq_pool, nn.functional.embedding

    def train(lookup):
        for batch in ids:
            lookup(batch, table, sparse=True).sum().backward()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train, lookups))
    assert torch.equal(table.grad.to_dense()[:, 0].long(), 2 * ids.flatten().bincount())


def test_freezing_before_backward_keeps_the_gradient():
    table = powers()
    pool(table, 0).backward()
    loss = pool(table, 1)
    table.requires_grad_(False)
    loss.backward()
    assert column(table.grad) == [1, 0, 0, 0]


def test_a_nodes_hook_changes_only_its_own_gradient():
    table = powers()
    x, y = (fp.embedding_seq_pool(T([[i]]), table, sparse=True) for i in (0, 1))
    x.grad_fn.register_hook(lambda grads, _: (grads[0] * 0,))
    (x + y).backward()
    assert column(table.grad) == [0, 1, 0, 0]


def test_an_alias_of_the_gradient_follows_it():
    table = powers()
    pool(table, 0).backward()
    alias = table.grad
    for i in (1, 2):
        pool(table, i).backward()
    assert alias is table.grad and column(alias) == [1, 1, 1, 0]


def test_training_leaves_no_cycle_that_holds_the_table():
    gc.disable()
    try:
        table = powers()
        for _ in range(2):
            (pool(table, 0) + pool(table, 1)).backward()
        reference = weakref.ref(table)
        del table
        assert reference() is None
    finally:
        gc.enable()


class Model(nn.Module):
    def __init__(self, bag, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.bag, self.plain = bag(6, 4, sparse=sparse), nn.Embedding(6, 4, sparse=sparse)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        return (
            self.head(self.bag(ids) * self.bag(ids[:, :2]) + self.plain(ids).sum(1)).square().mean()
        )


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clip", ["norm", "value"])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdamW"])
def test_whole_loop_matches_dense_torch(name, clip, set_to_none):
    """Every row is touched in every step, so lazy and dense updates agree."""
    results = []
    for model, optim, utils in [
        (Model(fp.EmbeddingBag, True), fp.optim, fp.optim),
        (Model(nn.EmbeddingBag, False), torch.optim, nn.utils),
    ]:
        torch.manual_seed(1)
        tables = {"params": [model.bag.weight, model.plain.weight], "lr": 0.3, "weight_decay": 0.1}
        optimizer = getattr(optim, name)([tables, {"params": model.head.parameters()}], lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        scaler, norms = torch.amp.GradScaler("cpu", init_scale=64), []
        for step in range(6):
            optimizer.zero_grad(set_to_none)
            for ids in (torch.randperm(6).view(2, 3), torch.randint(6, (5, 4))):
                scaler.scale(model(ids) * (math.inf if step == 3 else 1)).backward()
            scaler.unscale_(optimizer)
            norms.append(getattr(utils, f"clip_grad_{clip}_")(model.parameters(), 0.5))
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        del norms[3]
        results.append((list(model.parameters()), norms, scaler.get_scale()))
    assert_close(*results)
    assert results[0][2] == 32


def test_grad_scaler_with_a_float16_table():
    bag = fp.EmbeddingBag.from_pretrained(powers(torch.float16), False, sparse=True)
    optimizer, scaler = (
        fp.optim.SGD(bag.parameters(), 1),
        torch.amp.GradScaler("cpu", init_scale=2**15),
    )
    scaler.scale(bag(T([[1], [1], [1]])).float().sum()).backward()  # past float16's range
    scaler.step(optimizer)
    assert column(bag.weight) == [1, 7, 100, 1000]


def test_closure_and_step_hooks():
    table, calls = powers(), []
    optimizer = fp.optim.SGD([table], 1)

    def closure():
        optimizer.zero_grad()
        loss = pool(table, 1)
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 10
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *_: calls.append(table[1].item())):
            optimizer.step(closure)
    assert calls == [9, 7, 7, 5]
    with torch.profiler.profile() as profile:
        optimizer.step(closure)
    names = {event.name for event in profile.events()}
    assert {"Optimizer.step#SGD.step", "Optimizer.zero_grad#SGD.zero_grad"} <= names


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_compiled_training_step():
    models = [Model(fp.EmbeddingBag, True) for _ in range(2)]
    for model, wrap in zip(models, (torch.compile(backend="aot_eager"), lambda f: f), strict=True):
        optimizer = fp.optim.Adam(model.parameters(), 0.1)

        @wrap
        def step(ids, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()

        for i in range(3):
            step(T([[0, i, 2], [5, 1, 1]]))
    assert_close(*(list(model.parameters()) for model in models))


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_torchs_optimizers_take_our_gradients(name):
    theirs = nn.EmbeddingBag(20, 3, sparse=True)
    ours = fp.convert(copy.deepcopy(theirs))
    optimizer = getattr(torch.optim, name)([ours.weight, theirs.weight], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        for ids in torch.randint(20, (2, 4, 3)):
            (ours(ids).sin() + theirs(ids).sin()).sum().backward()
        optimizer.step()
    assert_close(ours.weight, theirs.weight)


def test_clip_known_answer():
    table = powers()
    pool(table, 0, 1, 1, 3).backward()
    assert fp.optim.clip_grad_norm_(table, 1).item() == pytest.approx(6**0.5)
    assert column(table.grad) == pytest.approx([x / 6**0.5 for x in (1, 2, 0, 1)])


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize("max_norm", [0.5, 1000])
def test_clip_norms(norm_type, max_norm):
    models = Model(fp.EmbeddingBag, True), Model(nn.EmbeddingBag, False)
    results = []
    for model, utils in zip(models, (fp.optim, nn.utils), strict=True):
        model(T([[0, 1, 1], [1, 4, 0]])).backward()
        norm = utils.clip_grad_norm_(model.parameters(), max_norm, norm_type)
        results.append([norm, *(p.grad.to_dense() for p in model.parameters())])
    assert_close(*results)


@pytest.mark.parametrize(
    ("dtype", "size", "order"),
    [
        (torch.float32, 1e31, 2),
        (torch.float32, 3e38, 2),
        (torch.float32, 1e3, 20),
        (torch.bfloat16, 2.0**100, 2),
        (torch.float64, 1e300, 2),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_clip_gradients_whose_powers_overflow(dtype, size, order, sparse):
    table = powers(dtype)
    (fp.embedding_seq_pool(T([[0, 1]]), table, sparse=sparse) * size).backward()
    alias, root = table.grad, 2 ** (1 / order)
    norm = fp.optim.clip_grad_norm_(table, 1, order)
    assert_close(norm, T(size * root, dtype=torch.float64).to(norm.dtype))
    assert_close(alias.to_dense()[:, 0], T([1 / root, 1 / root, 0, 0], dtype=dtype))


def test_clip_by_a_factor_that_underflows():
    table = powers()
    (pool(table, 0) * 3e38).backward()
    fp.optim.clip_grad_norm_(table, 1e-8, math.inf)
    assert column(table.grad * 1e8) == pytest.approx([1, 0, 0, 0])


def test_clip_gradients_whose_powers_underflow():
    table = powers()
    (pool(table, 0, 1) * 1e-30).backward()
    assert fp.optim.clip_grad_norm_(table, 1).item() * 1e30 == pytest.approx(2**0.5)
    assert column(table.grad * 1e30) == pytest.approx([1, 1, 0, 0])


def test_an_alias_follows_clipping_and_eviction():
    table = fp.HashedEmbeddingBag(2, 1, mode="sum")
    table(T([[5, 6]])).backward()
    nn.functional.embedding(T([1, 1]), table.weight, sparse=True).sum().backward()
    alias = table.weight.grad
    fp.optim.clip_grad_value_(table.weight, 2)
    table(T([[7]]))
    assert alias is table.weight.grad and column(alias) == [0, 2]


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("sparse", [False, True])
def test_a_gradient_keeps_its_graph_through_new_ids(sparse):
    table, scale = fp.HashedEmbeddingBag(3, 1, mode="sum", sparse=sparse), powers()[1]
    (table(T([[5, 6, 6]])) * scale).backward(create_graph=True)
    alias = table.weight.grad
    table(T([[7]]))
    assert table.weight.grad is alias
    out = checkpoint(table, T([[8]]), use_reentrant=False)
    assert column(torch.autograd.grad(out, table.weight)[0]) == [1, 0, 0]
    assert column(table.weight.grad) == [0, 20, 0]
    assert torch.autograd.grad(table.weight.grad.to_dense().sum(), scale)[0] == 2


def test_a_checkpointed_call_outlasts_a_step():
    table = fp.HashedEmbeddingBag(3, 1, mode="sum")
    loss = checkpoint(table, T([[5]]), use_reentrant=False)
    table.weight.detach().mul_(2)
    table(T([[6]]))
    loss.backward()
    assert column(table.weight.grad) == [1, 0, 0]


def test_clip_edge_cases():
    half = nn.Parameter(torch.zeros(4, dtype=torch.float16))
    assert fp.optim.clip_grad_norm_([half], 1) == 0
    half.grad = torch.full_like(half, 60_000)
    assert fp.optim.clip_grad_norm_([half], 2) == 120_000
    assert half.grad.tolist() == [1, 1, 1, 1]
    half.grad[0] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        fp.optim.clip_grad_norm_([half], 1, error_if_nonfinite=True)
    assert half.grad[1:].tolist() == [1, 1, 1]
    for clip in (fp.optim.clip_grad_norm_, fp.optim.clip_grad_value_):
        with pytest.raises(ValueError, match="-1"):
            clip([half], -1)


def test_clip_gradients_that_share_their_values():
    tables, ids = [torch.nn.Embedding(4, 2, sparse=True) for _ in range(2)], torch.arange(2)
    ((tables[0](ids) + tables[1](ids)) * torch.full((2,), 3.0)).sum().backward()
    parameters = [table.weight for table in tables]
    fp.optim.clip_grad_norm_(parameters, 1.0)
    assert fp.optim.clip_grad_norm_(parameters, 9.0) == pytest.approx(1.0)


def test_settings_that_torch_would_refuse_midway():
    table, dense = fp.EmbeddingBag(2, 1, sparse=True), torch.ones(1, requires_grad=True)
    (table(torch.tensor([[0]])) * dense).sum().backward()
    fp.optim.Adam([table.weight, dense], lr=torch.tensor(0.5), foreach=True).step()
    assert abs(dense.item() - 1) == pytest.approx(0.5)
    before, other = table.weight.clone(), torch.ones(1, dtype=torch.cfloat)
    other.grad = other.clone()
    with pytest.raises(ValueError, match="complex"):
        fp.optim.Adam([table.weight, other], fused=True).step()
    assert torch.equal(table.weight, before)
