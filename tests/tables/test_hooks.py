"""Code that reads or replaces a module without calling it keeps to what a call would do."""

import copy
import pickle

import pytest
import torch
from helpers import T, column, powers
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import fused_pool as fp

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated"),
]
IDS = T([[0, 1]])
COMPUTED = {
    "prune": lambda x: prune.l1_unstructured(x, "weight", 0.3),
    "weight norm": nn.utils.weight_norm,
    "spectral norm": nn.utils.spectral_norm,
    "parametrization": parametrizations.weight_norm,
}


def bag(kind=fp.EmbeddingBag):
    return kind.from_pretrained(powers().detach(), freeze=False, mode="sum")


def test_a_pruned_table_in_a_collection_follows_a_load():
    def make(table):
        return fp.EmbeddingBagCollection({"a": prune.identity(table, "weight")})

    collection = make(fp.EmbeddingBag(4, 1, mode="sum"))
    collection.load_state_dict(make(bag()).state_dict())
    assert column(collection({"a": IDS})) == [11]


@pytest.mark.parametrize("how", COMPUTED)
def test_computed_weights_train_in_a_collection_and_quantise(how):
    tables = []
    for kind in (fp.EmbeddingBag, nn.EmbeddingBag):
        torch.manual_seed(0)
        tables.append(COMPUTED[how](kind(4, 3)))
    (ours, theirs), collection = tables, fp.EmbeddingBagCollection({"a": tables[0]})
    optimizer = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        assert_close(out := collection({"a": IDS}), expected := theirs(IDS))
        (out + expected).sum().backward()
        optimizer.step()
    quantised = fp.QuantizedEmbeddingBag.from_float(ours.eval())
    assert_close(quantised(IDS), theirs.eval()(IDS), atol=0.01, rtol=0)


def test_a_collection_warns_of_what_it_does_not_run():
    class Negated(fp.EmbeddingBag):
        def forward(self, ids):
            return -super().forward(ids)

    hooked, patched, collection = bag(), bag(), fp.EmbeddingBagCollection({"a": bag()})
    hooked.register_forward_hook(lambda _, __, out: -out)
    patched.forward = torch.neg
    for table in (hooked, patched, bag(Negated)):
        collection.embedding_bags["a"] = table
        with pytest.warns(UserWarning, match="'a' has hooks or a forward of its own"):
            assert column(collection({"a": IDS})) == [11]
    collection.embedding_bags["a"] = bag(nn.EmbeddingBag)
    with pytest.raises(TypeError, match="convert"):
        collection({"a": IDS})


@pytest.mark.parametrize("kind", [fp.EmbeddingBag, nn.EmbeddingBag])
def test_quantize_keeps_forward_hooks(kind):
    model = nn.Sequential(bag(kind))
    model[0].register_forward_pre_hook(lambda _, call: call[0] + 1)
    assert column(fp.quantize(copy.deepcopy(model))(IDS)) == [110]
    model[0].register_forward_pre_hook(lambda _, a, k: ((a[0] + 1,), k), with_kwargs=True)
    model[0].register_forward_hook(lambda _, a, k, out: out + 2, with_kwargs=True)
    model[0].register_forward_hook(lambda _, a, out: -out, prepend=True)
    assert column(fp.quantize(model)(IDS)) == [-1098]


def test_quantize_warns_of_what_it_loses():
    model = nn.ModuleDict({"bag": bag(), "words": nn.Embedding(4, 1)})
    model.words.weight = model.bag.weight
    with pytest.warns(UserWarning, match=r"bag\.weight and words\.weight are tied"):
        fp.quantize(model)
    with pytest.warns(UserWarning, match="are tied"):
        fp.quantize(
            nn.ModuleList([model.words, fp.EmbeddingBag.from_pretrained(model.words.weight)])
        )
    (patched := bag()).register_load_state_dict_pre_hook(print)
    patched.forward = torch.neg
    with pytest.warns(UserWarning, match="a patched forward and hooks on its state dict"):
        fp.quantize(patched)


def test_quantize_takes_any_attribute_and_a_shared_module():
    model = nn.Sequential(*[bag()] * 2)
    model._place = model[0]._place = "cpu"
    assert fp.quantize(model)[0] is model[1]
    assert column(model[0](IDS)) == [11]


@pytest.mark.parametrize("name", ["a", "items"])
def test_a_collection_follows_a_replaced_table(name):
    first = fp.EmbeddingBagCollection({name: bag(), "b": bag()})
    for collection in (copy.deepcopy(first), pickle.loads(pickle.dumps(first)), first):
        assert collection.columns == {name: slice(0, 1), "b": slice(1, 2)}
        for width, put in (3, nn.ModuleDict.__setitem__), (2, setattr):
            put(collection.embedding_bags, name, wide := fp.EmbeddingBag(4, width))
            assert collection.columns == {name: slice(0, width), "b": slice(width, width + 1)}
            assert collection.get_parameter(f"embedding_bags.{name}.weight") is wide.weight
        wide.weight = nn.Parameter(torch.ones(4, 5))
        assert column(collection({name: IDS, "b": IDS})[:, collection.columns["b"]]) == [11]


def test_columns_are_traced():
    collection = fp.EmbeddingBagCollection({"a": bag(), "b": fp.quantize(bag())})

    @torch.compile(backend="eager", fullgraph=True)
    def second(ids):
        return collection({"a": ids, "b": ids + 1})[:, collection.columns["b"]]

    assert column(second(IDS)) == [110]
    collection.embedding_bags["a"] = fp.EmbeddingBag(4, 3)
    assert column(second(IDS)) == [110]
    assert collection.columns == {"a": slice(0, 3), "b": slice(3, 4)}


def test_hashed_settings_apply_after_first_use():
    table = fp.HashedEmbeddingBag(4, 1)
    pending = table(T([[1]]))
    table.admit_after = 3
    table(T([[2, 2, 3]]))
    assert len(table) == 1
    table.admit_after = 2
    table(T([[3, 4]]))
    assert table.resident()[0].tolist() == [1, 3]
    pending.backward()
    assert column(table.weight.grad) == [1, 0, 0, 0]
    for name, value in ("admit_after", 0), ("init_std", torch.nan):
        with pytest.raises(ValueError, match=name):
            setattr(table, name, value)
    table.weight = nn.Parameter(torch.ones(5, 1))
    with pytest.raises(ValueError, match="build a larger one"):
        table.eval()(T([[9]]))


@pytest.mark.parametrize("quantised", [False, True])
def test_load_hooks_run_first_and_once(quantised):
    source, table = fp.HashedEmbeddingBag(4, 2), fp.HashedEmbeddingBag(4, 2)
    source(IDS)
    source, table = (fp.quantize(x) if quantised else x for x in (source, table))

    def rename(_, state, *rest):
        state.update({key[4:]: state.pop(key) for key in list(state)})

    table.register_load_state_dict_pre_hook(rename)
    table.load_state_dict(source.state_dict(prefix="old_"))
    assert_close(table.state_dict(), source.state_dict())
