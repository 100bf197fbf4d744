"""What a first training step must do, from the float64 reference."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_pool.testing import reference

from .timing import check
from .trainers import EPS, LR, WEIGHT_DECAY
from .workloads import Batch


class Gradient(NamedTuple):
    rows: Tensor
    values: Tensor

    def dense(self, rows: int) -> "Gradient":
        zeros = self.values.new_zeros(rows, self.values.shape[1])
        return Gradient(torch.arange(rows), zeros.index_copy_(0, self.rows, self.values))


def gradient(batch: Batch, upstream: Tensor) -> Gradient:
    """A sum's gradient does not depend on the weights, so one serves every contender."""
    rows, ids = batch.ids.unique(return_inverse=True)
    table = torch.zeros(len(rows), upstream.shape[1])
    values = reference(Batch(ids, batch.offsets).bags(), table, grad_output=upstream).grad_rows
    assert values is not None
    return Gradient(rows, values)


def check_first_step(
    what: str,
    rule: str,
    step: Callable[[], Any],
    tables: Sequence[Tensor],
    gradients: Sequence[Gradient],
    precision: torch.dtype = torch.float32,
) -> None:
    """Compare the change in each table with the rule's formula."""
    old = [table[rows].double() for table, (rows, _) in zip(tables, gradients, strict=True)]
    step()
    for table, before, (rows, g) in zip(tables, old, gradients, strict=True):
        change = (before - table[rows]) / LR
        if rule == "adamw":
            change -= WEIGHT_DECAY * before
        if rule == "rowwise":
            g = g / (g.square().mean(1, True).sqrt() + EPS)
        elif rule != "sgd":
            # Adam's first step is a sign, which rounding decides where a sum nearly cancels.
            decided = (g.abs() > 1e-2) | (g == 0)
            change, g = change * decided, g / (g.abs() + EPS) * decided
        check(what, change, g, precision)
