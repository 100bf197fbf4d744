"""Every spelling of a lookup or an L2 term stays deferred, with torch's results and errors."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import T, same_bits
from torch import nn
from torch.testing import assert_close
from twins import ROWS, WIDTH, Net, Twins, ids_at, plain_step

import fused_pool as fp

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("error:.*speed-up")]
SHARES = torch.linspace(-1, 2, 12).view(4, 3)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(ROWS, WIDTH))


def flat(*offsets, dtype=torch.int64):
    return lambda t, ids: t(ids.flatten(), T(offsets, dtype=dtype, device=ids.device))


def on_weight(use):
    return lambda table, ids: use(table.weight, ids)


def weighted(learnt):
    def use(table, ids):
        shares = SHARES.to(table.weight)
        return table(ids, None, shares * table.weight[ids][..., 0] if learnt else shares)

    return use


embedding, bag = partial(nn.Embedding, ROWS, WIDTH), partial(nn.EmbeddingBag, ROWS, WIDTH)
LOOKUPS = {
    "embedding": (embedding, None),
    "one id": (embedding, lambda table, ids: table(ids[0, 0])),
    "no ids": (embedding, lambda table, ids: torch.cat([table(ids[0, :0]), table(ids[0])])),
    "strided int32": (embedding, lambda table, ids: table(ids.int().T)),
    "padded": (partial(embedding, padding_idx=3), lambda table, ids: table(ids % 5)),
    "max_norm": (partial(embedding, max_norm=0.5), None),
    "by frequency": (partial(embedding, scale_grad_by_freq=True), lambda t, ids: t(ids % 5)),
    "subclass": (partial(Scaled, ROWS, WIDTH), None),
    "mean": (partial(bag, padding_idx=-38), lambda table, ids: table(ids % 5)),
    "max": (partial(bag, mode="max", padding_idx=2), lambda table, ids: table(ids % 5)),
    "offsets": (bag, flat(0, 0, 5, dtype=torch.int32)),
    "last offset": (partial(bag, include_last_offset=True, max_norm=1), flat(0, 7, 12)),
    "weights": (partial(bag, mode="sum"), weighted(False)),
    "learnt weights": (partial(bag, mode="sum"), weighted(True)),
    "F.embedding": (Bare, on_weight(lambda w, ids: F.embedding(ids, w))),
    "F.embedding_bag": (Bare, on_weight(lambda w, ids: F.embedding_bag(ids, weight=w))),
    "our function": (Bare, on_weight(lambda w, ids: fp.embedding_bag(ids, w, mode="sqrtn"))),
    "index": (Bare, on_weight(lambda w, ids: w[ids])),
    "negative": (Bare, on_weight(lambda w, ids: w[ids - 20, :])),
    "list": (Bare, on_weight(lambda w, ids: w[ids[0].tolist(), ...])),
    "array": (Bare, on_weight(lambda w, ids: w[np.array(ids.tolist())])),
    "index_select": (Bare, on_weight(lambda w, ids: w.index_select(0, ids[0]))),
    "keywords": (Bare, on_weight(lambda w, x: torch.index_select(w, dim=-2, index=x[0, 0]))),
    "a layer's rows": (partial(nn.Linear, WIDTH, ROWS), on_weight(lambda w, ids: w[ids])),
}
PENALTIES = {
    "power": lambda w: 0.1 * (w**2).sum(),
    "pow": lambda w: w.pow(2).sum() / 10,
    "square": lambda w: torch.sum(0.1 * torch.square(w)),
    "product": lambda w: (w * w * 3 / 2).mean(),
    "norm": lambda w: w.norm() + w.norm(2) + torch.norm(w, p="fro"),
    "squared norm": lambda w: 0.1 * torch.norm(w, 2) ** 2,
    "linalg": lambda w: torch.linalg.norm(w) + torch.linalg.vector_norm(w, ord=2),
    "zero": lambda w: torch.sum(0 * torch.square(w)) + 0.0 * torch.norm(w),
}


def penalised(term):
    return on_weight(lambda w, ids: w[ids] + term(w))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups(name, dtype, device):
    make, use = LOOKUPS[name]
    twins = Twins(Net(make(), use).to(device, dtype))
    with torch.no_grad():
        assert_close(*(model(ids_at(0, device)) for model, _ in twins.sides))
    assert twins.train().is_deferred()
    assert_close(twins.weight.grad, twins.torchs.table.weight.grad)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("name", PENALTIES)
def test_l2_terms(name, clips, device):
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        for half in ids.chunk(2):
            model(half).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1) if clips else 0
        optimizer.step()
        return norm

    twins = Twins(Net(use=penalised(PENALTIES[name])).to(device, torch.float64)).train(step=step)
    assert twins.is_deferred()
    # It is of the weight as it was before the step.
    assert_close(twins.weight.grad, twins.torchs.table.weight.grad)


@pytest.mark.parametrize("home", [torch.optim, fp.optim])
def test_a_bare_parameters_l2_term_is_deferred_once_it_is_known_as_a_table(home):
    net = Net(Bare(), on_weight(lambda w, ids: 0.1 * w.norm() + w[ids])).double()
    assert Twins(net, partial(home.Adam, lr=0.1, eps=1e-3)).train(2).is_deferred()


def test_l2_terms_share_one_copy_and_a_coefficient_of_zero_needs_none():
    model = nn.Embedding(20_000, 16)
    fp.fuse(model, optimizer := torch.optim.Adam(model.parameters()))
    for names, copies in (PENALTIES, 1), (["zero"], 0):
        optimizer.zero_grad()
        with torch.profiler.profile(record_shapes=True) as profile:
            (model(T([1])).sum() + sum(PENALTIES[x](model.weight) for x in names)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        whole = [x.name for x in profile.events() if [20_000, 16] in x.input_shapes]
        assert whole.count("aten::copy_") == copies
        assert not {"aten::pow", "aten::mul", "aten::addcmul_"} & set(whole)


def test_the_sum_of_many_squares_keeps_its_digits():
    model = nn.Embedding(300_001, 33)
    fusion = fp.fuse(model, optimizer := torch.optim.SGD(model.parameters()))
    assert_close(model.weight.square().sum(), model.weight.double().square().sum().float())
    assert f"{type(optimizer).__name__}: deferred" in str(fusion)


def test_the_norm_of_zeros_has_a_gradient_of_zeros():
    twins = Twins()
    nn.init.zeros_(twins.weight).norm().backward()
    assert twins.weight.grad.count_nonzero() == 0


def test_anomaly_mode_keeps_an_l2_term_deferred_and_finds_its_nan():
    twins = Twins(Net(use=penalised(PENALTIES["pow"])).double())
    with torch.autograd.set_detect_anomaly(True):
        assert twins.train().is_deferred()
        with pytest.raises(RuntimeError, match="nan"), pytest.warns(match="Error detected"):
            twins.weight.norm().backward(T(torch.nan).double())


class Negated(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: -x)


OTHER_USES = {
    "softmax": lambda w, ids: w[ids] + (w[ids] @ w.T).logsumexp(-1, True),
    "slice": lambda w, ids: w[2:5] + w[1] + w[T(1)] + w[ids, 0].sum() + w[w[:, 0] > 0].sum(),
    "columns": lambda w, ids: w.index_select(1, T([1, 0]))[ids],
    "spectral norm": lambda w, ids: w[ids] + torch.linalg.norm(w, 2),
    "norms of rows": lambda w, ids: w[ids] + w.norm(2, 1).sum() + w.norm(p=1),
    "cubes": lambda w, ids: w[ids] + w.pow(3).sum() + (2**w).sum(),
    "squares": lambda w, ids: (3 * w**2)[ids] + w.square().sum(0) + (w**2).mul_(2).sum(),
    "squares in native code": lambda w, ids: (
        Negated.apply(2 * w**2)[ids] + torch.Tensor.as_subclass(w**2 / 3, torch.Tensor)[ids]
    ),
    "second order": lambda w, ids: torch.autograd.grad(
        w[ids].pow(3).sum() + w.norm() + w.square().sum(), w, create_graph=True
    )[0],
    "bags by frequency": lambda w, ids: F.embedding_bag(ids % 5, w, scale_grad_by_freq=True),
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_other_uses_are_right(name):
    with pytest.warns(match="speed-up"):
        assert not Twins(Net(use=on_weight(OTHER_USES[name])).double()).train().is_deferred()


def test_a_subclass_of_ids_sees_its_call():
    class Tagged(torch.Tensor):
        pass

    twins, ids = Twins(), ids_at(0)
    jagged = torch.nested.nested_tensor([ids[0], ids[1, :2]], layout=torch.jagged)
    ours, torchs = twins.ours.table, twins.torchs.table
    assert type(ours(ids.as_subclass(Tagged))) is Tagged
    assert_close(ours(jagged).values(), torchs(jagged).values())


IDS = T([1, 2, 3])
BAD_CALLS = [
    lambda w: F.embedding(T([ROWS]), w),
    lambda w: F.embedding(T([-1]), w),
    lambda w: F.embedding(IDS.short(), w),
    lambda w: F.embedding(IDS.float(), w),
    lambda w: F.embedding([1], w),
    lambda w: F.embedding(IDS, w, padding_idx=ROWS),
    lambda w: F.embedding(T([1, ROWS]), w, max_norm=9),
    lambda w: F.embedding_bag(T([[ROWS]]), w),
    lambda w: F.embedding_bag(IDS, w),
    lambda w: F.embedding_bag(IDS[None], w, padding_idx=ROWS),
    lambda w: F.embedding_bag(IDS[None], w, padding_idx=1.5),
    lambda w: F.embedding_bag(IDS[:0].view(2, 0), w),
    lambda w: F.embedding_bag(IDS, w, T([1])),
    lambda w: F.embedding_bag(IDS, w, T([0, 4])),
    lambda w: F.embedding_bag(IDS[None], w, T([0])),
    lambda w: F.embedding_bag(IDS[None, None], w),
    lambda w: F.embedding_bag(IDS[None], w, mode="sqrtn"),
    lambda w: F.embedding_bag(IDS[None], w, mode="max", sparse=True),
    lambda w: F.embedding_bag(IDS[None], w, per_sample_weights=torch.ones(1, 3).double()),
    lambda w: F.embedding_bag(IDS[None], w, mode="sum", per_sample_weights=torch.ones(1, 3)),
    lambda w: w[T([ROWS])],
    lambda w: w[[-ROWS - 1]],
    lambda w: w[IDS.float()],
    lambda w: w.index_select(0, T([-1])),
    lambda w: w.index_select(0, IDS[None]),
    lambda w: w.index_select(0),
    lambda w: w.square(2),
    lambda w: w.norm(2, 5),
    lambda w: torch.linalg.vector_norm(w, "fro"),
    lambda w: w.pow(2).sum(5),
    lambda w: w.mul_(2),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_errors_are_torchs(call):
    twins, errors = Twins(), []
    for model, _ in twins.sides:
        with pytest.raises(Exception) as caught:
            call(model.table.weight)
        errors.append((caught.type, str(caught.value).partition("\n")[0]))
    assert errors[0] == errors[1]
    assert twins.train().is_deferred()


def test_what_torch_refuses_in_backward_is_refused_there():
    twins = Twins()
    out = F.embedding(IDS, twins.weight, sparse=True, scale_grad_by_freq=True)
    with pytest.raises(RuntimeError, match="scale_grad_by_freq not supported with sparse"):
        out.sum().backward()


def test_ids_past_the_last_offset_are_treated_as_torch_treats_them():
    twins = Twins(Net(bag(include_last_offset=True), flat(0, 3, 7)))
    assert same_bits(*(model(ids_at(0)) for model, _ in twins.sides))


def test_ids_that_turn_bad_before_backward_change_nothing():
    twins = Twins().train()
    before, ids = copy.deepcopy(twins.optimizer.state_dict()), ids_at(0)
    twins.optimizer.zero_grad()
    loss = twins.ours(ids)
    ids.numpy()[0, 0] = ROWS
    with pytest.raises(IndexError):
        loss.backward()
        twins.optimizer.step()
    assert_close(twins.optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
    assert twins.train(step=plain_step).is_deferred()
