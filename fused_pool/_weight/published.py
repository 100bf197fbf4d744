"""The weight of a published table: a Parameter whose type tells its journal who has had it.

torch's version counter misses a write through ``.data``, NumPy or a fused kernel. But each of them
must first be handed the weight, and this type sees that. The journal then compares the rows, so the
weight need see no more, and is a plain Parameter again until the next changes are taken.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _torch
from . import record
from .guard import is_for_a_parameter
from .shard_tensor import local
from .watched import FACTS

# What neither writes the rows unseen nor gives a way to. The extension calls the first two.
_HARMLESS = FACTS | {Tensor.is_neg, Tensor.new_empty, Tensor.norm, torch.norm}
_HARMLESS |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, torch.zeros_like}
_HARMLESS |= {F.embedding, F.embedding_bag, Tensor.index_select, torch.index_select}


class SeeingWeight(nn.Parameter):
    """A Parameter with current rows, whose subclass sees its uses. Copies of it are plain ones."""

    def __init_subclass__(cls) -> None:
        _torch.PLAIN_TYPES.append(cls)

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(unseen(self), self.requires_grad))

    def _before(self, func: Any, args: Any) -> None:
        """It is about to be given to this function."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in FACTS:
            if not is_dynamo_compiling():
                return _serve(func, types, args, kwargs)
            for x in _torch.leaves((args, kwargs)):
                if type(x) is PublishedWeight:
                    _pin(x)
        with _torch.without_subclasses():
            return func(*args, **kwargs)


_torch.only_inline(SeeingWeight.__torch_function__)


class PublishedWeight(SeeingWeight):
    """A table's Parameter under a `fused_pool.sync.Publisher`."""

    def _before(self, func: Any, args: Any) -> None:
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        if journal := record.read(self).journal():
            journal.expose()


@_torch.called_while_tracing
def _pin(weight: Tensor) -> bool:
    """Have its rows compared from now on: a compiled kernel will be given its memory."""
    if journal := record.read(weight).journal():
        journal.is_compiled = True
    return True


def _serve(func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    others = tuple(x for x in types if not (x is Tensor or issubclass(x, SeeingWeight)))
    # torch.compile must see a weight as its graph will find it.
    if (others or func not in _HARMLESS) and not _torch.is_compiler_running():
        for x in _torch.leaves((args, kwargs)):
            if issubclass(type(x), SeeingWeight):
                x._before(func, args)
    for other in others:  # as they would be asked beside a plain Parameter
        if (result := other.__torch_function__(func, others, args, kwargs)) is not NotImplemented:
            return result
    with _torch.without_subclasses():
        result = func(*args, **kwargs)
    if func is Tensor.detach and is_for_a_parameter(SeeingWeight):
        (result := nn.Parameter(result)).__class__ = type(args[0])
    return result


def unseen(weight: Tensor) -> Tensor:
    """The rows, for our own code that only reads them, or that tells the journal what it writes."""
    if not issubclass(type(weight), SeeingWeight):
        return local(weight).detach()
    with _torch.without_subclasses():
        return weight.detach()
