"""Detects the first use of a fused table's optimizer state, or of a known alias of its weight.

These tensors fall behind with the weight; see `behind`. Each is *watched*, by having its class
changed, until any of them or the weight is used. So whatever comes of a use, be it a result, a copy
or a pickle, is made from plain tensors.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .hidden import Opener

_ATTRIBUTES = """
    shape ndim dtype device layout itemsize nbytes is_cpu is_cuda is_meta is_sparse is_nested
    is_mps is_xla is_xpu is_mkldnn is_quantized
    retains_grad requires_grad is_leaf grad_fn grad grad_dtype
"""
_METHODS = """
    size dim numel nelement __len__ stride element_size get_device is_contiguous is_complex
    is_floating_point is_inference is_conj is_neg requires_grad_
"""
_DESCRIPTORS = [getattr(Tensor, x) for x in (*_ATTRIBUTES.split(), *_torch.TENSOR_FACTS)]
# The attributes and methods that do not touch a tensor's values.
FACTS = {getattr(x, access) for x in _DESCRIPTORS for access in ("__get__", "__set__")}
FACTS |= {getattr(Tensor, name) for name in _METHODS.split()}
FACTS |= {torch.numel, torch.is_complex, torch.is_floating_point}

_openers: dict[int, Opener] = {}  # by the tensor's id(), which its `Behind` keeps from being reused


def _class_of(tensor: Tensor) -> type:
    """``__class__``. Compilers and exporters ask for it, so asking counts as a use."""
    _opened(tensor)
    return type(tensor)


class Watched(Tensor):
    """A tensor whose first use brings its table up to date, and makes it a plain one again."""

    __class__: Any = property(_class_of, vars(object)["__class__"].__set__)

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FACTS:
            with _torch.without_subclasses():
                return func(*args, **kwargs)
        own = [x for x in _torch.leaves((args, kwargs)) if type(x) is Watched]
        _kept = list(map(_opened, own))
        if own:
            return func(*args, **kwargs)
        with _torch.without_subclasses():  # it is in a container that we cannot look into
            return func(*args, **kwargs)


def _opened(tensor: Tensor) -> Any:
    if (opener := _openers.get(id(tensor))) and (open_table := opener()):
        return open_table()
    return release([tensor])


def watch(tensors: Iterable[Tensor], opener: Opener) -> None:
    for x in tensors:
        _openers[id(x)] = opener
        x.__class__ = Watched


def release(tensors: Iterable[Tensor]) -> None:
    for x in tensors:
        if type(x) is Watched:
            x.__class__ = Tensor
        _openers.pop(id(x), None)
