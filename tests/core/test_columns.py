"""Ids as data libraries hold them."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import T, column, powers
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_pool as fp
from fused_pool._core.columns import arrow_bags

pytestmark = pytest.mark.filterwarnings("error")
LIST = pa.list_(pa.int64())


def sliced(bags, kind=LIST):
    return pa.array([[3, 3], None, *bags, [2]], kind)[2:-1]


def with_ids_under_its_nulls(bags):
    filled = pa.array([[3, 2] if bag is None else bag for bag in bags], LIST)
    mask = pa.array([bag is None for bag in bags], pa.bool_())
    return pa.ListArray.from_arrays(filled.offsets, filled.values, mask=mask)


def in_two(bags):
    return pa.chunked_array([sliced(bags[:1]), sliced([]), sliced(bags[1:])])


def polars_list(bags, kind=pl.Int64):
    return pl.Series(bags, dtype=pl.List(kind))


FORMS = {
    "lists": list,
    "tuples": lambda bags: [bag and tuple(bag) for bag in bags],
    "arrays": lambda bags: [bag and np.array(bag, np.int32) for bag in bags],
    "tensors": lambda bags: [T(bag) if bag else None for bag in [*bags, *[None] * 4]],
    "arrow": lambda bags: pa.array(bags, LIST),
    "arrow, sliced": sliced,
    "arrow, large": lambda bags: sliced(bags, pa.large_list(pa.uint8())),
    "arrow, view": lambda bags: sliced(bags, pa.list_view(pa.int16())),
    "arrow, masked": with_ids_under_its_nulls,
    "arrow, chunked": in_two,
    "polars": polars_list,
    "polars, sliced": lambda bags: polars_list([[3], *bags, [2]], pl.UInt32)[1:-1],
    "polars, chunked": lambda bags: pl.from_arrow(in_two(bags), rechunk=False),
    "polars, masked": lambda bags: pl.from_arrow(with_ids_under_its_nulls(bags)),
    "pandas": lambda bags: pd.Series(bags, range(len(bags), 0, -1), object),
    "pandas, NaN": lambda bags: pd.Series([np.nan if x is None else x for x in bags], dtype=object),
    "pandas, from arrow": lambda bags: sliced(bags).to_pandas(),
    "pandas, on arrow": lambda bags: in_two(bags).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=30)
@given(st.lists(st.none() | st.lists(st.integers(0, 3), max_size=4), max_size=5), st.booleans())
def test_every_form_gives_the_sums_of_its_lists(form, bags, is_training):
    table = powers()
    with torch.set_grad_enabled(is_training):
        out = fp.embedding_seq_pool(FORMS[form](bags), table)
    bags = bags + [None] * 4 * (form == "tensors")  # which leave such a list only one reading
    assert column(out) == [sum(10**i for i in bag or []) for bag in bags]
    if is_training:
        out.sum().backward()
        assert column(table.grad) == [sum((x or []).count(i) for x in bags) for i in range(4)]


def test_a_mapped_file_is_read_where_it_lies(tmp_path):
    data = pa.table({"ids": [[3], [0, 1], [2, 2]]})
    with pa.ipc.new_file(tmp_path / "data", data.schema) as writer:
        writer.write(data)
    ids = pa.ipc.open_file(pa.memory_map(str(tmp_path / "data"))).read_all()["ids"][1:]
    assert arrow_bags(ids, False)[0].data_ptr() == ids.chunk(0).values.buffers()[1].address + 8
    table = fp.EmbeddingBag.from_pretrained(powers().detach(), mode="sum")
    with torch.no_grad():
        assert column(table(ids)) == column(fp.quantize(table)(ids)) == [11, 200]


def test_lists_of_a_fixed_size():
    fixed = pa.array([[3, 3], [0, 1], None, [2, 2]], pa.list_(pa.int32(), 2))
    for ids in fixed[1:], pl.from_arrow(fixed)[1:]:  # polars 2.0 cannot import such a slice
        assert column(fp.embedding_seq_pool(ids, powers())) == [11, 0, 200]


@pytest.mark.parametrize("make", [list, pa.array, pl.Series, pd.Series])
def test_weights_are_shaped_like_the_ids(make):
    ids, weights = make([[0, 1], None, [3]]), make([[2.0, 0.5], [], [-1.0]])
    assert column(fp.embedding_seq_pool(ids, powers(), per_sample_weights=weights)) == [7, 0, -1000]
    with pytest.raises(ValueError, match="shaped like ids"):
        fp.embedding_seq_pool(ids, powers(), per_sample_weights=make([[2.0], [0.5], [1.0]]))


@pytest.mark.parametrize("make", [list, pa.array, pl.Series, pd.Series])
@pytest.mark.parametrize(
    ("bags", "error", "message"),
    [
        ([[0, None], [1]], ValueError, "1 nulls inside its lists"),
        ([[0.5], [1.0]], TypeError, "must have an integer dtype"),
        ([["a"], ["b"]], TypeError, "hash strings to integers first"),
        ([[True]], TypeError, "NumPy dtype bool"),
        ([[0], [1, 4]], IndexError, "= 4 is outside the table's 4 rows (bag 1)"),
        ([[[0], [1]]], (TypeError, ValueError), "ids"),
    ],
)
def test_bad_lists(make, bags, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fp.embedding_seq_pool(make(bags), powers())


def test_lists_take_no_offsets():
    with pytest.raises(ValueError, match="hold their own bags"):
        fp.EmbeddingBag(4, 2)([[0], [1]], T([0, 1]))


def test_a_columns_memory_may_be_reused_before_backward():
    memory, table = np.array([0, 3]), powers()
    out = fp.embedding_seq_pool(pa.ListArray.from_arrays([0, 2], pa.array(memory)), table)
    memory[:] = 1
    out.sum().backward()
    assert column(table.grad) == [1, 0, 0, 1]


@pytest.mark.parametrize("make", [list, pa.array, pl.Series, pd.Series])
def test_flat_columns(make):
    assert column(fp.embedding(make([3, 0]), powers())) == [1000, 1]
    out = fp.embedding_seq_pool(make([3, 0, 1]), powers(), lengths=make([1, 2]))
    assert column(out) == [1000, 11]
    with pytest.raises(ValueError, match="has 1 nulls"):
        fp.embedding(make([3, None]), powers())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64"])
def test_narrow_and_unsigned_integers(full_backend, dtype):
    most = min(np.iinfo(dtype).max, 70_000)
    table = torch.arange(most + 1.0)[:, None]
    for make in np.asarray, torch.from_numpy:
        ids, offsets = make(np.array([most, 1, 2], dtype)), make(np.array([0, 2, 3], dtype))
        out = fp.embedding_seq_pool(ids, table, offsets, backend=full_backend)
        assert column(out) == [most + 1, 2]


def test_a_uint64_is_a_raw_id_by_its_bits():
    table, hashes = fp.HashedEmbeddingBag(8, 2), [2**64 - 1, 2**63, 5]
    expected, array = table(T([[-1, -(2**63), 5]])), np.array([hashes], np.uint64)
    arrow = pa.array([hashes], pa.list_(pa.uint64()))
    for ids in array, torch.from_numpy(array), [hashes], arrow, pl.from_arrow(arrow):
        assert torch.equal(table(ids), expected)
    assert len(table) == 3 and array[0, 0] in table
    with pytest.raises(IndexError):
        fp.embedding(array, powers())


def test_lists_of_several_dtypes_keep_every_bit():
    table, big = fp.HashedEmbeddingBag(8, 2), 2**62 + 1
    expected = table(T([[big], [-1]]))
    for ids in [[big], [2**64 - 1]], [np.array([big], np.uint64), np.array([-1])]:
        assert torch.equal(table(ids), expected)
    with pytest.raises(ValueError, match="does not fit in 64 bits"):
        table([[2**64]])


def test_a_python_integer_above_int64_is_a_raw_id_everywhere():
    table, big = fp.HashedEmbeddingBag(8, 1), 2**63 + 5
    assert torch.equal(table([[big]]), table(T([[big - 2**64]])))
    assert big in table and big in fp.quantize(table) and big + 2**64 not in table
    table.assign([big, -1], T([[7.0], [8.0]]))
    assert column(table([[big], [2**64 - 1]])) == [7, 8]
    assert table.remove({big}) == 1 and big not in table


@pytest.mark.parametrize(
    "ids", [pd.Series([3, None]), np.array([3, np.nan]), pa.array([3.0, None]), T([3, torch.nan])]
)
def test_nulls_that_have_made_floats_are_named(ids):
    with pytest.raises(TypeError, match=r"'one': .*1 nulls have turned it into floats"):
        collection()({"one": ids, "many": [[0], [0]]})
    with pytest.raises(TypeError, match="1 nulls have turned it into floats"):
        fp.embedding_seq_pool(pa.array([[3, None]]).to_pandas(), powers())


def collection():
    table = fp.EmbeddingBag.from_pretrained(powers().detach(), False, mode="sum")
    return fp.EmbeddingBagCollection({"t": table}, {"one": "t", "many": "t"})


@pytest.mark.parametrize(
    ("one", "many"),
    [
        (T([3, 0]), {"ids": T([1, 2, 2]), "lengths": T([1, 2])}),
        (T([[3, 9], [0, 9]])[:, 0], {"ids": T([[1, 9], [2, 2]]), "lengths": T([1, 2])}),
        (np.array([3, 0], np.uint8), {"ids": T([1, 2, 2]), "offsets": T([0, 1, 3])}),
        (pa.array([3, 0]), {"ids": [[1], [2]], "weights": [[1.0], [2.0]]}),
        ({"ids": T([2, 0]), "weights": T([10.0, 1.0])}, [[1], [2, 2]]),
        (pa.array([[3], [0]]), sliced([[1], [2, 2]])),
        (pl.Series([3, 0]), (T([1, 2, 2]), T([0, 1, 3]))),
        ([3, 0], ((1,), (2, 2))),
    ],
)
def test_a_collection_takes_single_ids_and_lengths(one, many):
    assert collection()({"one": one, "many": many}).tolist() == [[1000, 10], [1, 200]]


def test_a_collection_takes_a_data_frame():
    data = pa.table({"label": ["a", "b"], "many": [None, [2, 2]], "one": [3, None]})
    objects = pd.DataFrame(data.to_pydict(), dtype=object)
    frames = data, data.to_batches()[0], pl.from_arrow(data), data.to_pydict(), objects
    for frame in *frames, data.to_pandas(types_mapper=pd.ArrowDtype):
        assert collection()(frame).tolist() == [[1000, 0], [0, 200]]
    with pytest.raises(ValueError, match="feature 'one': it is missing"):
        collection()(data.drop_columns("one"))


@pytest.mark.parametrize(
    ("many", "error", "message"),
    [
        ({"ids": T([1]), "length": T([1])}, ValueError, "'many': expected 'ids' and any of"),
        ({"ids": T([1]), "lengths": T([2])}, ValueError, "'many': lengths[0] = 2"),
        (T([1, 2]), ValueError, "'many' has 2 bags, but 'one' has 1"),
        (T([4]), IndexError, "'many': ids[0] = 4"),
    ],
)
def test_a_collection_names_the_bad_feature(many, error, message):
    with pytest.raises(error, match=re.escape(message)):
        collection()({"one": T([0]), "many": many})


def test_compiled_models_take_them_too():
    torch.compiler.reset()
    inputs = {"one": T([3, 0]), "many": {"ids": T([1, 2, 2]).short(), "lengths": T([1, 2])}}
    whole = torch.compile(collection(), fullgraph=True, backend="eager")
    assert whole(inputs).tolist() == [[1000, 10], [1, 200]]
    flat = torch.compile(lambda ids, table: fp.embedding(ids, table) + 1, backend="eager")
    assert column(flat(pa.array([3, 0]), powers().detach())) == [1001, 2]
    broken = torch.compile(collection(), backend="eager")
    assert broken(inputs | {"many": pa.array([[1], [2, 2]])}).tolist() == [[1000, 10], [1, 200]]
