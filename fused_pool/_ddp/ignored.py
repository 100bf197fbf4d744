"""Tells DistributedDataParallel to ignore a model's tables, through the model's ignore list.

DDP reads that list once, as it wraps the model. The tables' names are computed only then, so they
are never stale.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._tables.protocol import Table
from .replicas import InDdp, whole_tables


def keep_out(model: nn.Module) -> None:
    """Have any DDP that wraps this very module ignore its sharded, replicated and fused tables."""
    if type(own := vars(model).get(_torch.DDP_IGNORES, ())) is not _Ignored:
        vars(model)[_torch.DDP_IGNORES] = _Ignored(model, own)


class _Ignored(list[str]):
    """The names that the user wants DDP to ignore. Iterating also yields the tables' names."""

    def __init__(self, model: nn.Module, own: Iterable[str]) -> None:
        super().__init__(own)
        self._model = weakref.ref(model)

    def __reduce_ex__(self, _: Any) -> Any:
        return list, (self.copy(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> list[str]:
        twin = memo.get(id(self._model()))
        return self.copy() if twin is None else _Ignored(twin, self.copy())

    def __iter__(self) -> Iterator[str]:
        names = self.copy()
        if (model := self._model()) is None:
            return iter(names)
        shards = [x for x in model.modules() if isinstance(x, Table) and x._is_shard]
        whole = [p for key, p in whole_tables(model).items() if key not in names]
        if ours := {*whole, *(x for own in shards for x in (*own.parameters(), *own.buffers()))}:
            parameters = list(model.named_parameters(remove_duplicate=False))
            named = *parameters, *model.named_buffers(remove_duplicate=False)
            # In one place, DDP names the model's own parameters with a leading dot.
            prefixes = "", ".", *_torch.WRAPPER_PREFIXES
            names += [prefix + key for key, x in named if x in ours for prefix in prefixes]
            is_bare = not any(p.requires_grad for key, p in parameters if key not in names)
            names.append(charge := Charge(f"fused_pool's tables in {id(names)}"))
            charge.__setstate__((model, whole, is_bare))
        return iter(names)


class Charge(str):
    """A dummy name in DDP's ignore list, which carries the tables' hooks for that DDP.

    DDP keeps the names, so the hooks last as long as it does, and are copied and pickled with it.
    """

    def __reduce_ex__(self, _: Any) -> Any:
        return Charge, (str(self),), self._state

    def __setstate__(self, state: tuple[nn.Module, list[Tensor], bool]) -> None:
        model, whole, is_bare = self._state = state
        if whole:
            hook = InDdp(model, whole, weakref.ref(self))
            weakref.finalize(self, hook.leave).atexit = False
        if is_bare:
            weakref.finalize(self, _StandIn(model).leave).atexit = False


class _StandIn(nn.Module):
    """Lends a dummy parameter to DDP, which refuses a model that has only ignored tables.

    DDP first lists the model's parameters, and then asks each module for its own. So the parameter
    shows in one listing, is given to any caller that asks this module directly, and leaves the
    model once DDP's reducer holds it.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        holder = next(x for x in model.modules() if _torch.parameters(x))
        self.lent = nn.Parameter(next(holder.parameters()).new_zeros(1, dtype=torch.float32))
        self._kept = weakref.ref(holder), self.lent
        holder.add_module("stand_in", self)

    def leave(self) -> None:
        if (holder := self._kept[0]()) is not None:
            others = {k: x for k, x in _torch.submodules(holder).items() if x is not self}
            vars(holder)[_torch.MODULES] = others  # a caller may be iterating over the old dict

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        yield "lent", self._kept[1]

    def named_modules(self, memo: Any = None, prefix: str = "", *_: Any, **__: Any) -> Any:
        if _torch.is_held_natively(self._kept[1]):
            return self.leave()
        yield prefix, self
        _torch.parameters(self).clear()
