"""The contract in NumPy and SciPy. It shares no code with what it checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor


class Reference(NamedTuple):
    """Float64 results. The gradients are None unless ``grad_output`` was given."""

    output: Tensor  # [B, D]
    rows: Tensor  # the sorted, distinct rows that the bags use
    grad_rows: Tensor | None  # [len(rows), D]: the table's gradient, which is zero elsewhere
    grad_per_sample_weights: Tensor | None  # flat, bag after bag


def _flat(bags: Sequence[Any], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *(np.asarray(bag, dtype) for bag in bags)])


def reference(
    bags: Sequence[Any],
    weight: Tensor,
    *,
    mode: str = "sum",
    padding_idx: int | None = None,
    per_sample_weights: Sequence[Any] | None = None,
    grad_output: Tensor | None = None,
) -> Reference:
    """Pool ``bags``, each a sequence of ids, in float64.

    ``per_sample_weights`` is nested like ``bags``, and ``grad_output`` is ``[B, D]``. Returns a
    named tuple of ``output`` (``[B, D]``), ``rows`` (the sorted, distinct rows used), ``grad_rows``
    (those rows' gradients) and ``grad_per_sample_weights`` (flat). Only the rows used are read.

    Raises:
        IndexError: an id is outside the table.
        ValueError: ``mode`` is unknown.

    >>> reference([[0, 1]], torch.tensor([[1.0], [3.0]]), mode="mean").output.tolist()
    [[2.0]]
    """
    if mode not in ("sum", "mean", "sqrtn", "max"):
        raise ValueError(f"unknown mode {mode!r}")
    ids = _flat(bags, np.int64)
    if ((ids < 0) | (ids >= len(weight))).any():
        raise IndexError("an id is outside the table")
    live = ids != (-1 if padding_idx is None else padding_idx % len(weight))
    owner = np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])[live]
    rows, column = np.unique(ids[live], return_inverse=True)
    table = weight.detach()[torch.from_numpy(rows)].cpu().double().numpy()
    grad = None if grad_output is None else grad_output.detach().cpu().double().numpy()
    starts = np.searchsorted(owner, np.arange(len(bags) + 1))

    grad_weights = None
    if mode == "max":
        output, grad_rows = _max(table, column, starts, grad)
    else:
        w = np.ones(len(ids)) if per_sample_weights is None else _flat(per_sample_weights, float)
        output, grad_rows, live_grads = _sum(table, column, starts, owner, w[live], mode, grad)
        if live_grads is not None and per_sample_weights is not None:
            grad_weights = np.zeros(len(ids))
            grad_weights[live] = live_grads
    gradients = (None if g is None else torch.from_numpy(g) for g in (grad_rows, grad_weights))
    return Reference(torch.from_numpy(output), torch.from_numpy(rows), *gradients)


def _sum(
    table: np.ndarray,
    column: np.ndarray,
    starts: np.ndarray,
    owner: np.ndarray,
    w: np.ndarray,
    mode: str,
    grad: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    count = len(starts) - 1
    matrix = scipy.sparse.csr_array((w, column, starts), shape=(count, len(table)))
    # The divisor, and its derivative by each weight.
    divisor: np.ndarray
    if mode == "sum":
        divisor, slope = np.ones(count), np.zeros_like(w)
    elif mode == "mean":
        divisor, slope = np.bincount(owner, w, count), np.ones_like(w)
    else:
        divisor = np.sqrt(np.bincount(owner, w * w, count))
        slope = w / np.where(divisor == 0, 1, divisor)[owner]

    def divided(values: np.ndarray) -> np.ndarray:
        by = divisor[:, None]
        return np.divide(values, by, out=np.zeros_like(values), where=by != 0)

    output = divided(matrix @ table)
    if grad is None:
        return output, None, None
    grad = divided(grad)
    grad_weights = np.einsum("nd,nd->n", grad[owner], table[column])
    if mode != "sum":
        grad_weights -= slope * (grad * output).sum(1)[owner]
    return output, matrix.T @ grad, grad_weights


def _max(
    table: np.ndarray, column: np.ndarray, starts: np.ndarray, grad: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    output = np.zeros((len(starts) - 1, table.shape[1]))
    grad_rows = np.zeros_like(table)
    every = np.arange(table.shape[1])
    for bag in np.flatnonzero(np.diff(starts)):
        members = column[starts[bag] : starts[bag + 1]]
        argmax = members[table[members].argmax(0)]  # the first maximum, or the first NaN
        output[bag] = table[argmax, every]
        if grad is not None:
            grad_rows[argmax, every] += grad[bag]
    return output, None if grad is None else grad_rows
