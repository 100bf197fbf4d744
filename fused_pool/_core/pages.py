"""Keeps tables and their optimizer states on huge pages, which make random access faster.

After a fork, such as a `DataLoader` makes in each epoch, a write splits the huge page that the
child shares. Backward passes then put the pages together again, as soon as that costs little
memory: when the child has exited, or when training copies most of a huge page anyway.
"""

import os
import time
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._extension import empty_cache, ops

_HUGE_PAGE = 2 << 20
_LOOK_EVERY = 0.005  # seconds. A look at one page takes about a two-hundredth of that
# The address and size of each tensor, by its storage. Asking a storage for its address later would
# copy it if it has a lazy clone. A WeakKeyDictionary could not be listed beside other threads.
_ranges = dict[weakref.ref[Any], tuple[int, int]]()

are_split = False  # there has been a fork, and some pages may still have to be moved
_passes = 0  # backward passes since that fork
_shared_page = 0  # the address of a page that the child still shared at the last attempt
_looked_at = 0.0  # when that page was last looked at
_swept = set[tuple[int, int]]()  # the ranges that have been written whole since that fork


def use_huge_pages(table: Tensor) -> None:
    """Move a table's written rows onto huge pages, in place, and ask for them under the rest."""
    is_plain = type(table) in _torch.PLAIN_TYPES and table.is_cpu and table.layout is torch.strided
    if is_plain and table.nbytes >= _HUGE_PAGE and table.is_contiguous() and _torch.is_eager():
        with _torch.without_subclasses():
            rows = table.detach()
            storage, place = rows.untyped_storage(), (rows.data_ptr(), rows.nbytes)
        # Other memory may be a mapped file, of which every lookup would then read 2 MiB.
        if storage.resizable() and not storage.is_shared():
            ops._advise_huge_pages(*place)
        ops._move_to_huge_pages(*place, False)
        _ranges[weakref.ref(storage, _ranges.pop)] = place


def restore() -> None:
    """Move split pages back, if that is due. Each backward pass calls this while `are_split`.

    An attempt reads all the page tables. So one is made only when the number of passes has
    doubled, or when a page that was shared no longer is, as happens when the child exits.
    """
    global are_split, _passes, _shared_page, _looked_at
    _passes += 1
    if _passes & (_passes - 1):
        if (now := time.monotonic()) < _looked_at + _LOOK_EVERY:
            return
        _looked_at = now
        if ops._is_page_shared(_shared_page):
            return
    left = [ops._move_to_huge_pages(*x, False) for x in list(_ranges.values())]
    _shared_page = max(left, default=0)
    are_split = bool(_shared_page)


def before_sweep(tensors: Iterable[Tensor | None]) -> None:
    """Give tensors that are about to be written whole huge pages of their own, once after a fork.

    The writes would copy every page, so this takes no more memory, and spares a second copy.
    """
    with _torch.without_subclasses():
        storages = [weakref.ref(x.untyped_storage()) for x in tensors if x is not None]
    for place in filter(None, map(_ranges.get, storages)):
        if place not in _swept:
            _swept.add(place)
            ops._move_to_huge_pages(*place, True)


def _after_fork() -> None:
    global are_split, _passes
    are_split, _passes = True, 0
    _swept.clear()


# Idle buffers are dropped, since their successors get fresh huge pages.
os.register_at_fork(before=empty_cache, after_in_parent=_after_fork, after_in_child=_after_fork)
