"""The value of a deferred gradient: a list of parts, until something needs a tensor."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from threading import RLock
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends import BACKENDS
from .._backends.rules import Sgd, Update
from .._core.bags import sum_dtype
from .._core.parts import Erasure, Gradient, Part, Product, Rows
from .._extension import ops
from .._torch import coo_parts, is_eager

_T = TypeVar("_T")

# Parts are summed into one when there are more of them than this, or of their ids.
_MOST_PARTS, _MOST_IDS = 1024, 2**28
# They give way to a running sum when they have grown by so many bytes, and this share of its size.
_SPARE_BYTES, _SPARE_SHARE = 4 << 20, 0.25
_Lock = type(RLock())  # which is a Python function
_ADD = Sgd(sign=1, weight_decay=0, lr=-1)


class _RunningSum:
    """A gradient of the table's size, and a mark on each row that it lists.

    Adding each part as it comes sorts it within the caches, which a long list of them outgrows.
    """

    def __init__(self, gradient: Gradient) -> None:
        parts, self.shape, self.dtype, self.sparse = gradient
        self.sums = _reused(self.shape, sum_dtype(self.dtype)).zero_()
        self.marks = _reused(self.shape[:1], torch.uint8).zero_()
        for part in parts:
            self.add((part,))

    def add(self, parts: tuple[Part, ...]) -> None:
        """Add a call's parts, or take away the rows of one erasure."""
        if isinstance(parts[0], Erasure):
            for x in self.sums, self.marks:
                x.index_fill_(0, parts[0].indices, 0)
        else:
            grad = Gradient(parts, self.shape, self.dtype, True)
            BACKENDS["native"].update(Update(self.sums, grad, _ADD, marks=self.marks))

    def rows(self) -> Rows:
        listed = self.marks.nonzero().flatten()
        values = _reused((len(listed), self.shape[1]), self.sums.dtype)
        return Rows(listed[None], torch.index_select(self.sums, 0, listed, out=values))


class Pending:
    """What a deferred gradient and its aliases share.

    Another thread may need the tensor at any time. A change that comes too late returns False or
    None, and is then to be made to the tensor. A part never changes once it has been handed out.
    """

    __slots__ = "lock", "size", "summed", "value"

    def __init__(self, value: Gradient) -> None:
        self.value: Any = value  # later perhaps a running sum, and in the end a tensor
        self.size: tuple[int, int] | None = None  # the parts' ids and bytes, once counted
        self.summed: Rows | None = None  # the only part, if it is sorted and nobody else's
        self.lock = _Lock()

    def is_sparse(self) -> bool:
        return value.is_sparse if isinstance(value := self.value, Tensor) else value.sparse

    def gradient(self) -> Gradient | None:
        """The parts, for the caller to keep."""
        with self.lock:
            if type(self.value) is _RunningSum:
                self.rows()
            self.summed = None
            return self.value if type(self.value) is Gradient else None

    def replace(self, rows: Rows) -> bool:
        """Let these sorted, distinct rows be the whole gradient."""
        with self.lock:
            if isinstance(old := self.value, Tensor):
                return False
            gradient = Gradient((rows,), old.shape, old.dtype, old.sparse)
            self.size, self.summed, self.value = None, rows, gradient
            return True

    def clear(self) -> bool:
        return self.replace(no_rows(self.value))

    def extend(self, parts: tuple[Part, ...], sparse: bool = True) -> bool:
        """Add parts, and sum them all if that bounds their memory."""
        with self.lock:
            if isinstance(value := self.value, Tensor):
                return False
            if type(value) is _RunningSum:
                value.sparse &= sparse
                _unobserved(value.add, parts)
                return True
            own, (rows, dim), dtype, was_sparse = value
            ids, size = _measured(parts, self.size or _measured(own))
            joined = Gradient(own + parts, value.shape, dtype, was_sparse and sparse)
            self.size, self.summed, self.value = (ids, size), None, joined
            spare = max(_SPARE_BYTES, _SPARE_SHARE * rows * dim * sum_dtype(dtype).itemsize)
            # The first part may be an earlier sum. Leaving it out keeps the cost linear.
            if size > spare and size > spare + _measured(own[:1])[1]:
                self.value = _unobserved(_RunningSum, joined)
            elif len(own) >= _MOST_PARTS or ids > max(_MOST_IDS, 2 * rows):
                self.rows()
            return True

    def rows(self) -> Rows | None:
        """Sum the parts into one of sorted, distinct rows, which the caller may change in place."""
        with self.lock:
            if not (self.summed or isinstance(value := self.value, Tensor)):
                self.replace(_unobserved(_summed, value))
            return self.summed

    def tensor(self) -> Tensor:
        """The gradient as backward would have written it, which it stays from now on."""
        with self.lock:
            if gradient := self.gradient():
                self.value = _unobserved(_written, gradient)
            return self.value


def _written(gradient: Gradient) -> Tensor:
    return BACKENDS["native"].accumulate([gradient])[0]


def _summed(value: Gradient | _RunningSum) -> Rows:
    if isinstance(value, _RunningSum):
        return value.rows()
    return Rows(*coo_parts(_written(value._replace(dtype=sum_dtype(value.dtype), sparse=True))))


def no_rows(like: Any) -> Rows:
    """The part that lists nothing, for a gradient of this shape and dtype."""
    shape, dtype = (0, like.shape[1]), sum_dtype(like.dtype)
    return _unobserved(lambda: Rows(_reused((1, 0), torch.int64), _reused(shape, dtype)))


def _unobserved(work: Callable[..., _T], *arguments: Any) -> _T:
    """Call a function where no tracer sees its unfilled memory, and outside inference mode."""
    if not is_eager():
        with ThreadPoolExecutor(1) as pool:  # a tracer or a transform has one thread
            return pool.submit(work, *arguments).result()
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # later passes add to the result
            return work(*arguments)
    return work(*arguments)


def _reused(shape: Any, dtype: torch.dtype) -> Tensor:
    return ops._cpu_empty(list(shape), dtype)


def _measured(parts: Iterable[Part], start: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    ids, size = start
    for part in parts:
        tensors = (*part.bags[:3], part.grad, part.weights) if type(part) is Product else part
        ids += tensors[0].numel()
        size += sum(x.nbytes for x in tensors if isinstance(x, Tensor))
    return ids, size
