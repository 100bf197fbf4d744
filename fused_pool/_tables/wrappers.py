"""Guards hashed tables and shards against DDP and FSDP, which take the ranks' weights for copies.

Neither asks a module first. FSDP is seen when it sets a table's weight. DDP copies a hashed table's
ids with its rows, and shows by holding the weight. A process that shards also has a hook that sees
DDP register the model, just before it broadcasts the first rank's weights.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._core import ranks
from .._weight import record

if TYPE_CHECKING:
    from .protocol import Trainable

MIXED = -(2**62)  # a count of changes that no table has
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
_watched: weakref.WeakSet[Trainable] = weakref.WeakSet()  # shards
# The generation at which the ranks' ids were found equal, or the id() of the DDP that it was for.
_compared: weakref.WeakKeyDictionary[Trainable, int] = weakref.WeakKeyDictionary()
_beside_ddp: weakref.WeakSet[Trainable] = weakref.WeakSet()  # shards in a model that DDP wraps


def watch(table: Trainable) -> None:
    _hook_modules()
    _watched.add(table)


def owners() -> dict[int, Trainable]:
    """The table of each tensor, by id(). torch's `replicate` gives DDP no modules to look at."""
    return {id(x): own for own in list(_watched) for x in (*own.parameters(), *own.buffers())}


@functools.cache
def _hook_modules() -> None:
    before_ddp_wraps(_on_ddp)


def before_ddp_wraps(hook: Callable[[Any, nn.Module], None]) -> None:
    """Have each new DDP call ``hook(ddp, model)`` before it broadcasts and lists the parameters."""

    def on_registration(ddp: nn.Module, name: str, model: nn.Module | None) -> None:
        is_wrapping = isinstance(ddp, DistributedDataParallel) and name == "module"
        if is_wrapping and model is not None and not hasattr(ddp, "module"):
            hook(ddp, model)

    register_module_module_registration_hook(on_registration)


def _on_ddp(ddp: Any, model: nn.Module) -> None:
    if (group := ddp.process_group).size() == 1:
        return
    ignored, shards, has_more, tables = ddp.parameters_to_ignore, {}, False, owners()
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        table = tables.get(id(tensor))
        if table is not None and table._is_shard:
            _beside_ddp.add(table)
        if key in ignored or (table is not None and table._is_managed):
            continue
        if table is not None and table._is_shard and _overlap(table, group):
            shards[key] = table
            continue
        has_more |= tensor.requires_grad
    if has_more:
        ignored.update(shards)
    else:  # DDP cannot be left with nothing
        for table in shards.values():
            table._intact_at = table._count_changes()


def refuse_ddp(table: Trainable, weight: Tensor) -> None:
    """Raise if DDP would average this call's gradient with those of other ranks' ids."""
    if table._is_managed or not _torch.is_replicated_by_ddp(weight):
        return
    if table._is_shard or table._calls_change_it():
        raise ValueError(_IN_DDP)
    ddp = _torch.active_ddp()
    # Without its buffers DDP has copied rows and no ids. All ranks are here if it is to average.
    if not ddp.broadcast_buffers and torch.is_grad_enabled() and _compared.get(table) != id(ddp):
        if _differs(table, ddp.process_group, weight.device):
            table._intact_at = MIXED
        else:
            _compared[table] = id(ddp)


def refuse_moves(table: Trainable, weight: Tensor) -> None:
    """Raise if a row that changed owners would be mixed with other ranks' rows."""
    if is_under_fsdp(table):
        raise ValueError(_UNDER_FSDP)
    if ranks.is_in_ddp(weight):
        raise ValueError(_IN_DDP)


def on_new_parameter(table: Trainable, parameter: Any) -> None:
    """FSDP sets each rank's piece of the weight, and for each call the gathered whole."""
    if ranks.is_spread(parameter):
        mesh = parameter.device_mesh
        if table._is_shard and any(_overlap(table, group) for group in mesh.get_all_groups()):
            raise ValueError(
                "FSDP would mix the rows of a table that is already sharded. Pass its parameters "
                "to fully_shard as ignored_params"
            )
        if table not in _fsdp and table._has_raw_ids():
            _fsdp[table] = mesh
            _compare(table)
    elif is_under_fsdp(table):
        _compare(table)  # all the ranks are here, since they have just gathered it


def _compare(table: Any) -> None:
    mesh, index = _fsdp[table], table._id_index
    if not index.is_current() or _compared.get(table) != index.generation:
        if sum(_differs(table, group, mesh.device_type) for group in mesh.get_all_groups()):
            table._intact_at = MIXED
        _compared[table] = index.generation


def is_beside_ddp(shard: Trainable) -> bool:
    return shard in _beside_ddp


def is_under_fsdp(table: Trainable) -> bool:
    """Whether calls see a copy of the weight, in which a new row would be lost."""
    return bool(_fsdp) and table in _fsdp


def _overlap(shard: Trainable, group: ranks.Group) -> bool:
    """Whether the group has a rank that holds other rows of the shard's table."""
    own = record.read(next(shard.parameters())).group or dist.group.WORLD
    return len({*dist.get_process_group_ranks(own)} & {*dist.get_process_group_ranks(group)}) > 1


def _differs(table: Any, group: ranks.Group, device: Any) -> bool:
    """Whether the ranks' checksums of which id has which row do."""
    own = int(table._id_index.current().counts[2]) >> 32 if table._has_values() else 0
    return len({int(x) for x in ranks.gather(torch.tensor([own], device=device), group)}) > 1
