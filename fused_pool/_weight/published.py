"""The weight of a published table: a Parameter subclass that warns its journal of other writers.

torch's version counter misses a write through ``.data``, NumPy or a fused kernel. But each of those
starts with a call on the weight, which this type intercepts. The journal then hashes the rows to
compare them later, so the weight can be a plain Parameter again until changes are next collected.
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

# Functions that neither write the rows unseen nor return an alias. The extension calls `is_neg`
# and `new_empty`.
_HARMLESS = FACTS | {Tensor.is_neg, Tensor.new_empty, Tensor.norm, torch.norm}
_HARMLESS |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, torch.zeros_like}
_HARMLESS |= {F.embedding, F.embedding_bag, Tensor.index_select, torch.index_select}


class SeeingWeight(nn.Parameter):
    """Base of Parameters that see their uses, and whose rows are never stale. Copies are plain."""

    def __init_subclass__(cls) -> None:
        _torch.PLAIN_TYPES.append(cls)

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # type: ignore[arg-type]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(unseen(self), self.requires_grad))

    def _before(self, func: Any, args: Any) -> None:
        """Called before this weight is passed to a function that may write to it."""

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
    """Have the journal always compare the rows: a compiled kernel will be given their memory."""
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
    """A plain alias of a weight that alerts no journal, for code that reads or marks its writes."""
    if not issubclass(type(weight), SeeingWeight):
        return local(weight).detach()
    with _torch.without_subclasses():
        return weight.detach()
