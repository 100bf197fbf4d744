"""Shows a table's state dict as attributes, for the tools that read and set it by name.

Hugging Face's loader builds a model on the meta device, looks at the shape of each attribute, and
sets it. `torch.distributed.checkpoint` only asks that each exists.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

_T = TypeVar("_T")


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
