"""A publisher misses no write, and sends no more rows than it must."""

import copy
import ctypes
import gc
import pickle

import numpy as np
import pytest
import torch
from helpers import DTYPES, T
from mirrors import Mirror
from torch import nn
from torch.nn.utils import prune

import fused_pool as fp
from fused_pool._weight import journal

IDS = T([[3, 17, 3], [40, 17, 5]])
TOUCHED = [3, 5, 17, 40]


def rows_sent(changes, key="weight"):
    """None for a whole table."""
    return changes[f"{key}:ids"].tolist() if f"{key}:ids" in changes else None


def step(table, optimizer, ids=IDS):
    optimizer.zero_grad()
    table(ids).float().sin().sum().backward()
    optimizer.step()


@pytest.fixture
def no_hashing(monkeypatch):
    monkeypatch.setattr(journal, "_hashes", lambda _: pytest.fail("it has read the whole table"))


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "AdamW", "FTRL"])
def test_our_optimizers_mark_their_rows(default_backend, no_hashing, name, defer):
    mirror = Mirror(table := fp.EmbeddingBag(50, 3, sparse=True))
    optimizer = getattr(fp.optim, name)(table.parameters(), lr=0.1, defer=defer)
    step(table, optimizer)
    assert rows_sent(mirror.refresh()) == TOUCHED
    assert rows_sent(mirror.refresh()) == []
    step(table, optimizer, T([[49]])), step(table, optimizer, T([[0]]))
    assert rows_sent(mirror.refresh()) == [0, 49]


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_step_on_several_threads(no_hashing, dtype, defer):
    torch.set_num_threads(3)
    mirror = Mirror(table := fp.EmbeddingBag(600_011, 5, sparse=True, dtype=dtype), 8)
    ids = torch.cat([torch.randint(600_011, (900, 50)), torch.full((100, 50), 600_010)])
    step(table, fp.optim.SGD(table.parameters(), 1, defer=defer), ids)
    assert rows_sent(mirror.refresh()) == ids.unique().tolist()


@pytest.mark.parametrize("bits", [None, 8])
def test_max_norm_marks_its_rows(no_hashing, bits):
    mirror = Mirror(table := fp.EmbeddingBag(50, 9, max_norm=0.5), bits)
    table(IDS)
    assert rows_sent(mirror.refresh()) == TOUCHED
    mirror.served(IDS + 1), table(IDS + 1)  # a float one rescales its own rows
    mirror.refresh()
    table.max_norm = 0.25
    if bits is None:  # else the rows are rescaled as they are packed
        with pytest.raises(ValueError, match="max_norm"):
            mirror.refresh()
        mirror.served.max_norm = 0.25
    assert rows_sent(mirror.refresh(full=bits is None)) is None


@pytest.mark.parametrize("kind", [nn.Embedding, fp.Embedding, fp.EmbeddingBag])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"fused": True}),  # which the version counter misses
        (torch.optim.SparseAdam, {}),
        (fp.optim.Adam, {"fused": True}),
        (fp.optim.Adam, {"defer": True}),
    ],
)
def test_other_steps_are_found_by_comparing(kind, optimizer, options):
    is_sparse = optimizer is torch.optim.SparseAdam
    mirror = Mirror(table := kind(50, 3, sparse=is_sparse))
    optimizer = optimizer(table.parameters(), **options)
    step(table, optimizer)
    assert rows_sent(mirror.refresh()) == TOUCHED
    step(table, optimizer, T([[9]]))  # momentum moves a dense table's earlier rows too
    assert rows_sent(mirror.refresh()) == ([9] if is_sparse else sorted([9, *TOUCHED]))


def set_data(table):
    table.weight.data = table.weight.detach() + 1


WRITES = {
    "in place": lambda x: x.weight.detach()[7].add_(1),
    "init": lambda x: nn.init.ones_(x.weight),
    "load": lambda x: x.load_state_dict({"weight": torch.ones(50, 3)}),
    "assign": lambda x: x.load_state_dict({"weight": torch.ones(50, 3)}, assign=True),
    "data": lambda x: x.weight.data[7].add_(1),
    "row's data": lambda x: x.weight[7].data.add_(1),
    "alias's data": lambda x: x.weight.detach().data[7].add_(1),
    "dlpack": lambda x: torch.from_dlpack(x.weight.detach())[7].add_(1),
    "foreach": lambda x: torch._foreach_add_([x.weight.data[7]], 1),
    "entry's data": lambda x: x.state_dict()["weight"].data[7].add_(1),
    "set data": set_data,
    "numpy": lambda x: x.weight.detach().numpy()[7].__iadd__(1),
    "round trip": lambda x: x.half().float(),
}
WHOLE = "init", "load", "assign", "set data", "round trip"


@pytest.mark.parametrize("then_step", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_no_write_is_missed(name, then_step):
    mirror = Mirror(table := fp.EmbeddingBag(50, 3, sparse=True))
    for i in range(2):
        WRITES[name](table)
        if then_step:
            step(table, fp.optim.SGD(table.parameters(), 1))
        sent = rows_sent(mirror.refresh())
        assert i or sent == (None if name in WHOLE else sorted([7, *TOUCHED * then_step]))
    assert rows_sent(mirror.refresh()) == []


@pytest.mark.parametrize(
    "alias",
    [
        lambda x: x.data,
        lambda x: x.detach().data,
        lambda x: x.detach().numpy(),
        lambda x: nn.Parameter(x.data, False),
    ],
)
def test_an_alias_that_is_older_than_the_publisher(alias):
    other = alias((table := fp.EmbeddingBag(50, 3)).weight)
    mirror = Mirror(table)
    for row in (4, 8):
        assert rows_sent(mirror.refresh()) == []
        other[row] += 1
        assert rows_sent(mirror.refresh()) == [row]


@pytest.mark.parametrize("kind", [nn.Embedding, lambda *x: fp.quantize(fp.EmbeddingBag(*x))])
def test_torchs_and_quantised_tables_are_always_compared(kind):
    mirror = Mirror(table := kind(50, 3))
    table.state_dict()["weight"].data[4] = 0
    assert rows_sent(mirror.refresh()) == [4]


def test_a_read_only_map_that_another_writes(tmp_path):
    np.save(path := tmp_path / "table.npy", np.ones((50, 3), np.float32))
    mirror = Mirror(fp.EmbeddingBag.from_pretrained(np.load(path, mmap_mode="r")))
    np.load(path, mmap_mode="r+")[4] = 2
    assert rows_sent(mirror.refresh()) == [4]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_data_works_as_before():
    class Bare(nn.Parameter):
        pass

    mirror = Mirror(table := fp.EmbeddingBag(50, 3))
    doubled = torch.compile(lambda x: x.data * 2, backend="aot_eager", fullgraph=True)
    assert doubled(Bare(torch.ones(2))).tolist() == [2, 2]
    table.forward = lambda x: x + table.weight.data
    if hasattr(torch.jit, "trace"):  # which torch 2.16 has removed
        assert torch.equal(torch.jit.trace(table, torch.zeros(1))(torch.zeros(1)), table.weight)
    del table.forward
    mirror.refresh(), mirror.refresh(), mirror.refresh()
    kept = table.weight.detach()
    table.weight.data = torch.ones(2)
    assert table.weight.data.tolist() == [1, 1]
    table.weight.data = kept
    mirror.refresh()


def test_a_computed_weight_is_that_of_eval():
    table, served = fp.EmbeddingBag(50, 3), fp.EmbeddingBag(50, 3)
    nn.utils.parametrize.register_parametrization(table, "weight", nn.Dropout())
    before = copy.deepcopy(nn.utils.parametrizations.spectral_norm(table).state_dict())
    fp.sync.Subscriber(served).apply(fp.sync.Publisher(table).changes())
    torch.testing.assert_close(table.state_dict(), before, rtol=0, atol=0)
    assert all(x.training for x in table.modules())
    assert torch.equal(served.weight, table.eval().weight)


def _write(table):
    torch.set_num_threads(1)
    table.weight.detach()[4] += 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_writer():
    mirror = Mirror(table := fp.EmbeddingBag(50, 3).share_memory())
    (
        child := torch.multiprocessing.get_context("fork").Process(None, _write, None, [table])
    ).start()
    child.join(60)
    assert rows_sent(mirror.refresh()) == [4]


def test_short_lived_aliases_are_found():
    mirror = Mirror(table := fp.EmbeddingBag(5000, 3))
    table.weight[3].data.zero_()
    torch.from_dlpack(table.weight.detach())[[6, 7]] = table.weight.detach()[[7, 6]]
    assert rows_sent(mirror.refresh()) == [3, 6, 7]


def test_compare_finds_what_a_kept_pointer_writes():
    address = (table := fp.EmbeddingBag(5000, 3)).weight.data_ptr()
    mirror = Mirror(table, compare=True)
    ctypes.memset(address + 4 * table.weight[0].nbytes, 0, 4)
    assert rows_sent(mirror.refresh()) == [4]


def test_reading_and_copying_send_no_rows():
    mirror = Mirror(table := fp.EmbeddingBag(50, 3))
    table.weight.data.norm(), pickle.dumps(table), copy.deepcopy(table), table.float()
    assert rows_sent(mirror.refresh()) == []
    assert type(pickle.loads(pickle.dumps(table)).weight) is nn.Parameter


def test_a_compiled_model_and_step():
    table = fp.Embedding(50, 3)
    compiled = torch.compile(table, backend="aot_eager", fullgraph=True)
    publisher, served = fp.sync.Publisher(compiled), fp.Embedding(50, 3)
    (subscriber := fp.sync.Subscriber(served)).apply(publisher.changes())
    optimizer = torch.optim.SGD(table.parameters(), 1)
    compiled(IDS).sum().backward()
    torch.compile(optimizer.step, backend="aot_eager")()
    scaled = torch.compile(lambda x: x.weight.data * 2, backend="aot_eager", fullgraph=True)
    assert torch.equal(scaled(table), 2 * table.weight)
    subscriber.apply(publisher.changes())
    assert torch.equal(served.weight, table.weight)


def test_publishers_are_independent_and_end_with_their_last_user(no_hashing):
    table = fp.EmbeddingBag(50, 3, sparse=True)
    often, seldom = Mirror(table), Mirror(table, 4, packs=True)
    for row in (1, 2):
        step(table, fp.optim.SGD(table.parameters(), 1), T([[row]]))
        assert rows_sent(often.refresh()) == [row]
    assert rows_sent(seldom.refresh()) == [1, 2]
    with pytest.raises(TypeError, match="new one"):
        copy.deepcopy(often.publisher)
    del often, seldom
    gc.collect()
    assert journal.journal_of(table.weight) is None and type(table.weight) is nn.Parameter


def test_only_ids_that_were_published_are_removed(no_hashing):
    (table := fp.HashedEmbeddingBag(10, 2))(torch.arange(10)[None])
    mirror = Mirror(table, 8)
    for batch in range(100, 200):
        table(T([[*range(3, 10), batch]]))
    table(T([[1]]))  # which was evicted, and is back
    changes = mirror.refresh()
    assert sorted(rows_sent(changes)) == [1, 198, 199]
    assert sorted(changes["weight:removed"].tolist()) == [0, 2]


def test_rows_that_could_not_be_packed_are_sent_again():
    mirror = Mirror(table := fp.HashedEmbeddingBag(10, 2), 4, packs=True)
    table.assign([5, 6], T([[1, 2], [3, 1e9]]))
    with pytest.raises(ValueError, match=r"weight: id 6 .*float16"):
        mirror.publisher.changes()
    table.remove([6])
    assert rows_sent(mirror.refresh()) == [5]


def test_a_pruned_table_is_sent_as_pruned():
    table, served = fp.EmbeddingBag(50, 3), fp.EmbeddingBag(50, 3)
    publisher, subscriber = fp.sync.Publisher(table), fp.sync.Subscriber(served)
    for change in (
        lambda: prune.random_unstructured(table, "weight", 0.5),
        lambda: step(table, fp.optim.SGD(table.parameters(), 1)),
        lambda: prune.remove(table, "weight"),
        lambda: nn.utils.parametrizations.weight_norm(table, dim=None),
        lambda: step(table, fp.optim.SGD(table.parameters(), 1)),
    ):
        change()
        subscriber.apply(publisher.changes())
        assert torch.equal(served(IDS), table(IDS))
    with pytest.raises(TypeError, match="parametrized"):
        fp.sync.Subscriber(table)
