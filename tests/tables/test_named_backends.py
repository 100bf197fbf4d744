"""`backend=` on tables, in `convert`, and in collections."""

import copy
import pickle

import pytest
import torch
from conftest import HAS_MKL
from helpers import T, powers
from spies import back_ends_used
from torch import nn
from torch.testing import assert_close

import fused_pool as fp

NAMES = ["native", "torch", *["mkl"] * HAS_MKL]
IDS = T([[1, 2, 2], [0, 7, 1]])
KINDS = [fp.EmbeddingBag, fp.Embedding, fp.HashedEmbeddingBag, fp.HashedEmbedding]
PACKED = [fp.QuantizedEmbeddingBag, fp.QuantizedEmbedding]


def made(kind, **options):
    torch.manual_seed(0)
    if kind in PACKED:
        return kind(fp.quantize(nn.EmbeddingBag(9, 4)).packed, **options)
    return kind(9, 4, **options)


def train(model, inputs, rule=fp.optim.Adam, **options):
    optimizer = rule(model.parameters(), lr=0.1, **options)
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).sin().sum().backward()
        optimizer.step()
    return model(inputs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("defer", [False, True])
def test_a_table_trains_on_its_back_end(name, kind, sparse, defer):
    expected = train(made(kind, sparse=sparse, padding_idx=0), IDS)
    table = made(kind, sparse=sparse, padding_idx=0, backend=name)
    with back_ends_used() as used:
        assert_close(train(table, IDS, defer=defer), expected)
    assert used == ({name}, {name})


@pytest.mark.parametrize("name", NAMES)
def test_convert_trains_as_torch_does(name):
    twin = nn.Sequential(nn.EmbeddingBag(9, 4), nn.Linear(4, 2))
    model = fp.convert(copy.deepcopy(twin), backend=name)
    with back_ends_used() as used:
        assert_close(train(model, IDS, defer=True), train(twin, IDS, torch.optim.Adam))
    assert used == ({name}, {name})


def test_convert_names_the_back_end_of_our_tables_too():
    model = nn.ModuleList([made(kind) for kind in KINDS + PACKED])
    assert [x._table_backend for x in fp.convert(model, backend="torch")] == ["torch", None] * 3
    with pytest.warns(UserWarning, match="changed nothing"):
        fp.convert(model, backend="torch")
    fp.convert(model, embeddings=True, backend="native")
    assert {x._table_backend for x in fp.convert(model, sparse=False)} == {"native"}
    fp.convert(model, embeddings=True, backend="mkl")
    assert [x._table_backend for x in model] == ["mkl"] * 4 + ["native"] * 2
    with pytest.raises(ValueError, match="backend is 'mlk'"):
        fp.convert(theirs := nn.EmbeddingBag(9, 4), backend="mlk")
    assert type(theirs) is nn.EmbeddingBag


@pytest.mark.parametrize("kind", KINDS + PACKED)
def test_the_name_is_checked_shown_kept_and_can_be_changed(kind):
    with pytest.raises(ValueError, match="backend is 'mlk'; expected None or one of"):
        made(kind, backend="mlk")
    table = made(kind, backend="torch")
    assert repr(table) == repr(made(kind))[:-1] + ", backend='torch')"
    assert table.state_dict().keys() == made(kind).state_dict().keys()
    for own in table, copy.deepcopy(table), pickle.loads(pickle.dumps(table)):
        with back_ends_used() as (used, _):
            own(IDS)
            assert used == {"torch"}
            fp.convert(own, embeddings=True, backend="native")(IDS)
            assert used == {"torch", "native"}


@pytest.mark.parametrize("kind", KINDS[:2])
def test_from_pretrained(kind):
    assert kind.from_pretrained(powers().detach(), backend="torch")._table_backend == "torch"


@pytest.mark.parametrize("own", ["nccl", "triton", nn.Identity()])
def test_an_attribute_of_that_name_is_the_users_own(own):
    bag = fp.EmbeddingBag.from_pretrained(powers().detach(), mode="sum")
    bag.backend = own
    assert (bag.backend, bag(T([[0, 1]])).item()) == (own, 11)


@pytest.mark.parametrize(("name", "kept"), [("torch", "torch"), ("mkl", None)])
def test_quantising_keeps_a_back_end_that_can_serve(name, kept):
    small = fp.quantize(made(fp.EmbeddingBag, backend=name))
    assert small._table_backend == kept
    assert_close(small(IDS), fp.quantize(made(fp.EmbeddingBag))(IDS))


@pytest.mark.parametrize("names", [[x] * 3 for x in NAMES] + [["torch", None, NAMES[-1]]])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("defer", [False, True])
def test_a_collection_gives_each_table_to_its_back_end(names, sparse, defer):
    def collection(names):
        kinds = {"a": fp.EmbeddingBag, "b": fp.EmbeddingBag, "raw": fp.HashedEmbeddingBag}
        tables = {
            key: made(kind, sparse=sparse, backend=name)
            for (key, kind), name in zip(kinds.items(), names, strict=True)
        }
        return fp.EmbeddingBagCollection(tables, {**{x: x for x in tables}, "again": "a"})

    inputs = dict.fromkeys(["a", "b", "raw", "again"], IDS)
    expected = train(collection([None] * 3), inputs)
    with back_ends_used() as used:
        assert_close(train(collection(names), inputs, defer=defer), expected)
    assert used == ({name or "native" for name in names},) * 2


@pytest.mark.parametrize(
    ("kind", "options", "why"),
    [
        (fp.HashedEmbeddingBag, {"mode": "max", "backend": "mkl"}, "cannot compute mode 'max'"),
        (fp.HashedEmbeddingBag, {"backend": "cusparse"}, "it runs on CUDA"),
        (fp.EmbeddingBag, {"mode": "max", "max_norm": 0.1, "backend": "mkl"}, "mode 'max'"),
        (fp.QuantizedEmbeddingBag, {"backend": "mkl"}, "not quantised ones"),
    ],
)
def test_one_that_cannot_serve_says_why_and_nothing_changes(kind, options, why):
    tables = {"good": made(fp.HashedEmbeddingBag), "bad": made(kind, **options)}
    collection = fp.EmbeddingBagCollection(tables)
    before = copy.deepcopy(collection.state_dict())
    with pytest.raises(ValueError, match=f"^backend '.*' cannot serve this call: .*{why}"):
        tables["bad"](IDS)
    with pytest.raises(ValueError, match=f"^feature 'bad': backend .*{why}"):
        collection({"good": IDS, "bad": IDS})
    assert_close(collection.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_compiled_and_exported_tables_keep_it(name):
    table, expected = made(fp.EmbeddingBag, backend=name), made(fp.EmbeddingBag)(IDS)
    compiled = torch.compile(table, fullgraph=True, backend="aot_eager")
    for model in compiled, torch.export.export(table, (IDS,)).module():
        model(IDS)
        with back_ends_used() as used:
            assert_close(out := model(IDS), expected)
            out.sum().backward()
        assert used == ({name}, {name})
