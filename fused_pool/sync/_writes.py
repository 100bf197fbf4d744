"""Turns the changes of one key into a write to the served model.

All that can fail, or takes long, is done first. The write itself is safe to repeat.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.id_map import state_of
from .._core.layout import Place
from .._core.packed import pack_table
from .._extension import use_huge_pages
from .._tables.hashed_format import FORMAT_VERSION
from .._tables.live_rows import prepare_all, prepare_some
from .._tables.protocol import Table
from .._weight.journal import write_rows
from .._weight.writable import is_read_only, writing
from ._format import Changes, Entry
from ._model import Slot, unread_row

Write = Callable[[], Any]


class _Rows(NamedTuple):
    """The changes of all the ranks."""

    values: Tensor
    ids: Tensor | None  # None for a whole tensor that has no raw ids
    removed: Tensor | None  # None for a whole one


def prepare(key: str, users: list[Slot], pieces: list[Changes]) -> Write:
    """``users`` share one tensor, and the first has this key."""
    slot, entry = users[0], pieces[0].header.entries[key]
    _check_fit(key, slot, entry)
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
        size = len(id_map) - len(removed) + id_map.find(ids, None).absent
    if size > len(old):
        raise ValueError(f"{key} has {size} ids, but the served table has room for {len(old)}")
    if removed is not None and not _may_write(old):
        raise ValueError(
            f"the served {key} has been put in shared memory; apply changes(full=True)"
        )
    if slot.bits:
        how = prepare_all if removed is None else partial(prepare_some, removed=removed)
        return how(table, ids, values)
    if removed is not None:
        table._check_editable()
        return partial(table._edit_ids, removed, ids, values)
    scalars = {"format_version": FORMAT_VERSION, "seed": int(table.seed)}
    state = state_of(ids) | {name: ids.new_tensor(x) for name, x in scalars.items()}
    is_replaced = not _may_write(old)
    return table._prepare_load(state | {"weight": values.to(values, copy=is_replaced)}, is_replaced)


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
    numbers = torch.arange(len(rows), device="cpu") if ids is None else ids
    unread = None if (row := unread_row(users)) is None else numbers == row
    if entry.bits is not None:
        return rows if unread is None else rows.masked_fill(unread[:, None], 0)
    bits = users[0].module.bits
    return pack_table(rows, bits, entry.renorm, None, unread, lambda i: f"{key}: id {numbers[i]}")


def _may_write(tensor: Tensor) -> bool:
    """Shared memory is not written, since other processes' calls would see half a change."""
    is_expanded = any(
        n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    is_shared = tensor.is_cpu and tensor.is_shared()
    return not (tensor.is_meta or is_expanded or is_shared or is_read_only(tensor))


def _prepare_tensor(users: list[Slot], values: Tensor, ids: Tensor | None) -> Write:
    old = users[0].tensor
    rows = None if ids is None else ids.to(values.device)
    if rows is not None and not len(rows):
        return tuple
    # Calls of torch's own tables pass no gate, so those get a new weight.
    if _may_write(old) and all(isinstance(x.module, Table) for x in users if x.is_table):
        return partial(_write_in_place, old, rows, values)
    new = values.clone() if rows is None else old.detach().index_copy(0, rows, values)
    new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    use_huge_pages(new)
    return partial(_replace, users, new)


def _replace(users: list[Slot], new: Tensor) -> None:
    for slot in users:
        setattr(slot.module, slot.name, new)


def _write_in_place(tensor: Tensor, rows: Tensor | None, values: Tensor) -> None:
    with writing(own := tensor.detach()):
        if rows is None:
            own.copy_(values)
        else:
            write_rows(tensor, rows, lambda: own.index_copy_(0, rows, values))
