"""Keeps tables and their optimizer states on huge pages, which make random access faster.

After a fork, such as a `DataLoader` makes in each epoch, a write splits the huge page that the
child shares. Backward passes then put the pages together again, as soon as that costs little
memory: when the child has exited, or when training has copied half of a huge page anyway.
"""

import os
import weakref
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._extension import empty_cache, ops

_HUGE_PAGE = 2 << 20
# The address and size of each tensor, by its storage. Asking a storage for its address later would
# copy it if it has a lazy clone.
_ranges: "weakref.WeakKeyDictionary[Any, tuple[int, int]]" = weakref.WeakKeyDictionary()

are_split = False  # there has been a fork, and some pages may still have to be moved
_passes = 0  # backward passes since that fork
_shared_page = 0  # the address of a page that the child still shared at the last attempt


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
        ops._move_to_huge_pages(*place)
        _ranges[storage] = place


def restore() -> None:
    """Move split pages back, if that is due. Each backward pass calls this while `are_split`.

    An attempt reads all the page tables. So one is made only when the number of passes has
    doubled, or when a page that was shared no longer is, as happens when the child exits.
    """
    global are_split, _passes, _shared_page
    _passes += 1
    if _passes & (_passes - 1) and ops._is_page_shared(_shared_page):
        return
    _shared_page = max([ops._move_to_huge_pages(*x) for x in _ranges.copy().values()], default=0)
    are_split = bool(_shared_page)


def _after_fork() -> None:
    global are_split, _passes
    are_split, _passes = True, 0


# Idle buffers are dropped, since their successors get fresh huge pages.
os.register_at_fork(before=empty_cache, after_in_parent=_after_fork, after_in_child=_after_fork)
