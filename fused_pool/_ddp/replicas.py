"""Keeps replicated tables equal across ranks: fused ones, and those `shard_tables` leaves whole.

DDP cannot do this. It would write a deferred gradient out, and it fails on a sparse gradient that
one rank lacks, or over NCCL on any sparse one. So the rows that were touched are averaged at the
end of each backward pass.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._weight import record
from .._weight.shard_tensor import shard_of
from . import late
from .average import average_gradients, is_fused

_numbers = itertools.count()  # of averagers, which all the ranks make in one order


def _replicas(model: nn.Module) -> dict[str, Tensor]:
    """The weights of `shard_tables`' whole tables, but for those that FSDP has taken."""
    tables = (x for x in model.modules() if "_is_replica" in vars(x))
    own = {p for x in tables for p in x.parameters() if not ranks.is_dtensor(p)}
    return {key: p for key, p in model.named_parameters() if p in own} if own else {}


def whole_tables(model: nn.Module) -> dict[str, Tensor]:
    """The weights that DDP is to leave to this module, by name."""
    # A tall linear layer may be taken for a table, but DDP overlaps its exchange with backward.
    dense = {p for x in model.modules() if isinstance(x, nn.Linear) for p in x.parameters()}
    return _replicas(model) | {
        key: p
        for key, p in model.named_parameters()
        if is_fused(p) and not shard_of(p) and (p not in dense or record.read(p).is_looked_up)
    }


class _Averager:
    """A model's forward pre-hook, after which backward ends by averaging the tables' gradients.

    It watches all the parameters, since a rank may use no table.
    """

    def __init__(self) -> None:
        self._hooks, self._order = list[Any](), (1, next(_numbers))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ({}, "get")  # a hook that returns the call's arguments, and does no more

    @property
    def __name__(self) -> str:
        """`torch.jit.script` would compile the hook, and first asks for this."""
        raise AttributeError(
            "to script a model that trains on several ranks, load it into a new one"
        )

    def average(self, model: nn.Module) -> None:
        raise NotImplementedError

    def watch(self, model: nn.Module) -> None:
        """Hook the parameters anew for each call: they may be copied, replaced or unfrozen."""
        self.stop()
        held = weakref.ref(model)  # which its parameters' hooks must not keep alive

        def average() -> None:
            if (own := held()) is not None:
                self.average(own)

        def queue(_: Tensor) -> None:
            late.at_end(self._order, average)

        with _torch.without_subclasses():  # a fused table would take this for a use of its rows
            learners = (p for p in model.parameters() if p.requires_grad and p.is_leaf)
            self._hooks += [_torch.after_accumulation(p, queue) for p in learners]

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class _OfModel(_Averager):
    """The averaging hook that `shard_tables` puts on a model. It works with or without DDP."""

    _is_paused = False  # by DDP's no_sync(), or since DDP has the tables itself

    def __init__(self, group: ranks.Group) -> None:
        super().__init__()
        self._group = group

    def __deepcopy__(self, _: Any) -> "_OfModel":
        return _OfModel(self._group)

    @_torch.untraced
    def __call__(self, model: nn.Module, _: Any) -> None:
        if torch.is_grad_enabled():
            ddp = _torch.active_ddp()
            self._is_paused = ddp is not None and (
                not ddp.require_backward_grad_sync
                or _torch.averaged_by(ddp).issuperset(map(id, _replicas(model).values()))
            )
            self.watch(model)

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
        averager.watch(model)


class InDdp(_Averager):
    """A model's hook for one DDP, which is recognised by the `Charge` in its ignore list.

    It does for the ignored tables what DDP does for the other parameters: it broadcasts rank 0's
    weights at the first call, and averages the fused tables' gradients.
    """

    _ddp: Callable[[], Any] = record.nobody
    _is_due = False  # DDP expects a backward pass
    _may_repeat = False  # the last call expected one too, and may have several

    def __init__(self, model: nn.Module, weights: list[Tensor], name: Callable[[], Any]) -> None:
        super().__init__()
        self._name, self._handle = name, model.register_forward_pre_hook(self)
        self._weights, replicas = weights, set(_replicas(model).values())
        self._fused = [p for p in weights if p not in replicas]

    def leave(self) -> None:
        self.stop()
        self._handle.remove()

    def __call__(self, model: nn.Module, _: Any) -> None:
        if _torch.active_ddp() is not None:
            _untraced_call(self, model)
        elif self._may_repeat and torch.is_grad_enabled():
            self._may_repeat = False

    def _call(self, model: nn.Module) -> None:
        ddp, name = _torch.active_ddp(), self._name()
        if ddp.process_group.size() == 1 or not any(x is name for x in ddp.parameters_to_ignore):
            return
        if _torch.is_joining(ddp) and self._fused:
            raise NotImplementedError(
                "fused tables cannot follow DistributedDataParallel.join(); give the ranks equal "
                "numbers of batches"
            )
        if self._ddp() is None:  # nothing tells a model of its DDP sooner
            for weight in self._weights:
                rows = weight.detach().to(ranks.carrier([weight], ddp.process_group)).contiguous()
                dist.broadcast(rows, group=ddp.process_group, group_src=0)
                weight.detach().copy_(rows)
            self._ddp = weakref.ref(ddp)
        if torch.is_grad_enabled() and self._fused:
            self._may_repeat = ddp.require_backward_grad_sync
            self._is_due |= self._may_repeat
            self.watch(model)

    def average(self, model: nn.Module) -> None:
        is_due, self._is_due, ddp = self._is_due, False, self._ddp()
        if ddp is _torch.active_ddp():  # as in Lightning's manual optimisation
            is_due = ddp is not None and ddp.require_backward_grad_sync
        elif self._may_repeat:  # until the step
            is_due |= any(record.read(p).averaged_over for p in self._fused)
        if is_due and ddp is not None:
            average_gradients([p for p in self._fused if p.requires_grad], ddp.process_group)


_untraced_call = _torch.untraced_because(
    "DistributedDataParallel leaves fused tables to a hook; drop fullgraph=True, or fuse after it",
    InDdp._call,
)
