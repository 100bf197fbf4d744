"""What a back end supplies."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.bags import Bags, Lookup, Transpose
from .._core.modes import Mode
from .rules import Update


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

    def refusal(self, table: Tensor, mode: Mode) -> str | None:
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
    def pool(self, lookup: Lookup, with_argmax: bool) -> tuple[Tensor, Tensor | None]:
        """``A @ table``, and for max, if asked, each maximum's int32 position in the ids or -1."""

    @abstractmethod
    def accumulate(self, grad: Tensor, transpose: Transpose) -> Tensor:
        """``Aᵀ @ grad``, dense or row-sparse."""

    @abstractmethod
    def dots(self, grad: Tensor, table: Tensor, bags: Bags) -> Tensor:
        """``<grad[bag], table[id]>`` for each id that takes part, and 0 for the others."""

    def pool_many(
        self, lookups: Sequence[Lookup], with_argmax: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        """`pool` for each lookup of a float table, with the results side by side."""
        results = [self.pool(lookup, with_argmax) for lookup in lookups]
        return torch.cat([out for out, _ in results], 1), [argmax for _, argmax in results]

    def accumulate_many(self, grad: Tensor, transposes: Sequence[Transpose]) -> list[Tensor]:
        """`accumulate` for each transpose's columns of ``grad``."""
        return [self.accumulate(x.columns_of(grad), x._replace(start=0)) for x in transposes]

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
