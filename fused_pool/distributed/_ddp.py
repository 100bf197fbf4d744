"""Tells DistributedDataParallel to leave a model's tables alone, through the model's own list.

DDP reads that list once, as it wraps the model. Only then is it worked out, so it is never stale.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import _torch
from .._tables.protocol import Table
from . import _replicas


def keep_out(model: nn.Module) -> None:
    """Have any DDP that wraps this very module ignore its sharded, replicated and fused tables."""
    if type(own := vars(model).get(_torch.DDP_IGNORES, ())) is not _Ignored:
        vars(model)[_torch.DDP_IGNORES] = _Ignored(model, own)


class _Ignored(list[str]):
    """The user's own names of what DDP is to ignore. Whoever goes through them also gets ours."""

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
        whole = {k: p for k, p in _replicas.whole_tables(model).items() if k not in names}
        ours = {
            *whole.values(),
            *(x for own in shards for x in (*own.parameters(), *own.buffers())),
        }
        every = {"remove_duplicate": False}
        named = [*model.named_parameters(**every), *model.named_buffers(**every)]  # type: ignore[arg-type]
        # In one place, DDP names the model's own parameters with a leading dot.
        prefixes = "", ".", *_torch.WRAPPER_PREFIXES
        names += [prefix + key for key, x in named if x in ours for prefix in prefixes]
        if whole:
            _replicas.await_ddp(model, list(whole))
        learners = [x for key, x in named if x.requires_grad]
        if ours and not any(x.requires_grad for key, x in named if key not in names):
            _StandIn.lend(model, next(iter(learners or ours)))
        return iter(names)


class _StandIn(nn.Module):
    """Lends a parameter to DDP, which refuses a model that has nothing but our tables.

    DDP first lists the model's parameters, and then asks each module for its own. So it shows in
    one listing, answers whoever asks it directly, and leaves once DDP's reducer has the parameter.
    """

    def __init__(self, holder: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.lent = nn.Parameter(like.new_zeros(1))
        self._kept = holder, self.lent

    @classmethod
    def lend(cls, model: nn.Module, weight: Tensor) -> None:
        own = (x for x in model.modules() if id(weight) in map(id, _torch.parameters(x).values()))
        holder = next(own, model)
        holder.add_module("stand_in", cls(holder, weight))

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, nn.Parameter]]:
        yield "lent", self._kept[1]

    def named_modules(self, memo: Any = None, prefix: str = "", *_: Any, **__: Any) -> Any:
        holder, lent = self._kept
        if _torch.is_held_natively(lent):  # a new dict, since the old one is being gone through
            others = {k: x for k, x in _torch.submodules(holder).items() if x is not self}
            vars(holder)[_torch.MODULES] = others
            return
        yield prefix, self
        _torch.parameters(self).clear()
