"""Neither another thread nor an interrupt sees changes half published or half applied."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from faults import cut_short
from helpers import T
from mirrors import Mirror, fresh_copy
from torch import nn

import fused_pool as fp

KINDS = {
    "plain": (lambda: fp.EmbeddingBag(3000, 64, mode="sum"), None),
    "torch's": (lambda: nn.EmbeddingBag(3000, 64, mode="sum"), None),
    "packed": (lambda: fp.EmbeddingBag(3000, 64, mode="sum"), 8),
    "hashed": (lambda: fp.HashedEmbeddingBag(3000, 64, mode="sum"), None),
    "packed, hashed": (lambda: fp.HashedEmbeddingBag(3000, 64, mode="sum"), 8),
}


@pytest.mark.parametrize(
    ("kind", "in_collection"),
    [*((x, False) for x in KINDS), ("plain", True), ("packed, hashed", True)],
)
def test_other_threads_see_a_table_before_or_after(kind, in_collection):
    """In version v, 1000 of the ids have a row of v's, and those of a hashed table move on."""
    make, bits = KINDS[kind]
    table, ids = make(), torch.arange(1200)[None]
    model = fp.EmbeddingBagCollection({"a": table}) if in_collection else table
    served, publisher, stream = fresh_copy(model, bits), fp.sync.Publisher(model), []
    table.weight.data.zero_()
    for version in range(1, 61):
        if "hashed" in kind:
            table.expire(0)
            table.assign(torch.randperm(1200)[:1000], torch.full((1000, 64), float(version)))
        else:
            table.weight.data[:1000] = version
        stream.append(publisher.changes(full=version % 10 == 0))
    subscriber, done = fp.sync.Subscriber(served), threading.Event()
    subscriber.apply(stream[0])

    def serve():
        seen = []
        while not done.is_set():
            seen += served({"a": ids} if in_collection else ids).unique().tolist()
            assert kind != "hashed" or len(served) == 1000
        return seen

    before = sys.getswitchinterval()
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(serve) for _ in range(2)]
        try:
            sys.setswitchinterval(1e-5)
            assert all(map(subscriber.apply, stream[1:]))
        finally:
            done.set()
            sys.setswitchinterval(before)
    for seen in (call.result() for call in calls):
        assert seen == sorted(seen) and set(seen) <= set(range(1000, 61_000, 1000))
        assert len(set(seen)) > 1


def _changed(bits):
    torch.manual_seed(0)
    model = nn.Sequential(fp.HashedEmbeddingBag(20, 2), nn.Linear(2, 1))
    model(T([[1, 2, 3, 4, 5]]))
    mirror = Mirror(model, bits)
    model(T([[4, 6]])).sum().backward()
    fp.optim.SGD(model.parameters(), 1).step()
    model[0].remove([1, 2])
    return mirror


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # the old map's end
def test_an_interrupted_apply_changes_all_or_nothing(bits, full):
    def make():
        mirror = _changed(bits)
        mirror.changes = mirror.publisher.changes(full)
        return mirror

    def answers(model):
        return str(model(torch.arange(8)[:, None]).tolist())

    old, new, seen = answers(make().served), answers(fresh_copy(make().model, bits)), set()
    for x in cut_short(make, lambda x: x.subscriber.apply(x.changes), KeyboardInterrupt):
        seen.add(now := answers(x.served))
        if now == old:
            x.subscriber.apply(x.changes)
        x.model(T([[7]]))
        x.refresh()
    assert seen == {old, new}


def test_an_interrupted_publisher_loses_nothing_in_silence():
    for x in cut_short(lambda: _changed(8), lambda x: x.publisher.changes(), KeyboardInterrupt):
        try:
            x.refresh()
        except ValueError as error:
            assert "gap" in str(error)
            x.refresh(full=True)
