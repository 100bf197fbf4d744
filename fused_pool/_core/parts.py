"""A table's gradient before it is written out as a tensor: a list of *parts*, which sum to it."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .bags import Bags, Options


class Product(NamedTuple):
    """One lookup's share of its table's gradient, ``Aᵀ @ grad``, not yet multiplied out."""

    grad: Tensor  # of the lookup's result: [bags, dim]
    bags: Bags
    weights: Tensor | None
    argmax: Tensor | None
    options: Options
    rows: int  # of the table


class Rows(NamedTuple):
    """Some rows of a gradient, written out."""

    indices: Tensor  # [1, n], int64
    values: Tensor  # [n, ...], in the sum dtype


class PaddedRows(Rows):
    """Distinct rows in ascending order, whose number only the device knows.

    A spare place has the table's number of rows as its index, and zeros as its values.
    """

    __slots__ = ()


def unpadded(rows: Rows, table_rows: int) -> Rows:
    """The rows without spare places. It waits for the device if there may be any."""
    if type(rows) is not PaddedRows:
        return rows
    is_used = rows.indices[0] < table_rows
    return Rows(rows.indices[:, is_used], rows.values[is_used])


class Erasure(NamedTuple):
    """Rows whose gradient from all the earlier parts is dropped, as it must be on eviction."""

    indices: Tensor  # [n], int64


Part: TypeAlias = Product | Rows | Erasure


class Gradient(NamedTuple):
    """Some parts, of which at least one is no erasure, and the format of their sum's tensor."""

    parts: tuple[Part, ...]
    shape: tuple[int, int]
    dtype: torch.dtype
    sparse: bool

    def device(self) -> torch.device:
        return self.parts[0][0].device

    def ids(self) -> list[Tensor]:
        """Id tensors that cover all the listed rows. They may also hold padding or bad ids."""
        return [x.bags.ids if isinstance(x, Product) else x.indices for x in self.parts]
