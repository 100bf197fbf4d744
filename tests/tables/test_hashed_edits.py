"""Removing, expiring, importing and freezing a hashed table's ids, counting misses, and shrinking.

tests/tables/test_hashed_machine.py mixes them with training.
"""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import T, same_bits
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_pool as fp


def filled(*batches, capacity=4, **options):
    table = fp.HashedEmbeddingBag(capacity, 2, **{"mode": "sum", "seed": 0, **options})
    for ids in batches:
        table(T([ids], dtype=torch.long))
    return table


def ids_of(table):
    return sorted(table.resident()[0].tolist())


@pytest.mark.parametrize(
    "ids",
    [
        -1,
        [-1, -1, 99],
        {-1},
        range(-3, 0),
        T([[-1]], dtype=torch.int8),
        np.array([2**64 - 1], np.uint64),
        [np.uint64(2**64 - 1)],
        pa.array([-1]),
    ],
)
def test_forms_of_ids(ids):
    table = filled([-1, 5])
    assert table.remove(ids) == 1 and ids_of(table) == [5]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.remove([1.0]), TypeError, "must have an integer dtype"),
        (lambda t: t.remove(T([True])), TypeError, "integer dtype"),
        (lambda t: t.remove([1, 2**64]), ValueError, "does not fit in 64 bits"),
        (lambda t: t.remove("1"), TypeError, "str"),
        (lambda t: t.expire(-1), ValueError, "older_than"),
        (lambda t: t.expire(1.5), TypeError, "older_than"),
        (lambda t: t.freeze("no"), TypeError, "True or False"),
        (lambda t: t.assign([1], torch.ones(1, 3)), ValueError, r"\[n, 2\]"),
        (lambda t: t.assign([1, 5], torch.ones(1, 2)), ValueError, r"\[n, 2\]"),
        (lambda t: t.assign([1], torch.ones(1, 2).long()), TypeError, "floats"),
        (lambda t: t.assign([5, 0], torch.ones(2, 2)), ValueError, "padding"),
        (lambda t: t.assign([5, 1, 5], torch.randn(3, 2)), ValueError, "id 5 .* two different"),
        (lambda t: t.assign(range(1, 6), torch.ones(5, 2)), ValueError, "capacity of 4"),
        (lambda t: t.freeze().assign([5, 6, 7], torch.ones(3, 2)), ValueError, "2 free rows"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    table = filled([1, 2], padding_idx=0)
    before = copy.deepcopy(table.state_dict())
    with pytest.raises(error, match=message):
        call(table)
    assert_close(table.state_dict(), before, rtol=0, atol=0)


def test_a_table_without_values_is_refused():
    with pytest.raises(NotImplementedError, match="meta"):
        filled(device="meta").remove([1])


def test_nothing_of_a_removed_id_is_saved():
    secret, waiting = 0x5EC2E7_0000_0001, 0x5EC2E7_0000_0002
    table = filled([secret, 5] * 2 + [waiting], admit_after=2)
    optimizer = fp.optim.Adam(table.parameters())
    (table(T([[secret], [5]])) * torch.randn(2, 2)).sum().backward()
    optimizer.step()
    state = optimizer.state[table.weight]
    traces = [T([secret]), T([waiting]), table.weight[0], state["exp_avg"][0]]
    traces = [x.detach().clone().numpy().tobytes() for x in traces]

    def found():
        torch.save([table.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        return [x in file.getvalue() for x in traces]

    assert all(found())
    table.remove([secret, waiting])
    assert not any(found())


@pytest.mark.parametrize("kind", [fp.HashedEmbeddingBag, fp.HashedEmbedding])
def test_pretrained_rows(kind):
    table, vectors = kind(3, 2, admit_after=9, dtype=torch.bfloat16), np.eye(2)
    table.assign(np.array([8, 9, 8]), vectors[[0, 1, 0]])
    assert table.eval()(T([[9], [8]])).flatten().tolist() == [0, 1, 1, 0]
    table.assign([9, 8], table.weight[:2])  # rows that it is about to overwrite
    assert table(T([[9], [8]])).flatten().tolist() == [1, 0, 0, 1]


def test_a_frozen_table_learns_and_keeps_its_ids():
    table = filled([1, 2], capacity=2).freeze()
    before = copy.deepcopy(table.state_dict())
    for model in (table, fp.EmbeddingBagCollection({"a": table})):
        ids = T([[1, 7, 8, 9]])  # more than the capacity
        model.train()(ids if model is table else {"a": ids}).sum().backward()
    fp.optim.SGD(table.parameters(), 1).step()
    before["weight"][0] -= 2
    assert_close(table.state_dict(), before)
    assert "frozen=True" in repr(pickle.loads(pickle.dumps(table)))
    table.freeze(False)(T([[7]]))
    assert 7 in table and "frozen" not in repr(table)


@pytest.mark.parametrize("why", ["no_grad", "inference_mode", "requires_grad"])
@pytest.mark.parametrize("in_collection", [False, True])
def test_a_call_that_cannot_learn_evicts_nothing(why, in_collection):
    table = filled([1], [2], capacity=3).requires_grad_(why != "requires_grad")
    trained, both = table.resident()[1], fp.EmbeddingBagCollection({"a": table})
    with getattr(torch, why, torch.enable_grad)():
        ids = T([[7], [1], [8], [9], [8]])  # more than the capacity, too
        out = both({"a": ids}) if in_collection else table(ids)
    assert out.any(1).tolist() == [True, True, False, False, False] and table.misses() == 3
    assert ids_of(table) == [1, 2, 7] and torch.equal(table.weight[:2], trained)
    table.requires_grad_()(T([[8]]))
    assert ids_of(table) == [2, 7, 8]  # nor has it made 1 any younger


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_learns_unless_the_user_has_turned_gradients_off(reentrant):
    table, x = filled([1, 2], capacity=2), torch.ones(1, requires_grad=True)

    def run(*ids):
        return checkpoint(lambda x: x * table(T([ids])), x, use_reentrant=reentrant)

    with torch.no_grad():
        run(7, 8)
    assert ids_of(table) == [1, 2]
    run(7, 8).sum().backward()
    assert ids_of(table) == [7, 8] and table.weight.grad.to_dense().eq(1).all()


def test_a_new_table_left_in_eval_is_refused_in_backward():
    table = filled().eval()
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        table(T([[1]])).sum().backward()
    table.freeze()(T([[1]])).sum().backward()
    table.freeze(False).train()(T([[1]])).sum().backward()
    assert table.weight.grad.to_dense().sum() == 2


@pytest.mark.parametrize("init", [torch.nn.init.zeros_, torch.nn.init.normal_])
def test_initialising_a_new_table_is_refused(init):
    init((table := filled()).weight)
    with pytest.raises(ValueError, match="init_std"):
        table(T([[1]]))
    table.reset_parameters()
    assert table(T([[1]])).all()
    torch.nn.init.zeros_((table := filled(init_std=0)).weight)
    assert not table(T([[1]])).any() and 1 in table


@pytest.mark.parametrize("quantised", [False, True])
def test_misses(quantised):
    table = filled([1, 2], [3, 4, 5, 5], capacity=9, padding_idx=0, admit_after=1).eval()
    table = fp.quantize(table) if quantised else table
    other, ids = fp.EmbeddingBag(2, 2), T([[1, 0, 77, 77, 78]])
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(table, [ids] * 200))
    assert table.misses() == 600
    both = fp.EmbeddingBagCollection({"a": table, "b": other})
    with pytest.raises(IndexError):
        both({"a": ids, "b": T([[2]])})
    both({"a": ids[:, :3], "b": T([[1]])})
    table.load_state_dict(table.state_dict())
    assert (table.misses(), copy.deepcopy(table).misses()) == (601, 0)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_quantised_form_lists_its_ids(bits):
    table = filled([9, -1, 5, 2**40], capacity=6)
    table.remove([5])
    small, plain = fp.quantize(table, bits), fp.quantize(fp.EmbeddingBag(3, 2), bits)
    for own, known in (small, [-1, 9, 2**40]), (plain, [0, 1, 2]):
        ids, vectors = own.resident()
        assert len(own) == 3 and ids.tolist() == known
        assert [x for x in (-1, 0, 1, 2, 3, 5, 9, 2**40, 2**70) if x in own] == known
        assert_close(vectors, own(ids[:, None]))
    assert "hashed=True" in repr(small) and "hashed" not in repr(plain)
    assert bool(empty := fp.quantize(filled())) and len(empty) == 0


def test_shrinking_is_on_request():
    state = filled([1, 2], [3, 4], [1]).state_dict()
    with pytest.raises(RuntimeError, match="shrink_on_load=True"):
        filled(capacity=2).load_state_dict(state)
    (table := filled(capacity=2, shrink_on_load=True)).load_state_dict(state)
    assert ids_of(table) == [1, 4] and table.counts()["evictions"] == 2
    assert table.expire(1) == 1
    with pytest.raises(RuntimeError, match="checksum"):  # though one of them would go
        table.load_state_dict(state | {"ids": T([1, 1, 3, 4])})


def test_a_larger_optimizer_state_is_refused_once_rows_have_moved_on():
    large, small = filled([1, 2, 3, 4]), filled(capacity=2, shrink_on_load=True)
    optimizer = fp.optim.Adagrad(large.parameters())
    large(T([[4]])).sum().backward()
    optimizer.step()
    small.load_state_dict(large.state_dict())
    small(T([[9]]))
    with pytest.raises(ValueError, match="must be a tensor of shape"):
        fp.optim.Adagrad(small.parameters()).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("through", ["state dict", "pickle", "checkpoint"])
def test_resumes_bit_for_bit_with_free_rows(through, tmp_path):
    def make():
        table = fp.HashedEmbeddingBag(900, 5, admit_after=2, dtype=torch.bfloat16)
        return table, fp.optim.Adam(table.parameters(), defer=True)

    def train(table, optimizer, batches):
        for ids in batches:
            table(ids).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            table.remove(ids[:5])
            table.expire(4)

    batches, first, second = torch.randint(1500, (30, 20, 20)), make(), make()
    train(*first, batches[:15])
    if through == "pickle":
        second = pickle.loads(pickle.dumps(first))
    elif through == "checkpoint":
        fp.distributed.save(tmp_path, *first)
        fp.distributed.load(tmp_path, *second)
    else:
        for old, new in zip(first, second, strict=True):
            new.load_state_dict(old.state_dict())
    for pair in (first, second):
        train(*pair, batches[15:])
    assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)
    assert same_bits(*(x[1].state[x[0].weight]["exp_avg"] for x in (first, second)))


@pytest.mark.parametrize("most", [1, 40])
def test_ages_over_a_long_stream(most):
    """In which the count of batches runs out, and later that of changes."""
    table, rng, last = filled(capacity=100), np.random.default_rng(0), {}
    table.state_dict()["counts"][2] += 2**31 - 700
    for batch in range(2000):
        table._id_index.generation += (2**31 - 50) * (batch == 1400)
        ids = rng.zipf(1.3, rng.integers(most + 1)) % 100
        table(ids[None])
        last |= dict.fromkeys(ids.tolist(), batch)
        if batch % 150 == 149:
            batches = int(rng.integers(200 // most))
            table.expire(batches)
            last = {x: used for x, used in last.items() if used > batch - batches}
            assert ids_of(table) == sorted(last)


def test_a_removed_id_is_not_exported():
    table = filled([1, 2, 3]).eval()
    table.remove([2])
    ids = T([[1], [2], [3]])
    assert torch.equal(torch.export.export(table, (ids,)).module()(ids), table(ids))
    assert table(ids).any(1).tolist() == [True, False, True]
