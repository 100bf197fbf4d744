"""Replaces the tables of a whole model."""

import warnings
from collections import defaultdict
from typing import TypeVar, cast

import torch
from torch import nn

from .. import _torch
from .._core.changes import complete
from .plain import EmbeddingBag
from .protocol import Table, Trainable
from .quantized import QuantizedEmbeddingBag, check_bits

_Model = TypeVar("_Model", bound=nn.Module)


def convert(model: _Model) -> _Model:
    """Turn every `torch.nn.EmbeddingBag` in ``model``, or ``model`` itself, into an `EmbeddingBag`.

    The modules change in place and keep their Parameters and hooks, so existing optimizers go on
    working. Subclasses may behave differently, and are left as they are with a warning. Returns
    ``model``.

    Raises:
        TypeError: ``model`` is no `torch.nn.Module`.

    >>> type(convert(torch.nn.Sequential(torch.nn.EmbeddingBag(10, 4)))[0])
    <class 'fused_pool.EmbeddingBag'>
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        if type(module) is nn.EmbeddingBag:
            module.__class__ = EmbeddingBag
            cast(EmbeddingBag, module)._prepare_table()
        elif isinstance(module, nn.EmbeddingBag) and not isinstance(module, EmbeddingBag):
            warnings.warn(
                f"{name or 'the model'} is a {type(module).__name__}, a subclass of "
                "nn.EmbeddingBag, and was not converted; derive it from fused_pool.EmbeddingBag",
                stacklevel=2,
            )
    return model


def quantize(model: nn.Module, bits: int = 8) -> nn.Module:
    """Replace every embedding table in ``model``, torch's or ours, by a `QuantizedEmbeddingBag`.

    Returns ``model``, or its replacement if it is itself a table. Forward hooks carry over.
    Subclasses of the tables may behave differently, and are left as they are with a warning. A
    table whose weight is tied to another module's is untied, with a warning.

    Raises:
        ValueError: a table has a row that cannot be quantised. The model is then unchanged.

    >>> quantize(torch.nn.Sequential(torch.nn.EmbeddingBag(10, 4)))[0]
    QuantizedEmbeddingBag(10, 4, bits=8, mode='mean')
    """
    check_bits(bits)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    new: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, Table) and module._is_shard:
            raise ValueError(f"{name or 'the model'} is sharded; load it into whole tables first")
        is_ours = isinstance(module, Trainable) and type(module) is module._table_kind
        if is_ours or type(module) is nn.EmbeddingBag:
            try:
                new[module] = QuantizedEmbeddingBag.from_float(module, bits)
            except ValueError as error:
                raise ValueError(f"{name or 'the model'}: {error}") from None
        elif isinstance(module, nn.EmbeddingBag | Trainable):
            message = f"{name or 'the model'} is a {type(module).__name__}, and was not quantised"
            warnings.warn(message, stacklevel=2)
    for names in _ties(model, new):
        message = f"{' and '.join(names)} are tied, and quantising unties them, so the model grows"
        warnings.warn(message, stacklevel=2)
    for old, replacement in new.items():
        _torch.share_forward_hooks(old, replacement)
    holders = [x for m in model.modules() for x in (_torch.submodules(m), vars(m))]

    def replace() -> None:
        for names in holders:
            names |= {k: new[x] for k, x in names.items() if isinstance(x, nn.Module) and x in new}

    complete(replace)
    return new.get(model, model)


def _ties(model: nn.Module, replaced: dict[nn.Module, nn.Module]) -> list[list[str]]:
    """The names of each parameter that a replaced table shares with another module."""
    users = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            is_plain = type(parameter) is nn.Parameter and parameter.layout is torch.strided
            users[(is_plain and parameter.data_ptr()) or id(parameter)].append((name, module))
    shared = (x for x in users.values() if len(x) > 1 and any(m in replaced for _, m in x))
    return [[name for name, _ in x] for x in shared]
