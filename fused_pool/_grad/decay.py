"""The gradient of an L2 term, which is the weight times one number."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from .._backends.rules import Rule
from .._core.parts import Rows
from .._weight.snapshot import Snapshot, sum_of_squares


class Decay(NamedTuple):
    """The term ``factor * weight`` of a deferred gradient. A step adds it as weight decay."""

    factor: Tensor  # a scalar that no other gradient shares, so it may be scaled in place
    weight: Snapshot

    def added_to(self, rule: Rule) -> Rule:
        """The rule with this term added to its weight decay. The weight must match the snapshot."""
        return replace(rule, weight_decay=rule.weight_decay + rule.sign * float(self.factor))

    def norm_with(self, rows: Rows) -> Tensor:
        """The 2-norm of the whole gradient: this term plus these summed rows."""
        table, factor = self.weight.rows(), self.factor.double()
        listed = table[rows.indices[0].clamp(max=len(table) - 1)]  # a spare place has zeros
        shared = (rows.values * listed).sum(1).double().sum()
        squares = sum_of_squares(rows.values) + 2 * factor * shared
        return (squares + factor**2 * sum_of_squares(table)).clamp(min=0).sqrt().to(table.dtype)
