"""The value of a deferred gradient: a list of parts, until something needs a tensor."""

import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import RLock
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends import Backend, default, faults
from .._backends.rules import Rule, Sgd, Update
from .._core.bags import sum_dtype
from .._core.changes import Steps, setting
from .._core.parts import Erasure, Gradient, PaddedRows, Part, Product, Rows
from .._extension import ops
from .._torch import backward_pass, coo_parts, is_eager
from .._weight import gain
from .._weight.record import Record, nobody
from .._weight.shard import Shard
from .._weight.shard_tensor import typed
from .decay import Decay

_T = TypeVar("_T")

# Parts are summed into one when there are more of them than this, or of their ids.
_MOST_PARTS, _MOST_IDS = 1024, 2**28
# A running sum replaces them once they have grown by this many bytes, and this share of its size.
_SPARE_BYTES, _SPARE_SHARE = 4 << 20, 0.25
_Lock = type(RLock())  # which is a Python function
_ADD = Sgd(sign=1, weight_decay=0, lr=-1)
_IN_A_GRAPH = (
    "a deferred gradient must be computed and used within one CUDA graph, and only step() can use "
    "it outside. Capture everything from zero_grad() to step(), and set .grad to None before an "
    "eager pass; or capture a dense table without defer and capturable"
)


class _RunningSum:
    """A dense sum of the parts so far, with a flag on each row that any of them listed.

    Adding each part as it comes sorts it within the caches, which a long list of them outgrows.
    """

    def __init__(self, gradient: Gradient) -> None:
        parts, self.shape, self.dtype, self.sparse = gradient
        self.sums = _empty(self.shape, sum_dtype(self.dtype), gradient.device()).zero_()
        self.marks = _empty(self.shape[:1], torch.uint8, gradient.device()).zero_()
        for part in parts:
            self.add((part,))

    def add(self, parts: tuple[Part, ...]) -> None:
        """Add a call's parts, or take away the rows of one erasure."""
        if isinstance(parts[0], Erasure):
            for x in self.sums, self.marks:
                x.index_fill_(0, parts[0].indices.to(x.device), 0)
        else:
            grad = Gradient(parts, self.shape, self.dtype, True)
            default(self.sums).update(Update(self.sums, grad, _ADD, marks=self.marks))

    def rows(self) -> Rows:
        if default(self.sums).is_queued:
            every = torch.arange(self.shape[0], device=self.sums.device)
            return PaddedRows(every.masked_fill_(self.marks == 0, self.shape[0])[None], self.sums)
        listed = self.marks.nonzero().flatten()
        values = _empty((len(listed), self.shape[1]), self.sums.dtype, self.sums.device)
        return Rows(listed[None], torch.index_select(self.sums, 0, listed, out=values))


class Values:
    """Receives a sparse gradient's values, if they were asked for before it was written out."""

    tensor: Tensor | None = None


class Pending:
    """The state of one deferred gradient, which its stand-in and all aliases of that share.

    Another thread may write the gradient out at any time. A method that would change the parts then
    returns False or None, and its caller must change the tensor instead. A part never changes once
    it has been handed out.
    """

    __slots__ = "decay", "device", "is_replayed", "lent", "lock", "owner", "size", "summed", "value"

    def __init__(self, value: Gradient, owner: Record | None, decay: Decay | None = None) -> None:
        self.value: Any = value  # later perhaps a running sum, and in the end a tensor
        self.decay = decay  # one more term, of a dense gradient that is not a tensor yet
        self.owner = owner  # its table's record, which is told why it was written
        self.size: tuple[int, int] | None = None  # the parts' ids and bytes, once counted
        self.summed: Rows | None = None  # the only part, if it is sorted and not shared
        self.lock, self.device = _Lock(), value.parts[0][0].device
        self.lent: Callable[[], Values | None] = nobody
        # A CUDA graph refreshes the parts, but nothing that the host derives from them outside it.
        self.is_replayed = bool(faults.captured) and faults.is_capturing(self.device)

    def shard(self) -> Shard | None:
        """The shard that this gradient is for, if its table is sharded."""
        return self.owner.shard if self.owner else None

    def check_graph(self) -> None:
        """Raise unless the parts and their use are both within a capture, or both outside."""
        is_deferred = not isinstance(self.value, Tensor)
        if faults.captured and is_deferred and self.is_replayed != faults.is_capturing(self.device):
            raise RuntimeError(_IN_A_GRAPH)

    def is_queued(self) -> bool:
        """Whether it is summed asynchronously, so that the host has no count of its rows."""
        if isinstance(value := self.value, Tensor):
            return False
        return (_backend(value) if type(value) is Gradient else default(value.sums)).is_queued

    def lend_values(self) -> Values:
        """A holder for the present values. While it lives, a change writes them out first."""
        with self.lock:
            self.lent = weakref.ref(values := self.lent() or Values())
            if isinstance(self.value, Tensor):
                values.tensor = coo_parts(self.value)[1]
            return values

    def is_sparse(self) -> bool:
        return value.is_sparse if isinstance(value := self.value, Tensor) else value.sparse

    def gradient(self) -> Gradient | None:
        """The parts, for the caller to keep. The decay is not among them."""
        self.check_graph()
        with self.lock:
            if type(self.value) is _RunningSum:
                self.listed()
            self.summed = None
            return self.value if type(self.value) is Gradient else None

    def copy(self) -> "Pending | None":
        """The same value, which later changes to this one do not reach."""
        with self.lock:
            gradient, decay = self.gradient(), self.decay
            own = decay and Decay(decay.factor.clone(), decay.weight)
            return gradient and Pending(gradient, self.owner, own)

    def replace(self, rows: Rows) -> bool:
        """Let these sorted, distinct rows take the place of all the parts."""
        with self.lock:
            if isinstance(old := self.value, Tensor):
                return False
            gradient = Gradient((rows,), old.shape, old.dtype, old.sparse)
            self.size, self.summed, self.value = None, rows, gradient
            return True

    def clear(self) -> bool:
        self.is_replayed |= faults.is_capturing(self.device)
        self.check_graph()
        if self.lent():
            self.tensor()
        with self.lock:
            self.decay = None
            return self.replace(no_rows(self.value, self.device))

    def extend(
        self, parts: tuple[Part, ...], sparse: bool = True, decay: Decay | None = None
    ) -> bool:
        """Add parts, and sum them all if that bounds their memory."""
        self.check_graph()
        with self.lock:
            if isinstance(value := self.tensor() if self.lent() else self.value, Tensor):
                return False
            if decay:
                if self.decay and self.decay.weight is not decay.weight:
                    gain.blame(self.owner, gain.CHANGED)
                    return False
                factor = decay.factor + (self.decay.factor if self.decay else 0)
                self.decay = Decay(factor, decay.weight)
            if type(value) is _RunningSum:
                value.sparse &= sparse
                _unobserved(self.device, value.add, parts)
                return True
            own, (rows, dim), dtype, was_sparse = value
            ids, size = _measured(parts, self.size or _measured(own))
            joined = Gradient(own + parts, value.shape, dtype, was_sparse and sparse)
            self.size, self.summed, self.value = (ids, size), None, joined
            spare = max(_SPARE_BYTES, _SPARE_SHARE * rows * dim * sum_dtype(dtype).itemsize)
            # The first part may be an earlier sum. Leaving it out keeps the cost linear.
            if size > spare and size > spare + _measured(own[:1])[1]:
                self.value = _unobserved(self.device, _RunningSum, joined)
            elif len(own) >= _MOST_PARTS or ids > max(_MOST_IDS, 2 * rows):
                self.listed()
            return True

    def erasing(self, rows: Tensor) -> Steps | None:
        """The commit steps that erase rows from the parts so far, or None if it is written out."""
        self.check_graph()
        with self.lock:
            if isinstance(value := self.tensor() if self.lent() else self.value, Tensor):
                return None
            if type(value) is _RunningSum:
                own = rows.to(self.device)
                return [partial(x.index_fill_, 0, own, 0) for x in (value.sums, value.marks)]
            if len(value.parts) >= _MOST_PARTS:
                self.listed()
            joined = self.value._replace(parts=(*self.value.parts, Erasure(rows)))
            return setting(self, size=None, summed=None, value=joined)

    def rows(self) -> Rows | None:
        """The whole gradient as `listed` rows, or None if it has a decay, which has all rows."""
        with self.lock:
            return None if self.decay else self.listed()

    def listed(self) -> Rows | None:
        """Sum the parts into one of sorted, distinct rows, which the caller may change in place."""
        self.check_graph()
        with self.lock:
            if not (self.summed or isinstance(value := self.value, Tensor)):
                self.replace(_unobserved(self.device, _summed, value))
            return self.summed

    def for_step(self, table: Tensor, rule: Rule, checks: bool) -> tuple[Gradient, Rule] | None:
        """The parts, and the rule with the decay in it, unless the step needs the tensor.

        With ``checks`` the parts are summed first, which raises for any that is malformed.
        """
        with self.lock:
            if (self.value.shape, self.device) != (table.shape, table.device):
                return None
            if (decay := self.decay) and not decay.weight.is_current_in(table):
                gain.blame(self.owner, gain.CHANGED)
                return None
            if checks:
                self.listed()
            gradient = self.gradient()
            return gradient and (gradient, decay.added_to(rule) if decay else rule)

    def tensor(self) -> Tensor:
        """Write the gradient out, as backward would have. It stays a tensor from then on."""
        with self.lock:
            if gradient := self.gradient():
                cause = gain.READ_IN_BACKWARD if backward_pass() >= 0 else gain.READ
                gain.blame(None if gradient.sparse else self.owner, cause)
                written = _unobserved(self.device, _written, gradient, self.decay)
                self.value, self.decay = typed(written, self.shard()), None
                if values := self.lent():
                    values.tensor = coo_parts(self.value)[1]
            return self.value


def sum_together(pendings: Iterable[Pending | None]) -> None:
    """Do the work of `Pending.listed` for several, if that takes a GPU fewer launches."""
    by_device: dict[torch.device, dict[Pending, Gradient]] = {}
    for x in pendings:
        if x and not x.summed and type(value := x.value) is Gradient and x.is_queued():
            x.check_graph()
            by_device.setdefault(x.device, {})[x] = value
    for device, own in by_device.items():
        gradients = list(own.values())
        all_rows = _unobserved(device, _backend(gradients[0]).summed, gradients)
        for (pending, gradient), rows in zip(own.items(), all_rows, strict=True):
            with pending.lock:
                if pending.value is gradient:
                    pending.replace(rows)


def _backend(gradient: Gradient) -> Backend:
    return default(gradient.parts[0][0])


def no_rows(like: Any, device: torch.device) -> Rows:
    """The part that lists nothing, for a gradient with the shape and dtype of ``like``."""
    shapes, dtypes = ((1, 0), (0, like.shape[1])), (torch.int64, sum_dtype(like.dtype))
    return _unobserved(device, lambda: Rows(*map(_empty, shapes, dtypes, (device, device))))


def _written(gradient: Gradient, decay: Decay | None) -> Tensor:
    total = _backend(gradient).accumulate([gradient])[0]
    return total.addcmul_(decay.weight.rows(), decay.factor) if decay else total


def _summed(value: Gradient | _RunningSum) -> Rows:
    return value.rows() if isinstance(value, _RunningSum) else _backend(value).summed([value])[0]


def _unobserved(device: torch.device, work: Callable[..., _T], *arguments: Any) -> _T:
    """Call ``work`` outside inference mode, and where no tracer records its empty buffers."""
    if not is_eager():
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        start = (lambda: torch.cuda.set_stream(stream)) if stream else None
        with ThreadPoolExecutor(1, initializer=start) as pool:  # a tracer has only one thread
            return pool.submit(work, *arguments).result()
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # later passes add to the result
            return work(*arguments)
    return work(*arguments)


def _empty(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return ops._cpu_empty(list(shape), dtype)  # from our cache of buffers
    return torch.empty(shape, dtype=dtype, device=device)


def _measured(parts: Iterable[Part], start: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    ids, size = start
    for part in parts:
        tensors = (*part.bags[:3], part.grad, part.weights) if type(part) is Product else part
        ids += tensors[0].numel()
        size += sum(x.nbytes for x in tensors if isinstance(x, Tensor))
    return ids, size
