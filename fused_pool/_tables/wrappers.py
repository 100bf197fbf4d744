"""Guards hashed tables and shards against DDP and FSDP, which take the ranks' weights for copies.

Neither asks a module first. DDP is seen when it registers the model, just before it broadcasts the
first rank's weights, and FSDP when it sets a table's weight.
"""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._core import ranks
from .._core.seal import checksum
from .._grad import notes

if TYPE_CHECKING:
    from .protocol import Trainable

_MIXED = -2  # no tensor has this version

_ddp: weakref.WeakKeyDictionary[Trainable, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_fsdp: weakref.WeakKeyDictionary[Trainable, list[ranks.Group]] = weakref.WeakKeyDictionary()
_compared: weakref.WeakSet[Trainable] = weakref.WeakSet()


@functools.cache
def watch_ddp() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(ddp: nn.Module, name: str, model: nn.Module | None) -> None:
    if not (isinstance(ddp, DistributedDataParallel) and name == "module" and model is not None):
        return
    if (group := ddp.process_group).size() == 1 or hasattr(ddp, "module"):
        return
    ignored, shards = ddp.parameters_to_ignore, {}
    table: Any
    for path, table in model.named_modules(remove_duplicate=False):
        if not hasattr(table, "_intact_at") or (key := f"{path}.weight".lstrip(".")) in ignored:
            continue
        if table._is_shard and _overlap(table, group):
            shards[key] = table
        elif table._has_raw_ids():
            _ddp[table] = weakref.ref(ddp)
            if (sums := _id_checksums(table, group))[0] != sums[dist.get_rank(group)]:
                table._intact_at = _torch.version(table.weight)
    rest = (p for key, p in model.named_parameters() if key not in ignored and key not in shards)
    if any(p.requires_grad for p in rest):
        ignored.update(shards)
    else:  # DDP cannot be left with nothing
        for table in shards.values():
            table._intact_at = _torch.version(table.weight)


def refuse_ddp(table: Trainable, weight: Tensor) -> None:
    """Raise if DDP would average this call's gradient with those of other ranks' ids."""
    is_held = bool(_ddp) and table in _ddp and _ddp[table]() is not None
    is_held = is_held and weight.requires_grad and torch.is_grad_enabled() and not table._is_shard
    if is_held or _torch.is_replicated_by_ddp(weight):
        raise ValueError(
            "DistributedDataParallel would mix the rows of different ids. Wrap only the dense "
            "layers in it, and spread this table with fused_pool.distributed.shard"
        )


def on_new_weight(table: Trainable, weight: Any) -> None:
    """FSDP sets each rank's piece of the weight, and for each call the gathered whole."""
    if ranks.is_spread(weight):
        axes = list(zip(weight.device_mesh.get_all_groups(), weight.placements, strict=True))
        if table._is_shard and any(_overlap(table, group) for group, _ in axes):
            raise ValueError(
                "FSDP would mix the rows of a table that is already sharded. Pass its parameters "
                "to fully_shard as ignored_params"
            )
        if table._has_raw_ids():
            _fsdp.setdefault(table, [group for group, how in axes if not how.is_replicate()])
    elif is_under_fsdp(table) and table not in _compared:
        _compared.add(table)  # all the ranks are here, since they have just gathered it
        if max((len(set(_id_checksums(table, group))) for group in _fsdp[table]), default=1) > 1:
            table._intact_at = _MIXED


def is_under_fsdp(table: Trainable) -> bool:
    """Whether calls see a copy of the weight, in which a new row would be lost."""
    return bool(_fsdp) and table in _fsdp


def _overlap(shard: Trainable, group: ranks.Group) -> bool:
    """Whether the group has a rank that holds other rows of the shard's table."""
    own = notes.read(shard.weight).group or dist.group.WORLD
    return len({*dist.get_process_group_ranks(own)} & {*dist.get_process_group_ranks(group)}) > 1


def _id_checksums(table: Trainable, group: ranks.Group) -> list[int]:
    """Each rank's checksum of which id has which row."""
    ids, rows, size = table._sorted_ids("cpu")
    own = checksum(torch.stack([ids[:size], rows[:size]]))
    return [int(x) for x in ranks.gather(torch.tensor([own], device=table.weight.device), group)]
