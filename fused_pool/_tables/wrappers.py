"""Guards hashed tables and shards against DDP and FSDP, which take the ranks' weights for copies.

Neither asks a module first. DDP is seen when it registers the model, just before it broadcasts the
first rank's weights, and FSDP when it sets a table's weight.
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
from .._core.seal import checksum
from .._weight import record

if TYPE_CHECKING:
    from .protocol import Trainable

MIXED = -(2**62)  # a count of changes that no table has
_IN_DDP = (
    "DistributedDataParallel would mix the rows of different ids. Call "
    "fused_pool.distributed.shard_tables on the model before it is wrapped, or wrap only the dense "
    "layers and spread this table with fused_pool.distributed.shard"
)

# The DDP that holds a table, and which of the two have been called to train it.
_ddp: weakref.WeakKeyDictionary[Trainable, tuple[Any, set[str]]] = weakref.WeakKeyDictionary()
_fsdp: weakref.WeakKeyDictionary[Trainable, Any] = weakref.WeakKeyDictionary()
_watched: weakref.WeakSet[Trainable] = weakref.WeakSet()
_compared: weakref.WeakSet[Trainable] = weakref.WeakSet()
_beside_ddp: weakref.WeakSet[Trainable] = weakref.WeakSet()  # shards in a model that DDP wraps


def watch(table: Trainable) -> None:
    _hook_modules()
    _watched.add(table)


def forget(table: Trainable) -> None:
    _watched.discard(table)
    _ddp.pop(table, None)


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
        if table is not None and table._has_raw_ids() and tensor is table.weight:
            if tensor.requires_grad:
                _ddp[table] = weakref.ref(ddp), set()
                ddp.register_forward_pre_hook(_before_ddp)
            sums = _id_checksums(table, group, tensor.device)
            if sums[0] != sums[dist.get_rank(group)]:
                table._intact_at = table._count_changes()
    if has_more:
        ignored.update(shards)
    else:  # DDP cannot be left with nothing
        for table in shards.values():
            table._intact_at = table._count_changes()


def _meet(table: Trainable, caller: str) -> bool:
    """Note a call that trains. Whether both the table and the DDP that holds it have had one."""
    ddp, callers = _ddp[table]
    is_learning = table.weight.requires_grad and torch.is_grad_enabled()
    if ddp() is None or not (is_learning and table._calls_change_it()):
        return False
    callers.add(caller)
    return len(callers) > 1


@_torch.untraced
def _before_ddp(ddp: nn.Module, _: Any) -> None:
    if any(held[0]() is ddp and _meet(table, "DDP") for table, held in list(_ddp.items())):
        raise ValueError(_IN_DDP)


def refuse_ddp(table: Trainable, weight: Tensor) -> None:
    """Raise if DDP would average this call's gradient with those of other ranks' ids."""
    if table._is_managed:
        return
    if _torch.is_replicated_by_ddp(weight) or (_ddp and table in _ddp and _meet(table, "table")):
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
    elif is_under_fsdp(table) and table not in _compared:
        _compare(table)  # all the ranks are here, since they have just gathered it


def on_new_ids(table: Trainable) -> None:
    _compared.discard(table)


def _compare(table: Trainable) -> None:
    mesh = _fsdp[table]
    _compared.add(table)
    for group in mesh.get_all_groups():
        if len(set(_id_checksums(table, group, mesh.device_type))) > 1:
            table._intact_at = MIXED


def is_under_ddp(table: Trainable) -> bool:
    """Whether its gradient may be averaged with other ranks', row by row."""
    return table in _ddp and _ddp[table][0]() is not None


def is_beside_ddp(shard: Trainable) -> bool:
    return shard in _beside_ddp


def is_under_fsdp(table: Trainable) -> bool:
    """Whether calls see a copy of the weight, in which a new row would be lost."""
    return bool(_fsdp) and table in _fsdp


def _overlap(shard: Trainable, group: ranks.Group) -> bool:
    """Whether the group has a rank that holds other rows of the shard's table."""
    own = record.read(next(shard.parameters())).group or dist.group.WORLD
    return len({*dist.get_process_group_ranks(own)} & {*dist.get_process_group_ranks(group)}) > 1


def _id_checksums(table: Trainable, group: ranks.Group, device: Any) -> list[int]:
    """Each rank's checksum of which id has which row."""
    own = 0
    if not next(table.parameters()).is_meta:
        ids, rows, size = table._sorted_ids("cpu")
        own = checksum(torch.stack([ids[:size], rows[:size]]))
    return [int(x) for x in ranks.gather(torch.tensor([own], device=device), group)]
