"""Keeps equal the tables that are whole on every rank: fused ones, and `shard_tables`' small ones.

DDP cannot. It would write a deferred gradient out, fails on a sparse one that a rank lacks, and
over NCCL on any. So the rows that were touched are averaged at the end of each backward pass.
"""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._weight import record
from . import _late
from ._average import average_gradients

_numbers = itertools.count()  # of averagers, which all the ranks make in one order


def _replicas(model: nn.Module) -> dict[str, Tensor]:
    """The weights of `shard_tables`' whole tables, but for those that FSDP has taken."""
    tables = (x for x in model.modules() if "_is_replica" in vars(x))
    own = {p for x in tables for p in x.parameters() if not ranks.is_spread(p)}
    return {key: p for key, p in model.named_parameters() if p in own} if own else {}


def whole_tables(model: nn.Module) -> dict[str, Tensor]:
    """The weights that DDP is to leave to this module, by name."""
    claims = ((key, p, record.read(p).claim()) for key, p in model.named_parameters())
    return {key: p for key, p, claim in claims if claim and claim.is_fused} | _replicas(model)


class _Averager:
    """A forward pre-hook, after which a backward pass ends by averaging the tables' gradients.

    It watches all the parameters, since a rank may use no table.
    """

    def __init__(self) -> None:
        self._hooks, self._order = list[Any](), (1, next(_numbers))

    def watch(self, model: nn.Module, average: Callable[[Any], Any]) -> None:
        """Anew for each call: parameters may be copied, replaced or unfrozen at any time."""
        self.stop()
        held = weakref.ref(model)  # which its parameters' hooks must not keep alive
        queue = partial(_late.at_end, self._order, lambda: (own := held()) is None or average(own))
        with _torch.without_subclasses():  # a fused table would take this for a use of its rows
            learners = (p for p in model.parameters() if p.requires_grad and p.is_leaf)
            self._hooks += [_torch.after_accumulation(p, lambda _: queue()) for p in learners]

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class _OfModel(_Averager):
    """The hook of a model that `shard_tables` has had, with or without DDP."""

    _is_paused = False  # by DDP's no_sync(), or since DDP has the tables itself

    def __init__(self, group: ranks.Group) -> None:
        super().__init__()
        self._group = group

    def __deepcopy__(self, _: Any) -> "_OfModel":
        return _OfModel(self._group)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # a hook that returns the call's arguments, and does no more

    @_torch.untraced
    def __call__(self, model: nn.Module, _: Any) -> None:
        if torch.is_grad_enabled():
            ddp = _torch.active_ddp()
            self._is_paused = ddp is not None and (
                not ddp.require_backward_grad_sync
                or _torch.averaged_by(ddp).issuperset(map(id, _replicas(model).values()))
            )
            self.watch(model, self.average)

    def average(self, model: nn.Module) -> None:
        is_paused, self._is_paused = self._is_paused, False
        if not is_paused:
            weights = [p for p in _replicas(model).values() if p.requires_grad]
            average_gradients(weights, self._group)


def keep_equal(model: nn.Module, group: ranks.Group) -> None:
    """Average the gradients of the tables that `shard_tables` has left whole, from now on."""
    for module in model.modules():
        hooks = _torch.hooks(module).before
        for key in [key for key, hook in hooks.items() if isinstance(hook, _OfModel)]:
            hooks.pop(key).stop()
    if _replicas(model) and dist.get_world_size(group) > 1:
        model.register_forward_pre_hook(averager := _OfModel(group))
        averager.watch(model, averager.average)


class _OfDdp(_Averager):
    """The hook of a DDP that ignores fused tables. It averages theirs when DDP does the others."""

    _is_due = False

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    def __reduce__(self) -> tuple[Any, ...]:
        return _OfDdp, (self._names,)

    @_torch.untraced
    def __call__(self, ddp: Any, _: Any) -> None:
        if _torch.is_joining(ddp):
            raise NotImplementedError(
                "fused tables cannot follow DistributedDataParallel.join(); give the ranks equal "
                "numbers of batches"
            )
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
            self._is_due = True
            self.watch(ddp, self.average)

    def average(self, ddp: Any) -> None:
        is_due, self._is_due = self._is_due, False
        # Lightning's manual optimisation runs any number of passes within DDP's call.
        if ddp.require_backward_grad_sync if _torch.active_ddp() is ddp else is_due:
            weights = [p for p in map(ddp.module.get_parameter, self._names) if p.requires_grad]
            average_gradients(weights, ddp.process_group)
            for weight in weights:
                record.hold(weight).averaged_over = ddp.process_group


def await_ddp(model: nn.Module, names: list[str]) -> None:
    """Take charge of these tables at the first call of the DDP that is wrapping the model now."""
    _stop_waiting(model)
    model.register_forward_pre_hook(partial(_meet, names))


def _stop_waiting(model: nn.Module) -> None:
    hooks = _torch.hooks(model).before
    for key in [key for key, hook in hooks.items() if getattr(hook, "func", None) is _meet]:
        del hooks[key]


def _meet(names: list[str], model: nn.Module, _: Any) -> None:
    _take_charge(names, model)


@partial(
    _torch.untraced_because,
    "DistributedDataParallel leaves fused tables to a hook; drop fullgraph=True, or fuse after it",
)
def _take_charge(names: list[str], model: nn.Module) -> None:
    """Do for the tables what DDP has done for the rest. Nothing tells a model of its DDP sooner."""
    if (ddp := _torch.active_ddp()) is None or not any(x is model for x in ddp.modules()):
        return
    _stop_waiting(model)
    group, theirs = ddp.process_group, _torch.averaged_by(ddp)
    if group.size() == 1 or not (own := {*map(id, map(model.get_parameter, names))} - theirs):
        return
    weights = {key: p for key, p in ddp.module.named_parameters() if id(p) in own}
    for weight in weights.values():
        rows = (alias := weight.detach()).to(ranks.carrier([weight], group)).contiguous()
        dist.broadcast(rows, group=group, group_src=0)
        alias.copy_(rows)
    replicas = set(_replicas(model).values())
    if fused := [key for key, p in weights.items() if p not in replicas]:
        ddp.register_forward_pre_hook(averager := _OfDdp(fused))
        averager(ddp, None)
