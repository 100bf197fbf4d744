"""Hugging Face's datasets give their columns in several formats."""

import pytest
import torch
from datasets import Dataset
from helpers import column, powers

import fused_pool as fp


@pytest.mark.parametrize("form", [None, "numpy", "torch", "arrow", "pandas", "polars"])
@pytest.mark.parametrize("many", [[[0, 1], [2, 3]], [[0, 1], [2]]])
def test_columns_and_whole_datasets_are_pooled(form, many):
    data = Dataset.from_dict({"one": [3, 0], "many": many, "label": ["a", "b"]}).with_format(form)
    table = fp.EmbeddingBag.from_pretrained(powers().detach(), mode="sum")
    sums = [sum(10**i for i in bag) for bag in many]
    assert column(table(data["many"])) == sums
    assert column(fp.embedding(data["one"], powers())) == [1000, 1]
    collection = fp.EmbeddingBagCollection({"t": table}, {"one": "t", "many": "t"})
    for batch in data, data[:]:
        assert torch.equal(collection(batch), torch.tensor([[1000.0, 1.0], sums]).T)
