"""Many tables in one call."""

import copy
import pickle

import pytest
import torch
from helpers import DTYPES, MODES, T, column, powers, random_bags, split
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import fused_pool as fp
from fused_pool.testing import reference


def small(**options):
    tables = {
        "items": fp.EmbeddingBag.from_pretrained(powers().detach(), False, mode="sum", **options),
        "tags": fp.EmbeddingBag.from_pretrained(-torch.eye(3), False, mode="max", **options),
    }
    return fp.EmbeddingBagCollection(tables, {"seen": "items", "tag": "tags", "liked": "items"})


def batch(**changes):
    return {
        "liked": T([[3, 3], [0, 1]]),
        "seen": (T([0, 1, 2]), T([0, 3, 3]), T([1.0, 2, 3])),
        "tag": (T([2, 1]), T([0, 1, 2])),
        "label": None,
        **changes,
    }


EXPECTED = [[321, 0, 0, -1, 2000], [0, 0, -1, 0, 11]]


def test_layout_and_state_dict():
    collection = small()
    assert collection(batch()).tolist() == EXPECTED
    assert collection.columns == {"seen": slice(0, 1), "tag": slice(1, 4), "liked": slice(4, 5)}
    assert list(collection.state_dict()) == [
        f"embedding_bags.{n}.weight" for n in ("items", "tags")
    ]
    for clone in (copy.deepcopy(collection), pickle.loads(pickle.dumps(collection)).double()):
        assert clone(batch()).tolist() == EXPECTED
    assert list(fp.EmbeddingBagCollection({"a": fp.EmbeddingBag(2, 2)}).columns) == ["a"]


def test_one_native_call_and_no_concatenation():
    collection = small()
    with torch.profiler.profile() as profile:
        collection(batch())
    names = [event.name for event in profile.events()]
    assert [name for name in names if "fused_pool" in name] == ["fused_pool::native_pool"]
    assert "aten::cat" not in names


@pytest.mark.large
@settings(max_examples=60)
@given(data=st.data(), dtype=st.sampled_from(DTYPES), size=st.sampled_from([3, 0, 1, 700]))
def test_against_the_reference(default_backend, data, dtype, size):
    draw, tables = data.draw, {}
    torch.manual_seed(draw(st.integers(0, 1000)))
    for name in "abc"[: draw(st.integers(1, 3))]:
        tables[name] = fp.EmbeddingBag.from_pretrained(
            torch.randint(-8, 9, (11, draw(st.integers(1, 40)))).to(dtype),
            freeze=False,
            mode=draw(st.sampled_from(MODES)),
            padding_idx=draw(st.sampled_from([None, 0, -1])),
            sparse=draw(st.booleans()),
        )
    features = dict(
        enumerate(draw(st.lists(st.sampled_from(list(tables)), min_size=1, max_size=5)))
    )
    collection = fp.EmbeddingBagCollection(tables, {f"f{i}": name for i, name in features.items()})

    inputs, outputs, upstreams = {}, [], []
    grads = {name: torch.zeros(bag.weight.shape).double() for name, bag in tables.items()}
    for i, name in features.items():
        bag, form = tables[name], draw(st.sampled_from(["offsets", "weights", "padded", "jagged"]))
        lengths = torch.randint(4, (size,)) if form != "padded" else torch.full((size,), 2)
        ids, offsets = random_bags(lengths, 11)
        weighted = form == "weights" and bag.mode != "max"
        weights = torch.randint(1, 4, ids.shape).float() if weighted else None
        inputs[f"f{i}"] = ids.int(), offsets, weights
        if form == "padded":
            inputs[f"f{i}"] = ids.view(size, 2)
        elif form == "jagged" and size:
            inputs[f"f{i}"] = torch.nested.nested_tensor_from_jagged(ids, offsets)
        upstreams.append(torch.randint(-3, 4, (size, bag.embedding_dim)).to(dtype))
        expected = reference(
            split(ids, offsets) if size else [],
            bag.weight,
            mode=bag.mode,
            padding_idx=bag.padding_idx,
            per_sample_weights=split(weights, offsets) if weighted and size else None,
            grad_output=upstreams[-1],
        )
        outputs.append(expected.output)
        grads[name][expected.rows] += expected.grad_rows

    out = collection(inputs)
    out.backward(torch.cat(upstreams, 1))
    with torch.no_grad():
        assert torch.equal(collection(inputs), out)
    assert_close(out, torch.cat(outputs, 1).to(dtype))
    for name, bag in tables.items():
        if name not in features.values():
            assert bag.weight.grad is None
            continue
        grad = bag.weight.grad
        assert grad.is_sparse == bag.sparse
        assert not bag.sparse or (grad._indices().diff() > 0).all()
        if bag.mode in ("sum", "max"):
            assert torch.equal(grad.to_dense(), grads[name].to(grad.dtype))
        else:  # up to a thousand float32 terms
            rtol = torch.finfo(grad.dtype).eps
            assert_close(grad.to_dense().double(), grads[name], rtol=rtol, atol=1e-3)


def test_frozen_tables_learnt_weights_and_a_table_also_used_alone():
    collection = small(sparse=True)
    items, tags = collection.embedding_bags.values()
    tags.requires_grad_(False)
    (collection(batch()).sum() + items(T([[2]])).sum()).backward()
    assert items.weight.grad._indices().tolist() == [[0, 1, 2, 3]]
    assert (column(items.weight.grad), tags.weight.grad) == ([2, 3, 4, 2], None)
    inputs = batch()
    weights = inputs["seen"][2].requires_grad_()
    collection(inputs).sum().backward()
    assert (column(weights.grad), column(items.weight.grad)) == ([1, 10, 100], [4, 6, 7, 4])


def test_double_backward():
    collection = small().double()
    upstream = torch.randn(2, 5).double().requires_grad_()

    def gradients(upstream):
        tables = list(collection.parameters())
        return torch.autograd.grad(collection(batch()), tables, upstream, create_graph=True)

    assert torch.autograd.gradcheck(gradients, upstream)


@pytest.mark.parametrize("sparse", [False, True])
def test_compile_and_export(sparse):
    torch.compiler.reset()
    collection = small(sparse=sparse)
    compiled = torch.compile(collection, backend="aot_eager", fullgraph=not sparse)
    for model in (compiled, torch.export.export(collection, (batch(),)).module()):
        model.zero_grad()
        out = model(batch())
        out.sum().backward()
        assert out.tolist() == EXPECTED
        assert column(next(model.parameters()).grad) == [2, 3, 3, 2]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (T([[3, 4], [0, 1]]), IndexError, r"ids\[0, 1\] = 4"),
        (None, ValueError, "missing"),
        (T([[3]]), ValueError, "has 1 bags, but 'seen' has 2"),
        ((T([0, 1]), T([0, 1])), ValueError, r"B\+1 offsets"),
        ((T([0, 1]), T([0, 3, 2])), ValueError, r"offsets\[2\] = 2"),
        ((T([0, 1]),), ValueError, "a tuple of arrays is"),
        (T(0), ValueError, "at least one axis"),
        (T([[[0]], [[1]]]), ValueError, r"\[B, L\]"),
        (T([[0.0], [1.0]]), TypeError, "an integer dtype"),
    ],
)
@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_errors_name_the_feature_and_change_nothing(change, error, message, max_norm):
    collection = small(max_norm=max_norm)
    with pytest.raises(error, match=f"feature 'liked'.*{message}"):
        collection(batch(liked=change))
    assert column(next(collection.parameters())) == [1, 10, 100, 1000]


def test_max_norm():
    assert_close(small(max_norm=1.0)(batch()), T([[6.0, 0, 0, -1, 2], [0, 0, -1, 0, 2]]))


@pytest.mark.parametrize(
    ("tables", "features", "error", "message"),
    [
        ({}, None, ValueError, "at least one"),
        ([fp.EmbeddingBag(2, 2)], None, TypeError, "must map names"),
        ({"a": torch.nn.EmbeddingBag(2, 2)}, None, TypeError, "convert"),
        ({"a": fp.EmbeddingBag(2, 0)}, None, ValueError, "dim of 1 or more"),
        ({"a": fp.EmbeddingBag(2, 2, dtype=torch.complex64)}, None, TypeError, "must be float32"),
        ({"a.b": fp.EmbeddingBag(2, 2)}, None, ValueError, "cannot name a table"),
        ({"a": fp.EmbeddingBag(2, 2)}, {"f": "b"}, ValueError, "feature 'f' names the unknown"),
        ({"a": fp.EmbeddingBag(2, 2), "b": fp.EmbeddingBag(2, 2).half()}, None, ValueError, "'b'"),
        (
            {"a": fp.EmbeddingBag(2, 2), "b": fp.EmbeddingBag(2, 2).to("meta")},
            None,
            ValueError,
            "meta",
        ),
    ],
)
def test_bad_construction(tables, features, error, message):
    with pytest.raises(error, match=message):
        fp.EmbeddingBagCollection(tables, features)


def test_a_patched_forward_is_accepted_and_a_subclass_forward_is_not(monkeypatch):
    class Custom(fp.EmbeddingBag):
        def forward(self, ids):
            return -super().forward(ids)

    expected = small()(batch())
    forward = fp.EmbeddingBag.forward
    monkeypatch.setattr(fp.EmbeddingBag, "forward", lambda *call: forward(*call))
    assert_close(small()(batch()), expected)
    with pytest.raises(TypeError, match="with its own forward"):
        fp.EmbeddingBagCollection({"a": Custom(2, 2)})


def test_raw_offsets_are_checked_before_any_change_outside_eager_calls():
    normed = fp.EmbeddingBag.from_pretrained(torch.full((2, 1), 5.0), max_norm=1.0)
    raw = fp.quantize(fp.HashedEmbeddingBag(2, 1))
    tables = fp.EmbeddingBagCollection({"normed": normed, "raw": raw})
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="feature 'raw'"):
        tables({"normed": T([[0]]), "raw": (T([7, 8]), T([0, 3]))})
    assert column(normed.weight) == [5, 5]
