"""Bad input gets a message that names the culprit, and changes nothing."""

import re

import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import T, column, powers

import fused_pool as fp

IDS = T([0, 1, 2, 3])
HUGE = 10**15

BAD_VALUES = [
    (
        T([0, 1, 4]),
        {"offsets": T([0, 1, 3])},
        IndexError,
        "ids[2] = 4 is outside the table's 4 rows (bag 1)",
    ),
    (
        T([[0, 1], [-1, 2]]),
        {},
        IndexError,
        "ids[1, 0] = -1 is outside the table's 4 rows (bag 1). To pad",
    ),
    (T([[0, -1]]), {"padding_idx": -1}, IndexError, "ids[0, 1] = -1"),
    (
        T([[0, 1], [2, 9]]),
        {"offsets": T([0, 1, 2])},
        IndexError,
        "ids[1, 1] = 9 is outside the table's 4 rows (bag 1)",
    ),
    (T([[9, 9], [1, 7]]), {"lengths": T([0, 2])}, IndexError, "ids[1, 1] = 7"),
    (T([[2**32]]), {}, IndexError, "= 4294967296"),
    (T([[-(2**63)]]), {}, IndexError, "= -9223372036854775808"),
    (T([0] * 70_000 + [4]), {"lengths": T([70_001])}, IndexError, "ids[70000] = 4"),
    (IDS, {"offsets": T([0, 1, 3])}, ValueError, "B bags need B+1 offsets"),
    (IDS, {"offsets": T([0, 3, 1])}, ValueError, "offsets[2] = 1 is less than offsets[1] = 3"),
    (IDS, {"offsets": T([1, 4])}, ValueError, "offsets[0] = 1"),
    (IDS, {"offsets": T([0, HUGE])}, ValueError, f"offsets[1] = {HUGE} is past the end"),
    (IDS, {"offsets": IDS[:0]}, ValueError, "offsets is empty"),
    (IDS, {"lengths": T([1, 2])}, ValueError, "lengths add up to 3, but there are 4 ids"),
    (IDS, {"lengths": T([3, -1, 2])}, ValueError, "lengths[1] = -1"),
    (IDS, {"lengths": T([HUGE])}, ValueError, f"lengths[0] = {HUGE}"),
    (IDS, {"lengths": T([2**63 - 1, 2**63 - 1, 6])}, ValueError, "lengths[0]"),
    (IDS[None], {"lengths": T([5])}, ValueError, "lengths[0] = 5 is outside 0 to 4"),
    (T([[0]]).expand(1, HUGE), {}, ValueError, "ids in one call are more than the limit"),
    (np.broadcast_to(0, (1, HUGE)), {}, ValueError, "more than the limit"),
    (torch.zeros(HUGE, 0, dtype=torch.long), {}, ValueError, "bags in one call are more than"),
    (IDS, {"lengths": T([0]).expand(HUGE)}, ValueError, "more than the limit"),
    (IDS, {"offsets": T([0]).expand(HUGE)}, ValueError, "more than the limit"),
]

BAD_CALLS = [
    (IDS, {}, ValueError, "need offsets or lengths; for one id a bag, pass ids[:, None]"),
    (T(1), {}, ValueError, "at least one axis"),
    (IDS, {"offsets": T([0, 4]), "lengths": T([4])}, ValueError, "not both"),
    (IDS, {"offsets": T([[0, 4]])}, ValueError, "offsets must have one axis"),
    (IDS.view(2, 2), {"lengths": T([2])}, ValueError, "1 lengths for 2 rows"),
    (IDS.view(1, 2, 2), {"lengths": T([2])}, ValueError, "[N] or [B, L]"),
    (IDS.view(1, 2, 2), {"offsets": T([0, 1])}, ValueError, "[N, K, 1]"),
    ([0, 1], {}, ValueError, "[[x] for x in ids], and [ids]"),
    ([0, [1]], {}, TypeError, "only numbers or only lists, not int and list"),
    (IDS[None].float(), {}, TypeError, "ids must have an integer dtype, not torch.float32"),
    (np.array([["a"]]), {}, TypeError, "ids has the NumPy dtype"),
    (IDS, {"lengths": T([True])}, TypeError, "lengths must have an integer dtype"),
    (IDS[None].to("meta"), {}, ValueError, "ids is on meta, but the table is on cpu"),
    (IDS[None], {"mode": "min"}, ValueError, "mode is 'min'"),
    (IDS[None], {"backend": "fast"}, ValueError, "backend is 'fast'"),
    (IDS[None], {"padding_idx": 4}, ValueError, "padding_idx = 4"),
    (IDS[None], {"padding_idx": -5}, ValueError, "padding_idx = -5"),
    (IDS[None], {"padding_idx": 1.0}, TypeError, "padding_idx must be an integer"),
    (IDS[None], {"per_sample_weights": torch.ones(4)}, ValueError, "shape [4], but ids has [1, 4]"),
    (IDS[None], {"per_sample_weights": IDS[None]}, TypeError, "must have a float dtype"),
    (
        IDS[None],
        {"per_sample_weights": torch.ones(1, 4), "mode": "max"},
        ValueError,
        "'max' takes no",
    ),
    (scipy.sparse.coo_array(np.eye(4)), {}, ValueError, ".tocsr()"),
    (torch.eye(4).to_sparse(), {}, ValueError, ".to_sparse_csr()"),
    (scipy.sparse.csr_array(np.eye(5)), {}, ValueError, "at most the table's 4 rows"),
    (scipy.sparse.csr_array(2 * np.eye(4)), {"mode": "max"}, ValueError, "must all be 1"),
    (scipy.sparse.csr_array(np.eye(4)), {"lengths": IDS}, ValueError, "hold their own bags"),
]


@pytest.mark.parametrize(("ids", "options", "error", "message"), BAD_VALUES)
def test_bad_values(backend, ids, options, error, message):
    for table in (powers(), powers().detach()):
        with pytest.raises(error, match=re.escape(message)):
            fp.embedding_seq_pool(ids, table, **options, backend=backend)


@pytest.mark.parametrize(("ids", "options", "error", "message"), BAD_CALLS)
def test_bad_calls(ids, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fp.embedding_seq_pool(ids, powers(), **options)


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        (np.ones((4, 2)), TypeError, "weight must be a tensor"),
        (torch.ones(4, 2, dtype=torch.long), TypeError, "not torch.int64"),
        (torch.ones(4), ValueError, "[rows, dim]"),
        (torch.ones(4, 0), ValueError, "[rows, dim]"),
        (torch.ones(4, 2).to_sparse(), ValueError, "dense"),
        (torch.ones(1, 1).expand(2**32 + 1, 1), ValueError, "table rows are more than the limit"),
        (torch.ones(1, 1).expand(4, HUGE), ValueError, "elements in the result are more than"),
    ],
)
def test_bad_tables(full_backend, table, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fp.embedding_seq_pool(IDS[None], table, backend=full_backend)


def test_jagged_weights_must_match():
    jagged = torch.nested.nested_tensor_from_jagged
    ids, weights = jagged(IDS, T([0, 1, 4])), jagged(torch.ones(4), T([0, 2, 4]))
    with pytest.raises(ValueError, match="differ in length"):
        fp.embedding_seq_pool(ids, powers(), per_sample_weights=weights)


@pytest.mark.parametrize(
    ("ids", "offsets", "last", "message"),
    [
        (IDS, T([0, 1, 3]), True, "the last offset must be the number of ids, 4"),
        (IDS, T([0, 3, 1]), False, "offsets[2] = 1 is less than"),
        (IDS, T([0, 5]), False, "offsets[1] = 5 is past the end"),
        (IDS, IDS[:0], False, "leaves all 4 ids in no bag"),
        (IDS.view(2, 2), T([0, 2]), True, "offsets must be None"),
    ],
)
def test_drop_in_offsets(backend, ids, offsets, last, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        fp.embedding_bag(ids, powers(), offsets, include_last_offset=last, backend=backend)


@pytest.mark.parametrize(
    ("ids", "options"),
    [
        (T([[3, 4]]), {}),
        (T([[3, -1]]), {}),
        (T([[3]]), {"mode": "max", "backend": "mkl"}),
        (T([[3]]), {"per_sample_weights": torch.ones(2)}),
        (T([[3]]), {"max_norm": -1.0}),
    ],
)
def test_max_norm_changes_nothing_on_bad_input(ids, options):
    table = powers()
    with pytest.raises((IndexError, ValueError)):
        fp.embedding_bag(ids, table, **{"max_norm": 1.0, **options})
    assert column(table) == [1, 10, 100, 1000]


def test_ids_changed_after_forward(backend):
    table, ids = powers(), T([[0, 1]])
    out = fp.embedding_seq_pool(ids, table, backend=backend)
    ids[0, 0] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()

    out = fp.embedding_seq_pool(ids, table, backend=backend)
    ids.numpy()[0, 0] = 10**9  # behind autograd's back
    with pytest.raises(IndexError, match="1000000000"):
        out.sum().backward()
    assert table.grad is None


def test_numpy_and_scipy_buffers_may_be_reused_before_backward():
    table, ids, matrix = powers(), np.array([[0, 1]]), scipy.sparse.csr_array([[0.0, 0, 2, 0]])
    out = fp.embedding_seq_pool(ids, table) + fp.embedding_seq_pool(matrix, table)
    ids[:], matrix.indices[:], matrix.data[:] = 3, 3, 7
    out.sum().backward()
    assert column(table.grad) == [1, 1, 2, 0]
