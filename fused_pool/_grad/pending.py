"""A table's gradient as a list of parts that have not been multiplied out."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import RLock
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.bags import row_sparse, sum_dtype
from .._extension import direct_add, direct_measure, direct_multiply, ops
from .._torch import is_eager

_T = TypeVar("_T")

# A call's ids and upstream gradient, as `direct_capture` copied them; or (indices, values); or
# (indices, None) for rows that lose what the parts before gave them. Parts never change.
Part = Any

# Parts are summed into one when there are more of them than this, or of their ids.
_MOST_PARTS, _MOST_IDS = 1024, 2**28
# They give way to a running sum when they have grown by so many bytes, and this share of its size.
_SPARE_BYTES, _SPARE_SHARE = 4 << 20, 0.25


class _RunningSum:
    """A gradient of the table's size, and a mark on each row that it lists.

    Adding each part as it comes sorts it within the caches, which a long list of them outgrows.
    """

    def __init__(self, parts: tuple[Part, ...], shape: Any, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.sums = _reused(shape, sum_dtype(dtype)).zero_()
            self.marks = _reused(shape[:1], torch.uint8).zero_()
        for part in parts:
            self.add((part,))

    def add(self, parts: tuple[Part, ...]) -> None:
        """Add a call's parts, or take away the rows of one that erases."""
        if not erases(parts[0]):
            return direct_add(parts, self.sums, self.marks)
        for x in self.sums, self.marks:
            x.index_fill_(0, parts[0][0].flatten(), 0)

    def rows(self) -> tuple[Tensor, Tensor]:
        listed = self.marks.nonzero().flatten()
        values = _reused((len(listed), self.sums.shape[1]), self.sums.dtype)
        return listed[None], torch.index_select(self.sums, 0, listed, out=values)


class Pending:
    """The value of a deferred gradient and its aliases: parts, until something needs a tensor.

    Another thread may need it at any time. A change that comes too late returns False or None, and
    is then to be made to the tensor.
    """

    __slots__ = "_parts", "dtype", "lock", "running", "shape", "size", "sparse", "written"

    def __init__(self, parts: tuple[Part, ...], shape: Any, dtype: torch.dtype, sparse: bool):
        self._parts, self.shape, self.dtype, self.sparse = parts, shape, dtype, sparse
        self.size: tuple[int, int] | None = None  # the parts' ids and bytes, once counted
        self.written: Tensor | None = None  # from then on, nothing else counts
        self.running: _RunningSum | None = None  # in place of the parts; it is never shared
        self.lock = RLock()

    @property
    def parts(self) -> tuple[Part, ...]:
        with self.lock:
            if self.running:
                self.replace((_unobserved(self.running.rows),))
            return self._parts

    def copy(self) -> "Pending | None":
        with self.lock:
            twin = Pending(self.parts, self.shape, self.dtype, self.sparse)
            twin.size = self.size
            return twin if self.written is None else None

    def replace(self, parts: tuple[Part, ...]) -> bool:
        with self.lock:
            self.size, self._parts, self.running = None, parts, None
            return self.written is None

    def clear(self) -> bool:
        return self.replace((_unobserved(lambda: self._empty_rows(0)),))

    def extend(self, parts: tuple[Part, ...], sparse: bool = True) -> bool:
        """Add parts, and sum them all if that bounds their memory."""
        with self.lock:
            if self.written is not None:
                return False
            if self.running:
                self.sparse &= sparse
                _unobserved(partial(self.running.add, parts))
                return True
            own, (rows, dim) = self._parts, self.shape
            ids, size = _measured(parts, self.size or _measured(own))
            self.size, self._parts, self.sparse = (ids, size), own + parts, self.sparse and sparse
            spare = max(_SPARE_BYTES, _SPARE_SHARE * rows * dim * sum_dtype(self.dtype).itemsize)
            # The first part may be an earlier sum. Leaving it out keeps the cost linear.
            if size > spare and size > spare + _measured(own[:1])[1]:
                running = _unobserved(lambda: _RunningSum(own + parts, self.shape, self.dtype))
                self.size, self._parts, self.running = None, (), running
            elif len(own) >= _MOST_PARTS or ids > max(_MOST_IDS, 2 * rows):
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

    def scale(self, factor: float) -> bool:
        with self.lock:
            if factor != 1 and (rows := self.rows()):
                rows[1].mul_(factor)
            return self.written is None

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


def erases(part: Part) -> bool:
    return isinstance(part, tuple) and part[1] is None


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
