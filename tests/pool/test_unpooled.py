"""`fp.embedding` against torch's."""

import inspect
import io
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, HALVES, T, column, powers, same_bits
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import fused_pool as fp

IDS = T([[0, 2, 2], [4, 1, 4]])
SHAPES = [(), (0,), (7,), (3, 0), (5, 1), (4, 6), (2, 3, 4)]


def result_and_gradient(function, ids, table, upstream, **options):
    table = table.clone().requires_grad_()
    out = function(ids, table, **options)
    out.backward(upstream)
    return out.detach(), table.grad.to_dense(), table.detach()


def test_signatures_are_torchs():
    def arguments(function):
        listed = inspect.signature(function).parameters.values()
        return [(x.name, x.default) for x in listed if x.kind is not x.KEYWORD_ONLY]

    assert arguments(fp.embedding) == arguments(F.embedding)
    assert arguments(fp.Embedding) == arguments(torch.nn.Embedding)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [1, 3, 19, 300])
def test_a_row_comes_out_bit_for_bit(backend, dtype, dim):
    if backend == "mkl" and dtype in HALVES:
        dtype = torch.float32  # it takes no others
    table = T([-0.0, 0.0, -torch.inf, torch.inf, 1.5], dtype=dtype).repeat(dim).view(5, dim)
    assert same_bits(fp.embedding(IDS, table, 2, backend=backend), F.embedding(IDS, table))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 0, -2])
def test_every_shape(backend, padding_idx, sparse):
    for shape in SHAPES:
        call = torch.randint(5, shape), torch.randn(5, 19), torch.randn(*shape, 19)
        options = {"padding_idx": padding_idx, "sparse": sparse}
        ours = result_and_gradient(fp.embedding, *call, **options, backend=backend)
        theirs = result_and_gradient(F.embedding, *call, padding_idx=padding_idx)
        assert torch.equal(ours[0], theirs[0])
        assert_close(ours[1], theirs[1])


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": 1.0},
        {"max_norm": 2.0, "norm_type": 1.0, "padding_idx": 2},
        {"scale_grad_by_freq": True},
        {"scale_grad_by_freq": True, "padding_idx": 4},
    ],
)
def test_rare_arguments(full_backend, options):
    call = IDS, 3 * torch.randn(6, 4), torch.randn(2, 3, 4)
    theirs = result_and_gradient(F.embedding, *call, **options)
    for sparse in False, True:
        how = {**options, "sparse": sparse, "backend": full_backend}
        assert_close(result_and_gradient(fp.embedding, *call, **how), theirs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_come_back_as_stored(full_backend, dtype):
    kind = torch.finfo(dtype)
    table = T([[kind.max, kind.min, kind.tiny / 2], [torch.inf, 1 / 3, -torch.inf]], dtype=dtype)
    assert same_bits(fp.embedding(T([1, 0, 1]), table, 1, backend=full_backend), table[[1, 0, 1]])


def test_sparse_gradient_lists_each_row_once_and_never_padding(backend):
    table = powers()
    fp.embedding(T([[3, 1], [3, 0]]), table, 1, sparse=True, backend=backend).sum().backward()
    assert table.grad._indices().tolist() == [[0, 3]]
    assert column(table.grad._values()) == [1, 2]


@pytest.mark.parametrize("dtype", HALVES)
def test_half_gradients_are_summed_in_float32(dtype):
    table = powers(dtype)
    fp.embedding(torch.zeros(3000, dtype=torch.long), table).sum().backward()
    assert table.grad[0] == T(3000, dtype=dtype)


def test_ids_in_any_layout_and_dtype():
    table, wide = torch.randn(5, 3), torch.randint(5, (4, 6))
    for ids in wide[:, 1], wide.T, wide[:1].expand(3, 6), wide.int(), wide.to(torch.uint8):
        for given in ids, ids.numpy():
            assert torch.equal(fp.embedding(given, table), table[ids.long()])
    assert torch.equal(fp.embedding(wide, table.T.contiguous().T), table[wide])


def test_any_upstream_layout():
    table = torch.randn(5, 3)
    for upstream in torch.randn(3, 3, 2).permute(2, 1, 0), torch.randn(2, 1, 1).expand(2, 3, 3):
        both = (result_and_gradient(f, IDS, table, upstream) for f in (fp.embedding, F.embedding))
        assert_close(*both)


def test_jagged_ids_give_a_jagged_result():
    ids = torch.nested.nested_tensor([T([0, 3]), T([1, 1, 2])], layout=torch.jagged)
    out = fp.embedding(ids, table := powers())
    assert [column(x) for x in out.unbind()] == [[1, 1000], [10, 10, 100]]
    (out * ids[..., None]).values().sum().backward()
    assert column(table.grad) == [0, 2, 2, 3]


@pytest.mark.parametrize("backend", [None, "native"])
def test_the_result_may_be_changed_in_place(backend):
    out = fp.embedding(T([[0, 3]]), table := powers(), backend=backend)
    out *= 3
    out[:, 0] = 0
    out.sum().backward()
    assert column(table.grad) == [0, 0, 0, 3] and column(table) == [1, 10, 100, 1000]


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        (T([0, 4]), {}, IndexError, "ids[1] = 4 is outside the table's 4 rows"),
        (T([[0, 1], [-1, 2]]), {}, IndexError, "ids[1, 0] = -1 is outside"),
        (T([0, 9]), {"max_norm": 1.0}, IndexError, "ids[1] = 9 is outside"),
        (T([[0], [4]]), {}, IndexError, "ids[1, 0] = 4 is outside"),
        (T([0.0]), {}, TypeError, "must have an integer dtype"),
        ([[0, 1], [2]], {}, TypeError, "must be a tensor or an array of numbers"),
        (T([0]), {"padding_idx": 4}, ValueError, "padding_idx = 4"),
        (T([0]).expand(10**15), {}, ValueError, "more than the limit"),
    ],
)
def test_bad_input_changes_nothing(backend, ids, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fp.embedding(ids, table := powers(), **options, backend=backend)
    assert column(table) == [1, 10, 100, 1000]


def test_an_error_in_pooled_bags_of_one_names_both_axes_and_the_bag(backend):
    message = "ids[1, 0] = 4 is outside the table's 4 rows (bag 1)"
    with pytest.raises(IndexError, match=re.escape(message)):
        fp.embedding_bag(T([[0], [4]]), powers(), backend=backend)


def test_ids_that_change_before_backward_are_refused():
    out = fp.embedding(ids := T([0, 1]), powers())
    ids += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def cubed(function, **options):
    return lambda table, ids=IDS: function(ids, table, **options).pow(3).sum((0, 1))


def test_derivatives_of_every_kind():
    table = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    assert gradcheck(cubed(fp.embedding), table, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(cubed(fp.embedding), table, check_fwd_over_rev=True)


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, table: func.jacrev(f)(table),
        lambda f, table: func.jacfwd(f)(table),
        lambda f, table: func.jacrev(func.jacrev(f))(table),
        lambda f, table: func.hessian(f)(table),
        lambda f, table: func.vmap(f)(torch.stack([table, -table])),
        lambda f, table: func.vmap(func.jacrev(f), (None, 0))(table, torch.stack([IDS, 4 - IDS])),
    ],
)
def test_transforms(transform, padding_idx):
    table = torch.randn(5, 3, dtype=torch.float64)
    both = (cubed(f, padding_idx=padding_idx) for f in (fp.embedding, F.embedding))
    assert_close(*(transform(f, table) for f in both))


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = fp.Embedding.from_pretrained(torch.randn(5, 3), False, 2, **options)

    def forward(self, ids):
        return self.table(ids) * fp.embedding(ids, self.table.weight, 2)


def check_model(model, run, ids):
    table, upstream = model.table.weight.detach().requires_grad_(), torch.randn(*ids.shape, 3)
    expected = F.embedding(ids, table, 2).square()
    assert_close(out := run(ids), expected)
    (grad,) = torch.autograd.grad(out, list(run.parameters()), upstream)
    assert_close(grad.to_dense(), torch.autograd.grad(expected, table, upstream)[0])


@pytest.mark.parametrize("sparse", [False, True])
def test_compile(sparse):
    torch.compiler.reset()
    model = Model(sparse=sparse)
    compiled = torch.compile(model, fullgraph=not sparse, dynamic=True, backend="aot_eager")
    for ids in IDS, torch.randint(5, (4, 7)), IDS[0]:
        check_model(model, compiled, ids)


def test_export_and_fx():
    model, stored = Model(), io.BytesIO()
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(model, (IDS,), dynamic_shapes=sizes), stored)
    stored.seek(0)
    for traced in torch.export.load(stored).module(), torch.fx.symbolic_trace(model):
        check_model(model, traced, torch.randint(5, (4, 7)))


def test_meta_tensors():
    out = fp.embedding(IDS.to("meta"), torch.empty(5, 3, device="meta"))
    assert out.is_meta and out.shape == (2, 3, 3)


def test_numpy_ids_may_be_reused_before_backward():
    out = fp.embedding(ids := np.array([0, 3]), table := powers())
    ids[:] = 1
    out.sum().backward()
    assert column(table.grad) == [1, 0, 0, 1]
