"""The plain, hashed and quantised tables that do not pool."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import T, column, powers
from torch import nn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied

IDS = T([[0, 2, 2], [4, 1, 4]])


def test_it_starts_and_saves_as_torchs_does():
    tables = []
    for kind in nn.Embedding, fp.Embedding:
        torch.manual_seed(3)
        tables.append(kind(9, 4, -2, 5.0, 1.0, True))
    theirs, ours = tables
    assert isinstance(ours, nn.Embedding) and repr(ours) == repr(theirs)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert type(twin) is fp.Embedding
        assert_close(twin(IDS), theirs(IDS))


def test_the_padding_row_is_read_and_never_trained(default_backend):
    table = fp.Embedding.from_pretrained(powers().detach(), False, padding_idx=1)
    (out := table(T([1, 2]))).sum().backward()
    assert column(out) == [10, 100] and column(table.weight.grad) == [0, 0, 1, 0]


class Towers(nn.Module):
    """One table for histories, targets and negatives, and perhaps for a dense term."""

    def __init__(self, sparse, dense_use):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.dense_use = nn.Embedding(40, 6, 0, sparse=sparse), dense_use
        self.head = nn.Linear(6, 40, bias=False)
        self.head.weight = self.items.weight
        self.double()

    def forward(self, ids):
        users = (self.items(ids) * (ids != 0)[..., None]).mean(1)
        loss = (users * (self.items(ids[:, 0]) - self.items(ids[0, 1]))).sin().sum()
        if self.dense_use == "softmax":
            return loss + F.cross_entropy(self.head(users), ids[:, 2])
        return loss + self.items.weight.square().sum() if self.dense_use == "l2" else loss


def train(model, optimizer):
    for ids in torch.randint(40, (5, 3, 4), generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        model(ids).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("dense_use", [None, "softmax", "l2"])
def test_two_changed_lines_train_alike(parts, dense_use, defer):
    theirs, ours = Towers(False, dense_use), fp.convert(Towers(False, dense_use), embeddings=True)
    expected = train(theirs, torch.optim.Adam(theirs.parameters(), 0.1))
    assert_close(train(ours, fp.optim.Adam(ours.parameters(), 0.1, defer=defer)), expected)
    assert ours.head.weight is ours.items.weight
    assert bool(unmultiplied(ours.items.weight.grad)) == (defer and not dense_use)


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("dense_use", [None, "softmax", "l2"])
def test_a_sparse_gradient_that_turns_dense_is_right_and_warns_once(recwarn, dense_use, defer):
    theirs, ours = Towers(False, dense_use), fp.convert(Towers(True, dense_use), embeddings=True)
    optimizer = fp.optim.SGD(ours.parameters(), 0.01, defer=defer)
    for _ in range(2):
        expected = train(theirs, torch.optim.SGD(theirs.parameters(), 0.01))
        assert_close(train(ours, optimizer), expected)
        optimizer.load_state_dict(optimizer.state_dict())
    assert ["[40, 6] has sparse=True" in str(x.message) for x in recwarn] == [True] * bool(
        dense_use
    )


@pytest.mark.parametrize("learns_weights", [False, True])
def test_the_functions_warn_too(learns_weights):
    optimizer = fp.optim.SGD([table := powers()])
    weights = torch.ones(1, 1, requires_grad=learns_weights)
    out = fp.embedding_seq_pool(T([[1]]), table, per_sample_weights=weights, sparse=True)
    (out.sum() + table.sum()).backward()
    with pytest.warns(UserWarning, match="made its gradient dense"):
        optimizer.step()


@pytest.mark.filterwarnings("error")
def test_a_table_that_stops_being_sparse_does_not_warn():
    table = fp.Embedding(5, 2, sparse=True)
    optimizer = fp.optim.SGD(table.parameters())
    for table.sparse in True, False:
        optimizer.zero_grad()
        table(IDS).sum().backward()
        optimizer.step()
        assert table.weight.grad.is_sparse == table.sparse


@pytest.mark.parametrize("defer", [False, True])
def test_hashed_is_a_hashed_bag_of_one(defer):
    options = {"padding_idx": -3, "admit_after": 2, "seed": 5}
    tables = fp.HashedEmbedding(12, 3, **options), fp.HashedEmbeddingBag(12, 3, **options)
    optimizers = [fp.optim.Adam(x.parameters(), 0.1, defer=defer) for x in tables]
    for ids in torch.randint(-9, 20, (30, 2, 4)):
        outs = tables[0](ids), tables[1](ids[..., None])
        assert torch.equal(*outs) and not outs[0][ids == -3].any()
        for out, optimizer in zip(outs, optimizers, strict=True):
            out.sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert tables[0].counts()["evictions"] > 0
    assert_close(*(x.state_dict() for x in tables), rtol=0, atol=0)


def test_hashed_serves_its_residents_and_zeros_for_others():
    table = fp.HashedEmbedding(4, 3)
    table(T([2**62, -1]))
    ids, vectors = table.resident()
    asked, expected = torch.cat([ids, T([7])]), F.pad(vectors, (0, 0, 0, 1))
    assert torch.equal(table.eval()(asked), expected) and len(table) == 2
    assert torch.equal(table(ids[0]), vectors[0])
    assert torch.equal(pickle.loads(pickle.dumps(table))(asked), expected)
    assert torch.equal(torch.export.export(table, (asked,)).module()(asked), expected)
    small = fp.quantize(table, embeddings=True)
    assert type(small) is fp.QuantizedEmbedding
    assert_close(small(asked), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_rows_are_torchs(default_backend, bits):
    theirs, name = nn.Embedding(5, 6, padding_idx=2), {8: "byte", 4: "4bit"}[bits]
    nn.init.normal_(theirs.weight)
    ours = fp.QuantizedEmbedding.from_float(theirs, bits)
    packed = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(theirs.weight.detach())
    rows = getattr(torch.ops.quantized, f"embedding_bag_{name}_unpack")(packed)
    assert torch.equal(ours.packed, packed)
    for table in ours, fp.QuantizedEmbedding(packed, bits), pickle.loads(pickle.dumps(ours)):
        assert_close(table(IDS), rows[IDS])
    with pytest.raises(IndexError):
        ours(T([5]))


def test_the_kinds_are_not_mixed_up():
    with pytest.raises(TypeError, match="expected an Embedding, not EmbeddingBag"):
        fp.QuantizedEmbedding.from_float(fp.EmbeddingBag(3, 2))
    with pytest.raises(TypeError, match="expected an EmbeddingBag, not Embedding"):
        fp.QuantizedEmbeddingBag.from_float(fp.Embedding(3, 2))
    with pytest.raises(TypeError, match="table 'a'"):
        fp.EmbeddingBagCollection({"a": fp.Embedding(3, 2)})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (fp.Embedding(5, 2, sparse=True), "sparse=True"),
        (fp.EmbeddingBag(5, 2, sparse=True), "sparse=True"),
        (lambda ids, table=powers(): fp.embedding(ids, table, sparse=True), "sparse=True"),  # noqa: B008
        (fp.EmbeddingBagCollection({"a": fp.EmbeddingBag(5, 2, sparse=True)}), "sparse=True"),
        (fp.HashedEmbedding(5, 2), "a hashed table maps"),
        (fp.EmbeddingBagCollection({"a": fp.HashedEmbeddingBag(5, 2)}), "a hashed table maps"),
    ],
)
def test_fullgraph_names_the_cause(call, cause):
    torch.compiler.reset()
    inputs = {"a": IDS % 4} if isinstance(call, fp.EmbeddingBagCollection) else IDS % 4
    with pytest.raises(RuntimeError, match=f"reason: (with )?{cause}.*drop fullgraph=True"):
        torch.compile(lambda x: call(x), fullgraph=True, backend="eager")(inputs)
