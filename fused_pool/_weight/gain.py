"""Warns, once, when a large table's steps have become as costly as they are in torch.

A table's *gain* is its speed-up from a deferred gradient, and a *loss* is a step whose gradient was
written out at the table's size. Code that forces this *blames* a `Cause`, for the warning.
"""

import inspect
import os
import traceback
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .record import Record

# The elements from which a table's step in torch outweighs our fixed cost.
_LARGE_ON_CPU, _LARGE_ON_GPU = 1 << 19, 1 << 24
_LIBRARIES = tuple(os.path.dirname(x) + os.sep for x in (torch.__file__, os.path.dirname(__file__)))


class Cause(NamedTuple):
    """Why a table misses a faster path, what the user can do about it, and the line to look at."""

    what: str
    remedy: str = ""
    may_pass: bool = False  # it is often so for one step only, as for a histogram or a profile
    file: str = ""
    line: int = 0

    def here(self) -> "Cause":
        """This cause, located at the innermost line of the stack outside torch and this package."""
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if not (file := frame.f_code.co_filename).startswith(_LIBRARIES):
                return self._replace(file=file, line=line)
        return self

    def __str__(self) -> str:
        return f"{self.what} ({self.file}:{self.line})" if self.file else self.what


DENSE_TERM = Cause(
    "backward has added a dense gradient from a use of its weight outside its lookups",
    "With torch's own modules and fused_pool.fuse, an L2 term and weight[ids] keep the gain, and "
    "the line of any other use is named",
)
CHANGED = Cause(
    "its weight was changed between an L2 term's backward pass and the step",
    "Change it after the step",
)
READ = Cause(
    "its .grad is used in a way that needs all of it",
    "Keep to its norm, scaling and clipping, without detach(), or read it only now and then",
    may_pass=True,
)
READ_IN_BACKWARD = Cause(
    "DistributedDataParallel or a hook needs all of its gradient during backward",
    "Remove the hook. On several ranks, call fused_pool.fuse after init_process_group and before "
    "DistributedDataParallel, on the very module that it wraps",
)
_HOOKED = Cause(
    "it has a hook from register_hook, which needs all of its gradient",
    "Put the hook on the lookup's result",
)
_UNSEEN = Cause(
    "backward wrote its gradient out, as it does in a graph that was scripted or compiled whole, "
    "with create_graph=True, and onto a .grad that has been written",
    "Allow graph breaks, and let zero_grad() set gradients to None",
    may_pass=True,
)
_WHOLE_USE = (
    "Look up only the rows that the batch needs, as a sampled softmax does, and detach() the "
    "weight where no gradient is wanted. Write an L2 term as w.pow(2).sum() or w.norm()"
)


def is_large(table: Tensor, is_one_pass: bool = False) -> bool:
    """Whether deferring pays. That takes a larger table if torch's own step is one pass."""
    least = _LARGE_ON_GPU if table.is_cuda else _LARGE_ON_CPU
    return table.numel() >= (4 * least if is_one_pass else least)


def is_large_anywhere(table: Tensor) -> bool:
    """Whether the table would count as large on some device that it may yet be moved to."""
    return table.numel() >= _LARGE_ON_CPU


def blame(record: Record | None, cause: Cause) -> None:
    """Note why a table's gradient is written out, unless this step has a more lasting cause."""
    if record is not None and (record.cause is None or record.cause.may_pass):
        record.cause = cause if cause.file else cause.here()


def blame_use(record: Record, function: Any, result: Any) -> None:
    """Blame a torch function that used the whole weight, if backward later runs through it."""
    first = result[0] if isinstance(result, tuple) and result else result
    if isinstance(first, Tensor) and first.grad_fn is not None and _torch.is_eager():
        name = getattr(function, "__name__", function)
        name = function.__self__.__name__ if name == "__get__" else name
        cause = Cause(f"`{name}` gives it a gradient of its own size", _WHOLE_USE).here()
        first.grad_fn.register_prehook(lambda _: blame(record, cause))


def note_loss(record: Record, table: Tensor, name: str) -> None:
    """Count a step that wrote its gradient out. Warn, unless the cause may be a one-off."""
    cause = record.cause or (_HOOKED if _torch.tensor_hooks(table) else _UNSEEN).here()
    is_repeated = record.lost_at == record.steps - 1
    record.losses, record.lost_at, record.last_cause = record.losses + 1, record.steps, cause
    record.cause = None
    if is_repeated or not cause.may_pass:
        warn(record, name, cause)


def warn(record: Record, name: str, cause: Cause) -> None:
    """Warn that the table has lost its gain, unless its user has been told."""
    if not record.has_warned:
        record.has_warned = True
        message = f"{name} trains rightly, but has lost its speed-up: {cause}. {cause.remedy}"
        warnings.warn_explicit(message, UserWarning, cause.file, cause.line)
