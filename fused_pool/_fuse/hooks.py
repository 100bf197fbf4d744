"""The optimizer hooks that step the fused tables, and keep the optimizer from stepping them again.

The pre-hook passes a closure to ``step()``, which is the only way to run after all the user's
pre-hooks and after the backward pass in the user's own closure. That closure steps the tables and
sets their gradients to None. The post-hook, which runs before the user's, puts the gradients back.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _torch
from .._core.changes import commit
from .._core.closures import followed_by
from .._grad.eviction import track_evictions
from .._weight.hidden import LOCK
from . import peers, step
from .table import Table, candidates


class Stepper:
    """Steps one optimizer's tables. The optimizer keeps it alive, through its hooks."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model = model
        self.places: list[tuple[Table, int]] = []  # each table, and the number of its group
        self._held: list[Tensor] = []  # the parameters, so that no id() is reused
        self._ids: list[list[int]] = []
        self._taken: list[tuple[Tensor, Any]] = []  # weights and their gradients
        self._states = 0  # how many parameters had optimizer state before this step
        self._review(optimizer)
        self._warn()
        self._lift()
        self._handles = (
            optimizer.register_step_pre_hook(self._before),
            _torch.first_post_hook(optimizer, self._after),
            optimizer.register_state_dict_pre_hook(self._open, prepend=True),
            optimizer.register_load_state_dict_post_hook(self._loaded),
        )

    def review(self, optimizer: Optimizer) -> None:
        """Find the optimizer's tables, and guard those that `fuse` can step."""
        self._review(optimizer)
        self._lift()

    def _review(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        if (ids := [list(map(id, group["params"])) for group in groups]) != self._ids:
            self._held, self._ids = [p for group in groups for p in group["params"]], ids
            self._find_tables()
            is_hashed = any(table.record.is_hashed for table, _ in self.places)
            if is_hashed and not isinstance(optimizer, torch.optim.LBFGS):
                track_evictions(optimizer)
        with _torch.without_subclasses():
            for table, number in self.places:
                table.review(optimizer, groups[number])

    def _find_tables(self) -> None:
        numbers = {key: number for number, own in enumerate(self._ids) for key in own}
        tables = {id(table.weight): table for table, _ in self.places}
        for name, weight, users in candidates(self.model):
            if id(weight) not in tables:
                tables[id(weight)] = Table(name, weight, users)
        self.places = [(table, numbers[key]) for key, table in tables.items() if key in numbers]
        for table, number in self.places:
            table.is_repeated = self._ids[number].count(id(table.weight)) > 1

    def _warn(self) -> bool:
        """Warn of each large table that is left to the optimizer. Return whether any is fused."""
        has_work = False
        for table, _ in self.places:
            if table.left is None:
                has_work = True
            elif table.left.remedy:
                table.warn_of_leaving()
        return has_work

    def _lift(self) -> None:
        for table, _ in self.places:
            if table.guard:
                table.guard.lift(table.is_table())

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for table, _ in self.places:
            table.release()
        self.places, self._held, self._ids = [], [], []

    @_torch.untraced
    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._review(optimizer)
        self._taken, self._states = [], len(optimizer.state)
        return followed_by(partial(self._step, optimizer), args, kwargs) if self._warn() else None

    @_torch.untraced
    def _step(self, optimizer: Optimizer) -> None:
        groups, grad_mode = optimizer.param_groups, torch.is_grad_enabled()
        try:
            _torch.set_grad_mode(False)
            each = (step.prepare(optimizer, groups[i], x) for x, i in self.places if not x.left)
            with LOCK, _torch.without_subclasses():
                peers.align([x for x, _ in self.places if not x.left])
                if jobs := list(filter(None, each)):
                    step.run(optimizer, jobs)
                self._taken = [(job.table.weight, job.table.weight.grad) for job in jobs]
                for weight, _ in self._taken:
                    weight.grad = None
        except BaseException:
            self._lift()
            raise
        finally:
            _torch.set_grad_mode(grad_mode)

    @_torch.untraced
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        taken, self._taken = self._taken, []
        for weight, grad in taken:
            weight.grad = grad
        if taken and len(optimizer.state) > self._states:
            refill = partial(optimizer.state.update, self._in_torchs_order(optimizer.state))
            commit([optimizer.state.clear, refill])
        self._lift()
        for table, number in self.places:
            if table.is_due:
                table.watch(optimizer, optimizer.param_groups[number])

    def _open(self, optimizer: Optimizer) -> None:
        """Catch up the rows and make the states plain, since a state dict will alias them."""
        for table, _ in self.places:
            if table.guard:
                table.guard.open()

    def _loaded(self, optimizer: Optimizer) -> None:
        for table, _ in self.places:
            table.own_states(optimizer)

    def _in_torchs_order(self, states: dict[Tensor, Any]) -> dict[Tensor, Any]:
        """The states, with this step's new ones in parameter order, as torch adds them."""
        order = [*list(states)[: self._states], *self._held, *states]
        return {p: states[p] for p in order if p in states}
