"""Against the real TorchRec and FBGEMM."""

import pytest
import torch
import torchrec
from helpers import run_python
from torch.testing import assert_close

import fused_pool as fp

FEATURES = {"seen": "movies", "liked": "movies", "tag": "tags"}


def both(weighted=False):
    mode = "sum" if weighted else "mean"
    configs = [
        torchrec.EmbeddingBagConfig(50, 8, "movies", feature_names=["seen", "liked"]),
        torchrec.EmbeddingBagConfig(
            50, 4, "tags", feature_names=["tag"], pooling=torchrec.PoolingType[mode.upper()]
        ),
    ]
    tables = {
        "movies": fp.EmbeddingBag(50, 8, mode="sum"),
        "tags": fp.EmbeddingBag(50, 4, mode=mode),
    }
    ours = fp.EmbeddingBagCollection(tables, FEATURES)
    return ours, torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)


def keyed(weighted=False, **changes):
    lengths = torch.randint(4, (4 * 6,), dtype=torch.int32)
    values = torch.randint(50, (int(lengths.sum()),))
    arguments = {
        "keys": ["tag", "unused", "liked", "seen"],
        "values": values,
        "lengths": lengths,
        "weights": torch.rand(len(values)) if weighted else None,
    }
    return torchrec.KeyedJaggedTensor(**{**arguments, **changes})


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("to_ours", [False, True])
def test_checkpoints_results_and_gradients_agree(weighted, to_ours):
    ours, theirs = both(weighted)
    target, source = (ours, theirs) if to_ours else (theirs, ours)
    target.load_state_dict(source.state_dict())
    batch = keyed(weighted)
    out, expected = ours(batch), theirs(batch)
    assert_close(out, expected.values())
    assert all(torch.allclose(out[:, ours.columns[f]], expected[f], atol=1e-6) for f in FEATURES)
    (out.sin() + expected.values().sin()).sum().backward()
    assert_close(*({n: p.grad for n, p in model.named_parameters()} for model in (ours, theirs)))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_deduplicated_batch_gives_a_row_for_each_sample(weighted):
    (ours, theirs), names = both(weighted), ["seen", "tag", "liked"]
    ours.load_state_dict(theirs.state_dict())
    batch = keyed(weighted, inverse_indices=(names, torch.randint(6, (3, 9))))
    out, expected = ours(batch), theirs(batch).values()
    assert len(out) == 9
    assert_close(out, expected)
    (out.sin() + expected.sin()).sum().backward()
    assert_close(*({n: p.grad for n, p in model.named_parameters()} for model in (ours, theirs)))
    with pytest.raises(ValueError, match="outside its 6 bags"):
        ours(keyed(inverse_indices=(names, torch.full((3, 9), -1))))


def test_keyed_tensor_made_from_offsets():
    ours, batch = both()[0], keyed()
    same = keyed(values=batch.values(), lengths=None, offsets=batch.offsets())
    assert torch.equal(ours(same), ours(batch))


def test_bad_keyed_tensors():
    ours, batch = both()[0], keyed()
    with pytest.raises(ValueError, match="feature 'seen': it is missing"):
        ours(keyed(keys=["tag", "unused", "liked", "other"]))
    with pytest.raises(ValueError, match="do not fit"):
        ours(keyed(values=batch.values()[:-1], lengths=batch.lengths()))
    batch.values()[-1] = 50
    with pytest.raises(IndexError, match="feature 'seen'"):
        ours(batch)


def test_import_does_not_load_torchrec():
    run_python(code="import sys, fused_pool; assert 'torchrec' not in sys.modules")
