"""Finds tables in memory that cannot be written, such as a file mapped for reading.

torch has no read-only tensors, so a write to one kills the process.
"""

import ctypes
import errno
import os
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .published import SeeingWeight, unseen

READ_ONLY = (
    "the table lies in read-only memory. Map its file with mmap_mode='c' or 'r+', copy it, or load "
    "into it with assign=True"
)

_ASSIGNING = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_answers: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()  # by storage


def is_read_only(table: Tensor) -> bool:
    if type(table) not in _torch.PLAIN_TYPES or table.layout is not torch.strided:
        return False
    with _torch.without_subclasses():
        storage = table.untyped_storage()
    if storage.resizable() or not table.is_cpu or storage.is_shared():  # torch allocated it
        return False
    if storage not in _answers:
        _answers[storage] = storage.nbytes() > 0 and not _takes_a_byte(storage.data_ptr())
    return _answers[storage]


def _takes_a_byte(address: int) -> bool:
    """Whether an address is writable. The OS rewrites one byte, and fails without a signal."""
    byte, (source, sink) = (ctypes.c_char * 1).from_address(address), os.pipe()
    try:
        os.write(sink, byte)
        os.readv(source, [byte])
    except OSError as error:
        return error.errno != errno.EFAULT
    finally:
        os.close(source)
        os.close(sink)
    return True


def would_crash(table: Tensor, new: Any) -> bool:
    """Whether copying would write to read-only memory. torch skips a copy onto itself."""
    if not is_read_only(table):
        return False
    is_alike = isinstance(new, Tensor) and (new.dtype, new.device) == (table.dtype, table.device)
    return not (is_alike and new.is_set_to(table))


def writable(x: Tensor) -> Tensor:
    """An alias that can be written in or out of inference mode, without alerting a publisher."""
    if not x.is_inference():
        return unseen(x)
    with torch.inference_mode(False), _torch.without_subclasses():
        alias = torch.empty(0, dtype=x.dtype, device=x.device)
        return alias.set_(x.untyped_storage(), int(x.storage_offset()), x.shape, x.stride())


def check_writable(table: Tensor) -> None:
    if is_read_only(table):
        raise ValueError(READ_ONLY)


def is_in_place(name: str) -> bool:
    """Whether the function or method of this name writes to its first argument."""
    return (name.endswith("_") and not name.endswith("__")) or name in _ASSIGNING


class ReadOnlyWeight(SeeingWeight):
    """A table's Parameter in read-only memory, which raises where an optimizer would write it."""

    def _before(self, func: Any, args: Any) -> None:
        name = func.__name__
        is_written = is_in_place(name) and args and any(x is self for x in _torch.leaves(args[0]))
        # Some optimizers write through `.data`, which they take only if there is a gradient.
        is_stepped = func == _DATA and self.grad is not None and not torch.is_grad_enabled()
        is_copied = name == "copy_" and not would_crash(self, args[-1])
        if (is_written and not is_copied) or is_stepped:
            check_writable(self)


def guard_if_read_only(table: Tensor) -> None:
    if type(table) is nn.Parameter and is_read_only(table):
        table.__class__ = ReadOnlyWeight
