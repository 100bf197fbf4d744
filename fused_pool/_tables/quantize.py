"""Replaces the tables of a whole model by quantised ones."""

import warnings
from functools import partial
from typing import Any

from torch import nn

from .. import _torch
from .._core.changes import Steps, commit
from .convert import is_pooled, tables_of, ties, unusable_weight, warn_of_no_change
from .packed_table import PackedTable, check_bits
from .protocol import Table, Trainable
from .quantized import QuantizedEmbedding, QuantizedEmbeddingBag, renorm_of


def quantize(model: nn.Module, bits: int = 8, *, embeddings: bool = False) -> nn.Module:
    """Replace every table of bags in ``model``, torch's or ours, by a `QuantizedEmbeddingBag`.

    Returns ``model``, or its replacement if it is itself a table. Forward hooks carry over.
    Subclasses of the tables may behave differently, and are left as they are with a warning. It
    also warns if it changed nothing. A weight that only bags and other modules share is untied,
    with a warning.

    Args:
        embeddings: also replace every unpooled table by a `QuantizedEmbedding`. Its weight stays
            tied: tables share their packed rows, and one that is tied to another kind of module
            is left as it is, with a warning.

    Raises:
        ValueError: a table has a row that cannot be quantised. The model is then unchanged.

    >>> quantize(torch.nn.Sequential(torch.nn.EmbeddingBag(10, 4)))[0]
    QuantizedEmbeddingBag(10, 4, bits=8, mode='mean')
    """
    check_bits(bits)
    for name, table in tables_of(model, embeddings).items():
        if isinstance(table, Table) and table._is_shard:
            raise ValueError(f"{name} is sharded; load it into whole tables first")
    chosen, shared, notices = choose_tables(model, embeddings)
    new = {table: _quantized(name, table, bits) for table, name in chosen.items()}
    for first, *others in shared:
        for table in others:
            _torch.buffers(new[table])["weight"] = new[first].packed
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    if not (new or notices):
        warn_of_no_change("quantize", model, embeddings, "its tables are quantised already")
    _replace(model, new)
    return new.get(model, model)


def choose_tables(
    model: nn.Module, embeddings: bool
) -> tuple[dict[Any, str], list[list[Any]], list[str]]:
    """The tables to pack with their names, those that are to share their rows, and warnings."""
    chosen, notices = {}, []
    for name, table in tables_of(model, embeddings).items():
        if why := _refusal(table):
            notices.append(f"{name} {why}, and was not quantised")
        elif not isinstance(table, PackedTable):
            chosen[table] = name
    shared = []
    for tie in ties(model):
        names, users = " and ".join(tie), list(tie.values())
        if not (tables := [x for x in users if x in chosen]):
            continue
        if all(map(is_pooled, tables)):
            notices.append(f"{names} are tied, and quantising unties them, so the model grows")
        elif len(tables) == len(users) and len({*map(_what_is_packed, users)}) == 1:
            shared.append(users)
        else:
            notices.append(f"{names} are tied, and were not quantised so that they stay so")
            chosen = {table: name for table, name in chosen.items() if table not in tables}
    return chosen, shared, notices


def _refusal(table: nn.Module) -> str | None:
    if type(table) is nn.Embedding:
        return unusable_weight(table)
    is_ours = isinstance(table, Trainable) and type(table) is table._table_kind
    is_known = is_ours or type(table) is nn.EmbeddingBag or isinstance(table, PackedTable)
    return None if is_known else f"is a {type(table).__name__}"


def _quantized(name: str, table: nn.Module, bits: int) -> nn.Module:
    kind = QuantizedEmbeddingBag if is_pooled(table) else QuantizedEmbedding
    try:
        return kind.from_float(table, bits)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _what_is_packed(table: Any) -> Any:
    """Equal for tied tables whose packed rows are."""
    weight = _torch.parameters(table).get("weight")
    if weight is None or (isinstance(table, Table) and table._has_raw_ids()):
        return id(table)  # it prunes or sorts the rows in its own way
    return weight.shape, weight.stride(), renorm_of(table)


def _replace(model: nn.Module, new: dict[nn.Module, nn.Module]) -> None:
    holders = [x for m in model.modules() for x in (_torch.submodules(m), vars(m))]
    steps = Steps()
    for names in holders:
        own = {k: new[x] for k, x in names.items() if isinstance(x, nn.Module) and x in new}
        steps.append(partial(names.update, own))
    commit(steps)
