"""Rows stay with their ids when threads, processes or tables share them."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.multiprocessing
from helpers import T
from ranks import context

import fused_pool as fp

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
PARTED = "has given its rows to other ids"


def hashed(*ids, capacity=2):
    table = fp.HashedEmbeddingBag(capacity, 2, mode="sum", seed=0)
    table(T([ids], dtype=torch.long))
    return table


def row(raw_id):
    return hashed(raw_id)(T([[raw_id]])).detach()


def _call(table, ids):
    torch.set_num_threads(1)
    table(T([ids]))


def _load(table, state):
    torch.set_num_threads(1)
    table.load_state_dict(state)


def in_child(function, *arguments, how="fork"):
    start = torch.multiprocessing.get_context("fork") if how == "fork" else context
    (child := start.Process(target=function, args=arguments)).start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("way", ["module", "weight", "pickle"])
def test_forked_only_one_process_gives_out_rows(way):
    table = hashed(5)
    {"module": table.share_memory, "weight": table.weight.share_memory_, "pickle": tuple}[way]()
    in_child(_call, table, [22], how="pickle" if way == "pickle" else "fork")
    before = table.state_dict()
    with pytest.raises(RuntimeError, match=PARTED):
        table(T([[11]]))
    torch.testing.assert_close(table.state_dict(), before)
    assert torch.equal(table(T([[5]])), row(5))  # which still has its row


def test_forked_eviction_ends_the_other_maps_until_they_load():
    table = hashed(5, 6).share_memory()
    state = table.state_dict()
    in_child(_call, table, [22])
    for use in (table.resident, table.state_dict, lambda: table.eval()(T([[5]]))):
        with pytest.raises(RuntimeError, match=PARTED):
            use()
    with pytest.raises(RuntimeError, match=PARTED):
        copy.deepcopy(table)(T([[5]]))
    table.load_state_dict(state)
    assert torch.equal(table(T([[5]])), row(5))


def _train_a_private_copy(table):
    _call(table.double(), [1, 2])


def test_forked_children_that_part_no_rows_are_no_fault():
    table = hashed(5, 6)
    in_child(_call, table, [1, 2])  # on its own pages
    table.share_memory()
    in_child(_call, table, [6, 5])
    in_child(_train_a_private_copy, table)
    assert torch.equal(table(T([[5], [7]])), torch.cat([row(5), row(7)]))


def test_forked_load_into_a_shared_quantised_table():
    table, new = fp.quantize(hashed(5)).share_memory(), fp.quantize(hashed(4, 5))
    table(ids := T([[4], [5]]))
    in_child(_load, table, new.state_dict())
    assert torch.equal(table(ids), new(ids))


def test_two_tables_assigned_one_state():
    state, first, second = hashed(5).state_dict(), hashed(), hashed()
    for table in (first, second):
        table.load_state_dict(state, assign=True)
    assert torch.equal(first(T([[5]])), second(T([[5]])))
    first(T([[6]]))
    with pytest.raises(RuntimeError, match=PARTED):
        second(T([[7]]))
    collection = fp.EmbeddingBagCollection({"a": hashed(), "b": second})
    with pytest.raises(RuntimeError, match=PARTED):
        collection({"a": T([[1]]), "b": T([[7]])})
    assert len(collection.embedding_bags["a"]) == 0
    assert torch.equal(first(T([[6]])), row(6))


def test_a_state_whose_weight_was_assigned_is_spent_by_eviction():
    state, table = hashed(5, 6).state_dict(), hashed()
    table.load_state_dict(state, assign=True)
    hashed().load_state_dict(state)
    table(T([[7]]))
    with pytest.raises(RuntimeError, match="without assign=True"):
        table.load_state_dict(state)
    hashed().load_state_dict(table.state_dict(keep_vars=True))


@pytest.mark.parametrize("then", [[], [6], [7]])
def test_a_state_whose_weight_was_assigned_is_spent_by_removal(then):
    state, table = hashed(5, 6).state_dict(), hashed()
    table.load_state_dict(state, assign=True)
    table.remove([6])
    table(T([then], dtype=torch.long))
    with pytest.raises(RuntimeError, match="without assign=True"):
        table.load_state_dict(state)
    hashed().load_state_dict(table.state_dict(keep_vars=True))


def _remove(table, ids):
    torch.set_num_threads(1)
    table.remove(ids)


def test_forked_removal_ends_the_other_maps():
    table = hashed(5, 6, capacity=9).share_memory()
    in_child(_remove, table, [99])
    assert torch.equal(table(T([[5]])), row(5))
    in_child(_remove, table, [5])
    for use in (lambda: table(T([[5]])), lambda: table.remove([6])):
        with pytest.raises(RuntimeError, match=PARTED):
            use()


@pytest.mark.parametrize("change", [lambda x: x(T([[7]])), lambda x: x.remove([5])])
def test_one_checkpoint_loads_again_after_evictions(tmp_path, change):
    fp.distributed.save(tmp_path, table := hashed(5, 6))
    for _ in range(3):
        change(table)
        fp.distributed.load(tmp_path, table)
        assert torch.equal(table(T([[5], [6]])), torch.cat([row(5), row(6)]))


def test_forked_eviction_stops_the_other_processs_step():
    table = hashed(5, 6).share_memory()
    table(T([[5]])).sum().backward()
    in_child(_call, table, [1, 2])
    with pytest.raises(RuntimeError, match=PARTED):
        fp.optim.SGD(table.parameters()).step()


def test_forked_and_copied_while_another_thread_evicts(tmp_path):
    table, done = hashed(capacity=20_000), threading.Event()
    rows = hashed(*range(60_000), capacity=60_000).weight.detach()

    def train():
        while not done.is_set():
            table(torch.randint(60_000, (1, 10_000)))

    with ThreadPoolExecutor(1) as threads:
        trained = threads.submit(train)
        try:
            for i in range(3):
                in_child(_call, table, [1])
                fp.distributed.save(tmp_path / str(i), table)
                fp.distributed.load(tmp_path / str(i), loaded := hashed(capacity=20_000))
                for ids, vectors in (loaded.resident(), copy.deepcopy(table).resident()):
                    assert torch.equal(vectors, rows[ids])
        finally:
            done.set()
    trained.result()


def test_a_quantised_table_follows_ids_that_are_written_in_place():
    table, new = fp.quantize(hashed(5)), fp.quantize(hashed(4, 5))
    table(ids := T([[4], [5]]))
    for name, tensor in table.state_dict().items():  # as torch.distributed.checkpoint loads
        tensor.copy_(new.state_dict()[name])
    assert torch.equal(table(ids), new(ids))


@pytest.fixture
def often_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", ["float", "quantised", "collection"])
def test_serving_while_another_thread_loads(often_switching, kind, assign):
    def make(*ids):
        table = hashed(*ids, capacity=300).eval()
        table = table if kind == "float" else fp.quantize(table)
        return fp.EmbeddingBagCollection({"a": table}) if kind == "collection" else table

    old, ids = range(100, 200), torch.arange(100, 200)[:, None]
    model, states = make(*old), [make(*x).state_dict() for x in (range(200), old)]
    call, done = {"a": ids} if kind == "collection" else ids, threading.Event()
    expected = model(call)

    def serve():
        results = []
        while not done.is_set():
            results.append(torch.equal(model(call), expected))
        return results

    with ThreadPoolExecutor(1) as threads:
        served = threads.submit(serve)
        try:
            for state in states * 30:
                model.load_state_dict(copy.deepcopy(state), assign=assign)
        finally:
            done.set()
    assert set(served.result()) == {True}


def test_first_calls_from_several_threads(often_switching):
    with ThreadPoolExecutor(4) as threads:
        for _ in range(50):
            table = fp.HashedEmbeddingBag(20_000, 1).eval()
            assert not torch.cat(list(threads.map(table, [T([[1]])] * 4))).any()


def test_training_calls_and_snapshots_take_turns(often_switching):
    table, rows = hashed(capacity=8), hashed(*range(99), capacity=99).weight.detach()

    def work(ids):
        state, out = table.state_dict(), table(ids[:, None])
        taken = state["recency"] >= 0
        return out.equal(rows[ids]) and state["weight"][taken].equal(rows[state["ids"][taken]])

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(work, torch.randint(99, (150, 8))))


def test_a_collection_of_more_tables_than_the_stack_has_frames():
    tables = {f"t{i}": fp.HashedEmbeddingBag(1, 1) for i in range(sys.getrecursionlimit())}
    assert fp.EmbeddingBagCollection(tables)(dict.fromkeys(tables, T([[3]]))).all()
