"""Takes a weight's memory away from it, so that native code cannot read rows that are out of date.

Assigning to ``.data`` gives a tensor another's storage and dispatch keys, and keeps it the same
tensor to all who hold it. A hidden weight has no memory, and the key that torch sets aside for
tensors that are filled in at their first use. So any operator comes here first, and whatever reads
memory without one, as ``to_dlpack`` does, raises.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch

Opener = Callable[[], Callable[[], None] | None]  # a weak reference to what shows the weight again


class _Placeholder(Tensor):
    """torch makes a tensor without memory only for a subclass that has this method."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def hide(weight: Tensor, opener: Opener) -> Tensor | None:
    """Hide a weight's rows and return them, or None if others can reach that memory."""
    with _torch.without_functions():
        if not _torch.ON_FIRST_USE or _torch.has_aliases(weight) or not _is_private(weight):
            return None
        _register()
        rows = weight.detach()
        facts = {"strides": rows.stride(), "dtype": rows.dtype, "device": rows.device}
        empty = _torch.make_wrapper(
            _Placeholder, rows.shape, **facts, _extra_dispatch_keys=_torch.ON_FIRST_USE
        )
        _torch.forbid_data(empty)
        # `.data` of a hidden weight, as another subclass may take it, shares this storage too.
        vars(empty.untyped_storage())["hidden"] = rows, opener
    show(weight, empty)
    return rows


def _is_private(weight: Tensor) -> bool:
    storage = weight.untyped_storage()
    return storage.resizable() and not (weight.is_cpu and storage.is_shared())


def show(weight: Tensor, rows: Tensor) -> None:
    with _torch.without_functions(), _torch.without_keys(_torch.ON_FIRST_USE):
        weight.data = rows


def _before_first_use(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with _torch.without_functions():
        for x in _torch.leaves((args, kwargs)):
            if isinstance(x, Tensor) and _torch.has_keys(x, _torch.ON_FIRST_USE):
                rows, opener = vars(x.untyped_storage())["hidden"]
                if open_weight := opener():
                    open_weight()
                show(x, rows)
        with _torch.without_keys(_torch.ON_FIRST_USE):
            return operator(*args, **kwargs)


@functools.cache
def _register() -> torch.library.Library:
    library = torch.library.Library("_", "IMPL")
    library.fallback(_torch.untraced(_before_first_use), _torch.FIRST_USE_KEY)
    return library
