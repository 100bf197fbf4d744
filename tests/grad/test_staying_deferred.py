"""What people ordinarily do to a gradient gives torch's result, and writes no table."""

import math
import operator

import pytest
import torch
from helpers import T
from torch import nn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied

IDS, UPSTREAM = T([[0, 2, 2], [3, 2, 0]]), T([[1.0, 2.0], [4.0, -8.0]])


def trained(use, defer, sparse=False, dtype=torch.float32):
    """What ``use`` of a weight gave after backward, the weight after a step, and its gradient."""
    kind = fp.EmbeddingBag if defer else nn.EmbeddingBag
    start = torch.ones(5, 2, dtype=dtype)
    bag = kind.from_pretrained(start, False, mode="sum", sparse=sparse and defer)
    optimizer = fp.optim.SGD(bag.parameters(), lr=1, defer=defer)
    bag(IDS).backward(UPSTREAM.to(dtype))
    seen = use(bag.weight)
    bag(IDS[:1]).backward(UPSTREAM[:1].to(dtype))
    optimizer.step()
    return seen, bag.weight.detach(), bag.weight.grad


def changing(change):
    return lambda p: change(p) is None


LIGHT = {
    "norm": lambda p: p.grad.norm(),
    "norm of an order": lambda p: [p.grad.norm(1), p.grad.norm(p=math.inf), torch.norm(p.grad, 3)],
    "linalg": lambda p: [torch.linalg.norm(p.grad), torch.linalg.vector_norm(p.grad, ord=1)],
    "no dtype": lambda p: torch.linalg.vector_norm(p.grad, 2.0, dtype=None),
    "a dtype": lambda p: torch.linalg.vector_norm(p.grad, dtype=torch.float64),
    "foreach": lambda p: torch._foreach_norm([p.grad, torch.ones(4)], 1),
    "clip_grad_norm_": lambda p: nn.utils.clip_grad_norm_(p, 2),
    "clip_grad_value_": lambda p: nn.utils.clip_grad_value_(p, 4.5),
    "clip_grad_value_, foreach": lambda p: nn.utils.clip_grad_value_([p], 4.5, foreach=True),
    "clamp_": changing(lambda p: p.grad.clamp_(-1, 2)),
    "clamp_ from zero": changing(lambda p: p.grad.clamp_(min=0)),
    "div_": changing(lambda p: p.grad.div_(4)),
    "/=": changing(lambda p: setattr(p, "grad", operator.itruediv(p.grad, T(4.0)))),
    "*=": changing(lambda p: setattr(p, "grad", operator.imul(p.grad, 3))),
    "nan_to_num_": changing(lambda p: torch.nan_to_num_(p.grad, nan=1.0)),
}
HEAVY = {
    "a norm by row": lambda p: p.grad.norm(dim=1),
    "a matrix norm": lambda p: [torch.linalg.norm(p.grad, 1), p.grad.norm("nuc")],
    "the least": lambda p: p.grad.norm(-math.inf),
    "clamp_ above zero": changing(lambda p: p.grad.clamp_(min=1)),
    "mul_ by columns": changing(lambda p: p.grad.mul_(T([2.0, 3.0]))),
    "div_ by zero": changing(lambda p: p.grad.div_(0)),
}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("use", LIGHT)
def test_light_uses(use, sparse):
    *ours, grad = trained(LIGHT[use], True, sparse)
    assert unmultiplied(grad)
    assert_close(ours, trained(LIGHT[use], False)[:2])


@pytest.mark.parametrize("use", LIGHT)
def test_a_bfloat16_gradient_is_rounded_as_a_written_one_is(use):
    ours, theirs = (trained(LIGHT[use], x, dtype=torch.bfloat16) for x in (True, False))
    assert unmultiplied(ours[2])
    assert_close((ours[0], ours[2].detach()), (theirs[0], theirs[2]))


@pytest.mark.parametrize("use", HEAVY)
def test_uses_that_need_the_idle_rows(use):
    assert_close(*(trained(HEAVY[use], defer)[:2] for defer in (True, False)), equal_nan=True)


def test_its_data_is_deferred_too():
    def use(p):
        return p.grad.data.clamp_(-5, 5).norm(2)

    *ours, grad = trained(use, True)
    assert unmultiplied(grad)
    assert_close(ours, trained(use, False)[:2])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("factor", [1, math.inf])
def test_a_gradient_scaler(sparse, factor):
    bag = fp.EmbeddingBag.from_pretrained(torch.ones(5, 2), False, mode="sum", sparse=sparse)
    optimizer, scaler = fp.optim.SGD(bag.parameters(), 1, defer=True), torch.amp.GradScaler("cpu")
    scaler.scale((bag(IDS) * UPSTREAM * factor).sum()).backward()
    scaler.step(optimizer)
    assert bool(unmultiplied(bag.weight.grad)) is not sparse
    assert bag.weight[0].tolist() == ([-4, 7] if factor == 1 else [1, 1])


def test_a_change_does_not_reach_a_copy():
    def use(p):
        p.grad.norm()
        total = torch.ops.aten.detach.default(p.grad)
        p.grad.mul_(2)
        return total

    assert trained(use, True, sparse=True)[0].to_dense()[0].tolist() == [5, -6]


@pytest.mark.filterwarnings("ignore:.*(Anomaly Detection|Error detected in)")
@pytest.mark.parametrize("sparse", [False, True])
def test_anomaly_mode(sparse):
    with torch.autograd.set_detect_anomaly(True):
        *ours, grad = trained(lambda p: None, True, sparse)
        assert unmultiplied(grad)
        assert_close(ours, trained(lambda p: None, False)[:2])
        bag = fp.EmbeddingBag(5, 2, sparse=sparse)
        _optimizer = fp.optim.SGD(bag.parameters(), defer=True)
        with pytest.raises(RuntimeError, match="FusedLookupBackward' returned nan"):
            bag(IDS).backward(UPSTREAM * torch.nan)


class Model(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        torch.manual_seed(0)
        self.bag, self.words, self.top = (
            kinds.EmbeddingBag(5, 2),
            kinds.Embedding(5, 2),
            nn.Linear(2, 1),
        )
        self.bare, self.look_up = (
            nn.Parameter(torch.randn(5, 2)),
            getattr(kinds, "functional", kinds).embedding,
        )

    def forward(self, ids):
        rows = self.words(ids) * self.look_up(ids, self.bare)
        return self.top(self.bag(ids).sin() + rows.sum(1)).square().sum()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_dense_table_is_deferred_wherever_the_graph_may_break(fullgraph):
    torch.compiler.reset()
    ours, theirs = Model(fp), Model(nn)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=fullgraph)
    compiled(IDS).backward()  # before there is an optimizer
    runs = [
        (compiled, fp.optim.Adam(ours.parameters(), lr=0.1, defer=True)),
        (theirs, torch.optim.Adam(theirs.parameters(), lr=0.1)),
    ]
    for model, optimizer in runs * 3:
        optimizer.zero_grad()
        model(IDS).backward()
        optimizer.step()
    tables = ours.bag.weight, ours.words.weight, ours.bare
    assert [bool(unmultiplied(x.grad)) for x in tables] == [not fullgraph] * 3
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_compiled_collection_is_deferred():
    torch.compiler.reset()
    collection = fp.EmbeddingBagCollection({"a": (bag := fp.EmbeddingBag(5, 2, mode="sum"))})
    _optimizer = fp.optim.SGD(bag.parameters(), defer=True)
    torch.compile(collection, backend="aot_eager")({"a": IDS}).backward(UPSTREAM)
    assert unmultiplied(bag.weight.grad) and bag.weight.grad[0].tolist() == [5, -6]


def test_a_lookup_in_a_branch_of_cond_still_compiles():
    torch.compiler.reset()
    bag = fp.EmbeddingBag(5, 2, mode="sum")
    _optimizer = fp.optim.SGD(bag.parameters(), defer=True)

    @torch.compile(backend="eager")
    def model(ids):
        return torch.cond(ids.sum() > 0, lambda x: bag(x), lambda x: bag(x) * 2, (ids,))

    model(IDS).backward(UPSTREAM)
    assert bag.weight.grad[0].tolist() == [5, -6]
