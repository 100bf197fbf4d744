"""Quantised tables, against the reference on their dequantised rows and against torch."""

import copy

import numpy as np
import pytest
import torch
from helpers import MODES, T, column, dequantised, powers, random_bags, split
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool.testing import cases, reference

Quantized = fp.QuantizedEmbeddingBag
both_widths = pytest.mark.parametrize("bits", [8, 4])
TORCH = {8: "embedding_bag_byte_", 4: "embedding_bag_4bit_"}


def torch_op(bits, name):
    return getattr(torch.ops.quantized, TORCH[bits] + name)


def quantised(table, bits, **options):
    return Quantized.from_float(fp.EmbeddingBag.from_pretrained(table, **options), bits)


@given(data=st.data(), bits=st.sampled_from([8, 4]))
def test_every_form_and_mode(default_backend, data, bits):
    forms = ["offsets", "lengths", "lines", "padded", "jagged", "torch_csr", "scipy_csr"]
    case = data.draw(cases(forms=forms, dtypes=[torch.float32]))
    arguments = case.arguments
    options = {name: arguments[name] for name in ("mode", "padding_idx")}
    bag = quantised(arguments["weight"], bits, include_last_offset=True, **options)
    call = [arguments.get(name) for name in ("ids", "offsets", "per_sample_weights")]
    out = bag(*call, lengths=arguments.get("lengths"))
    expected = reference(**{**case.reference_arguments, "weight": dequantised(bag)}).output
    longest = max(map(len, case.reference_arguments["bags"]), default=0)
    # Levels and minima are summed apart: n terms of up to 32 each, with rounding that grows as √n.
    bound = 4 * torch.finfo().eps * 32 * (longest + 1) ** 1.5
    assert_close(out, expected.float().view(case.shape), rtol=0, atol=bound)


@both_widths
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_every_width(isa, bits, mode):
    ids, offsets = random_bags([3, 0, 1, 90], 6)
    for dim in [*range(1, 140), 255, 257, 1024]:
        table = torch.randint(2**bits, (6, dim)).float() - 3
        table[:, 0], table[:, -1] = -3, 2**bits - 4  # a scale of 1, so that all is exact
        bag = quantised(table, bits, mode=mode, include_last_offset=True)
        expected = reference(split(ids, offsets), table, mode=mode).output
        assert torch.equal(bag(ids, offsets).double(), expected), dim


@both_widths
def test_packed_tables_move_to_and_from_torch(bits):
    table, (ids, offsets) = torch.randn(50, 12), random_bags([3, 0, 7], 50)
    table[7] = 0.25
    ours, theirs = quantised(table, bits, mode="sum"), torch_op(bits, "prepack")(table)
    assert_close(torch_op(bits, "unpack")(ours.packed), dequantised(ours).float())
    for bag in (ours, Quantized(theirs, bits, mode="sum")):
        expected = torch_op(bits, "rowwise_offsets")(bag.packed, ids, offsets[:-1])
        assert_close(bag(ids, offsets[:-1]), expected)


@both_widths
def test_error_is_half_a_step(bits):
    table = torch.randn(70_000, 33) * torch.logspace(-2, 3, 70_000)[:, None]  # several chunks
    table[:3] = T([[0.0], [-2.5], [1000.0]])
    rows = dequantised(quantised(table, bits))
    step = (table.amax(1) - table.amin(1)) / (2**bits - 1)
    assert ((rows - table).abs().amax(1) <= 0.51 * step).all()


@pytest.mark.parametrize(
    ("bits", "value"), [(8, np.nan), (8, np.inf), (4, -np.inf), (4, np.nan), (4, 7e4), (4, -7e4)]
)
def test_bad_rows_are_refused_by_number(bits, value):
    model = nn.Sequential(nn.EmbeddingBag(2, 2), nn.EmbeddingBag(600_000, 2))
    model[1].weight.data[555_555, 1] = value
    with pytest.raises(ValueError, match="1: row 555555 "):
        fp.quantize(model, bits)
    assert type(model[0]) is nn.EmbeddingBag


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda bag: bag(T([[0, 4]])), IndexError, r"ids\[0, 1\] = 4 is outside"),
        (lambda bag: bag(T([0]), T([2])), ValueError, "offsets"),
        (lambda bag: bag(T([[0]]), None, torch.ones(1, 1).requires_grad_()), ValueError, "no_grad"),
        (lambda bag: Quantized(bag.packed, 2), ValueError, "bits is 2"),
        (lambda bag: Quantized(bag.packed[:, :8]), ValueError, "not that of"),
        (lambda bag: Quantized(bag.packed.float()), TypeError, "uint8"),
        (lambda bag: Quantized.from_float(nn.Linear(1, 1)), TypeError, "Linear"),
    ],
)
def test_bad_input(default_backend, call, error, message):
    with pytest.raises(error, match=message):
        call(quantised(powers().detach(), 8))


def test_settings_and_dtype_carry_over():
    bag = Quantized.from_float(nn.EmbeddingBag.from_pretrained(powers(torch.half), max_norm=50.0))
    out = bag(T([[1], [3]]))
    assert (column(out), out.dtype) == ([10, 50], torch.half)
    assert bag.double()(T([[1]])).dtype is torch.float64


def model_of_every_kind(**options):
    tables = {mode: fp.EmbeddingBag(9, 5, mode=mode, padding_idx=2, **options) for mode in MODES}
    tables["items"] = fp.HashedEmbeddingBag(8, 3, padding_idx=0, **options)
    return fp.EmbeddingBagCollection(tables)


@both_widths
def test_whole_model_and_its_state_dict(bits):
    model = model_of_every_kind()
    model({name: T([[7, 1, 5, 0, 3, 8]]) for name in model.columns})
    batch = {name: torch.randint(9, (20, 3)) for name in model.columns}
    twin = copy.deepcopy(model).eval()
    assert fp.quantize(model, bits) is model
    assert isinstance(model.embedding_bags.items, Quantized)
    assert_close(model(batch), twin(batch), rtol=0, atol=3 * 3 / (2**bits - 1))

    empty = fp.quantize(model_of_every_kind(device="meta"), bits)
    empty.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(empty(batch), model(batch))
    model.embedding_bags._modules["max"] = twin.embedding_bags["max"]  # float beside quantised
    assert torch.equal(model(batch)[:, model.columns["max"]], twin(batch)[:, model.columns["max"]])
    with pytest.raises(IndexError, match="feature 'mean'"):
        model({**batch, "mean": batch["mean"] + 9})


def test_format_version_1_loads_and_others_do_not():
    row = [0x10, 0x02, *np.array([0.5, -1], "<f2").view(np.uint8).tolist()]
    state = {"weight": T([row], dtype=torch.uint8), "format": T([1, 4, 3])}
    bag = quantised(torch.ones(1, 3), 4)
    for change in (
        {"format": T([2, 4, 3])},
        {"format": T([1, 4, 4])},
        {"weight": torch.ones(1, 6)},
    ):
        with pytest.raises(RuntimeError, match="was not loaded"):
            bag.load_state_dict({**state, **change})
    assert column(bag(T([[0]]))) == [1, 1, 1]
    bag.load_state_dict(state)
    assert column(bag(T([[0]]))) == [-1, -0.5, 0]


def test_compiled_apart_from_float_tables():
    """Dynamo allows eight compilations of one forward."""
    torch.compiler.reset()
    ids = T([[1, 2], [3, 2]])
    for mode in MODES:
        table = fp.EmbeddingBag(10, 4, mode=mode)
        for own in (table, Quantized.from_float(table, 8), Quantized.from_float(table, 4)):
            assert_close(torch.compile(own, backend="eager", fullgraph=True)(ids), own(ids))
    torch.compiler.reset()
