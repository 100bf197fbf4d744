"""The module that a table or collection becomes when it is sharded."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._core.layout import Place
from .._tables.hashed_edits import HashedEdits
from .._tables.protocol import Trainable
from .._weight.shard_tensor import ShardTensor
from . import _call
from ._recent import Recent
from ._split import layout_of

SETTINGS = {"mode", "include_last_offset", "padding_idx", "sparse", "max_norm", "norm_type"}
SETTINGS |= {"admit_after", "init_std", "seed", "shrink_on_load", "columns"}
_NO_WEIGHT = "a sharded table has no whole weight"
_ONE_SHARE = (
    "holds only this rank's rows of a sharded table. Save with fused_pool.distributed.save on all "
    "the ranks; the manual's page on trainers shows how in Lightning and accelerate"
)


class Sharded(nn.Module):
    """A sharded table or collection. Its child is this rank's shard, named like ``rank0of2``.

    So the ranks' state dicts have different keys, and no tool can mistake them for replicas.
    """

    def __init__(self, shard: nn.Module, place: Place, group: ranks.Group, token: int) -> None:
        super().__init__()
        self._place, self._group = place, group
        self._token = token  # the same on all ranks, and different for every module and call
        self.add_module(f"rank{place.rank}of{place.world}", shard)
        self._mark_shards()

    def __getattr__(self, name: str) -> Any:
        if name in SETTINGS or name in ("num_embeddings", "embedding_dim", "reset_parameters"):
            return getattr(next(self.children()), name)
        if name == "weight":
            raise AttributeError(f"{_NO_WEIGHT}; call it on the ids instead")
        return super().__getattr__(name)

    def _mark_shards(self) -> None:
        self._recent = Recent()
        for name, table in layout_of(next(self.children()))[0].items():
            if isinstance(table, Trainable) and "_is_replica" not in vars(table):
                table._is_shard, table._place, table._shard_group = True, self._place, self._group
                table._shard_name = f"{self._token} {name}"
                table._prepare_table()

    def state_dict(self, *arguments: Any, keep_vars: bool = False, **options: Any) -> Any:
        # Trainers write the first rank's state dict, and take it for the model's.
        if self._place.world > 1 and not keep_vars:
            raise RuntimeError(f"this state dict {_ONE_SHARE}")
        state = super().state_dict(*arguments, keep_vars=keep_vars, **options)
        own = () if keep_vars else [key for key, x in state.items() if type(x) is ShardTensor]
        state.update({key: state[key].to_local() for key in own})
        return state

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._place.world > 1:
            raise RuntimeError(f"this pickle {_ONE_SHARE}")
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_recent"}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sharded":
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self._group)] = self._group
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(f"{_NO_WEIGHT}; set it before sharding")
        if name in SETTINGS and hasattr(shard := next(self.children()), name):
            return setattr(shard, name, value)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        stale = "columns", "_is_managed"  # which old pickles have
        super().__setstate__({k: x for k, x in state.items() if k not in stale})
        self._mark_shards()

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        forward = _untraced_forward if torch.compiler.is_compiling() else _call.forward
        return forward(self, arguments, keywords)

    # A hashed table's methods. In a collection, `table` names it.

    def remove(self, ids: Any, *, table: str | None = None) -> int:
        """Erase the ids that any rank gives, and return how many of them had a row."""
        return self._edited(table).remove(ids)

    def expire(self, older_than: int, *, table: str | None = None) -> int:
        """Remove the ids that no rank has used in its last batches, and return their number."""
        return self._edited(table).expire(older_than)

    def assign(self, ids: Any, vectors: Any, *, table: str | None = None) -> None:
        """Import every rank's ids and vectors. The ranks may give the same ones."""
        self._edited(table).assign(ids, vectors)

    def freeze(self, mode: bool = True, *, table: str | None = None) -> "Sharded":
        """Stop admission and eviction, which all the ranks must do alike."""
        self._hashed(table).freeze(mode)
        return self

    def misses(self, *, table: str | None = None) -> int:
        """How often the ranks have asked this one for an id that it does not know."""
        return self._hashed(table).misses()

    def _edited(self, name: str | None) -> HashedEdits:
        with ranks.together(self._group):
            table = self._hashed(name)
        return table

    def _hashed(self, name: str | None) -> HashedEdits:
        tables = layout_of(next(self.children()))[0]
        if not isinstance(table := tables.get(name or ""), HashedEdits):
            names = [key or None for key, x in tables.items() if isinstance(x, HashedEdits)]
            raise ValueError(f"table={name!r} is no hashed table of this module, which has {names}")
        return table


_untraced_forward = _torch.untraced_because(
    "a sharded table exchanges rows outside torch.compile's graph; drop fullgraph=True",
    _call.forward,
)
