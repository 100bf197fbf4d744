"""One table of a fused model: whether `fuse` steps it, and the report of how it is stepped."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from .._backends import default
from .._backends.rules import Idle, Rule
from .._core.bags import HALF_DTYPES, TABLE_DTYPES
from .._core.pages import use_huge_pages
from .._grad.deferred import real, unmultiplied
from .._tables.protocol import Table as OurTable
from .._weight import gain, guard, record
from .._weight.gain import Cause
from .._weight.published import PublishedWeight
from .._weight.shard_tensor import shard_of
from ..optim._base import RowOptimizer
from ..optim._plan import Group
from . import idle, rules

_TALL = 16  # rows for each column, from which any other matrix may be a table

# These come without a remedy, since nothing is lost.
_SMALL = Cause("it is small, and would gain nothing")
_LAZY = Cause("SGD on its sparse gradient costs only the rows that are looked up")
_OWN_ROWS = Cause("it is hashed or sharded, which defer=True in fused_pool.optim serves")
_UNSHAPED = Cause("it has no rows yet")


class Table:
    """A weight that is or may be looked up by row, under one optimizer."""

    left: Cause | None = None  # why its optimizer steps it as without `fuse`
    # Set while `fuse` steps it. This package's modules need a guard only for rows to fall behind.
    claim: record.Claim | None = None
    guard: "guard.Guard | None" = None
    is_repeated = False  # its group lists it twice
    has_decay = False  # the last deferred gradient had an L2 term
    # Statistics of the steps that could have left its idle rows behind.
    lazy_steps = sweeps = 0  # the first is always a sweep, and is not counted
    swept_by: Cause | None = None  # the reason for the last sweep
    is_due = False  # this step is a sweep, so its states are to be watched after it
    counted: tuple[Any, int, int] = None, 0, 0  # a count of steps on a GPU, its version and value

    def __init__(self, name: str, weight: Tensor, users: list[Any]) -> None:
        self.name, self.weight, self.record = name, weight, record.hold(weight)
        self.record.name = name
        self.users = users  # its embedding modules. Without any, it is a table once looked up
        self.is_sparse = bool(users) and all(getattr(x, "sparse", False) for x in users)
        self.was_sparse = self.is_sparse  # the last deferred gradient

    def is_table(self) -> bool:
        return bool(self.users) or self.record.is_looked_up

    def review(self, optimizer: Optimizer, group: Group) -> None:
        """Decide again whether `fuse` steps this table: it may have been moved, cast or resized."""
        self.left = self._why_left(optimizer, group)
        if self.left:
            return self.release() if self.claim else None
        if self.claim is None:
            use_huge_pages(self.weight)
            self.claim = record.claim(self.record)
            self.claim.is_fused = True
            self.record.is_looked_up |= bool(self.users)  # so that any dense step is a loss
        is_bare = any(isinstance(x, OurTable) for x in self.users) and (
            self.is_sparse
            or _any_rule(optimizer, group).idle() is Idle.STAYS
            or self.why_never_lazy(optimizer, group)
        )
        self.guard = None if is_bare else guard.guard(self.weight)

    def release(self) -> None:
        """Leave the weight and its gradient plain, unless another optimizer defers it too."""
        had_claim, self.claim, self.guard = bool(self.claim), None, None
        if had_claim and not self.record.claim():
            self.weight.grad = real(self.weight.grad)

    def warn_of_leaving(self) -> None:
        learns = self.is_table() and self.weight.requires_grad
        if self.left and learns and not self.record.has_warned:
            gain.warn(self.record, self.name, self.left.here())

    def _why_left(self, optimizer: Optimizer, group: Group) -> Cause | None:
        weight, kind = self.weight, type(optimizer)
        if self.is_sparse and kind is torch.optim.SGD and not group["momentum"]:
            if (grad := weight.grad) is None or grad.is_sparse:
                return _LAZY
            self.is_sparse = False  # it has another use, such as an L2 term
        if type(weight) is nn.UninitializedParameter:
            return _UNSHAPED
        if not gain.is_large(weight, kind is torch.optim.SGD or bool(group.get("fused"))):
            return _SMALL
        if self.record.is_hashed or shard_of(weight):
            return _OWN_ROWS
        if type(weight) not in (nn.Parameter, guard.GuardedWeight, PublishedWeight):
            return Cause(
                f"its weight is a {type(weight).__name__}",
                "On several ranks, use fused_pool.distributed.shard_tables",
            )
        if weight.is_meta:
            return _UNSHAPED
        if weight.dim() != 2 or weight.layout is not torch.strided or not weight.is_contiguous():
            return Cause("its rows are not contiguous", "Give it a contiguous weight")
        if not (weight.is_cpu or default(weight).is_queued):
            return Cause(
                f"the triton back end does not serve {weight.device}",
                "`python -m fused_pool` gives the reason",
            )
        if self.is_repeated:
            return Cause("its optimizer lists it twice, and so steps it twice", "List it once")
        is_ours = kind.step is RowOptimizer.step
        if weight.dtype not in TABLE_DTYPES or (weight.dtype in HALF_DTYPES and not is_ours):
            return Cause(
                f"we do not follow {kind.__name__}'s steps in {weight.dtype}",
                "Keep the table in float32, also under autocast, or use fused_pool.optim",
            )
        return None if is_ours else self._why_unfit(optimizer, group)

    def _why_unfit(self, optimizer: Optimizer, group: Group) -> Cause | None:
        name = type(optimizer).__name__
        if type(optimizer) not in rules.KNOWN:
            known = ", ".join(x.__name__ for x in rules.KNOWN)
            remedy = f"Give the table to one of torch's {known}; if it wraps one, give that to fuse"
            return Cause(f"we lack {name}'s rule", remedy)
        if lacking := rules.lacking(optimizer, group):
            remedy = "Turn that off for the table's group; for CUDA graphs, use fused_pool.optim"
            return Cause(f"we lack {name}'s setting {lacking[0]}", remedy)
        if self.is_sparse and not rules.takes(optimizer, group, True):
            return Cause(
                f"we do not follow {name} on sparse gradients with these settings",
                "Give the table sparse=False, or use fused_pool.optim",
            )
        return None

    def note_gradient(self, grad: Tensor) -> None:
        """Remember what the cost of a deferred step depends on."""
        if pending := unmultiplied(grad):
            self.was_sparse, self.has_decay = pending.is_sparse(), bool(pending.decay)

    def why_never_lazy(self, optimizer: Optimizer, group: Group) -> Cause | None:
        """Why this optimizer's steps can never leave the idle rows behind, or None if they can."""
        is_on_device = (optimizer.defaults | group).get("capturable") and default(
            self.weight
        ).is_queued
        return idle.why_never(_any_rule(optimizer, group), self.weight, bool(is_on_device))

    def note_way(self, swept_by: Cause | None) -> None:
        """Count a lazy step if ``swept_by`` is None, and else a sweep with that cause."""
        self.is_due = swept_by is not None
        if swept_by is None:
            self.lazy_steps += 1
        else:
            self.sweeps += swept_by is not idle.STARTING or self.swept_by is not None
            self.swept_by = swept_by

    def watch(self, optimizer: Optimizer, group: Group) -> None:
        """After a sweep, watch the optimizer state for uses, so that the next step may be lazy."""
        self.is_due, state = False, optimizer.state.get(self.weight, {})
        states = rules.states_for(_any_rule(optimizer, group), state, self.weight)
        if self.guard and states is not None:
            self.guard.behind.watch([x for x in states if x is not None])

    def own_states(self, optimizer: Optimizer) -> None:
        """Copy loaded states out of a mapped file, where their rows could never stay behind."""
        state = optimizer.state.get(self.weight, {}) if self.guard else {}
        for name, x in state.items():
            is_rows = type(x) is Tensor and x.is_cpu and x.layout is torch.strided and x.dim()
            if is_rows and not (x.is_shared() or _torch.is_private(x)):
                state[name] = x.clone()

    def way(self, optimizer: Optimizer, group: Group) -> str:
        """Describe how the table is stepped and what that costs, for the report of `Fusion`."""
        if self.left:
            return f"left to its optimizer: {self.left}"
        if not self.is_table():
            return "left to its optimizer: it has not been looked up"
        rows, own = f"all {len(self.weight):,} rows", self.record
        cost = "only the rows that are looked up"
        if self.has_decay:
            cost = f"a read and a copy for its L2 term, and one pass over {rows}"
        elif self.was_sparse or _any_rule(optimizer, group).idle() is Idle.STAYS:
            pass
        elif cause := self.why_never_lazy(optimizer, group):
            cost = f"one pass over {rows}, because {cause}"
        elif self.sweeps and (cause := self.swept_by):
            why = ". ".join(filter(None, (f"because {cause}", cause.remedy)))
            share = f"{self.sweeps:,} of {self.sweeps + self.lazy_steps:,} steps"
            some = f"{cost}, but in {share} one pass over {rows}, last {why}"
            cost = some if self.lazy_steps else f"one pass over {rows}, {why}"
        if not own.losses:
            return f"deferred; a step costs {cost}"
        loss = f"several passes over {rows}: {own.last_cause}"
        if kept := own.steps - own.losses:
            return f"deferred in {kept:,} of {own.steps:,} steps, at {cost}; the others cost {loss}"
        return f"not deferred; a step costs {loss}"


def _any_rule(optimizer: Optimizer, group: Group) -> Rule:
    """The group's rule with a learning rate of 1, since the true rate may be 0 or on a GPU."""
    return rules.rule_for(optimizer, group | {"lr": 1}, None, 1)


def candidates(model: nn.Module) -> Iterator[tuple[str, Tensor, list[nn.Module]]]:
    """Yield each parameter that is or may be a table, with its name and its embedding modules."""
    users: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag | OurTable):
            # A weight that is computed, as under pruning, is looked up in place of these.
            own = _torch.parameters(module).get("weight")
            for parameter in module.parameters() if own is None else [own]:
                users.setdefault(id(parameter), []).append(module)
    for name, x in model.named_parameters():
        is_tall = not nn.parameter.is_lazy(x) and x.dim() == 2 and len(x) >= _TALL * x.shape[1]
        if id(x) in users or (is_tall and gain.is_large_anywhere(x)):
            yield _torch.without_compile_prefix(name), x, users.get(id(x), [])
