"""Decides which of a model's tables are sharded, and which stay whole on every rank."""

import copy
from typing import Any, NamedTuple

from torch import nn

from .. import _torch
from .._core import ranks
from .._tables.collection import EmbeddingBagCollection
from .._tables.convert import OURS, tables_of, ties, unusable_weight
from .._tables.indexed import Indexed
from .._tables.protocol import Table, Trainable, has_own_forward
from ._sharded import Sharded

WRAPPED = "shard the tables before DistributedDataParallel or FSDP wraps them"


class Choice(NamedTuple):
    """The model's tables that are not sharded yet, with their names."""

    sharded: dict[Any, str]
    small: dict[Any, str]
    refused: dict[Any, str]  # with a warning in place of the name


def as_ours(table: Any) -> Trainable:
    """The table itself or, for one of torch's, a copy of our class that shares its weight."""
    if type(table) in OURS:
        table = copy.copy(table)
        table.__class__ = OURS[type(table)]
    return table


def choose(model: nn.Module, min_rows: int, is_strict: bool) -> Choice:
    """Sort the model's tables. One that cannot be sharded raises, or stays whole if allowed.

    It may stay whole unless it is hashed or on the meta device, or ``is_strict`` is on.
    """
    named = tables_of(model, True)
    if any(ranks.is_dtensor(p) for x in named.values() for p in x.parameters()):
        raise ValueError(WRAPPED)
    done = {x for held in model.modules() if isinstance(held, Sharded) for x in held.modules()}
    tables = {
        table: name for name, table in named.items() if table not in done and _has_floats(table)
    }
    reasons = {table: why for table in tables if (why := _refusal(table))}
    for module in model.modules():
        if isinstance(module, EmbeddingBagCollection) and not _is_plain(module, is_strict):
            why = f"is in a {type(module).__name__} that is more than a plain collection"
            reasons |= {x: why for x in module._tables().values() if x in tables}
    for tie in ties(model):
        users = list(tie.values())
        is_one = len({id(_torch.parameters(x).get("weight")) for x in users}) == 1
        if not (is_one and all(x in tables and x not in reasons for x in users)):
            why = f"has a weight that is tied ({' and '.join(tie)})"
            reasons = {x: why for x in users if x in tables} | reasons

    # Calls rescale these, so their replicas would drift apart.
    rescaled = {
        p for x in tables if getattr(x, "max_norm", None) is not None for p in x.parameters()
    }
    choice = Choice({}, {}, {})
    for table, name in tables.items():
        is_hashed = isinstance(table, Table) and table._has_raw_ids()
        if len(table.weight) < min_rows and not (is_hashed or table.weight in rescaled):
            choice.small[table] = name
        elif table in reasons and (is_hashed or table.weight.is_meta):
            kind = "has raw ids" if is_hashed else "is on the meta device"
            raise ValueError(f"{name} {kind}, but cannot be sharded: it {reasons[table]}")
        elif table in reasons and is_strict:
            raise ValueError(f"{name} cannot be sharded: it {reasons[table]}")
        elif table in reasons:
            choice.refused[table] = f"{name} {reasons[table]}, and stays whole on every rank"
        else:
            choice.sharded[table] = name
    return choice


def _has_floats(table: Any) -> bool:
    return isinstance(table, Trainable) or not isinstance(table, Table)


def _is_plain(collection: EmbeddingBagCollection, takes_subclass: bool) -> bool:
    kind = type(collection)
    if kind is not EmbeddingBagCollection and not takes_subclass:
        return False
    if kind.forward is not EmbeddingBagCollection.forward or "forward" in vars(collection):
        return False
    has_tensors = _torch.parameters(collection) or _torch.buffers(collection)
    return not has_tensors and len(_torch.submodules(collection)) == 1


def _refusal(table: Any) -> str | None:
    if not isinstance(table, Trainable) and type(table) not in OURS:
        return f"is a {type(table).__name__}, a subclass of torch's table"
    if "forward" in vars(table) or (isinstance(table, Table) and has_own_forward(table)):
        return "has its own forward"
    own = table._entry_names() if isinstance(table, Indexed) else ()
    others = _torch.buffers(table).keys() - own or _torch.submodules(table)
    if others or list(_torch.parameters(table)) != ["weight"]:
        return "is parametrized, or holds more than its weight"
    if getattr(table, "scale_grad_by_freq", False):
        return "has scale_grad_by_freq"
    return unusable_weight(table)
