"""Tools that copy, average or load tensors in place keep a hashed table's rows with their ids."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import T, run_python
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import fused_pool as fp


def hashed(vectors=(), capacity=2, **options):
    """A table of width 1, from a dict of id: value. New rows are 0."""
    table = fp.HashedEmbeddingBag(capacity, 1, mode="sum", init_std=0, **options)
    if vectors:
        table.assign(list(vectors), T([[float(x)] for x in vectors.values()]))
    return table


def answers(table, *ids):
    was_training = table.training
    out = table.eval()(T(ids)[:, None]).flatten().tolist()
    table.train(was_training)
    return out


def step(table, optimizer, raw_id, gradient):
    optimizer.zero_grad()
    (gradient * table(T([[raw_id]]))).sum().backward()
    optimizer.step()


def copy_in(table, state):
    for name, own in table.state_dict().items():
        own.copy_(state[name])


def set_by_name(table, state):
    table.weight.data.copy_(state["weight"])
    for name, _ in table.named_buffers():
        setattr(table, name, state[name].clone())


def copy_through_data(table, state):
    for name, own in table.state_dict(keep_vars=True).items():
        own.data.copy_(state[name])


LOADS = pytest.mark.parametrize(
    "load", [nn.Module.load_state_dict, copy_in, set_by_name, copy_through_data]
)


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.5)}])
class TestAveragedModel:
    def test_made_before_training(self, options):
        average = AveragedModel(table := hashed(), **options)
        step(table, fp.optim.SGD(table.parameters(), 1), 0, -5)
        average.update_parameters(table)
        assert answers(average, 0) == [5]

    def test_of_a_table_whose_ids_stay(self, options):
        average = AveragedModel(table := hashed({7: 2, 8: 4}).freeze(), **options)
        average.update_parameters(table)
        step(table, fp.optim.SGD(table.parameters(), 1), 7, -4)
        average.update_parameters(table)
        assert answers(average, 7, 8) == [4, 4]

    @pytest.mark.parametrize("use_buffers", [False, True])
    def test_is_refused_after_an_eviction(self, options, use_buffers):
        average = AveragedModel(table := hashed({7: 2, 8: 4}), use_buffers=use_buffers, **options)
        average.update_parameters(table)
        step(table, fp.optim.SGD(table.parameters(), 1), 99, -6)
        average.update_parameters(table)
        for use in (
            lambda x: answers(x, 99),
            nn.Module.state_dict,
            lambda x: fp.quantize(x.module),
        ):
            with pytest.raises(RuntimeError, match="average"):
                use(average)

    @pytest.mark.parametrize(
        "move", [nn.Module.share_memory, lambda x: pickle.loads(pickle.dumps(x))]
    )
    def test_is_refused_also_once_it_is_shared_or_stored(self, options, move):
        average = AveragedModel(table := hashed({7: 2, 8: 4}), **options)
        average.update_parameters(table)
        multi_avg_fn, average.multi_avg_fn = average.multi_avg_fn, None  # which pickle refuses
        (average := move(average)).multi_avg_fn = multi_avg_fn
        step(table, fp.optim.SGD(table.parameters(), 1), 99, -6)
        average.update_parameters(table)
        with pytest.raises(RuntimeError, match="average"):
            answers(average, 99)


def test_a_target_network_follows_a_copy_of_every_tensor():
    target = copy.deepcopy(table := hashed({7: 2, 8: 4}))
    table.assign([99], T([[6.0]]))
    copy_in(target, table.state_dict())
    assert answers(target, 7, 8, 99) == [0, 4, 6]


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize("admit_after", [1, 2])
def test_distributed_checkpoint_loads_in_place(tmp_path, admit_after):
    source, table = (hashed(x, admit_after=admit_after) for x in ({7: 2, 8: 4}, {1: 9}))
    source(T([[7, 5]]))
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    assert answers(table, 1) == [9]
    dcp.load(table.state_dict(), checkpoint_id=tmp_path)
    assert answers(table, 1, 7) == [0, 2]
    source(T([[5, 6]])), table(T([[5, 6]]))
    assert_close(table.state_dict(), source.state_dict())


@LOADS
def test_an_older_format_loads_in_every_way(load):
    old = {"format_version": T(2), "recency": T([1, 0]), "counts": T([0, 2, 0])}
    load(table := hashed({1: 9}), hashed({7: 2, 8: 4}).state_dict() | old)
    table(T([[5]]))
    assert answers(table, 1, 7, 8) == [0, 2, 0] and table.format_version == 3


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.ids[0].add_(1),
        lambda x: x.ids.copy_(x.ids.flip(0)),
        lambda x: x.recency.fill_(-1),
    ],
)
def test_edited_ids_are_refused_until_a_load(edit):
    state = copy.deepcopy((table := hashed({7: 2, 8: 4})).state_dict())
    edit(table)
    with pytest.raises(RuntimeError, match="checksum"):
        table(T([[7]]))
    table.load_state_dict(state)
    assert answers(table, 7, 8) == [2, 4]


def test_an_export_has_the_ids_that_were_copied_in():
    copy_in(table := hashed({1: 9}).eval(), hashed({7: 2, 8: 4}).state_dict())
    ids = T([[8], [1]])
    assert torch.export.export(table, (ids,)).module()(ids).flatten().tolist() == [4, 0]


def momentum(kind, table):
    optimizer = kind(table.parameters(), 1, momentum=0.5)
    fp.optim.track_evictions(optimizer)
    return optimizer


@LOADS
@pytest.mark.parametrize("kind", [fp.optim.SGD, torch.optim.SGD])
@pytest.mark.parametrize("sparse", [False, True])
class TestOptimizerStateAtALoad:
    def test_is_not_another_ids(self, load, kind, sparse):
        best = copy.deepcopy((table := hashed({7: 2}, 1, sparse=sparse)).state_dict())
        step(table, optimizer := momentum(kind, table), 8, 100)
        load(table, best)
        step(table, optimizer, 7, 0)
        assert answers(table, 7) == [2]

    def test_follows_an_id_to_its_new_row(self, load, kind, sparse):
        optimizer = momentum(kind, table := hashed({7: 0, 8: 0}, sparse=sparse))
        step(table, optimizer, 7, 4)
        load(table, hashed({9: 1, 7: 10}).state_dict())
        optimizer.zero_grad()
        (0 * table(T([[7, 9]]))).sum().backward()
        optimizer.step()
        assert answers(table, 7, 9) == [8, 1]

    @pytest.mark.parametrize("is_first", [False, True])
    def test_that_is_loaded_too_stays(self, load, kind, sparse, is_first):
        source, table = hashed({9: 0, 7: 0}, sparse=sparse), hashed({7: 0, 8: 0}, sparse=sparse)
        theirs, ours = momentum(kind, source), momentum(kind, table)
        step(source, theirs, 9, 4), step(table, ours, 7, 100)
        loads = [
            lambda: ours.load_state_dict(copy.deepcopy(theirs.state_dict())),
            lambda: load(table, source.state_dict()),
        ]
        for each in loads if is_first else loads[::-1]:
            each()
        step(table, ours, 9, 0)
        assert answers(table, 9, 7) == [-6, 0]

    @pytest.mark.parametrize("vectors", [{}, {1: 1}])
    def test_that_is_loaded_first_waits_through_a_call(self, load, kind, sparse, vectors):
        source, table = hashed({9: 0}, sparse=sparse), hashed(vectors, sparse=sparse)
        step(source, theirs := momentum(kind, source), 9, 4)
        (ours := momentum(kind, table)).load_state_dict(copy.deepcopy(theirs.state_dict()))
        assert answers(table, 9) == [0]
        load(table, source.state_dict())
        step(table, ours, 9, 0)
        assert answers(table, 9) == [-6]

    @pytest.mark.parametrize("is_first", [False, True])
    def test_that_has_met_its_ids_is_not_a_later_loads(self, load, kind, sparse, is_first):
        source, table = hashed({9: 0}, sparse=sparse), hashed(sparse=sparse)
        step(source, theirs := momentum(kind, source), 9, 4)
        ours = momentum(kind, table)
        loads = [
            lambda: ours.load_state_dict(copy.deepcopy(theirs.state_dict())),
            lambda: table.load_state_dict(source.state_dict()),
        ]
        for each in loads if is_first else [*loads[::-1], lambda: answers(table, 9)]:
            each()
        load(table, hashed({7: 2}).state_dict())
        step(table, ours, 7, 0)
        assert answers(table, 7) == [2]


def test_state_that_was_copied_with_its_table_follows_a_load():
    step(table := hashed({9: 0}), optimizer := momentum(fp.optim.SGD, table), 9, 4)
    table, optimizer = copy.deepcopy((table, optimizer))
    table.load_state_dict(hashed({7: 2}).state_dict())
    step(table, optimizer, 7, 0)
    assert answers(table, 7) == [2]


def test_a_tracked_optimizer_that_is_no_longer_used_hides_no_other():
    step(table := hashed(), first := fp.optim.SGD(table.parameters(), 1), 7, 1)
    second = torch.optim.Adagrad(table.parameters(), 1)
    step(table, second, 7, 100)
    table(T([[8]]))  # takes a free row
    second.zero_grad()
    with pytest.raises(ValueError, match="track_evictions"):
        table(T([[9]]))
    step(table, fp.optim.SGD(table.parameters(), 1), 9, 3)
    assert answers(table, 7, 9) == [0, -3] and first


def test_an_eviction_under_an_untracked_optimizer_is_refused():
    optimizer = torch.optim.Adagrad((table := hashed(capacity=1)).parameters(), 1)
    step(table, optimizer, 7, 100)
    for change in (lambda: table(T([[8]])), lambda: table.remove([7])):
        with pytest.raises(ValueError, match="track_evictions"):
            change()
    fp.optim.track_evictions(optimizer)
    step(table, optimizer, 8, 1)
    assert answers(table, 7, 8) == [0, -1]


def test_a_load_under_an_untracked_optimizer_is_refused_before_it_trains():
    optimizer = torch.optim.Adagrad((table := hashed(capacity=1)).parameters(), 1)
    step(table, optimizer, 7, 100)
    table.load_state_dict(hashed({8: 3}, 1).state_dict())
    assert answers(table, 8) == [3]
    with pytest.raises(ValueError, match="track_evictions"):
        table(T([[8]]))


def test_fuse_tracks_evictions():
    optimizer = torch.optim.Adagrad((table := hashed(capacity=1)).parameters(), 1)
    fp.fuse(table, optimizer)
    step(table, optimizer, 7, 100), step(table, optimizer, 8, 1)
    assert answers(table, 7, 8) == [0, -1]


@pytest.mark.parametrize(
    "state",
    [
        {"exp_avg": torch.ones(1, 1, dtype=torch.uint8), "absmax": torch.ones(1)},  # 8 bits
        {"projection": torch.ones(1, 4)},
        {"history": [torch.ones(1, 1)]},
    ],
)
def test_state_that_cannot_be_reset_is_refused(state):
    optimizer = torch.optim.SGD((table := hashed({7: 2}, 1)).parameters(), 1)
    fp.optim.track_evictions(optimizer)
    optimizer.state[table.weight] = state | {"codes": torch.ones(256)}
    with pytest.raises(ValueError, match="cannot start afresh"):
        table(T([[8]]))
    assert answers(table, 7) == [2]


def test_tables_and_publishers_leave_torch_as_it_was():
    run_python(
        code="""
        import tempfile
        import numpy as np, torch, torch._dynamo
        from torch import nn
        from torch.nn.modules import module
        from torch.optim import optimizer

        def torch_now():
            owners = torch, torch.Tensor, nn.Parameter, nn.Module, module, optimizer
            owners += optimizer.Optimizer, nn.parallel.DistributedDataParallel, nn.init
            return {
                (owner, name): len(x) if "hook" in name and isinstance(x, dict) else id(x)
                for owner in owners
                for name, x in vars(owner).items()
            }

        nn.Embedding(1, 1).state_dict(), torch.optim.SGD([torch.ones(1)])
        before = torch_now()
        import fused_pool as fp

        np.save(file := tempfile.mktemp(".npy", dir="."), np.ones((5, 2), np.float32))
        tables = [kind(5, 2) for kind in (fp.EmbeddingBag, fp.Embedding, fp.HashedEmbeddingBag)]
        tables += [fp.HashedEmbedding(5, 2), *map(fp.quantize, tables), nn.Embedding(5, 2)]
        tables += [fp.EmbeddingBag.from_pretrained(np.load(file, mmap_mode="r"))]
        for table in tables:
            publisher = fp.sync.Publisher(table)
            table(torch.tensor([[1, 2]])), publisher.changes()
        fp.sync.Subscriber(fp.EmbeddingBag(5, 2)).apply(publisher.changes(full=True))
        after = torch_now()
        assert after == before, set(after.items()) ^ set(before.items())
        """
    )
