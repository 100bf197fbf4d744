"""The records that describe a call to every layer below the public functions."""

import math
import warnings
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .modes import UNPOOLED, Mode
from .packed import Packed

HALF_DTYPES = (torch.float16, torch.bfloat16)
TABLE_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)
NO_PADDING = -1

Matrix: TypeAlias = Tensor | Packed  # a table's rows
# new(Record, fields). A named tuple's own constructor runs in Python, which a small call notices.
new: Any = tuple.__new__


class Bags(NamedTuple):
    """A batch of bags: where the entries of the bags × rows matrix are.

    The ids keep the caller's shape, so that no form needs a copy or a data-dependent size:

    - ``[N]`` with offsets or lengths: consecutive bags.
    - ``[N, K]`` with offsets: bag ``b * K + k`` is slot ``k`` of the lines that ``b`` spans.
    - ``[..., L]`` without offsets: one bag a line, cut short by ``lengths`` if given.
    """

    ids: Tensor
    offsets: Tensor | None
    lengths: Tensor | None
    open_end: bool  # the offsets lack the last one
    padding: int  # a row, NO_PADDING, or the number of rows, which is then allowed as an id

    def size(self) -> int:
        """The number of bags."""
        if self.offsets is not None:
            slots = self.ids.shape[-1] if self.ids.dim() > 1 else 1
            return (self.offsets.shape[0] - (0 if self.open_end else 1)) * slots
        if self.lengths is not None:
            return self.lengths.shape[0]
        return math.prod(self.ids.shape[:-1])

    def is_empty(self) -> bool:
        return self.size() <= 0 or self.ids.numel() == 0

    def is_flat(self) -> bool:
        """Whether the caller's result is ``[bags, dim]``, as the operators' is."""
        return self.ids.dim() <= (2 if self.offsets is None else 1)

    def shaped(self, out: Tensor) -> Tensor:
        """An operator's result as the caller gets it."""
        if self.is_flat():
            return out
        if self.offsets is None:
            return out.view(*self.ids.shape[:-1], out.shape[1])
        return out.view(self.offsets.shape[0] - 1, self.ids.shape[1] * out.shape[1])

    def listed(self) -> Tensor | None:
        """The mask of the ids that lie within their line's length, or None if all do."""
        if self.lengths is None or self.ids.dim() == 1:
            return None
        return torch.arange(self.ids.shape[1], device=self.ids.device) < self.lengths[:, None]

    def id_limit(self, rows: int) -> int:
        return rows + (self.padding == rows)


class Singles(Bags):
    """The bags of an unpooled call. Their last axis was added by us, so errors do not name it."""

    __slots__ = ()


class Options(NamedTuple):
    """How a call pools, and what kind of gradient it gives."""

    mode: Mode
    sparse: bool = False
    by_frequency: bool = False
    backend: str | None = None


class Lookup(NamedTuple):
    """One call whose shapes and dtypes have been checked."""

    table: Matrix
    weights: Tensor | None
    bags: Bags
    options: Options

    def as_product(self) -> "Lookup":
        """The lookup as its forward pass sees it: an unpooled one reads its padding row."""
        table, weights, bags, options = self
        if options.mode is not UNPOOLED:
            return self
        padding = bags.padding if bags.padding == table.shape[0] else NO_PADDING
        return Lookup(table, weights, Singles(*bags[:4], padding), options)


def stored(table: Matrix) -> Tensor:
    """The tensor that holds a table's rows."""
    return table.data if isinstance(table, Packed) else table


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums and per-id weights are held in."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def row_sparse(indices: Tensor, values: Tensor, shape: Any, is_sorted: bool = True) -> Tensor:
    """A COO tensor, unchecked. ``is_sorted`` promises sorted, distinct indices."""
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=False, is_coalesced=is_sorted
    )


# torch 2.11 warns of implicitly disabled checks, once, even when they are disabled explicitly.
if torch.__version__.startswith("2.11."):
    with warnings.catch_warnings(), torch.device("cpu"):
        warnings.simplefilter("ignore")
        row_sparse(torch.zeros(1, 0, dtype=torch.int64), torch.zeros(0), (0,))
