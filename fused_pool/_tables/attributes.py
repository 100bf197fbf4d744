"""Shows a table's state dict as attributes, for the tools that read and set it by name.

Hugging Face's loader builds a model on the meta device, looks at the shape of each attribute, and
sets it. `torch.distributed.checkpoint` only asks that each exists.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _torch

_T = TypeVar("_T")


class Entry:
    """A copy of an entry. It is no property, so that an attribute or a child of that name wins."""

    def __init__(self, read: Callable[[Any], Tensor]) -> None:
        self._read = read

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, table: Any, owner: type) -> Any:
        if table is None:
            return self
        children = _torch.submodules(table)
        return children[self._name] if self._name in children else self._read(table)


def shaped(*shape: int) -> Callable[[_T], _T]:
    """For a class or a method that has an entry's name: makes it pass for int64 of that shape."""

    def decorate(target: _T) -> _T:
        like = torch.zeros(shape, dtype=torch.int64, device="cpu")
        for name in ("shape", "dtype", "numel", "element_size"):
            setattr(target, name, getattr(like, name))
        return target

    return decorate


@shaped()
class Scalar(int):
    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)
