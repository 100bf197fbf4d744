"""Finds tables in memory that cannot be written, such as a file mapped for reading.

torch has no read-only tensors, so a write to one kills the process.
"""

import ctypes
import errno
import functools
import os
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch

READ_ONLY = (
    "the table lies in read-only memory. Map its file with mmap_mode='c' or 'r+', copy it, or load "
    "into it with assign=True"
)

_answers: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()  # by storage


def is_read_only(table: Tensor) -> bool:
    if type(table) not in _torch.PLAIN_TYPES or table.layout is not torch.strided:
        return False
    storage = table.untyped_storage()
    if storage.resizable() or not table.is_cpu or storage.is_shared():  # torch allocated it
        return False
    if storage not in _answers:
        _answers[storage] = storage.nbytes() > 0 and not _takes_a_byte(storage.data_ptr())
    return _answers[storage]


def _takes_a_byte(address: int) -> bool:
    """Have the system write a byte back to where it was, which fails without a signal."""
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


def writing(table: Tensor) -> torch.inference_mode:
    """The mode in which torch lets it be written in place."""
    return torch.inference_mode(table.is_inference())


def check_writable(table: Tensor) -> None:
    if is_read_only(table):
        raise ValueError(READ_ONLY)


def guard_if_read_only(table: Tensor) -> None:
    """Have every optimizer check its parameters from now on: the table may yet be unfrozen."""
    if is_read_only(table):
        _guard_optimizers()


@functools.cache
def _guard_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_step)


@_torch.untraced
def _check_step(optimizer: torch.optim.Optimizer, arguments: Any, keywords: Any) -> None:
    has_closure = any(x is not None for x in (*arguments[1:], *keywords.values()))
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None or (has_closure and parameter.requires_grad):
                check_writable(parameter)
