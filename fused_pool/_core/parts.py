"""A table's gradient before it is written out: a list of parts, each a record of tensors."""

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
    """Rows that lose what the parts before have given them, as evicted ones must."""

    indices: Tensor  # [n], int64


Part: TypeAlias = Product | Rows | Erasure


class Gradient(NamedTuple):
    """The sum of some parts, at least one of which is no erasure, and the tensor that it makes."""

    parts: tuple[Part, ...]
    shape: tuple[int, int]
    dtype: torch.dtype
    sparse: bool

    def device(self) -> torch.device:
        return self.parts[0][0].device

    def ids(self) -> list[Tensor]:
        """Unchecked ids, among which are those of all the rows that it lists."""
        return [x.bags.ids if isinstance(x, Product) else x.indices for x in self.parts]
