"""The user is told how each table is stepped, and once when a large one loses its gain."""

import inspect
import warnings

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict

import fused_pool as fp

ROWS, IDS = 140_000, torch.tensor([[1, 2]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.tags = nn.Embedding(ROWS, 16), nn.Embedding(5, 16)

    def forward(self, extra=None):
        loss = (self.items(IDS) * self.tags(IDS)).sum()
        return loss if extra is None else loss + extra(self)


def softmax(model):
    return (model.tags(IDS) @ model.items.weight.T).logsumexp(-1).sum()


def squares_by_row(model):
    return model.items.weight.square().sum(1).max()


def histogram(model):
    model.items.weight.grad.histc()


def hook(model):
    model.items.weight.register_hook(lambda grad: grad * 2)
    return 0


def backward(loss):
    loss.backward()


def step(optimizer):
    optimizer.step()


def told(model, optimizer, extra=None, after=id):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            optimizer.zero_grad()
            backward(model(extra))
            after(model)
            step(optimizer)
    return caught


def check(caught, function, *words):
    (warning,) = caught
    line = inspect.getsourcelines(function)[1] + 1
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert all(x in str(warning.message) for x in (f"{__file__}:{line}", *words))


@pytest.mark.parametrize("home", [optim, fp.optim])
@pytest.mark.parametrize(
    ("how", "culprit", "words"),
    [
        ({"extra": softmax}, softmax, ["`T` gives it a gradient", "sampled softmax"]),
        ({"extra": squares_by_row}, squares_by_row, ["`sum` gives", "w.pow(2).sum()"]),
        ({"after": histogram}, histogram, [".grad is used", "Keep to its norm"]),
        ({"extra": hook}, step, ["register_hook", "the lookup's result"]),
    ],
)
def test_one_warning_names_the_table_the_line_and_the_remedy(how, culprit, words, home):
    fusion = fp.fuse(model := Model(), optimizer := home.Adam(model.parameters()))
    check(told(model, optimizer, **how), culprit, "items.weight", *words)
    assert "not deferred" in str(fusion) and words[0] in str(fusion)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(
    ("how", "culprit", "words"),
    [
        ({"extra": softmax}, backward, ["a dense gradient", "fused_pool.fuse"]),
        ({"extra": lambda x: x.items.weight.pow(2).sum()}, backward, ["an L2 term"]),
        ({"after": histogram}, histogram, [".grad is used"]),
    ],
)
def test_defer_warns_likewise(how, culprit, words, is_named):
    model = fp.convert(Model(), embeddings=True)
    optimizer = fp.optim.Adam(
        (model.named_parameters if is_named else model.parameters)(), defer=True
    )
    name = "items.weight" if is_named else f"shape [{ROWS}, 16] (parameter 0)"
    check(told(model, optimizer, **how), culprit, name, *words)


def test_nothing_is_said_while_no_gain_is_lost():
    def harmless(model):
        scores = model.items(IDS) @ model.tags.weight.T
        return scores.sum() + model.items.weight.detach().mean() + model.items.weight.norm()

    fp.fuse(model := Model(), optimizer := optim.Adam(model.parameters()))
    assert not told(model, optimizer, harmless, lambda x: x.items.weight.abs().max())
    model = fp.convert(Model(), embeddings=True)
    assert not told(model, fp.optim.Adam(model.parameters()), softmax)
    assert not told(model, fp.optim.Adam(model.parameters(), defer=True))


def test_a_use_that_backward_does_not_reach_is_not_blamed():
    def logged(model):
        model.items.weight.std().item()
        return softmax(model)

    fp.fuse(model := Model(), optimizer := optim.Adam(model.parameters()))
    check(told(model, optimizer, logged), softmax)


def test_what_passes_does_not_use_the_warning_up():
    fp.fuse(model := Model(), optimizer := optim.Adam(model.parameters()))
    calls = iter([histogram, id, histogram])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        get_state_dict(model, optimizer)  # which takes a step with gradients of zeros
    assert not told(model, optimizer)
    assert not told(model, optimizer, after=lambda x: next(calls)(x))
    check(told(model, optimizer, softmax), softmax)


def test_reading_the_gradient_after_every_step_is_a_loss():
    fp.fuse(model := Model(), optimizer := optim.Adam(model.parameters()))
    optimizer.register_step_post_hook(lambda *_: histogram(model))
    check(told(model, optimizer), histogram)


def test_older_ways_to_scale_a_gradient_lose_nothing():
    def after(model):
        model.items.weight.grad.data /= 2
        model.items.weight.grad.detach_()

    fp.fuse(model := Model(), optimizer := optim.Adam(model.parameters()))
    assert not told(model, optimizer, after=after)


def test_a_sparse_table_under_sgd_is_taken_once_its_gradient_is_dense():
    (model := Model()).items.sparse = True
    fusion = fp.fuse(model, optimizer := optim.SGD(model.parameters(), 1e-4))
    assert not told(model, optimizer, lambda x: x.items.weight.norm())
    assert "SGD: deferred; a step costs a read and a copy for its L2 term" in str(fusion)


def test_a_warning_that_is_raised_comes_before_any_change():
    fp.fuse(model := Model(), optimizer := optim.Adam(model.parameters()))
    before = model.items.weight.detach().clone()
    model(softmax).backward()
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        optimizer.step()
    assert torch.equal(model.items.weight, before) and not optimizer.state


def test_each_table_has_a_line():
    model = Model()
    model.sparse, model.other = nn.Embedding(ROWS, 16, sparse=True), nn.Embedding(ROWS, 16)
    model.plain, model.frozen = nn.Embedding(ROWS, 16), nn.Embedding(3, 1)
    adam = optim.Adam([model.items.weight, model.tags.weight])
    sgd = optim.SGD([model.sparse.weight, model.plain.weight])
    with pytest.warns(match="other.weight .* we lack NAdam's rule"):
        fusion = fp.fuse(model, optimizers := [adam, sgd, optim.NAdam(model.other.parameters())])
    assert str(fusion).splitlines() == [
        "items.weight [140,000 × 16], Adam: deferred; a step costs only the rows that are "
        "looked up",
        "tags.weight [5 × 16], Adam: left to its optimizer: it is small, and would gain nothing",
        "sparse.weight [140,000 × 16], SGD: left to its optimizer: SGD on its sparse gradient "
        "costs only the rows that are looked up",
        "plain.weight [140,000 × 16], SGD: deferred; a step costs only the rows that are looked up",
        "other.weight [140,000 × 16], NAdam: left to its optimizer: we lack NAdam's rule",
        "frozen.weight [3 × 1]: in no optimizer that is fused",
    ]
    assert type(model.tags.weight) is type(model.sparse.weight) is nn.Parameter
    told(model, adam), told(model, adam, softmax)
    assert "deferred in 3 of 6 steps" in str(fusion)
    optimizers.pop()
    assert "other.weight [140,000 × 16]: in no optimizer" in str(fusion)
