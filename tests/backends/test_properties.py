"""Every back end and instruction set against the float64 reference."""

import pytest
import torch
from helpers import DTYPES, HALVES, MODES, random_bags, same_bits, split
from hypothesis import given
from hypothesis import strategies as st

import fused_pool as fp
from fused_pool.testing import cases, reference


def assert_rounded(actual, expected, magnitude, sum_dtype):
    """Equal but for one rounding to its dtype and a few in the sum type, at the given magnitude."""
    info = torch.finfo(actual.dtype)
    bound = info.eps * (expected.abs() + info.tiny) + 8 * torch.finfo(sum_dtype).eps * magnitude
    error = (actual.double() - expected).abs()
    assert actual.shape == expected.shape
    assert (error <= bound).all(), f"off by {error.max()}"


@given(data=st.data(), sparse=st.booleans())
def test_values_and_gradients(backend, data, sparse):
    limits = {"modes": MODES[:3], "dtypes": DTYPES[:2]} if backend == "mkl" else {}
    case = data.draw(cases(**limits))
    expected = reference(**case.reference_arguments)
    table, mode = case.arguments["weight"], case.arguments["mode"]
    sum_dtype = torch.promote_types(table.dtype, torch.float32)
    plain = fp.embedding_seq_pool(**case.arguments, backend=backend)
    assert (plain.shape, plain.dtype) == (case.shape, table.dtype)
    plain = plain.view(expected.output.shape)
    if mode in ("sum", "max"):
        assert torch.equal(plain, expected.output.to(table.dtype))
    else:
        assert_rounded(plain, expected.output, expected.output.abs(), sum_dtype)

    table.requires_grad_()
    out = fp.embedding_seq_pool(**case.arguments, sparse=sparse, backend=backend)
    assert same_bits(out.view_as(plain), plain)
    grad_output = case.reference_arguments["grad_output"].view(case.shape)
    (grad,) = torch.autograd.grad(out, table, grad_output)
    assert (grad.is_sparse, grad.dtype, grad.shape) == (sparse, table.dtype, table.shape)
    if sparse:
        assert torch.equal(grad._indices(), expected.rows[None])
    dense = torch.zeros(table.shape, dtype=torch.float64)
    dense[expected.rows] = expected.grad_rows
    if mode in ("sum", "max"):
        assert torch.equal(grad.to_dense(), dense.to(table.dtype))
    else:
        # A sum of n rounded terms, none larger than 12, is off by about n of their roundings.
        terms = sum(map(len, case.reference_arguments["bags"]))
        assert_rounded(grad.to_dense(), dense, 12 * terms, sum_dtype)


@given(data=st.data())
def test_gradient_of_the_weights(backend, data):
    dtypes = DTYPES[:2] if backend == "mkl" else DTYPES
    forms = ("offsets", "lengths", "lines", "padded", "slots")
    strategy = cases(modes=MODES[:3], dtypes=dtypes, forms=forms)
    case = data.draw(strategy.filter(lambda case: case.weight_positions is not None))
    expected = reference(**case.reference_arguments)
    table = case.arguments["weight"]
    sum_dtype = torch.promote_types(table.dtype, torch.float32)
    weights = case.arguments["per_sample_weights"].requires_grad_()
    out = fp.embedding_seq_pool(**case.arguments, backend=backend)
    longest = max(map(len, case.reference_arguments["bags"]), default=0)
    assert_rounded(out.view(expected.output.shape), expected.output, 32 * longest, sum_dtype)

    out.backward(case.reference_arguments["grad_output"].view(case.shape))
    wanted = torch.zeros(weights.numel(), dtype=torch.float64)
    wanted[case.weight_positions] = expected.grad_per_sample_weights
    # In mean and sqrtn it is the difference of two dot products, which may cancel.
    magnitude = (24 * table.shape[1] + wanted.abs().max()) if len(wanted) else 0
    assert_rounded(weights.grad.flatten(), wanted, magnitude, sum_dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["sum", "weighted", "max"])
def test_every_width(isa, dtype, mode):
    ids, offsets = random_bags([3, 0, 1, 5], 6)
    weights = torch.randint(-3, 4, ids.shape).float() if mode == "weighted" else None
    mode = mode.replace("weighted", "sum")
    for dim in [*range(1, 140), 191, 255, 256, 257, 271, 385, 1024]:
        table = torch.randint(-8, 9, (6, dim)).to(dtype).requires_grad_()
        grad = torch.randint(-3, 4, (4, dim)).to(dtype)
        expected = reference(
            split(ids, offsets),
            table,
            mode=mode,
            per_sample_weights=None if weights is None else split(weights, offsets),
            grad_output=grad,
        )
        for source in (table.detach(), table):
            out = fp.embedding_seq_pool(ids, source, offsets, mode=mode, per_sample_weights=weights)
            assert torch.equal(out.double(), expected.output), dim
        out.backward(grad)
        assert torch.equal(table.grad[expected.rows].double(), expected.grad_rows), dim


@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.large
def test_large_batch_of_real_numbers(backend, mode, weighted):
    ids, offsets = random_bags([*torch.randint(60, (1500,)).tolist(), 9000, 0, 30000], 50_000)
    ids[torch.rand(len(ids)) < 0.3] = 77
    ids[torch.rand(len(ids)) < 0.1] = 5
    table = torch.randn(50_000, 24, requires_grad=True)
    weights = torch.rand(len(ids)) if weighted else None
    grad = torch.randn(len(offsets) - 1, 24)
    options = {"mode": mode, "padding_idx": 5}
    nested = {"per_sample_weights": split(weights, offsets) if weighted else None, **options}
    expected = reference(split(ids, offsets), table, grad_output=grad, **nested)
    size = reference(split(ids, offsets), table.abs(), grad_output=grad.abs(), **nested)

    out = fp.embedding_seq_pool(
        ids, table, offsets, per_sample_weights=weights, sparse=True, backend=backend, **options
    )
    out.backward(grad)
    assert torch.equal(table.grad._indices()[0], expected.rows)
    # n float32 additions in a row are off by at most n/2 · eps of the terms' sizes.
    terms = {"torch": 30000}.get(backend, 2048)
    assert_rounded(out, expected.output, size.output * terms / 16, torch.float32)
    assert_rounded(
        table.grad._values(), expected.grad_rows, size.grad_rows * terms / 16, torch.float32
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("dim", [1, 4, 8, 16])
def test_half_conversions_are_exact(isa, dtype, dim):
    """Every value is read right, and every midpoint between neighbours is rounded as torch does."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, dim)
    ids = torch.arange(len(values))[:, None]
    for scale in (1, 1.5, 1 + torch.finfo(dtype).eps / 2, 0.3):
        weights = torch.full(ids.shape, scale, dtype=torch.float32)
        out = fp.embedding_seq_pool(ids, values, per_sample_weights=weights)
        expected = (values.float() * weights).to(dtype)
        torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
