"""Guards hashed tables against DDP and FSDP, which assume that a row has one id on all ranks.

Neither tells a module that it has been wrapped. FSDP is detected when it sets a table's weight.
DDP, which copies a hashed table's ids with its rows, is detected by its hold on the weight. A shard
needs none of this: its weight's type refuses both.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _torch
from .._core import ranks

if TYPE_CHECKING:
    from .protocol import Trainable

_IN_DDP = (
    "DistributedDataParallel would mix the rows of different ids. Call "
    "fused_pool.distributed.shard_tables on the model before it is wrapped, or wrap only the dense "
    "layers and spread this table with fused_pool.distributed.shard"
)
_UNDER_FSDP = (
    "FSDP would mix the rows of different ids, so under it a hashed table cannot change its ids. "
    "Spread it with fused_pool.distributed.shard, and pass it to fully_shard as ignored_params"
)

_fsdp: weakref.WeakKeyDictionary[Trainable, Any] = weakref.WeakKeyDictionary()
# The generation at which the ranks' ids were found equal, or the id() of the DDP that it was for.
_compared: weakref.WeakKeyDictionary[Trainable, int] = weakref.WeakKeyDictionary()


def refuse_ddp(table: Trainable, weight: Tensor) -> None:
    """Raise if DDP would average this call's gradient with those of other ranks' ids."""
    if id(weight) not in _torch.averaged_by(ddp := _torch.active_ddp()):
        return
    if table._calls_change_it():
        raise ValueError(_IN_DDP)
    # Without its buffers DDP has copied rows and no ids. All ranks are here if it is to average.
    if not ddp.broadcast_buffers and torch.is_grad_enabled() and _compared.get(table) != id(ddp):
        if _differs(table, ddp.process_group, weight.device):
            table._intact_at = 0
        else:
            _compared[table] = id(ddp)


def refuse_moves(table: Trainable, weight: Tensor) -> None:
    """Raise if a row that changed owners would be mixed with other ranks' rows."""
    if is_under_fsdp(table):
        raise ValueError(_UNDER_FSDP)
    if ranks.is_in_ddp(weight):
        raise ValueError(_IN_DDP)


def on_new_parameter(table: Trainable, parameter: Any) -> None:
    """Detect FSDP, which sets the weight to a DTensor, and for each call to the gathered rows."""
    if ranks.is_dtensor(parameter):
        if table not in _fsdp:
            _fsdp[table] = parameter.device_mesh
            _compare(table)
    elif is_under_fsdp(table):
        _compare(table)  # all the ranks are here, since they have just gathered it


def _compare(table: Any) -> None:
    mesh, index = _fsdp[table], table._id_index
    if not index.is_current() or _compared.get(table) != index.generation:
        if sum(_differs(table, group, mesh.device_type) for group in mesh.get_all_groups()):
            table._intact_at = 0
        _compared[table] = index.generation


def is_under_fsdp(table: Trainable) -> bool:
    """Whether calls see a copy of the weight, in which a new row would be lost."""
    return bool(_fsdp) and table in _fsdp


def _differs(table: Any, group: ranks.Group, device: Any) -> bool:
    """Whether the ranks disagree on which id has which row, by their checksums. A collective."""
    own = int(table._id_index.current().counts[2]) >> 32 if table._has_values() else 0
    return len({int(x) for x in ranks.gather(torch.tensor([own], device=device), group)}) > 1
