"""Takes the tables of `shard_tables` out of a DistributedDataParallel that wraps their model."""

import functools
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._tables import wrappers
from .._tables.protocol import Trainable
from ._replicas import keep_equal, replicas_of


@functools.cache
def watch() -> None:
    wrappers.before_ddp_wraps(_take_out)
    setattr(nn.Module, _torch.DDP_IGNORES, _Ignored())


def _shards(model: nn.Module) -> dict[str, tuple[Tensor, Trainable]]:
    """The tensors of the model's shards, by each of their names."""
    owners = wrappers.owners()
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {
        key: (x, own)
        for key, x in named
        if (own := owners.get(id(x))) is not None and own._is_managed
    }


class _Ignored:
    """Any module's list of what DDP leaves alone, with the shards added for other readers.

    Before it tests or predicts, Lightning copies all else from the first rank to the others. It
    asks the outermost module, which `shard_tables` may never have seen.
    """

    def __get__(self, module: nn.Module | None, _: Any = None) -> Any:
        if module is None:
            return self
        own, shards = vars(module).setdefault(_torch.DDP_IGNORES, []), _shards(module)
        if not shards:
            return own
        # DDP would refuse a model of nothing but shards before it could be lent a parameter.
        if _torch.is_within(DistributedDataParallel.__init__):
            return [key for key in own if key not in shards]
        own = own if isinstance(own, list) else list(own)  # the caller may mean to add to it
        own += sorted(shards.keys() - own)
        return own

    def __set__(self, module: nn.Module, names: Any) -> None:
        vars(module)[_torch.DDP_IGNORES] = names

    def __delete__(self, module: nn.Module) -> None:
        vars(module).pop(_torch.DDP_IGNORES, None)


def _take_out(ddp: Any, model: nn.Module) -> None:
    group, shards = ddp.process_group, _shards(model)
    for key, (_, table) in shards.items():
        groups = group, table._shard_group or dist.group.WORLD
        theirs, own = map(dist.get_process_group_ranks, groups)
        if set(own) != set(theirs):
            raise ValueError(
                f"{key} is sharded over the ranks {own}, but DistributedDataParallel is on "
                f"{theirs}; give both the same group"
            )
    keep_equal(model, group)
    for weight in (replicas := [p for p in replicas_of(model) if p.requires_grad]):
        dist.broadcast(weight.detach(), group=group, group_src=0)
    if not (ours := dict.fromkeys([*(x for x, _ in shards.values()), *replicas])):
        return
    named, ignored = list(model.named_parameters(remove_duplicate=False)), ddp.parameters_to_ignore
    # In one place, DDP names the model's own parameters with a leading dot.
    ignored.update(shards, (x for key, p in named if p in ours for x in (key, f".{key}")))
    if not any(p.requires_grad and key not in ignored for key, p in named):
        _lend_parameter(ddp, model, next(iter(ours)))


class _StandIn(nn.Module):
    """Has a parameter only for whoever asks this very module, as DDP does and optimizers do not."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._lent = [("stand_in", nn.Parameter(like.new_zeros(1)))]

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._lent)


def _lend_parameter(ddp: Any, model: nn.Module, weight: Tensor) -> None:
    """DDP cannot be built with nothing to average, and a model may be nothing but tables."""
    holder = next(x for x in model.modules() if weight in set(x.parameters(recurse=False)))
    holder.add_module("stand_in", _StandIn(weight))

    def take_back(*_: Any) -> None:
        hook.remove()
        _torch.submodules(holder).pop("stand_in", None)

    hook = ddp.register_forward_pre_hook(take_back)
