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


def assert_has(table, *ids):
    own, vectors = table.resident()
    assert sorted(own.tolist()) == list(ids)
    assert torch.equal(vectors, torch.cat([row(x) for x in own.tolist()]))


@pytest.mark.parametrize("how", ["fork", "pickle"])
def test_forked_processes_follow_each_others_ids(how):
    table = hashed(5, capacity=3).share_memory() if how == "fork" else hashed(5, capacity=3)
    in_child(_call, table, [22], how=how)
    assert torch.equal(table(T([[11]])), row(11))
    assert_has(table, 5, 11, 22)


def test_a_shared_weight_without_its_ids_is_refused():
    (table := hashed(5)).weight.share_memory_()
    with pytest.raises(ValueError, match=r"share_memory\(\) on the module"):
        table(T([[11]]))
    assert torch.equal(table(T([[5]])), row(5))


@pytest.mark.parametrize("use", [copy.deepcopy, torch.nn.Module.eval, torch.nn.Module.train])
def test_forked_eviction_is_followed(use):
    table = hashed(5, 6).share_memory()
    table(T([[5, 6]]))
    in_child(_call, table, [22])
    table = use(table)
    assert torch.equal(table(T([[22]])), row(22))
    assert_has(table, 6, 22)


def test_forked_change_during_a_call_is_refused():
    table = hashed(5, 6).share_memory()
    finish = table._prepare_rows(T([7]))
    in_child(_call, table, [22])
    with pytest.raises(RuntimeError, match="another process"):
        finish()
    assert_has(table, 6, 22)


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


def test_two_tables_assigned_one_state_are_one_table():
    state, first, second = hashed(5).state_dict(), hashed(), hashed()
    for table in (first, second):
        table.load_state_dict(state, assign=True)
    assert torch.equal(first(T([[5]])), second(T([[5]])))
    first(T([[6]])), second(T([[7]]))
    assert_has(first, 6, 7), assert_has(second, 6, 7)


@pytest.mark.parametrize("then", [[], [6], [7]])
def test_a_state_that_was_assigned_stays_true(then):
    state, table, other = hashed(5, 6).state_dict(), hashed(), hashed()
    table.load_state_dict(state, assign=True)
    table.remove([6])
    table(T([then], dtype=torch.long))
    other.load_state_dict(state)
    assert_has(other, 5, *then)


def _remove(table, ids):
    torch.set_num_threads(1)
    table.remove(ids)


def test_forked_removal_is_followed():
    table = hashed(5, 6, capacity=9).share_memory()
    in_child(_remove, table, [99])
    assert torch.equal(table(T([[5]])), row(5))
    in_child(_remove, table, [5])
    assert_has(table, 6)


@pytest.mark.parametrize("change", [lambda x: x(T([[7]])), lambda x: x.remove([5])])
def test_one_checkpoint_loads_again_after_evictions(tmp_path, change):
    fp.distributed.save(tmp_path, table := hashed(5, 6))
    for _ in range(3):
        change(table)
        fp.distributed.load(tmp_path, table)
        assert torch.equal(table(T([[5], [6]])), torch.cat([row(5), row(6)]))


def test_forked_eviction_drops_the_other_processs_gradient():
    table = hashed(5, 6).share_memory()
    optimizer = fp.optim.SGD(table.parameters(), 1)
    table(T([[5]])).sum().backward()
    in_child(_call, table, [1, 2])
    optimizer.step()
    assert_has(table, 1, 2)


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
        state, out = copy.deepcopy(table).state_dict(), table(ids[:, None])
        taken = state["recency"] >= 0
        return out.equal(rows[ids]) and state["weight"][taken].equal(rows[state["ids"][taken]])

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(work, torch.randint(99, (150, 8))))


def test_a_collection_of_more_tables_than_the_stack_has_frames():
    tables = {f"t{i}": fp.HashedEmbeddingBag(1, 1) for i in range(sys.getrecursionlimit())}
    assert fp.EmbeddingBagCollection(tables)(dict.fromkeys(tables, T([[3]]))).all()
