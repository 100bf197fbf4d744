"""Hypothesis strategies for valid calls in every form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch
from hypothesis import strategies as st
from torch import Tensor

_MODES = ("sum", "mean", "sqrtn", "max")
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_FORMS = ("offsets", "lengths", "lines", "padded", "slots", "jagged", "torch_csr", "scipy_csr")


@dataclass
class Case:
    arguments: dict[str, Any]  # for embedding_seq_pool
    reference_arguments: dict[str, Any]  # the same call for reference(), with a grad_output
    shape: tuple[int, ...]  # of the result
    weight_positions: Tensor | None  # where the flat reference weights stand in the dense argument


@st.composite
def cases(
    draw: st.DrawFn,
    *,
    modes: Sequence[str] = _MODES,
    dtypes: Sequence[torch.dtype] = _DTYPES,
    forms: Sequence[str] = _FORMS,
) -> Case:
    """Valid calls, with strided tensors, empty bags, repeats, padding and weights among them.

    A case has ``arguments`` for `embedding_seq_pool`, ``reference_arguments`` for `reference`, the
    result's ``shape``, and ``weight_positions``: where each of the reference's flat weights stands
    in ``per_sample_weights``, if that is a dense tensor. Values are small integers and halves, so
    sums are exact in any order. The forms are "offsets", "lengths", "lines", "padded", "slots",
    "jagged", "torch_csr" and "scipy_csr".

    >>> sums = cases(modes=["sum"], dtypes=[torch.float32])  # for hypothesis.given
    """
    mode, dtype, form = draw(st.tuples(*(st.sampled_from(x) for x in (modes, dtypes, forms))))
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    rows = draw(st.sampled_from([7, 1, 2, 40, 300]))
    dim = draw(st.integers(1, 20) | st.integers(21, 300))
    padding_idx = draw(st.none() | st.integers(-rows, rows - 1))
    table = torch.from_numpy(rng.integers(-8, 9, (rows, dim))).to(dtype)
    if padding_idx is not None:
        table[padding_idx] = torch.nan

    lengths = draw(st.lists(st.integers(0, 9), max_size=6))
    if lengths and draw(st.integers(0, 7)) == 7:
        lengths[-1] = draw(st.sampled_from([2047, 2048, 2049, 4500]))  # long bags are cut in pieces
    slots = draw(st.integers(1, 3)) if form in ("slots", "lines") else 1
    if form == "lines":
        lengths = [draw(st.integers(0, 9))] * len(lengths)
    if form == "jagged" and not lengths:
        lengths = [0]
    bags = [rng.integers(0, rows, n) for n in np.repeat(lengths, slots).astype(int)]
    if form == "torch_csr":
        bags = [np.unique(bag) for bag in bags]
        lengths = [len(bag) for bag in bags]
    weights = None
    if mode != "max" and (form.endswith("csr") or draw(st.booleans())):
        weights = [rng.integers(-2, 5, len(bag)) / 2 for bag in bags]

    arguments, shape, positions = _lay_out(draw, form, bags, weights, lengths, slots, table)
    shared = {"weight": _strided(draw, table), "mode": mode, "padding_idx": padding_idx}
    grad_output = torch.from_numpy(rng.integers(-3, 4, (len(bags), dim))).to(dtype)
    extra = {"bags": bags, "per_sample_weights": weights, "grad_output": grad_output}
    return Case({**arguments, **shared}, {**shared, **extra}, shape, positions)


def _strided(draw: st.DrawFn, tensor: Tensor) -> Tensor:
    """The same values, sometimes with gaps between them."""
    axis = draw(st.sampled_from([None, None, 0, -1]))
    if axis is None:
        return tensor
    axis %= tensor.dim()
    return torch.stack([torch.zeros_like(tensor), tensor], axis + 1).select(axis + 1, 1)


def _lay_out(
    draw: st.DrawFn,
    form: str,
    bags: list[np.ndarray],
    weights: list[np.ndarray] | None,
    lengths: list[int],
    slots: int,
    table: Tensor,
) -> tuple[dict[str, Any], tuple[int, ...], Tensor | None]:
    def indices(values: Any, allow_numpy: bool = True) -> Any:
        dtype = draw(st.sampled_from([torch.int64, torch.int32]))
        tensor = _strided(draw, torch.as_tensor(values, dtype=dtype))
        return tensor.numpy() if allow_numpy and draw(st.integers(0, 3)) == 3 else tensor

    rows, dim = table.shape
    offsets = np.cumsum([0, *lengths])
    total = int(offsets[-1])
    arguments: dict[str, Any] = {}
    layout: tuple[int, ...] = (total,)
    shape: tuple[int, ...] = (len(lengths), dim)
    places = [offsets[b] + np.arange(n) for b, n in enumerate(lengths)]
    if form in ("offsets", "slots"):
        arguments["offsets"] = indices(offsets)
    if form in ("lengths", "padded"):
        arguments["lengths"] = indices(lengths)
    if form == "slots":
        layout, shape = (total, slots, *[1] * draw(st.integers(0, 1))), (len(lengths), slots * dim)
        places = [place * slots + k for place in places for k in range(slots)]
    if form in ("lines", "padded"):
        width = max(lengths, default=0) + (draw(st.integers(0, 2)) if form == "padded" else 0)
        leading = (len(lengths),) if slots == 1 else (len(lengths), slots)
        layout, shape = (*leading, width), (*leading, dim)
        places = [b * width + np.arange(len(bag)) for b, bag in enumerate(bags)]

    # What lies past a padded row's length must be ignored, however wrong it is.
    positions = np.concatenate([np.zeros(0, int), *places])
    ids, values = np.full(layout, -5), np.full(layout, np.nan)
    ids.flat[positions] = np.concatenate([[], *bags])
    values.flat[positions] = 1 if weights is None else np.concatenate([[], *weights])
    floats = torch.from_numpy(values).to(draw(st.sampled_from(_DTYPES)))

    if form == "scipy_csr":
        matrix = scipy.sparse.csr_array((values, ids, offsets), shape=(len(bags), rows))
        return {"ids": matrix}, shape, None
    if form == "torch_csr":
        columns, entries = torch.tensor(ids.tolist()).long(), floats.new_tensor(floats.tolist())
        parts = torch.from_numpy(offsets), columns, entries, (len(bags), rows)
        return {"ids": torch.sparse_csr_tensor(*parts, check_invariants=True)}, shape, None
    if form == "jagged":
        bounds = torch.from_numpy(offsets)
        jagged = torch.nested.nested_tensor_from_jagged
        arguments["ids"] = jagged(indices(ids, allow_numpy=False), bounds)
        arguments["per_sample_weights"] = None if weights is None else jagged(floats, bounds)
        return arguments, shape, None
    arguments["ids"] = indices(ids)
    if weights is None:
        return arguments, shape, None
    arguments["per_sample_weights"] = _strided(draw, floats)
    return arguments, shape, torch.from_numpy(positions)
