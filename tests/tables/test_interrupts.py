"""Whatever cuts a change short, a table's rows, map, gradient and optimizer state move together."""

import copy
import random
import signal
from types import SimpleNamespace

import faults
import pytest
import torch
from faults import at_each_place, cut_short
from helpers import T
from torch.utils._pytree import tree_map_only

import fused_pool as fp

ERRORS = pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])


def training(sparse=True):
    """A full table with optimizer state, a gradient, and a backward pass yet to run."""
    table = fp.HashedEmbeddingBag(4, 2, mode="sum", sparse=sparse, seed=0)
    optimizer = fp.optim.Adagrad(table.parameters(), 0.5)
    table(T([[1, 2, 3, 4]])).sum().backward()
    optimizer.step()
    return SimpleNamespace(table=table, optimizer=optimizer, pending=table(T([[1, 2, 3]])).sum())


def text(values):
    return repr(tree_map_only(torch.Tensor, torch.Tensor.tolist, values))


def seen(x):
    """All that can be seen of it: first as it lies, and then after it has trained on."""
    grad, state = x.table.weight.grad, x.optimizer.state_dict()["state"]
    now = [x.table.weight, grad if grad is None else grad.to_dense(), *state.get(0, {}).values()]
    now = text([*now, x.table.state_dict()])
    try:
        x.pending.backward()
    except RuntimeError as error:
        now += str(error)
    x.table(T([[3, 8, 9]])).sum().backward()
    x.optimizer.step()
    return now + text(x.table.resident())


def assert_whole(make, action, error, see=seen):
    before, after = make(), make()
    action(after)
    before, after = see(before), see(after)
    outcomes = {see(x) for x in cut_short(make, action, error)}
    assert before != after and outcomes | {after} == {before, after}


@ERRORS
def test_a_call_that_evicts(error):
    assert_whole(
        lambda: training(sparse=error is MemoryError), lambda x: x.table(T([[7, 3, 8]])), error
    )


@pytest.mark.parametrize(("assign", "error"), [(False, KeyboardInterrupt), (True, MemoryError)])
def test_loading(assign, error):
    other = fp.HashedEmbeddingBag(3, 2, seed=1)
    other(T([[8, 5]]))
    assert_whole(
        training, lambda x: x.table.load_state_dict(other.state_dict(), assign=assign), error
    )


EDITS = {
    "remove": lambda x: x.table.remove([1, 4, 99]),
    "expire": lambda x: x.table.expire(1),
    "assign": lambda x: x.table.assign([7, 2, 8], torch.arange(6.0).view(3, 2)),
}


@ERRORS
@pytest.mark.parametrize("edit", EDITS)
def test_editing(edit, error):
    assert_whole(lambda: training(sparse=error is MemoryError), EDITS[edit], error)


def test_resetting():
    assert_whole(training, lambda x: x.table.reset_parameters(), KeyboardInterrupt)


def test_a_first_step():
    def make():
        x = training()
        x.optimizer = fp.optim.Adam(x.table.parameters())
        return x

    assert_whole(make, lambda x: x.optimizer.step(), KeyboardInterrupt)


@pytest.mark.parametrize("action", [lambda x: x.table(T([[7, 3]])), lambda x: x.optimizer.step()])
def test_gradients_stay_enabled(action, monkeypatch):
    monkeypatch.setattr("faults.PACKAGE", (faults.PACKAGE, torch.autograd.grad_mode.__file__))
    with torch.enable_grad():  # so that a failure ends here
        assert all(torch.is_grad_enabled() for _ in cut_short(training, action, KeyboardInterrupt))


def test_loading_an_optimizer():
    saved = training().optimizer.state_dict()
    saved["state"][0]["sum"] += 3
    assert_whole(training, lambda x: x.optimizer.load_state_dict(saved), KeyboardInterrupt)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # the old map's end
def test_loading_a_quantised_table():
    old, new = fp.HashedEmbeddingBag(3, 2), fp.HashedEmbeddingBag(3, 2)
    old(T([[5, 6]])), new(T([[4, 5, 6]]))
    old, state, ids = fp.quantize(old), fp.quantize(new).state_dict(), T([[4], [5], [6]])

    def make():
        (table := copy.deepcopy(old))(ids)
        return table

    def see(table):
        return text((table(ids), table.state_dict(), len(table._load_state_dict_pre_hooks)))

    assert_whole(make, lambda x: x.load_state_dict(state), KeyboardInterrupt, see)


@ERRORS
def test_following_a_state_that_was_copied_in(error):
    other = fp.HashedEmbeddingBag(4, 2, seed=1)
    other(T([[4, 8, 1]]))

    def make():
        x = training()
        for name, own in x.table.state_dict().items():
            own.copy_(other.state_dict()[name])
        return x

    def see(x):
        len(x.table)
        return seen(x)

    outcomes = cut_short(make, lambda x: len(x.table), error)
    assert set(map(see, outcomes)) == {see(make())}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_real_signal():
    """The timer repeats, since Python drops an interrupt that lands in a finalizer."""
    table, rng = fp.HashedEmbeddingBag(64, 4, mode="sum", seed=0), random.Random(0)
    fresh = fp.HashedEmbeddingBag(10_000, 4, mode="sum", seed=0)
    rows = fresh(torch.arange(10_000)[:, None]).detach()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0002, 0.001), 0.2)
                while True:
                    table(torch.randint(10_000, (4, 8)))
            signal.setitimer(signal.ITIMER_REAL, 0)
            ids, vectors = table.resident()
            assert torch.equal(vectors, rows[ids]) and torch.is_grad_enabled()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    table(T([[1, 2]])).sum().backward()
    assert table.weight.grad.to_dense().sum() == 8


@pytest.mark.parametrize("action", ["call", "load", "remove"])
def test_a_signal_handler_may_take_a_state_dict_and_return(action):
    state = training().table.state_dict()
    act = {
        "call": lambda x: x.table(T([[7, 3, 8]])),
        "load": lambda x: x.table.load_state_dict(state),
        **EDITS,
    }[action]
    act(after := training())
    outcomes = at_each_place(training, act, lambda x: x.table.state_dict())
    assert set(map(seen, outcomes)) == {seen(after)}


def test_loading_into_an_inference_tensor():
    with torch.inference_mode():
        table = fp.HashedEmbeddingBag(4, 2)
    table.load_state_dict(state := training().table.state_dict())
    torch.testing.assert_close(table.state_dict(), state)
