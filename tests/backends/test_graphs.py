"""Whole training steps in a CUDA graph. Without a GPU, `streams.capture` stands in for one."""

import copy
from functools import partial

import pytest
import torch
from devices import DEVICE
from formulas import RULES, Formula, make
from helpers import HALVES, T, same_bits
from streams import capture
from test_device_steps import CLIPS, Model, bag_of, batches, everything, train
from torch.testing import assert_close

import fused_pool as fp

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton")]


def captured(step, *inputs):
    """Take one step, and return a function that replays it on other inputs."""
    static = [x.clone() for x in inputs]
    with fp.deferred_checks():
        step(*static)
        result, replay = capture(lambda: step(*static))

    def again(*others):
        for own, other in zip(static, others, strict=True):
            own.copy_(other)
        replay()
        return result

    return again


@pytest.mark.parametrize(("name", "options"), RULES)
def test_replays_follow_every_rule(name, options):
    bags = [bag_of(torch.randn(9, 3).double(), sparse=sparse) for sparse in (False, True)]
    formulas = [Formula(name, options, bag.weight.cpu()) for bag in bags]
    optimizer = make(name, [bag.weight for bag in bags], **options, capturable=True)
    model = fp.EmbeddingBagCollection(dict(zip("ab", bags, strict=True)))

    def step(ids, upstream):
        optimizer.zero_grad()
        model({"a": ids, "b": ids}).backward(upstream.repeat(1, 2))
        optimizer.step()

    replay = None
    for ids in torch.randint(9, (4, 2, 2)):
        inputs = ids.to(DEVICE), (upstream := torch.randn(2, 3).double()).to(DEVICE)
        replay(*inputs) if replay else (replay := captured(step, *inputs))
        grad = torch.zeros(9, 3).double()
        grad.index_add_(0, ids.flatten(), upstream.repeat_interleave(2, 0))
        for bag, formula in zip(bags, formulas, strict=True):
            formula.step(grad, ids.flatten().tolist() if bag.sparse else range(9))
            assert_close(bag.weight.detach().cpu(), formula.w)
    assert [int(x["step"]) for x in optimizer.state.values()] == [4, 4]


@pytest.mark.parametrize("clip", ["none", "ours", "torch"])
def test_a_whole_model_under_a_schedule(clip):
    model, (first, *others) = Model(dtype=torch.float64), batches(3)
    twin = copy.deepcopy(model)
    optimizer, plain = (make("AdamW", x.parameters(), capturable=x is model) for x in (model, twin))
    schedules = [torch.optim.lr_scheduler.ExponentialLR(x, 0.5) for x in (optimizer, plain)]
    replay = captured(lambda ids: train(model, optimizer, ids, CLIPS[clip]), first)
    train(twin, plain, first, CLIPS[clip])
    for ids in others:
        for schedule in schedules:
            schedule.step()
        assert_close(replay(ids), train(twin, plain, ids, CLIPS[clip]))
    loosely = {"check_device": False, "check_dtype": False}  # for the counts
    assert_close(everything(model, optimizer), everything(twin, plain), **loosely)


@pytest.mark.parametrize("dtype", HALVES)
def test_each_replay_rounds_anew_and_as_an_eager_step_does(dtype):
    def made():
        bag = bag_of(torch.ones(1, 512, dtype=dtype), sparse=True)
        optimizer = fp.optim.SGD(bag.parameters(), torch.finfo(dtype).eps / 8, capturable=True)
        return bag, lambda ids: train(lambda x: bag(x).sum(), optimizer, ids)

    ids, (bag, step), (twin, eager) = T([[0]], device=DEVICE), made(), made()
    replay = captured(step, ids)
    eager(ids)
    for _ in range(3):
        replay(ids), eager(ids)
    assert same_bits(bag.weight, twin.weight)
    # Each step moves a weight down one place with a chance of 1/4.
    places = (1 - bag.weight.detach().float()) / (torch.finfo(dtype).eps / 2)
    assert 0.85 < places.mean() < 1.15 and {*places.flatten().tolist()} >= {0, 1, 2, 3}


def test_a_bad_id_in_a_replay_changes_nothing_and_is_reported():
    model, (good, bad) = Model(), batches(2)
    optimizer = make("Adam", model.parameters(), capturable=True)
    replay = captured(lambda ids: train(model, optimizer, ids), good)
    bad[0, 1], before, losses = -1, everything(model, optimizer), []
    with pytest.raises(IndexError, match="in a replayed graph"), fp.deferred_checks():
        losses += [replay(ids).clone() for ids in (bad, good)]
    assert torch.stack(losses).isnan().all()
    assert_close(everything(model, optimizer), before, rtol=0, atol=0)
    with fp.deferred_checks():
        assert replay(good).isfinite()
    assert {int(x["step"]) for x in optimizer.state.values()} == {2}


@pytest.mark.parametrize("name", ["Adam", "SGD", "RowwiseAdagrad"])
@pytest.mark.parametrize("saved", [False, True])
def test_a_checkpoint_passes_between_optimizers_that_are_capturable_and_not(name, saved):
    def made(weight, capturable):
        options = {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
        bag = bag_of(weight.detach(), sparse=True)
        return bag, make(name, bag.parameters(), **options, capturable=capturable, defer=True)

    def step(bag, optimizer):
        train(lambda x: bag(x).sin().sum(), optimizer, T([[0, 2]], device=DEVICE))

    step(*(first := made(torch.randn(3, 2), saved)))
    second = made(first[0].weight, not saved)
    second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    if name != "Adam":  # whose setting is loaded too
        assert isinstance(second[1].param_groups[0]["lr"], float)
    step(*first), step(*second)
    assert_close(first[0].weight, second[0].weight)


def test_a_graph_keeps_its_rate_whatever_is_assigned():
    bag, ids = bag_of(torch.zeros(1, 1)), T([[0]], device=DEVICE)
    optimizer = fp.optim.SGD(bag.parameters(), lr=1, capturable=True)
    step, group = partial(train, lambda x: bag(x).sum(), optimizer), optimizer.param_groups[0]
    replay = captured(step, ids)
    group["lr"].fill_(10)
    replay(ids)
    group["lr"] = group["lr"] * 10
    step(ids)
    replay(ids)
    assert bag.weight.item() == -(1 + 10 + 100 + 10)


def test_a_rate_that_was_given_as_a_tensor_is_read_and_never_written():
    bags, rate = [bag_of(torch.zeros(1, 1)) for _ in range(2)], T(1.0, device=DEVICE)
    optimizer = fp.optim.SGD([{"params": x.weight} for x in bags], lr=rate, capturable=True)
    step = partial(train, lambda x: sum(bag(x).sum() for bag in bags), optimizer)
    step(ids := T([[0]], device=DEVICE))
    optimizer.param_groups[0]["lr"] = 100
    rate.fill_(10)
    step(ids)
    assert [x.item() for x in (rate, bags[0].weight, bags[1].weight)] == [10, -101, -11]


@pytest.mark.parametrize("rules", [torch.optim, fp.optim])
def test_a_bad_id_in_a_replay_raises_before_a_step_that_could_not_skip_itself(rules):
    bag, ids = bag_of(torch.zeros(3, 1)), T([[0]], device=DEVICE)
    optimizer = rules.SGD(bag.parameters(), lr=1)
    replay = captured(lambda x: (optimizer.zero_grad(), bag(x).exp().sum().backward()), ids)
    with pytest.raises(IndexError), fp.deferred_checks():
        replay(ids + 3)
        bag.weight.grad.fill_(1)
        optimizer.step()
    assert not bag.weight.any()


def test_a_graphs_gradient_is_not_read_outside_it():
    bag, ids = bag_of(torch.zeros(2, 1), sparse=True), T([[0]], device=DEVICE)
    optimizer = fp.optim.SGD(bag.parameters(), lr=1, defer=True)
    replay = captured(lambda x: (optimizer.zero_grad(), bag(x).sum().backward()), ids)
    replay(ids + 1)
    with pytest.raises(RuntimeError, match="within one CUDA graph"):
        bag.weight.grad.to_dense()
    optimizer.step()
    assert bag.weight.tolist() == [[0], [-1]]


def test_a_dense_gradient_is_written_in_a_graph_and_a_sparse_one_is_refused():
    bag, ids = bag_of(torch.zeros(3, 1)), T([[0, 0]], device=DEVICE)
    replay = captured(lambda x: torch.autograd.grad(bag(x).sum(), bag.weight)[0], ids)
    assert replay(T([[2, 1]], device=DEVICE)).tolist() == [[0], [1], [1]]
    bag.sparse = True
    with pytest.raises(RuntimeError, match="cannot write a sparse gradient"):
        captured(lambda x: torch.autograd.grad(bag(x).sum(), bag.weight), ids)


def test_a_publisher_misses_no_replay():
    bag, served = (fp.EmbeddingBag(50, 2, sparse=True, device=DEVICE) for _ in "ab")
    optimizer = fp.optim.SGD(bag.parameters(), lr=1, capturable=True)
    publisher, subscriber = fp.sync.Publisher(bag), fp.sync.Subscriber(served)
    ids = T([[0]], device=DEVICE)
    replay = captured(lambda x: train(lambda x: bag(x).sum(), optimizer, x), ids)
    for row in 7, 8:
        subscriber.apply(publisher.changes())
        replay(ids + row)
    subscriber.apply(publisher.changes())
    assert torch.equal(served.weight, bag.weight)
