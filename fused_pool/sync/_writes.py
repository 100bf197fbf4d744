"""Turns the changes of one key into the steps that write it to the served model."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _torch
from .._core.changes import Steps
from .._core.layout import Place
from .._core.packed import pack_table
from .._core.pages import use_huge_pages
from .._index.stored import state_of
from .._tables.protocol import Table
from .._tables.quantized import renorm_of
from .._weight.journal import marking
from .._weight.writable import is_read_only, writable
from ._format import Changes, Entry
from ._model import Slot, unread_row


class _Rows(NamedTuple):
    """The changes of all the ranks."""

    values: Tensor
    ids: Tensor | None  # None for a whole tensor that has no raw ids
    removed: Tensor | None  # None for a whole one


def prepare(key: str, tied: dict[str, Slot], pieces: list[Changes]) -> Steps:
    """``tied`` share one tensor, and the first has this key."""
    users, entries = list(tied.values()), pieces[0].header.entries
    slot, entry = users[0], entries[key]
    _check_fit(key, slot, entry)
    for name, user in tied.items():
        _check_settings(name, user, entries[name])
    values, ids, removed = _joined(key, slot, pieces)
    old = slot.tensor
    if slot.bits:
        values = _packed(key, users, entry, values, ids)
    values = values.to("cpu" if old.is_meta else old.device, old.dtype)
    if not entry.is_raw:
        return _prepare_tensor(users, values, ids)
    assert ids is not None
    table, size = slot.module, len(ids)
    if removed is not None and (id_map := slot.id_map()) is not None:
        removed = removed[id_map.rows_of(removed) != len(old)]
        size = id_map.size() - len(removed) + id_map.find(ids).absent
    if size > len(old):
        raise ValueError(f"{key} has {size} ids, but the served table has room for {len(old)}")
    if removed is not None and not _may_write(old):
        raise ValueError(
            f"the served {key} has been put in shared memory; apply changes(full=True)"
        )
    if slot.bits and removed is None:
        return table._id_index.replacing(ids, values)
    if slot.bits:
        return table._id_index.editing(removed, ids, values, size)
    if removed is not None:
        table._check_editable()
        return table._prepare_edit(removed, ids, values)[0]
    state, is_replaced = state_of(ids, len(old), table._shard_seed()), not _may_write(old)
    weight = values.new_empty((len(old), values.shape[1]))
    weight[: len(ids)], weight[len(ids) :] = values, 0
    use_huge_pages(weight)
    return table._prepare_load(state | {"weight": weight}, is_replaced)


def _check_settings(key: str, slot: Slot, entry: Entry) -> None:
    if entry.settings is None:
        return
    theirs: dict[str, Any] = dict(entry.settings)
    ours = slot.settings(slot.tensor) or {}
    if slot.is_table and not slot.bits:  # a quantised table's rows have been rescaled already
        name = "max_norm and norm_type"
        theirs[name], ours[name] = entry.renorm and tuple(entry.renorm), renorm_of(slot.module)
    for name, value in theirs.items():
        if name in ours and ours[name] != value:
            raise ValueError(
                f"{key} is trained with {name}={value!r}, but served with {name}={ours[name]!r}"
            )


def _check_fit(key: str, slot: Slot, entry: Entry) -> None:
    def described(is_raw: bool, shape: list[int]) -> str:
        return f"a hashed table of width {shape[0]}" if is_raw else f"of shape {shape}"

    theirs, ours = (entry.is_raw, entry.shape), (slot.is_raw, slot.shape(slot.tensor))
    if theirs != ours:
        raise ValueError(f"{key} is {described(*theirs)}, but is served {described(*ours)}")
    if entry.bits not in (None, slot.bits):
        raise ValueError(
            f"{key} was published with bits={entry.bits}, but is served with bits={slot.bits}"
        )


def _joined(key: str, slot: Slot, pieces: list[Changes]) -> _Rows:
    entries, world = [x.header.entries[key] for x in pieces], len(pieces)
    source, is_whole = entries[0].source, all(x.is_whole for x in entries)
    parts = [x.tensors[source] for x in pieces]
    if is_whole and not entries[0].is_raw:
        if world == 1:
            return _Rows(parts[0], None, None)
        values = parts[0].new_empty((sum(map(len, parts)), *parts[0].shape[1:]))
        for rank, part in enumerate(parts):
            values[rank::world] = part
        return _Rows(values, None, None)
    ids, removed = [], [torch.zeros(0, dtype=torch.int64, device="cpu")]
    for rank, (entry, (_, tensors)) in enumerate(zip(entries, pieces, strict=True)):
        if entry.is_whole and not entry.is_raw:
            ids.append(torch.arange(rank, entry.shape[0], world, device="cpu"))
            continue
        ids.append(tensors[f"{source}:ids"])
        if not entry.is_whole:
            removed.append(tensors.get(f"{source}:removed", removed[0]))
        elif not is_whole and (id_map := slot.id_map()) is not None:
            known = id_map.owners()[1]
            known = known[Place(rank, world).owned(known)]
            removed.append(known[~torch.isin(known, ids[-1])])
    values = parts[0] if world == 1 else torch.cat(parts)
    return _Rows(values, torch.cat(ids), None if is_whole else torch.cat(removed))


def _packed(key: str, users: list[Slot], entry: Entry, rows: Tensor, ids: Tensor | None) -> Tensor:
    """The rows as `quantize` packs them."""
    if entry.bits is not None:
        return rows
    numbers = torch.arange(len(rows), device="cpu") if ids is None else ids
    unread = None if (row := unread_row(users)) is None else numbers == row
    bits = users[0].module.bits
    return pack_table(rows, bits, entry.renorm, None, unread, lambda i: f"{key}: id {numbers[i]}")


def _may_write(tensor: Tensor) -> bool:
    """Shared memory is not written, since other processes' calls would see half a change."""
    is_expanded = any(
        n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    is_shared = tensor.is_cpu and tensor.is_shared()
    return not (tensor.is_meta or is_expanded or is_shared or is_read_only(tensor))


def _prepare_tensor(users: list[Slot], values: Tensor, ids: Tensor | None) -> Steps:
    old = users[0].tensor
    rows = None if ids is None else ids.to(values.device)
    if rows is not None and not len(rows):
        return []
    # Calls of torch's own tables pass no gate, so those get a new weight.
    if _may_write(old) and all(isinstance(x.module, Table) for x in users if x.is_table):
        if rows is None:
            return [partial(writable(old).copy_, values)]
        return [partial(writable(old).index_copy_, 0, rows, values), *marking(old, rows)]
    new = values.clone() if rows is None else old.detach().index_copy(0, rows, values)
    is_parameter = isinstance(old, nn.Parameter)
    use_huge_pages(new := nn.Parameter(new, old.requires_grad) if is_parameter else new)
    holder = _torch.parameters if is_parameter else _torch.buffers
    return [partial(holder(x.module).__setitem__, x.name, new) for x in users]
