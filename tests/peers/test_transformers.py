"""Hugging Face's models save and load with each kind of table."""

import pytest
import torch
from helpers import T
from transformers import PreTrainedConfig, PreTrainedModel

import fused_pool as fp

IDS = T([[0, 3], [3, 2]])


class Config(PreTrainedConfig):
    model_type = "tables"


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        tables = {"items": fp.HashedEmbeddingBag(5, config.width), "tags": fp.EmbeddingBag(4, 2)}
        self.tables = fp.EmbeddingBagCollection(tables)
        self.head = torch.nn.Linear(config.width + 2, 1)
        if config.bits:
            fp.quantize(self, config.bits)
        self.post_init()

    def _init_weights(self, module):
        getattr(module, "reset_parameters", tuple)()

    def forward(self, ids):
        return self.tables({"items": ids * 10**12, "tags": ids})


@pytest.mark.parametrize("bits", [0, 4])
def test_round_trip(tmp_path, bits):
    model = Model(Config(width=8, bits=0))
    model(IDS)
    if bits:
        fp.quantize(model, bits).config.bits = bits
    model.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    for ids in (IDS, IDS // 2):
        assert torch.equal(loaded.train()(ids), model(ids))
    with pytest.raises((RuntimeError, ValueError, AttributeError)):
        Model.from_pretrained(tmp_path, width=7)
