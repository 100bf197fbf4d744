"""A new kind of table is one class, which the module, the collection and the shard all drive."""

import pytest
import torch
from helpers import T, column
from ranks import on_ranks

import fused_pool as fp
from fused_pool._core.checks import check_bounds
from fused_pool._core.forms import read_call, read_options
from fused_pool._tables.protocol import Trainable

VALUES = [1.0, 10.0, 100.0, 1000.0]


class Modulo(Trainable):
    """The hashing trick: a raw id's row is its remainder. It refuses 13, and counts its commits."""

    embedding_dim, mode, include_last_offset, padding_idx, sparse = 1, "sum", False, None, True

    def __init__(self):
        super().__init__()
        self.weight, self.commits = torch.nn.Parameter(T(VALUES)[:, None]), 0

    def _has_raw_ids(self):
        return True

    def _read_call(self, call, rows):
        lookup = read_call(call, rows, read_options(self.mode, self.sparse), None, raw=True)
        check_bounds(lookup.bags, *rows.shape)
        return lookup

    def _check_batch(self, batch):
        if 13 in batch.ids():
            raise ValueError("unlucky")

    def _commit_batch(self, batch):
        self._check_batch(batch)
        self.commits += 1
        return batch.with_rows(self.weight, batch.ids() % len(VALUES), has_gaps=False)

    def _make_shard(self, place, seed, device):
        return Modulo()


def test_as_a_module():
    table = Modulo()
    out = table(T([4, 9, -1]), T([0, 2]))
    out.sum().backward()
    assert column(out) == [11, 1000]
    assert column(table.weight.grad) == [1, 1, 0, 1]


def test_in_a_collection_all_tables_are_checked_before_any_commits():
    tables = {"first": Modulo(), "second": Modulo(), "raw": fp.HashedEmbeddingBag(4, 1)}
    features = {"raw": "raw", "a": "first", "b": "second", "c": "first"}
    collection = fp.EmbeddingBagCollection(tables, features)
    inputs = {"raw": T([[7]]), "a": T([[4, 9]]), "b": T([[6]]), "c": T([[-1]])}
    with pytest.raises(ValueError, match="table 'second': unlucky"):
        collection(inputs | {"b": T([[13]])})
    assert tables["first"].commits == len(tables["raw"]) == 0
    assert column(collection(inputs))[1:] == [11, 100, 1000]
    assert tables["first"].commits == 1


def _sharded(rank, world):
    table = fp.distributed.shard(Modulo())
    with pytest.raises(ValueError, match="unlucky"):
        table(T([[13 * rank]]))
    out = table(T([[4, 9 + rank]]))
    out.sum().backward()
    (shard,) = table.children()
    return column(out), shard.weight.grad.to_local().to_dense(), shard.commits


def test_as_a_shard():
    outs, grads, commits = zip(*on_ranks(2, _sharded), strict=True)
    assert outs == ([11], [101]) and commits == (1, 1)
    assert column(sum(grads)) == [1, 0.5, 0.5, 0]


@pytest.mark.parametrize("quantised", [False, True])
def test_a_subclass_may_compute_its_weight(quantised):
    table = fp.EmbeddingBag.from_pretrained(T(VALUES)[:, None])
    table = fp.quantize(table) if quantised else table

    class Reversed(type(table)):
        weight = property(lambda self: self.__getattr__("weight").flip(0))

    table.__class__ = Reversed
    assert column(table(T([[0], [1]]))) == [1000, 100]
    assert column(fp.EmbeddingBagCollection({"a": table})({"a": T([[0], [1]])})) == [1000, 100]
