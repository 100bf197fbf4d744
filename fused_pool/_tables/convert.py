"""Turns a model's own tables into ours, in place."""

import warnings
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import nn

from .._backends import BACKENDS, check_name
from .._core.bags import TABLE_DTYPES
from .._weight.guard import GuardedWeight
from .._weight.published import PublishedWeight, unseen
from .packed_table import PackedTable
from .plain import Embedding, EmbeddingBag
from .protocol import Table, Trainable

_Model = TypeVar("_Model", bound=nn.Module)
OURS = {nn.EmbeddingBag: EmbeddingBag, nn.Embedding: Embedding}
_PARAMETERS = nn.Parameter, GuardedWeight, PublishedWeight
Tie = dict[str, Any]  # the modules that share a parameter, by its name in each


def convert(
    model: _Model,
    *,
    embeddings: bool = False,
    sparse: bool | None = None,
    backend: str | None = None,
) -> _Model:
    """Turn every `torch.nn.EmbeddingBag` in ``model``, or ``model`` itself, into an `EmbeddingBag`.

    The modules change in place and keep their Parameters and hooks, so tied weights stay tied and
    existing optimizers go on working. Subclasses may behave differently, and are left as they are
    with a warning. It also warns if it changed nothing. Returns ``model``.

    It changes the modules' exact types. `isinstance` still holds, but code that tests
    ``type(module) is nn.Embedding``, as some regularisers and initialisers do, passes over a
    converted table in silence. `fuse` leaves the types as they are.

    Args:
        embeddings: also turn every `torch.nn.Embedding` into an `Embedding`.
        sparse: set ``sparse`` on those kinds of table, also on any that were ours already.
        backend: likewise name their back end, which is one of `available_backends`. Quantised
            tables keep theirs if it takes no such rows.

    Raises:
        TypeError: ``model`` is no `torch.nn.Module`, or an option is no bool.
        ValueError: ``backend`` is unknown.

    >>> model = convert(torch.nn.Sequential(torch.nn.Embedding(10, 4)), embeddings=True)
    >>> type(model[0]) is fp.Embedding
    True
    """
    tables = tables_of(model, embeddings)
    if not isinstance(sparse, bool | None):
        raise TypeError(f"sparse must be True, False or None, not {sparse!r}")
    check_name(backend)
    refusals = {name: why for name, table in tables.items() if (why := _refusal(table))}
    for name, why in refusals.items():
        warnings.warn(f"{name} {why}", stacklevel=2)
    has_changed = False
    for table in (table for name, table in tables.items() if name not in refusals):
        is_new = type(table) in OURS
        switches = sparse is not None and (is_new or isinstance(table, Trainable))
        if is_new or (switches and table.sparse != sparse):
            table.__class__ = OURS.get(type(table), type(table))
            table.sparse = sparse if switches else table.sparse
            table._prepare_table()
            has_changed = True
        if backend is None or backend == table._table_backend:
            continue
        if BACKENDS[backend].takes_quantised or not isinstance(table, PackedTable):
            table._use_backend(backend)
            has_changed = True
    if not (has_changed or refusals):
        warn_of_no_change("convert", model, embeddings, "its tables are fused_pool's already")
    return model


def tables_of(model: nn.Module, embeddings: bool) -> dict[str, Any]:
    """The tables, torch's and ours, by what a message calls them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(embeddings, bool):
        raise TypeError(f"embeddings must be True or False, not {embeddings!r}")
    return {
        name or "the model": x
        for name, x in model.named_modules()
        if isinstance(x, (Table, *OURS)) and (embeddings or is_pooled(x))
    }


def ties(model: nn.Module) -> list[Tie]:
    users = defaultdict[int, Tie](dict)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            is_plain = type(parameter) in _PARAMETERS and parameter.layout is torch.strided
            users[(is_plain and unseen(parameter).data_ptr()) or id(parameter)][name] = module
    return [tie for tie in users.values() if len(tie) > 1]


def is_pooled(table: object) -> bool:
    return table._is_pooled if isinstance(table, Table) else isinstance(table, nn.EmbeddingBag)


def warn_of_no_change(function: str, model: nn.Module, embeddings: bool, if_done: str) -> None:
    tables = tables_of(model, True)
    if not embeddings and (left := [name for name, x in tables.items() if not is_pooled(x)]):
        names = ", ".join(left[:3]) + (", ..." if len(left) > 3 else "")
        why = f"it takes an Embedding ({names}) only with embeddings=True"
    else:
        why = if_done if tables else "the model has no EmbeddingBag or Embedding among its modules"
    warnings.warn(f"{function} changed nothing: {why}", stacklevel=3)


def unusable_weight(table: nn.Embedding) -> str | None:
    """What torch's lookup takes and ours does not, if the weight is such."""
    weight = table.weight
    if type(weight) not in (torch.Tensor, *_PARAMETERS) or weight.layout is not torch.strided:
        return f"has a {type(weight).__name__} of {weight.layout} layout for its weight"
    if weight.dtype not in TABLE_DTYPES or weight.dim() != 2 or weight.shape[1] == 0:
        return f"has a weight of {weight.dtype} and shape {list(weight.shape)}"
    return None


def _refusal(table: nn.Module) -> str | None:
    if isinstance(table, Table):
        return None
    if type(table) not in OURS:
        kind = "EmbeddingBag" if is_pooled(table) else "Embedding"
        return (
            f"is a {type(table).__name__}, a subclass of nn.{kind}, and was not converted; derive "
            f"it from fused_pool.{kind}"
        )
    why = isinstance(table, nn.Embedding) and unusable_weight(table)
    return f"{why}, and was not converted" if why else None
