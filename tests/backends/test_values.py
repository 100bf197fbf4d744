"""Calls with known answers, many of which other libraries get wrong."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import HALVES, MODES, T, column, powers, split

import fused_pool as fp
from fused_pool.testing import reference

# Recorded from PaddlePaddle 2.6.2's fused_embedding_seq_pool.
PADDLE = json.loads(Path(__file__).with_name("paddle_cases.json").read_text())


def test_a_weight_of_zero_times_infinity_is_nan(backend):
    table = T([[math.inf], [1.0], [1.0]], requires_grad=True)
    out = fp.embedding_seq_pool(
        T([[0, 1]]), table, per_sample_weights=T([[0.0, 2.0]]), backend=backend
    )
    out.backward(T([[math.inf]]))
    assert out.isnan().all()
    torch.testing.assert_close(table.grad, T([[math.nan], [math.inf], [0]]), equal_nan=True)


@pytest.mark.parametrize("case", PADDLE)
def test_paddle(backend, case):
    table = T(case["weight"], dtype=torch.float32, requires_grad=True)
    offsets = np.cumsum([0, *case["lengths"]])
    out = fp.embedding_seq_pool(
        T(case["ids"]), table, offsets, padding_idx=case["padding_idx"], backend=backend
    )
    out.backward(T(case["grad_output"], dtype=torch.float32))
    assert out.tolist() == case["output"]
    assert table.grad.tolist() == case["grad_weight"]


@pytest.mark.parametrize(
    ("ids", "options", "expected"),
    [
        (T([0, 1, 3]), {"offsets": T([0, 2, 2, 3])}, [[11], [0], [1000]]),
        (T([0, 1, 3]), {"lengths": T([2, 0, 1])}, [[11], [0], [1000]]),
        (T([[0, 1], [2, 99]]), {"lengths": T([2, 1])}, [[11], [100]]),
        (T([[0, 1], [2, 3]]), {"offsets": T([0, 2])}, [[101, 1010]]),
        (T([[0, 3], [3, 3]]), {"padding_idx": -1, "mode": "mean"}, [[1], [0]]),
        (T([[[0, 1], [2, 3]]]), {}, [[[11], [1100]]]),
        (T([[0, 1, 2]]), {"mode": "mean"}, [[37]]),
        (T([[0, 0, 1, 1]]), {"mode": "sqrtn"}, [[11]]),
        (torch.zeros(2, 0, dtype=torch.long), {}, [[0], [0]]),
        (torch.zeros(0, dtype=torch.long), {"offsets": T([0])}, []),
        (T([[0, 1]]), {"per_sample_weights": T([[3.0, 1.0]]), "mode": "mean"}, [[3.25]]),
        (T([[0, 1]]), {"per_sample_weights": np.array([[0.5, 2.0]])}, [[20.5]]),
        (np.array([[3, 2, 0]], dtype=">i4")[:, ::-2], {}, [[1001]]),
        (scipy.sparse.csr_matrix([[2, 0, 1], [0, 0, 0]]), {}, [[102], [0]]),
        (scipy.sparse.csr_array([[True, True, False, False]]), {}, [[11]]),
    ],
)
def test_forms_and_modes(backend, ids, options, expected):
    assert fp.embedding_seq_pool(ids, powers(), **options, backend=backend).tolist() == expected


def test_jagged_views():
    padded = T([[0, 1, 99], [99, 2, 3]])
    ids = torch.nested.narrow(padded, 1, T([0, 1]), T([2, 2]), layout=torch.jagged)
    assert column(fp.embedding_seq_pool(ids, powers())) == [11, 1100]
    ids = torch.nested.nested_tensor_from_jagged(T([99, 0, 1, 2, 99]), T([1, 3, 4]))
    assert column(fp.embedding_seq_pool(ids, powers())) == [11, 100]


def test_weights_inside_jagged_and_csr_get_gradients():
    values, offsets = torch.ones(3, requires_grad=True), T([0, 2, 3])
    jagged = torch.nested.nested_tensor_from_jagged
    ids, weights = jagged(T([0, 1, 3]), offsets), jagged(values, offsets)
    fp.embedding_seq_pool(ids, powers(), per_sample_weights=weights).sum().backward()
    assert column(values.grad) == [1, 10, 1000]
    matrix = T([[1.0, 2, 0, 0], [0, 0, 0, 3]]).to_sparse_csr().requires_grad_()
    fp.embedding_seq_pool(matrix, powers()).sum().backward()
    assert matrix.grad.values().tolist() == [1, 10, 1000]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.large
def test_scale_grad_by_freq(backend, sparse):
    table = powers()
    options = {"scale_grad_by_freq": True, "mode": "sum", "sparse": sparse, "backend": backend}
    fp.embedding_bag(T([[0, 0, 0, 2]]), table, **options).sum().backward()
    assert column(table.grad) == [1, 0, 1, 0]
    table.grad = None
    fp.embedding_bag(torch.ones(5000, 1, dtype=torch.long), table, **options).sum().backward()
    assert column(table.grad) == [0, 1, 0, 0]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.large
def test_half_gradients_are_rounded_once(full_backend, dtype, sparse):
    table = powers(dtype)
    ids = torch.zeros(3000, 1, dtype=torch.long)
    fp.embedding_seq_pool(ids, table, sparse=sparse, backend=full_backend).sum().backward()
    assert column(table.grad) == T([3000, 0, 0, 0]).to(dtype).tolist()
    assert not sparse or table.grad._nnz() == 1


def test_half_sums_do_not_overflow_on_the_way(full_backend):
    def pool(ids, **options):
        return fp.embedding_seq_pool(ids, powers(torch.float16), backend=full_backend, **options)

    assert pool(torch.full((1, 100), 3), mode="mean").item() == 1000
    assert pool(torch.full((1, 5000), 3), mode="mean").item() == 1000
    assert pool(T([[0, 1]]), per_sample_weights=T([[0.5, 2.0]])).item() == 20.5
    assert pool(T([[0, 1]]), per_sample_weights=T([[3e5, 1e5]]), mode="mean").item() == 3.25


@pytest.mark.parametrize("learn_weights", [False, True])
@pytest.mark.parametrize(
    ("mode", "values"), [("mean", [0, 0]), ("mean", [2, -2]), ("sqrtn", [0, 0])]
)
def test_zero_divisor(backend, mode, values, learn_weights):
    table, weights = powers(), T([values], dtype=torch.float32, requires_grad=learn_weights)
    out = fp.embedding_seq_pool(
        T([[0, 1]]), table, per_sample_weights=weights, mode=mode, sparse=True, backend=backend
    )
    out.sum().backward()
    assert out.item() == 0
    assert table.grad._indices().tolist() == [[0, 1]]
    assert column(table.grad) == [0, 0, 0, 0]
    assert not learn_weights or column(weights.grad) == [0, 0]


@pytest.mark.parametrize("learn_weights", [False, True])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_sqrtn_of_weights_whose_squares_leave_float32(backend, scale, learn_weights):
    weights = (T([[3.0, 4.0]]) * scale).requires_grad_(learn_weights)
    out = fp.embedding_seq_pool(
        T([[0, 1]]), powers(), per_sample_weights=weights, mode="sqrtn", backend=backend
    )
    assert out.item() == pytest.approx(8.6)


@pytest.mark.parametrize("filler", [1, 3000])
def test_max_ties_nan_and_minus_infinity(full_backend, filler):
    inf, nan = math.inf, math.nan
    table = T([[5, 1, -inf], [5, nan, -inf], [4, nan, -inf], [9, 9, 9]], requires_grad=True)
    ids = T([[3] * filler + [2] * filler + [1] * filler + [0, 1]])
    out = fp.embedding_seq_pool(ids, table, mode="max", padding_idx=3, backend=full_backend)
    torch.testing.assert_close(out, T([[5, nan, -inf]]), equal_nan=True)
    out.backward(torch.ones(1, 3))
    assert table.grad.tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize("mode", MODES)
def test_long_bag_of_padding(full_backend, mode):
    table = powers()
    ids = torch.full((1, 5000), 2)
    out = fp.embedding_seq_pool(
        ids, table, mode=mode, padding_idx=2, sparse=True, backend=full_backend
    )
    out.sum().backward()
    assert (out.item(), table.grad._nnz()) == (0, 0)


def test_table_whose_rows_overlap(backend):
    table = T([[1.0, 2.0]]).expand(5, 2)
    assert fp.embedding_seq_pool(T([[0, 4]]), table, backend=backend).tolist() == [[2, 4]]


def test_table_without_rows(backend):
    ids = torch.zeros(2, 0, dtype=torch.long)
    assert fp.embedding_seq_pool(ids, torch.zeros(0, 1), backend=backend).tolist() == [[0], [0]]


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("dim", [100, 128, 513])
def test_wide_rows_far_beyond_the_caches(isa, mode, dim):
    """They are prefetched in a way of their own."""
    table, offsets = torch.empty(2**26 // dim, dim), T([0, 70, 70, 300])
    ids = torch.randint(len(table), (300,))
    table[ids] = torch.randint(-8, 8, (300, dim)).float()
    out = fp.embedding_seq_pool(ids, table, offsets, mode=mode)
    assert torch.equal(out.double(), reference(split(ids, offsets), table, mode=mode).output)
    ids[150] = len(table)
    with pytest.raises(IndexError):
        fp.embedding_seq_pool(ids, table, offsets, mode=mode)
