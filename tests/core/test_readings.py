"""A form means the same to a function, a table and a collection, or is refused as ambiguous."""

import numpy as np
import pytest
import torch
from helpers import T, column, powers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import fused_pool as fp


def table():
    return fp.EmbeddingBag.from_pretrained(powers().detach(), mode="sum")


CALLERS = {
    "function": lambda ids: fp.embedding_seq_pool(ids, powers()),
    "drop-in": lambda ids: fp.embedding_bag(ids, powers(), mode="sum"),
    "table": lambda ids: table()(ids),
    "quantised": lambda ids: fp.quantize(table())(ids),
    "collection": lambda ids: fp.EmbeddingBagCollection({"a": table()})({"a": ids}),
}
every_caller = pytest.mark.parametrize("call", CALLERS.values(), ids=CALLERS)


@every_caller
@pytest.mark.parametrize(
    "samples", [[[0, 1], [2, 3]], [(0, 1), (2, 3)], [[0], [2]], [[0, 1, 2]], [[0, 0], [1, 2]]]
)
def test_collated_lists_are_refused_with_both_spellings(call, samples):
    (batch,) = DataLoader(samples, batch_size=2)
    with pytest.raises(ValueError, match=r"torch.stack\(ids, dim=1\).*nested_tensor\(ids"):
        call(batch)
    assert column(call(torch.stack(batch, dim=1))) == [sum(10**i for i in x) for x in samples]
    as_bags = call(torch.nested.nested_tensor(batch, layout=torch.jagged))
    assert column(as_bags) == [sum(10**i for i in x.tolist()) for x in batch]


def test_collated_weights_are_refused_and_a_hashed_table_admits_nothing():
    (ids,), (weights,) = (DataLoader([x, x], batch_size=2) for x in ([0, 1], [1.0, 2.0]))
    with pytest.raises(ValueError, match=r"torch.stack\(per_sample_weights, dim=1\)"):
        table()([[0, 1], [0, 1]], per_sample_weights=weights)
    with pytest.raises(ValueError, match="more than one way"):
        (hashed := fp.HashedEmbeddingBag(4, 2))(ids)
    assert len(hashed) == 0


@every_caller
@pytest.mark.parametrize(
    "rest", [[T([0, 1, 4])], [T([0, 1, 4]), None], [T([0, 1, 4]), torch.ones(4)], [[0, 1, 4]]]
)
def test_a_pair_that_a_loader_has_made_a_list_is_refused(call, rest):
    (batch,) = DataLoader([(T([1, 2, 2, 3]), *rest)], batch_size=None)
    with pytest.raises(ValueError, match=r"'offsets': \.\.\..*one sample's bag, pass"):
        call(batch)


@every_caller
def test_a_list_of_arrays_has_one_bag_a_sample(call):
    assert column(call([np.array([1, 3]), np.array([0, 2])])) == [1010, 101]
    assert column(call([T([1, 3]), T([2])])) == [1010, 100]


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3), min_size=1, max_size=4),
    st.sampled_from([list, tuple]),
    st.sampled_from([list, tuple, np.array, T]),
)
def test_no_input_has_two_results(bags, outer, inner):
    results = set()
    for call in CALLERS.values():
        try:
            results.add(tuple(column(call(outer(map(inner, bags))))))
        except (TypeError, ValueError):
            assert outer is tuple or inner is T
    assert len(results) <= 1


def test_lists_of_tensors_as_single_ids_and_as_weights():
    assert column(CALLERS["collection"]([T(3), T(0)])) == [1000, 1]
    ids, weights = [[0, 1], [2]], [T([1.0, 2.0]).bfloat16(), T([3.0]).bfloat16()]
    assert column(table()(ids, per_sample_weights=weights)) == [21, 300]
    with pytest.raises(ValueError, match="needs a gradient"):
        table()(ids, per_sample_weights=[x.requires_grad_() for x in weights])
