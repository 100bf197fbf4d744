"""The hashed table: forms, new rows, errors, checkpoints and collections."""

import copy
import io
import pickle
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import DTYPES, T, same_bits
from hypothesis import given
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_pool as fp
from fused_pool import _extension
from fused_pool.testing import cases, reference


def filled(capacity=4, ids=(10, 20, 30), **options):
    table = fp.HashedEmbeddingBag(capacity, 2, **{"mode": "sum", **options})
    table(T([ids]))
    return table


def snapshot(module):
    return copy.deepcopy(module.state_dict())


def assert_same(module, state):
    assert_close(module.state_dict(), state, rtol=0, atol=0)


@given(cases(forms=["offsets", "lengths", "lines", "padded", "jagged", "torch_csr", "scipy_csr"]))
def test_every_form_and_mode(case):
    arguments, (rows, dim) = case.arguments, case.arguments["weight"].shape
    padding = None if arguments["padding_idx"] is None else arguments["padding_idx"] % rows
    options = {
        "mode": arguments["mode"],
        "padding_idx": padding,
        "dtype": arguments["weight"].dtype,
    }
    table = fp.HashedEmbeddingBag(rows, dim, include_last_offset=True, **options)
    call = [arguments.get(name) for name in ("ids", "offsets", "per_sample_weights")]
    table(*call, lengths=arguments.get("lengths"))
    ids, expected = table.resident()[0], reference(**case.reference_arguments)
    assert torch.equal(ids.sort().values, expected.rows)
    table.weight.data[: len(ids)] = arguments["weight"][ids]
    out = table(*call, lengths=arguments.get("lengths"))
    assert_close(out, expected.output.to(out.dtype).view(case.shape))
    out.backward(case.reference_arguments["grad_output"].view(case.shape))
    grad = table.weight.grad.to_dense()[ids.argsort()]
    assert_close(grad.double(), expected.grad_rows, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("spread", [1, 2**32, -(2**40) - 1])
@pytest.mark.parametrize("threads", [1, 3])
def test_long_stream_is_least_recently_used(spread, threads):
    torch.set_num_threads(threads)
    table, model = fp.HashedEmbeddingBag(5000, 1, mode="sum"), OrderedDict()
    rng = np.random.default_rng(0)
    for _ in range(40):
        ids = rng.zipf(1.2, 10_000) % 20_000 * spread
        out = table(ids[:, None])
        distinct = dict.fromkeys(ids.tolist())
        for raw_id in [x for x in distinct if x in model] + [x for x in distinct if x not in model]:
            model[raw_id] = model.pop(raw_id, None)
        while len(model) > 5000:
            model.popitem(last=False)
        state = table.state_dict()
        assert state["ids"][: len(model)][state["recency"][: len(model)].argsort()].tolist() == [
            *model
        ]
        vectors = dict(zip(*(x.flatten().tolist() for x in table.resident()), strict=True))
        assert out.flatten().tolist() == [vectors[x] for x in ids.tolist()]


def test_full_table_of_random_ids():
    ids = torch.randint(-(2**63), 2**63 - 1, (400_000, 1))
    table = fp.HashedEmbeddingBag(400_000, 2)
    out = torch.cat([table(part) for part in ids.chunk(2)])
    assert len(table) == 400_000
    assert torch.equal(table(ids), out)


def test_ids_in_crowded_buckets_are_found_until_they_are_removed(isa):
    """0 comes last, so that it is sometimes pushed out of its bucket. Absent ids' row has 0 too."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        ids = torch.cat([torch.randint(1, 2**62, (299,), generator=generator), T([0])])
        table = fp.HashedEmbeddingBag(300, 1, mode="sum").eval()
        table.assign(ids, vectors := torch.arange(1.0, 301)[:, None])
        assert torch.equal(table(ids[:, None]), vectors)
        assert table.remove(ids[1::2]) == 150
        vectors[1::2] = 0
        assert torch.equal(table(ids[:, None]), vectors)
        assert table.misses() == 150


def test_new_rows_are_normal_and_depend_on_the_seed_and_id(isa):
    def draw(ids, seed=1, dim=50, **options):
        return fp.HashedEmbeddingBag(len(ids), dim, seed=seed, **options)(ids[:, None]).detach()

    ids = torch.arange(20_000) << 32
    rows = draw(ids, init_std=0.5)
    assert scipy.stats.kstest(2 * rows.flatten().numpy(), "norm").pvalue > 1e-3
    together = torch.cat([rows, rows.square(), draw(ids, seed=2), rows.roll(1, 0)[:, :1]], 1)
    assert (together.T.corrcoef() - torch.eye(151)).abs().max() < 0.04
    assert torch.equal(draw(ids.flip(0), init_std=0.5), rows.flip(0))
    assert not draw(ids, init_std=0).any()
    _extension.ops._use_isa("baseline")
    assert_close(draw(ids[:99], init_std=0.5), rows[:99], atol=1e-5, rtol=1e-5)
    for dtype in DTYPES:
        expected = (2 * rows[:99, :19]).to(dtype)
        assert_close(draw(ids[:99], dim=19, dtype=dtype), expected, atol=1e-5, rtol=1e-2)


def test_admission_forgets_but_never_admits_early():
    table = fp.HashedEmbeddingBag(4096, 1, admit_after=2)
    size = table.state_dict()["candidates"].shape
    for ids in torch.arange(100_000).view(100, 1, -1):
        assert not table(ids).any()
    assert (len(table), table.state_dict()["candidates"].shape) == (0, size)
    table(T([[0, 99_999]]))
    assert table.resident()[0].tolist() == [99_999]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((getattr(fp.optim, name), {}) for name in ("RowwiseAdagrad", "AdamW", "FTRL")),
        (fp.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.SparseAdam, {}),
        (torch.optim.Rprop, {}),
    ],
)
def test_nothing_of_the_old_owner_remains(kind, options):
    def run(old_id, scale):
        table = fp.HashedEmbeddingBag(1, 3, seed=0, sparse=kind is not torch.optim.Rprop)
        optimizer = kind(table.parameters(), lr=0.1, **options)
        if kind.__module__.startswith("torch"):
            fp.optim.track_evictions(optimizer)
        (scale * table(T([[old_id]]))).sum().backward()
        optimizer.step()
        pending = scale * table(T([[old_id]]))
        out = table(T([[99]]))
        pending.sum().backward()
        out.sum().backward()
        optimizer.step()
        assert not torch.equal(table.weight, out)  # it learns in its first step
        return table.weight

    assert torch.equal(run(1, 5.0), run(2, -3.0))


def test_gradient_of_the_weights_is_of_the_rows_as_they_were():
    table, weights = filled(1, [5]), torch.ones(1, 1, requires_grad=True)
    out = table(T([[5]]), per_sample_weights=weights)
    table(T([[6]]))
    out.sum().backward()
    assert_close(weights.grad, out.sum().view(1, 1))
    assert table.weight.grad._nnz() == 0


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda t: t(T([[1, 2, 3, 4, 10]])), ValueError),
        (lambda t: t(T([1, 2]), T([0, 3])), ValueError),
        (lambda t: t(T([1, 2]), lengths=T([1])), ValueError),
        (lambda t: t(T([[1, 2]]), lengths=T([3])), ValueError),
        (lambda t: t(T([[1, 2]]), T([0])), ValueError),
        (lambda t: t(T([[1]]).expand(1, 10**15)), ValueError),
        (lambda t: t(T([[1.0]])), TypeError),
        (lambda t: t(T([[1]]), per_sample_weights=torch.ones(2)), ValueError),
        (lambda t: torch.func.grad(lambda x: (x * t(T([[1]]))).sum())(T(1.0)), NotImplementedError),
    ],
)
def test_bad_input_changes_nothing(call, error):
    table = filled()
    before = snapshot(table)
    with pytest.raises(error):
        call(table)
    assert_same(table, before)


@pytest.mark.parametrize(
    "options",
    [
        *({"capacity": x} for x in (0, 2**31, 1.5)),
        *({"admit_after": x} for x in (0, 256)),
        {"embedding_dim": 0},
        {"padding_idx": 2**63},
        {"init_std": -1},
        {"shrink_on_load": 1},
        {"mode": "min"},
        {"dtype": torch.int8},
    ],
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fp.HashedEmbeddingBag(**{"capacity": 2, "embedding_dim": 2, **options})


def test_eval_from_many_threads():
    table = filled(2000, range(1000), mode="mean").eval()
    before, ids = snapshot(table), torch.randint(2000, (300, 40))
    expected = fp.embedding_bag(ids.clamp(max=1000), table.weight, padding_idx=1000)
    with ThreadPoolExecutor(6) as pool:
        assert all(torch.equal(out, expected) for out in pool.map(table, [ids] * 60))
    assert_same(table, before)


@pytest.mark.parametrize("reentrant", [False, True])
class TestActivationCheckpointing:
    def loss(self, table, ids, reentrant):
        def function(x):
            return (x * table(T([ids]))).sin().sum()

        x = torch.ones(1, requires_grad=True)
        return (
            function(x) if reentrant is None else checkpoint(function, x, use_reentrant=reentrant)
        )

    def test_counts_once(self, reentrant):
        tables = [filled(seed=0, admit_after=2) for _ in range(2)]
        for table, how in zip(tables, (None, reentrant), strict=True):
            (self.loss(table, [10, 1], how) + self.loss(table, [10, 20], how)).backward()
        assert_same(tables[1], tables[0].state_dict())
        assert_close(*(table.weight.grad.to_dense() for table in tables))

    @pytest.mark.parametrize("between", [[[3, 4]], [[3, 4], [1, 2]]])
    @pytest.mark.parametrize("training", [True, False])
    def test_raises_if_the_rows_have_changed(self, reentrant, between, training):
        table = filled(2, [1]).train(training)
        loss = self.loss(table, [1, 2], reentrant)
        for ids in between:
            table.train()(T([ids]))
        table.train(training)
        with pytest.raises(RuntimeError, match="cannot be recomputed"):
            loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_bit_for_bit(dtype):
    def make():
        table = fp.HashedEmbeddingBag(3000, 5, admit_after=2, dtype=dtype)
        return table, fp.optim.Adam(table.parameters())

    def train(table, optimizer, batches):
        for ids in batches:
            optimizer.zero_grad()
            table(ids).sin().sum().backward()
            optimizer.step()

    batches, first, second = torch.randint(10_000, (30, 100, 20)), make(), make()
    train(*first, batches[:15])
    file = io.BytesIO()
    torch.save([x.state_dict() for x in first], file)
    file.seek(0)
    for x, state in zip(second, torch.load(file, weights_only=True), strict=True):
        x.load_state_dict(state)
    third = pickle.loads(pickle.dumps(first))
    for pair in (first, second, third):
        train(*pair, batches[15:])
        assert_same(pair[0], first[0].state_dict())
    assert first[0].counts()["evictions"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": T(1), "recency": T([0, -1, 1, 2])}, "not an order"),  # it had no gaps
        ({"recency": T([0, 0, 1, -1])}, "not an order"),
        ({"recency": T([0, 1, 2**40, -1])}, "not an order"),
        ({"recency": T([0, -2, 1, -1])}, "not an order"),
        ({"recency": T([0, 1, 2 + 2**40, -1])}, "not an order"),  # the newest is the oldest
        ({"recency": T([0, 1, -1, -1])}, "the counts say 3"),
        ({"ids": T([1, 2, 1, 0])}, "two rows"),
        ({"counts": T([-1, 3, 0])}, "out of range"),
    ],
)
def test_damage_in_an_older_format_is_refused(changes, message):
    old = {"format_version": T(2), "recency": T([0, 1, 2, -1]), "counts": T([0, 3, 0])}
    filled().load_state_dict(state := filled().state_dict() | old)
    with pytest.raises(RuntimeError, match=message):
        filled().load_state_dict(state | changes)


def test_format_version_3_loads():
    state = {
        "weight": T([[1.0], [0.0], [2.0], [0.0]]),
        "format_version": T(3),
        "seed": T(5),
        "ids": T([-7, 0, 8, 0]),
        "recency": T([(8 << 32) + 1, -1, 5 << 32, -1]),
        "candidates": torch.zeros(0, 2, dtype=torch.long),
        "counts": T([4, 3, (-1170108357 << 32) + 9]),
    }
    (table := fp.HashedEmbeddingBag(4, 1)).load_state_dict(state)
    assert_same(table, state)
    assert table.counts() == {"hits": 4, "insertions": 3, "evictions": 1}
    table(T([[3, 4]]))
    assert table.resident()[0].tolist() == [-7, 3, 8, 4]
    assert [table.expire(batches) for batches in (6, 5, 3, 2, 1)] == [0, 1, 0, 1, 0]


def test_format_version_2_loads():
    newest = 2**31 - 1
    state = {
        "weight": T([[1.0], [0.0], [2.0], [0.0]]),
        "format_version": T(2),
        "seed": T(5),
        "ids": T([-7, 0, 8, 0]),
        "recency": T([(newest - 1 << 32) + 1, -1, newest - 4 << 32, -1]),
        "candidates": torch.zeros(0, 2, dtype=torch.long),
        "counts": T([4, 3, 1]),
    }
    (table := fp.HashedEmbeddingBag(4, 1)).load_state_dict(state)
    assert torch.equal(table.weight, state["weight"]) and table.seed == 5
    assert table.counts() == {"hits": 4, "insertions": 3, "evictions": 1}
    table(T([[3, 4]]))
    assert table.resident()[0].tolist() == [-7, 3, 8, 4]
    assert [table.expire(batches) for batches in (6, 5, 3, 2, 1)] == [0, 1, 0, 1, 0]


def test_format_version_1_loads():
    state = {
        "weight": T([[1.0], [2.0], [0.0]]),
        "format_version": T(1),
        "seed": T(5),
        "ids": T([-7, 8, 0]),
        "recency": T([1, 0, -1]),
        "candidates": T([[9, 1], [0, 0]]),
        "counts": T([4, 3, 1]),
    }
    table = fp.HashedEmbeddingBag(3, 1, mode="sum", admit_after=2)
    table.load_state_dict(state)
    assert table.counts() == {"hits": 4, "insertions": 3, "evictions": 1}
    assert table.expire(1) == 0  # its ids count as those of the last batch
    out = table(T([[-7, 9, 3, 3]]))
    assert table.resident()[0].tolist() == [-7, 3, 9]
    # Recorded: a stored table must go on drawing the same rows in every release.
    assert_close(out, T([[1.0 + 0.636867 + 2 * 1.402502]]))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("format_version", T(4), "upgrade"),
        ("ids", T([1, 2, 1, 0]), "checksum"),
        ("ids", T([2, 1, 3, 0]), "checksum"),
        ("ids", T([1.0, 2, 3, 0]), "ids is torch.float32"),
        ("ids", T(1), "ids is torch.int64 of shape"),
        ("recency", T([0, 1, 2**40, -1]), "not an order"),  # used in a batch that is yet to come
        ("recency", T([0, -2, 1, -1]), "not an order"),
        ("recency", T([0, 1, -1, -1]), "checksum"),
        ("counts", T([0, 3, 0]), "checksum"),
        ("candidates", T([[1, 999]]), "out of range"),
        ("candidates", T([1]), "candidates is"),
        ("weight", torch.zeros(4, 3), "do not fit"),
        ("weight", torch.zeros(5, 2), "do not fit"),
        ("seed", T(0.5), "seed"),
        ("seed", None, "seed is missing"),
    ],
)
def test_damaged_state_is_refused(name, value, message):
    table, state = filled(), filled(ids=[1, 2, 3]).state_dict()
    before = snapshot(table)
    state = {k: v for k, v in {**state, name: value}.items() if v is not None}
    with pytest.raises(RuntimeError, match=message):
        table.load_state_dict(state, strict=False)
    assert_same(table, before)


def test_the_state_dict_is_live_and_a_deep_copy_keeps_it():
    table = filled(2, [1, 2])
    expected, live, kept = table(T([[1]])), table.state_dict(), snapshot(table)
    assert live["weight"].data_ptr() == table.weight.data_ptr()
    new = table(T([[3, 4]]))
    assert_same(table, live)
    (other := filled(2, [9])).load_state_dict(live)
    table.load_state_dict(kept)
    assert torch.equal(table(T([[1]])), expected) and torch.equal(other.eval()(T([[3, 4]])), new)


def test_eviction_in_unusual_settings():
    table = filled(2, [1, 2])
    optimizer = fp.optim.Adagrad([{"params": [torch.ones(1)]}, {"params": table.parameters()}])
    frozen = nn.Parameter(torch.ones(1, 2), requires_grad=False)
    pending = table(T([[1, 2]]), None, frozen)
    table(T([[1, 2]])).sum().backward()
    optimizer.step()
    del optimizer.param_groups[1]
    with torch.inference_mode():
        table.assign([3], torch.ones(1, 2))
    fp.optim.clip_grad_value_(table.parameters(), 0.5)
    pending.sum().backward()
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0, 1.5]

    other = filled(2, [1])
    other.weight = table.weight
    with pytest.raises(ValueError, match="cannot share a weight"):
        other(T([[5]]))


def test_loading_ends_what_was_pending():
    table = filled()
    table(T([[10]])).sum().backward()
    out = table(T([[10]]))
    table.load_state_dict(filled(ids=[1]).state_dict())
    assert table.weight.grad is None
    with pytest.raises(RuntimeError, match="loaded or reset"):
        out.sum().backward()


def test_meta_device_and_assign():
    model = nn.Sequential(fp.HashedEmbeddingBag(2**31 - 1, 2, device="meta"))
    assert model(T([[1]], device="meta")).shape == (1, 2)
    source = filled()
    table = fp.HashedEmbeddingBag(4, 2, device="meta")
    table.load_state_dict(snapshot(source), assign=True)
    assert_same(table, source.state_dict())
    table = fp.HashedEmbeddingBag(4, 2, device="meta").to_empty(device="cpu")
    assert not table.weight.any() and table(T([[1]])).all()


def test_compiled_model():
    model = nn.Sequential(fp.HashedEmbeddingBag(3, 2), nn.Linear(2, 1))
    twin = copy.deepcopy(model)
    for run in (torch.compile(model, backend="aot_eager"), twin):
        for start in range(3):
            run(T([[start, 2 * start + 5]])).sum().backward()
    assert_same(model, twin.state_dict())
    assert_close(model[0].weight.grad.to_dense(), twin[0].weight.grad.to_dense())


class TestCollection:
    def make(self):
        tables = {"a": filled(3, [1, 2, 3]), "b": filled(2, [1]), "p": fp.EmbeddingBag(5, 1)}
        return fp.EmbeddingBagCollection(tables, {"x": "a", "p": "p", "y": "a", "z": "b"})

    def batch(self, **changes):
        ids = {"x": [[8]], "p": [[4]], "y": [[1, 1]], "z": [[7]], **changes}
        return {name: T(value) for name, value in ids.items()}

    def test_maps_a_tables_features_together(self):
        model = self.make()
        table = model.embedding_bags["a"]
        old = table.weight.detach().clone()
        first = model(self.batch())
        assert table.resident()[0].tolist() == [1, 8, 3]  # 1 was the oldest, but is in the batch
        assert same_bits(first[:, model.columns["y"]], 2 * old[:1])
        second = model(self.batch(x=[[3]], y=[[9, 1]]))
        (first + second).sum().backward()
        assert table.weight.grad.to_dense()[:, 0].tolist() == [3, 1, 1]

    @pytest.mark.parametrize(
        ("changes", "error", "message"),
        [
            ({"y": [[5, 6, 7]]}, ValueError, "table 'a': the batch has 4 distinct"),
            ({"z": [[5, 6, 7]]}, ValueError, "table 'b': the batch has 3 distinct"),
            ({"p": [[5]]}, IndexError, "feature 'p'"),
            ({"z": [[5], [6]]}, ValueError, "feature 'z' has 2 bags"),
        ],
    )
    def test_errors_change_no_table(self, changes, error, message):
        model = self.make()
        before = snapshot(model)
        with pytest.raises(error, match=message):
            model(self.batch(**changes))
        assert_same(model, before)
