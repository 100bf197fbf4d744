"""What a back end supplies."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from .._bags import Bags, Lookup, Options, Part
from .._packed import Packed
from .._rules import Update


class Backend(ABC):
    """Three products of the bags × rows matrix ``A``, and the optimizers' step, without autograd.

    Shapes, dtypes and devices have been checked; values have not, and each method must raise as
    `checked_entries` does. Per-id weights are shaped like the ids, in the table's `sum_dtype`.
    """

    name: str
    deterministic = True

    def unavailable(self) -> str | None:
        """Why the back end cannot run on this machine, if so."""
        return None

    def refusal(self, table: Tensor, mode: str) -> str | None:
        """Why the back end cannot serve this call, if so."""
        return None

    def alert_if_nondeterministic(self) -> None:
        if self.deterministic or not torch.are_deterministic_algorithms_enabled():
            return
        message = (
            f"backend {self.name!r} does not promise the same bits in every run, but "
            "torch.use_deterministic_algorithms(True) is set; use the default back end"
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)

    @abstractmethod
    def pool(
        self, table: Tensor, weights: Tensor | None, bags: Bags, mode: str, with_winners: bool
    ) -> tuple[Tensor, Tensor | None]:
        """``A @ table``, and for max, if asked, each maximum's int32 position in the ids or -1."""

    @abstractmethod
    def accumulate(
        self,
        grad: Tensor,
        weights: Tensor | None,
        winners: Tensor | None,
        bags: Bags,
        options: Options,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        """``Aᵀ @ grad`` as a ``[rows, dim]`` tensor of ``dtype``, dense or row-sparse."""

    @abstractmethod
    def dots(self, grad: Tensor, table: Tensor, bags: Bags) -> Tensor:
        """``<grad[bag], table[id]>`` for each id that takes part, and 0 for the others."""

    @abstractmethod
    def pool_packed(self, table: Packed, weights: Tensor | None, bags: Bags, mode: str) -> Tensor:
        """`pool` for a quantised table."""

    def pool_many(
        self, lookups: Sequence[Lookup], with_winners: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        """`pool` for each lookup, with the results side by side."""
        results = [self.pool(*x[:3], x.options.mode, with_winners) for x in lookups]
        return torch.cat([out for out, _ in results], 1), [winners for _, winners in results]

    def accumulate_many(self, grad: Tensor, parts: Sequence[Part]) -> list[Tensor]:
        """`accumulate` for each part's columns of ``grad``."""
        return [
            self.accumulate(grad[:, columns], weights, winners, bags, options, rows, dtype)
            for columns, weights, winners, rows, dtype, bags, options in parts
        ]

    @abstractmethod
    def coalesce(self, indices: Tensor, values: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """Sort ``[1, n]`` indices and sum the values of repeats; `IndexError` if one is outside."""

    @abstractmethod
    def update(self, update: Update) -> None:
        """Apply an optimizer's rule in place."""

    def update_at_once(self, updates: tuple[Update, ...]) -> bool:
        """Apply updates whose gradients are unchecked: all, or none if any needs more work."""
        return False


def row_sparse(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A COO tensor of ``[1, n]`` sorted, distinct row numbers and their values."""
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=False, is_coalesced=True
    )


# torch 2.11 warns of implicitly disabled checks, once, even when they are disabled explicitly.
if torch.__version__.startswith("2.11."):
    with warnings.catch_warnings(), torch.device("cpu"):
        warnings.simplefilter("ignore")
        row_sparse(torch.zeros(1, 0, dtype=torch.int64), torch.zeros(0), (0,))
