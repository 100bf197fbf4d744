"""Ordinary calls take the fast routes. No other test shows it, since all give the same values."""

import pytest
import torch
from conftest import HAS_MKL
from helpers import DTYPES, MODES, T

import fused_pool as fp
from fused_pool._backends import BACKENDS, Backend
from fused_pool._extension import kernels
from fused_pool._grad.deferred import unmultiplied
from fused_pool._pool import direct, eager, library
from fused_pool._tables import driver

IDS, OFFSETS, WEIGHTS = T([0, 2, 1]), T([0, 2, 3]), T([1.0, 2.0, 3.0])
FORMS = {
    "offsets": {"ids": IDS, "offsets": OFFSETS},
    "int32": {"ids": IDS.int(), "offsets": OFFSETS.int()},
    "lengths": {"ids": IDS, "lengths": T([2, 1])},
    "lines": {"ids": IDS[None]},
    "padded": {"ids": IDS[None], "lengths": T([2])},
    "weights": {"ids": IDS, "offsets": OFFSETS, "per_sample_weights": WEIGHTS},
    "padding": {"ids": IDS, "offsets": OFFSETS, "padding_idx": 0},
}


@pytest.fixture
def taken(monkeypatch):
    """Returns the routes that have served a call since it was last asked."""
    routes = []

    def watch(holder, name, route):
        original = getattr(holder, name)

        def watched(*arguments, **options):
            result = original(*arguments, **options)
            is_declined = isinstance(result, str) or (holder is direct and result is None)
            routes.extend([] if is_declined else [route])
            return result

        monkeypatch.setattr(holder, name, watched)

    watch(direct, "pool", "direct")
    watch(eager, "pool", "eager")
    watch(library, "pool_lookup", "operator")
    watch(driver, "read", "stages")
    for name in ("accumulate", "keep", "step"):
        watch(kernels, name, name)
    watch(Backend, "accumulate", "part by part")
    watch(BACKENDS["native"], "coalesce", "coalesce")
    return lambda: [routes.pop(0) for _ in list(routes)]


def table(**options):
    return fp.EmbeddingBag(4, 3, include_last_offset=True, **{"sparse": True, **options})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_function(taken, form, dtype):
    call = FORMS[form] | {"weight": torch.ones(4, 3, dtype=dtype, requires_grad=True)}
    if form == "weights":
        call["per_sample_weights"] = WEIGHTS.to(dtype)
    fp.embedding_seq_pool(**call).sum().backward()
    assert taken() == ["direct", "accumulate"]
    call["weight"].grad = None
    fp.embedding_seq_pool(**call, sparse=True).square().sum().backward()
    assert taken() == ["direct", "accumulate"]


@pytest.mark.parametrize("mode", MODES)
@torch.no_grad()
def test_serving(taken, mode):
    fp.embedding_bag(IDS, torch.ones(4, 3), OFFSETS[:-1], mode=mode)
    for module in (table(mode=mode), fp.quantize(table(mode=mode), 4), fp.quantize(table())):
        module(IDS, OFFSETS)
    assert taken() == ["direct"] * 4


@pytest.mark.parametrize("rule", [x for x in fp.optim.__all__ if x[0].isupper()])
@pytest.mark.parametrize(
    ("make", "route"),
    [
        (table, "direct"),
        (lambda: table(dtype=torch.bfloat16), "direct"),
        (lambda: table(mode="max"), "direct"),
        (lambda: fp.HashedEmbeddingBag(4, 3, include_last_offset=True), "eager"),
    ],
)
def test_training_step(taken, make, route, rule):
    module = make()
    module(IDS, OFFSETS).square().sum().backward()
    getattr(fp.optim, rule)(module.parameters()).step()
    assert taken() == [route, "accumulate", "step"]


def test_unpooled_training_step(taken):
    module = fp.Embedding(4, 3, padding_idx=0, sparse=True)
    module(IDS.expand(2, 3)).square().sum().backward()
    fp.optim.SGD(module.parameters()).step()
    assert taken() == ["direct", "accumulate", "step"]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_deferred_step_writes_no_gradient(taken, dtype, sparse):
    plain, raw = table(sparse=sparse), fp.HashedEmbeddingBag(4, 3, sparse=sparse)
    collection = fp.EmbeddingBagCollection({"a": plain, "b": raw}).to(dtype)
    optimizer = fp.optim.Adam(collection.parameters(), defer=True)
    plain(IDS, OFFSETS).sum().backward()
    collection({"a": (IDS, OFFSETS, WEIGHTS.to(dtype)), "b": (IDS, OFFSETS)}).sum().backward()
    optimizer.step()
    assert taken() == ["direct", "keep", "stages", "eager", "keep", "step"]
    assert all(unmultiplied(p.grad) for p in collection.parameters())


def test_the_features_of_one_table_are_summed_in_one_call(taken):
    collection = fp.EmbeddingBagCollection({"t": table()}, {"a": "t", "b": "t"})
    collection({"a": (IDS, OFFSETS), "b": (IDS + 1, OFFSETS)}).sum().backward()
    assert taken() == ["direct", "accumulate"]


def test_quantised_tables_are_served_in_one_call(taken):
    collection = fp.quantize(fp.EmbeddingBagCollection({"a": table(), "b": table()}))
    collection({"a": (IDS, OFFSETS), "b": (IDS, OFFSETS)})
    assert taken() == ["direct"]


@pytest.mark.parametrize("is_raw", [False, True])
def test_collection_is_one_call_each_way(taken, is_raw):
    tables = {"a": table(), "b": fp.HashedEmbeddingBag(4, 3) if is_raw else table(mode="max")}
    collection = fp.EmbeddingBagCollection(tables)
    collection({"a": (IDS, OFFSETS, WEIGHTS), "b": (IDS, OFFSETS)}).sum().backward()
    fp.optim.SGD(collection.parameters()).step()
    assert taken() == [*(["stages", "eager"] if is_raw else ["direct"]), "accumulate", "step"]


@pytest.mark.parametrize("name", ["native", *["mkl"] * HAS_MKL])
def test_naming_a_cpu_kernel_keeps_the_direct_route(taken, name):
    fp.embedding_seq_pool(IDS, torch.ones(4, 3), OFFSETS, backend=name)
    table(backend=name)(IDS, OFFSETS)
    assert taken() == ["direct", "direct"]


def test_other_calls_take_longer_routes(taken):
    weight = torch.ones(4, 3)
    fp.embedding_seq_pool(IDS, weight, OFFSETS, backend="torch")
    fp.embedding_seq_pool(IDS.numpy(), weight, OFFSETS)
    fp.embedding_seq_pool(IDS, weight, OFFSETS, per_sample_weights=WEIGHTS.clone().requires_grad_())
    assert taken() == ["eager", "eager", "operator"]
