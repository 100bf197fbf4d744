"""Takes a tensor's memory away from it, so that native code cannot read stale rows.

Assigning to ``.data`` replaces a tensor's storage and dispatch keys, but keeps its identity. A
*hidden* tensor is given no memory, and the dispatch key that torch reserves for tensors that are
filled in at their first use. So any operator first reaches this module's fallback, which catches up
the rows and *shows* the tensor again. Code that reads memory directly, as ``to_dlpack`` does,
raises.
"""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .gain import Cause

Opener = Callable[[], Callable[[], Any] | None]  # a weak reference to what shows a tensor again

# Held to catch rows up, to step them, and to hide or show them. One serves every table, since a
# step takes many at once.
LOCK = threading.RLock()

_UNSUPPORTED = Cause("this release of torch cannot hide a tensor's memory")
_SHARED = Cause(
    "it or its state is in shared or mapped memory, or in another library's",
    "If nothing else needs that memory, set weight.data = weight.data.clone()",
)
_ALIASED = Cause(
    "a view, an array or the storage of it or its state is kept", "Delete that, or keep a clone()"
)
_HELD = Cause("native code holds it or its state, as a script module or DDP does")


class _Placeholder(Tensor):
    """torch makes a tensor without memory only for a subclass that has this method."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def _references_to_storage(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


def why_exposed(tensors: Sequence[Tensor]) -> Cause | None:
    """What could still reach these tensors' memory if they were hidden, or None. They may alias."""
    if not _torch.ON_FIRST_USE:
        return _UNSUPPORTED
    with _torch.without_functions():
        bare = _references_to_storage(torch.empty(0, device="cpu"))
        storages = [id(x.untyped_storage()) for x in tensors]
        for x, storage in zip(tensors, storages, strict=True):
            has_aliases = _torch.has_aliases(x, storages.count(storage) - 1)
            if has_aliases or _references_to_storage(x) > bare:
                return _ALIASED
            if not _torch.is_private(x):
                return _SHARED
            if _torch.is_held_natively(x):
                return _HELD
    return None


def hide(tensor: Tensor, memory: Tensor, opener: Opener) -> None:
    """Take a tensor's memory away. ``memory`` is an alias of it, which `show` puts back."""
    _register()
    with _torch.without_functions(), torch.inference_mode(False):
        facts = {"strides": memory.stride(), "dtype": memory.dtype, "device": memory.device}
        empty = _torch.make_wrapper(
            _Placeholder, memory.shape, **facts, _extra_dispatch_keys=_torch.ON_FIRST_USE
        )
        _torch.forbid_data(empty)
        # `.data` of a hidden tensor, as another subclass may take it, shares this storage too.
        vars(empty.untyped_storage())["hidden"] = memory, opener
        with _torch.without_keys(_torch.ON_FIRST_USE):
            tensor.data = empty


def show(tensor: Tensor, memory: Tensor) -> None:
    """Give a tensor its memory back, unless it has been given other memory, as by a swap."""
    with _torch.without_functions(), _torch.without_keys(_torch.ON_FIRST_USE):
        if _torch.has_keys(tensor, _torch.ON_FIRST_USE):
            tensor.data = memory


def _before_first_use(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with _torch.without_functions():
        kept = []
        with LOCK:
            for x in _torch.leaves((args, kwargs)):
                if isinstance(x, Tensor) and _torch.has_keys(x, _torch.ON_FIRST_USE):
                    memory, opener = vars(x.untyped_storage())["hidden"]
                    if open_table := opener():
                        kept.append(open_table())
                    show(x, memory)
        with _torch.without_keys(_torch.ON_FIRST_USE):
            return operator(*args, **kwargs)


@functools.cache
def _register() -> torch.library.Library:
    library = torch.library.Library("_", "IMPL")
    library.fallback(_torch.untraced(_before_first_use), _torch.FIRST_USE_KEY)
    return library
