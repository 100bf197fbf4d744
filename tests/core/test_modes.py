"""A mode is one record. Tensor operations follow it, and a kernel that lacks it refuses."""

import pytest
import torch
from helpers import T, column, powers

import fused_pool as fp
from fused_pool._core import modes

CUBES = modes.Denominator(lambda w: w**3, lambda x: x ** (1 / 3), lambda x: x ** (-1 / 3))


@pytest.mark.parametrize("learns_weights", [False, True])
def test_a_new_mode_is_computed_or_refused(backend, learns_weights, monkeypatch):
    monkeypatch.setitem(modes.MODES, "cubic", modes.Mode("cubic", 4, CUBES))
    table, weights = powers(), T([[3.0, 4.0, 5.0]], requires_grad=learns_weights)
    options = {"mode": "cubic", "per_sample_weights": weights, "backend": backend}
    if backend not in ("torch", "cusparse") and not learns_weights:  # else it becomes a sum
        with pytest.raises(ValueError, match="mode"):
            fp.embedding_seq_pool(T([[0, 1, 2]]), table, **options)
        return
    out = fp.embedding_seq_pool(T([[0, 1, 2]]), table, **options)
    assert column(out) == pytest.approx([543 / 6])
    assert column(torch.autograd.grad(out, table)[0]) == pytest.approx([3 / 6, 4 / 6, 5 / 6, 0])
