"""Keeps the replicas of a fused table bitwise equal across the ranks of a DDP.

The ranks get the same gradient, but a row's last bits also depend on the steps at which it was
caught up, and one rank may look up more rows, or read them all, as for a checkpoint. So before each
step every rank catches up the rows that any rank has, and all choose the same kind of step.
"""

from typing import Any

import torch
from torch import Tensor

from .._core import ranks
from .._core.parts import unpadded
from .._grad.deferred import real, unmultiplied
from .._weight.gain import Cause
from .._weight.guard import GuardedWeight
from .table import Table

_LAGS, _SWEEPS, _WRITES = range(3)  # lazy, sweep, written gradient. All ranks take the slowest
_ELSEWHERE = Cause("another rank uses or keeps all of it or its state between steps")


def align(tables: list[Table]) -> None:
    """Align the tables whose gradients have been averaged since their last step. A collective."""
    by_group: dict[Any, list[Table]] = {}
    for table in tables:
        if (group := table.record.averaged_over) and table.weight.grad is not None:
            by_group.setdefault(group, []).append(table)
        table.record.averaged_over = None
    for group, own in by_group.items():
        _align(own, group)


def _align(tables: list[Table], group: ranks.Group) -> None:
    device, ways = ranks.device_of(group), list(map(_way, tables))
    extras = [_other_rows(x, way).to(device) for x, way in zip(tables, ways, strict=True)]
    told = torch.stack(
        ranks.gather(torch.tensor([ways, [*map(len, extras)]], device=device), group)
    )
    slowest, counts = told[:, 0].amax(0).tolist(), told[:, 1].tolist()
    if any(map(any, counts)):
        flats = ranks.gather_ragged(torch.cat(extras), list(map(sum, counts)), group)
        extras = list(
            map(torch.cat, zip(*map(Tensor.split_with_sizes, flats, counts), strict=True))
        )
    for table, own, way, rows in zip(tables, ways, slowest, extras, strict=True):
        if way == _WRITES:
            real(table.weight.grad)
        if not (behind := table.guard and table.guard.behind):
            continue
        if own == _LAGS and way != _LAGS:
            behind.end()
            behind.used_by = _ELSEWHERE
        elif behind.catch_up and len(rows):
            behind.catch_up(rows)
        behind.note_lookups()


def _way(table: Table) -> int:
    if not unmultiplied(table.weight.grad):
        return _WRITES
    behind = table.guard and table.guard.behind
    if not (behind and type(table.weight) is GuardedWeight and behind.is_watching()):
        return _SWEEPS
    return _LAGS if behind.catch_up or not behind.why_exposed() else _SWEEPS


def _other_rows(table: Table, way: int) -> Tensor:
    """The rows that this rank has caught up for a lookup, and that the gradient does not list."""
    asked = table.guard and table.guard.behind.looked_up
    if not (way == _LAGS and asked and (pending := unmultiplied(table.weight.grad))):
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    listed = unpadded(pending.listed(), rows := len(table.weight)).indices[0]  # type: ignore[arg-type]
    ids = torch.cat(asked).clamp_(0, rows - 1)
    # Only the entries for these ids are ever read, so the rest need not be cleared.
    is_other = torch.empty(rows, dtype=torch.bool, device=ids.device).index_fill_(0, ids, True)
    ids = ids[is_other.index_fill_(0, listed, False)[ids]]
    return ids.unique_consecutive().unique()
