"""A served model that follows a trained one, checked against a fresh copy."""

import copy
import warnings

import safetensors.torch
import torch
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._weight.published import unseen


def fresh_copy(model, bits=None):
    """A publisher does not see it, and so goes on relying on its marks."""
    memo = {id(x): torch.nn.Parameter(unseen(x).clone(), False) for x in model.parameters()}
    twin = copy.deepcopy(model, memo).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return fp.quantize(twin, bits, embeddings=True) if bits else twin


def shipped(changes):
    return safetensors.torch.load(safetensors.torch.save(changes))


def contents(model):
    """Its state dict, with a float hashed table's rows in the order of their ids."""
    state = {key: x.clone() for key, x in model.state_dict().items()}
    for path, table in model.named_modules():
        if isinstance(table, fp.HashedEmbeddingBag | fp.HashedEmbedding):
            (ids, vectors), prefix = table.resident(), path + "." * bool(path)
            state = {key: x for key, x in state.items() if not key.startswith(prefix)}
            state[path] = ids.sort().values, vectors[ids.argsort()]
    return state


def assert_same(served, expected):
    assert_close(contents(served), contents(expected), rtol=0, atol=0)


class Mirror:
    def __init__(self, model, bits=None, packs=False, served=None, **options):
        self.model, self.bits = model, bits
        self.served = fresh_copy(model, bits) if served is None else served
        options |= {"bits": bits, "embeddings": True} if packs and bits else {}
        self.publisher = fp.sync.Publisher(model, **options)
        self.subscriber = fp.sync.Subscriber(self.served)
        self.refresh()

    def refresh(self, full=False):
        """Returns the changes."""
        changes = shipped(self.publisher.changes(full))
        assert self.subscriber.apply(changes)
        assert_same(self.served, fresh_copy(self.model, self.bits))
        return changes
