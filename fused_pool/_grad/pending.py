"""A table's gradient as a list of parts that have not been multiplied out."""

from typing import Any

import torch
from torch import Tensor

from .._core.bags import row_sparse, sum_dtype
from .._extension import direct_measure, direct_multiply, ops

# A call's ids and upstream gradient, as `direct_capture` copied them; or (indices, values); or
# (indices, None) for rows that lose what the parts before gave them. Parts never change.
Part = Any

# Parts are summed early when there are more of them than this, or of their ids, or when their sum
# would be smaller than they are and they have grown by this many bytes.
_MOST_PARTS, _MOST_IDS, _SPARE_BYTES = 1024, 2**28, 64 << 20


class Pending:
    """The value of a deferred gradient and its aliases: parts, until something needs a tensor."""

    __slots__ = "dtype", "shape", "size", "sparse", "value"

    def __init__(self, parts: tuple[Part, ...], shape: Any, dtype: torch.dtype, sparse: bool):
        self.value: tuple[Part, ...] | Tensor = parts
        self.shape, self.dtype, self.sparse = shape, dtype, sparse
        self.size: tuple[int, int] | None = None  # the parts' ids and bytes, once counted

    def copy(self) -> "Pending":
        new = Pending((), self.shape, self.dtype, self.sparse)
        new.value = self.value.clone() if isinstance(self.value, Tensor) else self.value
        return new

    def clear(self) -> None:
        self.value, self.size = (self._empty_rows(0),), None

    def extend(self, parts: tuple[Part, ...]) -> None:
        """Add parts, at a cost that does not depend on how many there are already."""
        assert isinstance(own := self.value, tuple)
        ids, size = _measured(parts, self.size or _measured(own, (0, 0)))
        self.value, self.size = own + parts, (ids, size)
        sum_size = min(ids, self.shape[0]) * self.shape[1] * sum_dtype(self.dtype).itemsize
        # Twice the first part, which may be an earlier sum, so that each byte is summed few times.
        is_large = size > sum_size and size > _SPARE_BYTES + 2 * _measured(own[:1], (0, 0))[1]
        if is_large or len(own) >= _MOST_PARTS or (ids > _MOST_IDS and ids > 2 * self.shape[0]):
            self.rows()

    def rows(self) -> tuple[Tensor, Tensor]:
        """Sum the parts into one of sorted, distinct rows, which the caller may scale in place."""
        rows = self._multiplied()
        self.value, self.size = (rows,), None
        return rows

    def tensor(self) -> Tensor:
        """The gradient as backward would have written it, which it stays from now on."""
        if not isinstance(self.value, Tensor):
            with torch.inference_mode(False):  # later passes add to it
                indices, values = self._multiplied()
                if self.sparse:
                    self.value = row_sparse(indices, values.to(self.dtype), self.shape)
                else:
                    zeros = _reused(self.shape, self.dtype).zero_()
                    self.value = zeros.index_copy_(0, indices[0], values.to(self.dtype))
        return self.value

    def _multiplied(self) -> tuple[Tensor, Tensor]:
        assert isinstance(self.value, tuple)
        return direct_multiply(self.value, self.shape[0], self._empty_rows)

    def _empty_rows(self, count: int) -> tuple[Tensor, Tensor]:
        values = _reused((count, self.shape[1]), sum_dtype(self.dtype))
        return _reused((1, count), torch.int64), values


def _reused(shape: Any, dtype: torch.dtype) -> Tensor:
    return ops._cpu_empty(list(shape), dtype)


def _measured(parts: tuple[Part, ...], start: tuple[int, int]) -> tuple[int, int]:
    ids, size = start
    for part in parts:
        if isinstance(part, tuple):
            ids, size = ids + part[0].numel(), size + sum(x.nbytes for x in part if x is not None)
        else:
            ids, size = map(sum, zip(direct_measure(part), (ids, size), strict=True))
    return ids, size
