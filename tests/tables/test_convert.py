"""`convert` and `quantize` on models with unpooled tables."""

import copy

import pytest
import torch
from helpers import T
from torch import nn
from torch.testing import assert_close

import fused_pool as fp

pytestmark = pytest.mark.filterwarnings("error")
IDS = T([[0, 2], [3, 1]])


def model():
    return nn.ModuleDict({"bag": nn.EmbeddingBag(4, 8), "words": nn.Embedding(4, 8, padding_idx=1)})


def kinds(model):
    return [type(x) for x in model.values()]


def test_embeddings_are_taken_only_on_request():
    assert kinds(fp.convert(model())) == [fp.EmbeddingBag, nn.Embedding]
    assert kinds(fp.quantize(model())) == [fp.QuantizedEmbeddingBag, nn.Embedding]
    assert kinds(fp.convert(model(), embeddings=True)) == [fp.EmbeddingBag, fp.Embedding]
    for float_model in model(), fp.convert(model(), embeddings=True):
        small = fp.quantize(copy.deepcopy(float_model), embeddings=True)
        assert kinds(small) == [fp.QuantizedEmbeddingBag, fp.QuantizedEmbedding]
        assert_close(small["words"](IDS), float_model["words"](IDS), rtol=0, atol=0.02)


def test_sparse_switches_the_tables_that_are_taken():
    def flags(model):
        return [x.sparse for x in model.values()]

    both = model()
    assert flags(fp.convert(both, sparse=True)) == [True, False]
    assert flags(fp.convert(both, embeddings=True)) == [True, False]
    assert flags(fp.convert(both, embeddings=True, sparse=True)) == [True, True]
    both["words"](IDS).sum().backward()
    assert both["words"].weight.grad._indices().tolist() == [[0, 2, 3]]
    assert flags(fp.convert(both, embeddings=True, sparse=False)) == [False, False]


def test_a_half_table_that_turns_sparse_gets_a_float32_gradient():
    table = fp.convert(nn.Embedding(4, 2).half(), embeddings=True, sparse=True)
    table(IDS).sum().backward()
    assert table.weight.grad.dtype is torch.float32


@pytest.mark.parametrize("change", [fp.convert, fp.quantize])
def test_no_change_says_why(change):
    with pytest.warns(
        UserWarning, match=r"takes an Embedding \(0\) only with embeddings=True"
    ) as w:
        change(nn.Sequential(nn.Embedding(4, 2)))
    assert w[0].filename == __file__
    with pytest.warns(UserWarning, match="changed nothing: the model has no"):
        change(nn.Linear(2, 2), embeddings=True)
    done = change(model(), embeddings=True)
    with pytest.warns(UserWarning, match="changed nothing: its tables are .* already"):
        change(done, embeddings=True)


@pytest.mark.parametrize("change", [fp.convert, fp.quantize])
def test_what_may_behave_differently_is_left(change):
    class Scaled(nn.Embedding):
        pass

    integers = nn.Embedding.from_pretrained(torch.ones(4, 2, dtype=torch.long))
    for table, why in (Scaled(4, 2), "is a Scaled"), (integers, "has a weight of torch.int64"):
        kind = type(table)
        with pytest.warns(UserWarning, match=f"^0 {why}"):
            assert type(change(nn.Sequential(table), embeddings=True)[0]) is kind


@pytest.mark.parametrize("options", [{"embeddings": "yes"}, {"sparse": 1}])
def test_bad_options_change_nothing(options):
    with pytest.raises(TypeError, match="must be True"):
        fp.convert(both := model(), **options)
    assert kinds(both) == kinds(model())


def test_tied_tables_share_their_packed_rows():
    def tied():
        both = model()
        both["bag"].weight = both["words"].weight
        return both

    floats = tied()
    small = fp.quantize(copy.deepcopy(floats), embeddings=True)
    loaded = fp.quantize(tied(), embeddings=True)
    loaded.load_state_dict(small.state_dict())
    for both in small, loaded, copy.deepcopy(small):
        assert both["bag"].packed is both["words"].packed
        for name, table in both.items():
            assert_close(table(IDS), floats[name](IDS), rtol=0, atol=0.02)


def test_an_embedding_that_is_tied_to_a_head_stays_so():
    tied = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4))
    tied[1].weight = tied[0].weight
    with pytest.warns(UserWarning, match="0.weight and 1.weight are tied, and were not quantised"):
        fp.quantize(tied, embeddings=True)
    assert tied[0].weight is tied[1].weight
