"""Tells the user, once, when a large table's steps have become as costly as they are in torch."""

import inspect
import os
import traceback
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .record import Record

# The elements from which a table's step in torch outweighs our fixed cost.
_LARGE_ON_CPU, _LARGE_ON_GPU = 1 << 19, 1 << 24
_LIBRARIES = tuple(os.path.dirname(x) + os.sep for x in (torch.__file__, os.path.dirname(__file__)))


class Cause(NamedTuple):
    """What keeps a table from its gain, what the user can do about it, and the line to look at."""

    what: str
    remedy: str = ""
    file: str = ""
    line: int = 0

    def here(self) -> "Cause":
        """The same cause at the innermost line that is neither torch's nor ours."""
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if not (file := frame.f_code.co_filename).startswith(_LIBRARIES):
                return self._replace(file=file, line=line)
        return self

    def __str__(self) -> str:
        return f"{self.what} ({self.file}:{self.line})" if self.file else self.what


def whole_use(name: str) -> Cause:
    return Cause(
        f"`{name}` uses the whole weight, so its gradient is written out",
        "Look up only the rows that the batch needs, as a sampled softmax does, and detach() the "
        "weight where no gradient is wanted. Write an L2 term as w.pow(2).sum() or w.norm()",
    )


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
    "Keep to its norm, scaling and clipping, or read it only now and then, and let zero_grad() "
    "set it to None",
)
READ_IN_BACKWARD = Cause(
    "DistributedDataParallel or a hook needs all of its gradient during backward",
    "Remove the hook; on several ranks, use fused_pool.distributed.shard_tables",
)
_HOOKED = Cause(
    "it has a hook from register_hook, which needs all of its gradient",
    "Put the hook on the lookup's result",
)
_UNSEEN = Cause(
    "backward wrote its gradient out, as it does in a graph that was scripted or compiled whole, "
    "with create_graph=True, and onto a .grad that has been written",
    "Allow graph breaks, and let zero_grad() set gradients to None",
)


def is_large(table: Tensor) -> bool:
    return table.numel() >= (_LARGE_ON_GPU if table.is_cuda else _LARGE_ON_CPU)


def is_large_anywhere(table: Tensor) -> bool:
    """Whether it is large on some device that it may yet be moved to."""
    return table.numel() >= _LARGE_ON_CPU


def unseen(table: Tensor) -> Cause:
    """Why a table's gradient was written, if nothing was blamed for it."""
    return (_HOOKED if _torch.tensor_hooks(table) else _UNSEEN).here()


def blame(record: Record | None, cause: Cause) -> None:
    """Note why a table's gradient will be written, unless this step has a cause already.

    A use of ``.grad`` gives way to any other, since it may have come after the last step.
    """
    if record is not None and (record.cause is None or record.cause.what is READ.what):
        record.cause = cause.here()


def warn(record: Record, name: str, cause: Cause) -> None:
    """Warn that the table has lost its gain, unless its user has been told."""
    if not record.has_warned:
        record.has_warned = True
        message = f"{name} trains rightly, but has lost its speed-up: {cause}. {cause.remedy}"
        warnings.warn_explicit(message, UserWarning, cause.file, cause.line)
