"""A table's gradient as a list of parts that have not been multiplied out."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import RLock
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.bags import row_sparse, sum_dtype
from .._extension import direct_measure, direct_multiply, ops
from .._torch import is_eager

_T = TypeVar("_T")

# A call's ids and upstream gradient, as `direct_capture` copied them; or (indices, values); or
# (indices, None) for rows that lose what the parts before gave them. Parts never change.
Part = Any

# Parts are summed early when there are more of them than this, or of their ids, or when their sum
# would be smaller than they are and they have grown by this many bytes.
_MOST_PARTS, _MOST_IDS, _SPARE_BYTES = 1024, 2**28, 64 << 20


class Pending:
    """The value of a deferred gradient and its aliases: parts, until something needs a tensor.

    Another thread may need it at any time. A change that comes too late returns False or None, and
    is then to be made to the tensor.
    """

    __slots__ = "dtype", "lock", "parts", "shape", "size", "sparse", "written"

    def __init__(self, parts: tuple[Part, ...], shape: Any, dtype: torch.dtype, sparse: bool):
        self.parts, self.shape, self.dtype, self.sparse = parts, shape, dtype, sparse
        self.size: tuple[int, int] | None = None  # the parts' ids and bytes, once counted
        self.written: Tensor | None = None  # from then on, nothing else counts
        self.lock = RLock()

    def copy(self) -> "Pending | None":
        with self.lock:
            twin = Pending(self.parts, self.shape, self.dtype, self.sparse)
            twin.size = self.size
            return twin if self.written is None else None

    def replace(self, parts: tuple[Part, ...]) -> bool:
        with self.lock:
            self.size, self.parts = None, parts
            return self.written is None

    def clear(self) -> bool:
        return self.replace((_unobserved(lambda: self._empty_rows(0)),))

    def extend(self, parts: tuple[Part, ...], sparse: bool = True) -> bool:
        """Add parts, and sum them all if that bounds their memory."""
        with self.lock:
            own, (rows, dim) = self.parts, self.shape
            ids, size = _measured(parts, self.size or _measured(own))
            if self.written is not None:
                return False
            self.size, self.parts, self.sparse = (ids, size), own + parts, self.sparse and sparse
        most_summed = min(ids, rows) * dim * sum_dtype(self.dtype).itemsize
        # The first part may be an earlier sum. Waiting to double it keeps the cost linear.
        is_large = size > most_summed and size > _SPARE_BYTES + 2 * _measured(own[:1])[1]
        if is_large or len(own) >= _MOST_PARTS or ids > max(_MOST_IDS, 2 * rows):
            self.rows()
        return True

    def rows(self) -> tuple[Tensor, Tensor] | None:
        """Sum the parts into one of sorted, distinct rows, which the caller may scale in place."""
        with self.lock:
            parts = self.parts
            if self.written is not None:
                return None
            rows = _unobserved(lambda: direct_multiply(parts, self.shape[0], self._empty_rows))
            return rows if self.replace((rows,)) else None

    def tensor(self) -> Tensor:
        """The gradient as backward would have written it, which it stays from now on."""
        with self.lock:
            parts = self.parts
            if self.written is None:
                self.written = _unobserved(lambda: self._product(parts))
                self.replace(())
            return self.written

    def _product(self, parts: tuple[Part, ...]) -> Tensor:
        with torch.inference_mode(False):  # later passes add to it
            indices, values = direct_multiply(parts, self.shape[0], self._empty_rows)
            if self.sparse:
                return row_sparse(indices, values.to(self.dtype), self.shape)
            zeros = _reused(self.shape, self.dtype).zero_()
            return zeros.index_copy_(0, indices[0], values.to(self.dtype))

    def _empty_rows(self, count: int) -> tuple[Tensor, Tensor]:
        values = _reused((count, self.shape[1]), sum_dtype(self.dtype))
        return _reused((1, count), torch.int64), values


def _unobserved(work: Callable[[], _T]) -> _T:
    """Tracers and transforms would see memory allocated and not filled. Each has one thread."""
    if is_eager():
        return work()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def _reused(shape: Any, dtype: torch.dtype) -> Tensor:
    return ops._cpu_empty(list(shape), dtype)


def _measured(parts: tuple[Part, ...], start: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    ids, size = start
    for part in parts:
        if isinstance(part, tuple):
            ids, size = ids + part[0].numel(), size + sum(x.nbytes for x in part if x is not None)
        else:
            ids, size = map(sum, zip(direct_measure(part), (ids, size), strict=True))
    return ids, size
