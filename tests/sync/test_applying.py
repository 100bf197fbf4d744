"""A served model becomes a copy of the trained one, or stays as it was."""

import copy
import pickle
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import T
from mirrors import Mirror, assert_same, contents, fresh_copy, shipped
from torch import nn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._index import frozen
from fused_pool.sync import _format


class Model(nn.Module):
    """Every kind of table, with ties and a buffer."""

    def __init__(self, capacity=30):
        super().__init__()
        tables = {
            "items": fp.EmbeddingBag(60, 3, sparse=True, padding_idx=-1),
            "raw": fp.HashedEmbeddingBag(capacity, 2, mode="max", padding_idx=0),
        }
        self.bags = fp.EmbeddingBagCollection(tables, {"a": "items", "b": "raw", "c": "raw"})
        self.users = fp.HashedEmbedding(capacity, 5, admit_after=2)
        self.words, self.pooled = fp.Embedding(60, 4, sparse=True), nn.EmbeddingBag(60, 4)
        self.pooled.weight, self.pooled.sparse = self.words.weight, True
        self.theirs, self.output = nn.Embedding(60, 20), nn.Linear(20, 60)
        self.output.weight = self.theirs.weight
        self.norm = nn.BatchNorm1d(20)

    def forward(self, ids):
        first, raw = ids[:, 0], ids * 10**15
        parts = self.bags({"a": ids, "b": raw, "c": -raw}), self.users(first), self.words(first)
        return self.output(self.norm(torch.cat([*parts, self.pooled(ids)], 1)) + self.theirs(first))


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.randint(60, (3, 2))).sin().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("start", ["other", "meta", "shared", "inference"])
@pytest.mark.parametrize(("bits", "packs"), [(None, False), (8, False), (4, False), (4, True)])
@pytest.mark.filterwarnings("ignore:.*are tied")
def test_a_whole_model(bits, packs, start):
    model, everything = Model(), torch.arange(60)[:, None].repeat(1, 2)
    with (
        torch.device("meta" if start == "meta" else "cpu"),
        torch.inference_mode(start == "inference"),
    ):
        served = fp.quantize(Model(), bits, embeddings=True) if bits else Model()
    served = served.share_memory() if start == "shared" else served
    mirror = Mirror(model, bits, packs, served.eval())
    optimizer = fp.optim.Adagrad(model.parameters(), 0.1, defer=True)
    for step in range(30):
        train(model, optimizer)
        if step % 7 == 6:
            model.bags.embedding_bags.raw.expire(2)
        changes = mirror.refresh(full=step == 20)
        with torch.no_grad():
            assert torch.equal(served(everything), fresh_copy(model, bits)(everything))
    assert len(changes["words.weight"]) <= 6 and "pooled.weight" not in changes
    assert served.output.weight is served.theirs.weight
    stored = served.state_dict(keep_vars=True)
    assert stored["pooled.weight"] is stored["words.weight"]


@pytest.mark.filterwarnings("ignore:.*are tied")
@pytest.mark.parametrize("packs", [False, True])
def test_a_bag_that_quantising_unties(packs):
    model = nn.Sequential(fp.EmbeddingBag(50, 4, padding_idx=1), nn.Linear(4, 50))
    model[1].weight = model[0].weight
    mirror = Mirror(model, 8, packs)
    model[0](T([[3, 4]])).sum().backward()
    fp.optim.SGD(model.parameters(), 1).step()
    assert all(len(x) == 2 for key, x in mirror.refresh().items() if "weight" in key)


def test_a_server_may_publish_in_turn():
    first = Mirror(table := fp.HashedEmbeddingBag(40, 2), 8)
    second = Mirror(first.served)
    for ids in torch.randint(60, (20, 1, 4)):
        table(ids), table.remove(ids[0, 0] - 1)
        first.refresh()
        assert len(second.refresh()["weight"]) <= 5


def test_another_capacity_and_dtype():
    table, served = fp.HashedEmbeddingBag(9, 2), fp.HashedEmbeddingBag(3, 2, dtype=torch.half)
    publisher, subscriber = fp.sync.Publisher(table), fp.sync.Subscriber(served)
    for ids in (T([[1], [2]]), T([[3]])):
        vectors = table(ids)
        subscriber.apply(publisher.changes())
        assert torch.equal(served(ids), vectors.half())
    assert not served.train()(T([[99]])).any()
    table(T([[4]]))
    for full in (False, True):
        with pytest.raises(ValueError, match=r"4 ids, but .* room for 3"):
            subscriber.apply(publisher.changes(full))


def test_a_read_only_map_is_left_alone(tmp_path):
    np.save(tmp_path / "table.npy", np.ones((50, 3), np.float32))
    served = fp.EmbeddingBag.from_pretrained(np.load(tmp_path / "table.npy", mmap_mode="r"))
    Mirror(fp.EmbeddingBag(50, 3), served=served).refresh()


@pytest.fixture
def stream():
    """A subscriber that has had the first of some changes, and the rest of them."""
    model = nn.Sequential(fp.HashedEmbeddingBag(30, 2), nn.Linear(2, 1))
    mirror, changes = Mirror(model, 8), []
    for i in range(4):
        train(model, fp.optim.SGD(model.parameters(), 1))
        changes.append(shipped(mirror.publisher.changes(full=i == 2)))

    def refuses(bad, message, error=ValueError):
        before = contents(mirror.served)
        with pytest.raises(error, match=message):
            mirror.subscriber.apply(bad)
        assert_close(contents(mirror.served), before, rtol=0, atol=0)

    return SimpleNamespace(**vars(mirror), changes=changes, refuses=refuses)


def test_order(stream):
    first, second, full, last = stream.changes
    stream.refuses(second, "gap")
    stream.subscriber.apply(first)
    stream.refuses(first, "repeated")
    stream.refuses(last, "gap")
    stream.subscriber.apply(full)
    stream.refuses(second, "out of order")
    stream.refuses(full, "repeated")
    stream.refuses(fp.sync.Publisher(stream.model).changes(), "another publisher")
    stream.subscriber.apply(last)
    late = fp.sync.Subscriber(served := fresh_copy(stream.model, 4))
    with pytest.raises(ValueError, match="not full"):
        late.apply(first)
    late.apply(full), late.apply(last)
    assert_same(stream.served, fresh_copy(stream.model, 8))
    assert_same(served, fresh_copy(stream.model, 4))


def test_damage(stream):
    good = stream.changes[0]
    for key, x in good.items():
        stream.refuses({k: x for k, x in good.items() if k != key}, "missing")
        stream.refuses(good | {key: x[None].repeat_interleave(2, 0)}, "damaged")
        stream.refuses(good | {key: x.to("meta")}, "damaged")
        for at in range(0, x.nbytes, 1 + x.nbytes // 50):
            flipped = x.clone()
            flipped.view(-1).view(torch.uint8)[at] ^= 1 << at % 8
            stream.refuses(good | {key: flipped}, "damaged")
    stream.refuses(good | {"1.bias": stream.changes[1]["1.bias"]}, "'1.bias'")
    stream.refuses(good | {"1.bias": good["1.bias"].view(torch.int32)}, "'1.bias'")
    stream.refuses(good | {"more": T(1)}, "'more'")
    stream.refuses(list(good.values()), "dict of tensors", TypeError)
    assert stream.subscriber.apply(good)


def test_a_later_format_is_refused(stream, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_format, "FORMAT_VERSION", 3)
        later = stream.publisher.changes(full=True)
    stream.refuses(later, "upgrade")


def test_format_version_1_applies():
    rows, ids = T([[1.0, 2.0]]), T([-5])
    sums = [zlib.crc32(x.numpy().tobytes()) for x in (rows, ids)]
    text = (
        '{"version": 1, "publisher": "a", "number": 3, "is_full": true, "rank": 0, "world": 1, '
        '"entries": {"weight": {"source": "weight", "shape": [2], "is_whole": true, '
        '"is_raw": true, "is_sharded": false, "bits": null, "renorm": null}}, "tensors": {'
        f'"weight": ["torch.float32", [1, 2], {sums[0]}], '
        f'"weight:ids": ["torch.int64", [1], {sums[1]}]}}}}'
    ).encode()
    header = T([*zlib.crc32(text).to_bytes(4, "big"), *text], dtype=torch.uint8)
    served = fp.HashedEmbeddingBag(4, 2)
    fp.sync.Subscriber(served).apply({":header": header, "weight": rows, "weight:ids": ids})
    assert torch.equal(served(ids[None]), rows)


def test_a_row_that_cannot_be_quantised(stream):
    stream.subscriber.apply(stream.publisher.changes(full=True))
    stream.model[0].assign([77], T([[1, torch.nan]]))
    stream.model[1].reset_parameters()
    stream.refuses(stream.publisher.changes(), r"0\.weight: id 77 has NaN")
    stream.model[0].remove([77])
    assert stream.subscriber.apply(stream.publisher.changes(full=True))


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("kind", [fp.EmbeddingBag, fp.HashedEmbeddingBag, nn.EmbeddingBag])
def test_a_served_table_that_something_else_has_changed(kind, bits):
    mirror = Mirror(kind(9, 2), bits)
    other = kind(9, 2)
    other(T([[1]]))
    mirror.served.load_state_dict(fresh_copy(other, bits).state_dict())
    with pytest.raises(ValueError, match="something else"):
        mirror.refresh()
    mirror.refresh(full=True), mirror.refresh()


@pytest.mark.parametrize("how", ["max_norm", "inference"])
def test_a_load_is_noticed_where_versions_say_nothing(how):
    with torch.inference_mode(how == "inference"):
        served = fp.EmbeddingBag(9, 2, max_norm=1.0 if how == "max_norm" else None)
        mirror = Mirror(fp.EmbeddingBag(9, 2, max_norm=served.max_norm), served=served)
        served.load_state_dict({"weight": torch.ones(9, 2)})
    with pytest.raises(ValueError, match="something else"):
        mirror.refresh()


@pytest.mark.parametrize("bits", [None, 8])
def test_a_hashed_table_that_has_been_shared_since(bits):
    mirror = Mirror(table := fp.HashedEmbeddingBag(9, 2), bits)
    shared = mirror.served.share_memory().weight
    table(T([[1]]))
    with pytest.raises(ValueError, match="full=True"):
        mirror.refresh()
    mirror.refresh(full=True), mirror.refresh()
    assert not shared.any()


def test_an_expanded_buffer():
    (model := fp.EmbeddingBag(9, 2)).register_buffer("scale", torch.ones(4).expand(3, 4))
    mirror = Mirror(model)
    model.scale = torch.randn(3, 4)
    mirror.refresh()


def tied():
    model = nn.Sequential(fp.Embedding(4, 2), fp.Embedding(4, 2))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("served", "bits", "message"),
    [
        (lambda: nn.Sequential(fp.Embedding(4, 2)), None, r"lacks \['1.weight'\]"),
        (lambda: nn.Sequential(fp.Embedding(4, 2), fp.Embedding(5, 2)), None, r"\[5, 2\]"),
        (lambda: nn.Sequential(fp.Embedding(4, 2), fp.HashedEmbedding(4, 2)), None, "hashed"),
        (lambda: nn.Sequential(fp.Embedding(4, 2), fp.Embedding(4, 2)), 8, "bits=8"),
        (tied, None, "tied"),
    ],
)
def test_a_model_that_does_not_fit(served, bits, message):
    model, served = nn.Sequential(fp.Embedding(4, 2), fp.Embedding(4, 2)), served()
    before = copy.deepcopy(served)
    changes = fp.sync.Publisher(model, bits=bits, embeddings=True).changes()
    with pytest.raises(ValueError, match=message):
        fp.sync.Subscriber(served).apply(changes)
    assert_same(served, before)


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("kind", [fp.EmbeddingBag, fp.HashedEmbeddingBag, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "setting", [{"mode": "sum"}, {"padding_idx": 1}, {"include_last_offset": True}]
)
def test_a_table_with_other_settings_is_refused(kind, bits, setting):
    changes, served = (
        fp.sync.Publisher(kind(4, 2, **setting)).changes(),
        fresh_copy(kind(4, 2), bits),
    )
    before = copy.deepcopy(served)
    with pytest.raises(ValueError, match=f"trained with {next(iter(setting))}="):
        fp.sync.Subscriber(served).apply(changes)
    assert_same(served, before)


def test_extra_state_is_refused():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    class Saver(nn.Module):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination[prefix + "scale"] = T(1)

    for side in (fp.sync.Publisher, fp.sync.Subscriber):
        for kind in (Extra, Saver):
            with pytest.raises(TypeError, match="extra state"):
                side(nn.Sequential(kind()))


def test_a_refreshed_quantised_table_is_stored_compiled_and_exported(monkeypatch):
    (table := fp.HashedEmbeddingBag(20, 2))(T([[9, 4, 7]]))
    mirror, ids = Mirror(table, 8), torch.arange(12)[:, None]
    served, compiled = mirror.served, torch.compile(mirror.served, backend="eager")
    compiled(ids)
    table.remove([9]), table(T([[8, 1]]))
    with monkeypatch.context() as patch:
        patch.setattr(frozen, "map_of", lambda *_: pytest.fail("it has made the whole map again"))
        mirror.subscriber.apply(mirror.publisher.changes())
        answers = served(ids)
    assert torch.equal(answers, fp.quantize(table)(ids)) and torch.equal(compiled(ids), answers)
    with pytest.raises(NotImplementedError, match="deepcopy"):
        torch.export.export(served, (ids,))
    for twin in (copy.deepcopy(served), pickle.loads(pickle.dumps(served))):
        assert torch.equal(torch.export.export(twin, (ids,)).module()(ids), answers)
        assert torch.equal(torch.compile(twin, backend="eager", fullgraph=True)(ids), answers)
    torch.compiler.reset()


def test_compiled_calls_pass_the_gate():
    compiled = torch.compile(served := fp.Embedding(4, 2), backend="eager", fullgraph=True)
    compiled(T([1]))
    fp.sync.Subscriber(served)
    with pytest.raises(Exception, match="Subscriber refreshes"):
        compiled(T([1]))
    torch.compiler.reset()
