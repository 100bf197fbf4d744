"""A module whose rows are spread over the ranks."""

import copy
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._core.layout import Place
from .._grad import shares
from .._tables import wrappers
from .._tables.hashed_edits import HashedEdits
from .._tables.hooks import carry_over
from .._tables.protocol import Trainable
from . import _call, _ddp
from ._split import agree_on, describe, layout_of, split

SETTINGS = {"mode", "include_last_offset", "padding_idx", "sparse", "max_norm", "norm_type"}
SETTINGS |= {"admit_after", "init_std", "seed", "shrink_on_load", "columns"}
_ONE_SHARE = (
    "holds only this rank's rows of a sharded table. Save with fused_pool.distributed.save on all "
    "the ranks; the manual's page on trainers shows how in Lightning and accelerate"
)


class Sharded(nn.Module):
    """What `shard` returns. Its one child is this rank's shard, and is named after the rank.

    So the ranks' state dicts have different keys, and no tool can mistake them for replicas.
    """

    _is_managed = False  # by `shard_tables`, for use in DDP and in trainers

    def __init__(self, shard: nn.Module, place: Place, group: ranks.Group, token: int) -> None:
        super().__init__()
        self._place, self._group = place, group
        self._token = token  # the same on all ranks, and different for every module and call
        self.add_module(f"rank{place.rank}of{place.world}", shard)
        self._mark_shards()

    def __getattr__(self, name: str) -> Any:
        if name in SETTINGS or name in ("num_embeddings", "embedding_dim"):
            return getattr(next(self.children()), name)
        if name == "weight":
            raise AttributeError("a sharded table has no whole weight; call it on the ids instead")
        return super().__getattr__(name)

    def _mark_shards(self) -> None:
        for name, table in layout_of(next(self.children()))[0].items():
            if isinstance(table, Trainable) and "_is_replica" not in vars(table):
                table._shard_name, table._is_managed = f"{self._token} {name}", self._is_managed
                table._is_shard, table._place, table._shard_group = True, self._place, self._group
                shares.mark(table.weight, self._group, self._place.world, self._is_managed)
                wrappers.watch(table)
        if self._is_managed:
            _ddp.watch()

    def _manage(self) -> None:
        self._is_managed = True
        self._mark_shards()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Trainers write the first rank's state dict, and take it for the model's.
        if self._place.world > 1 and not keep_vars:
            if self._is_managed:
                raise RuntimeError(f"this state dict {_ONE_SHARE}")
            if any(map(wrappers.is_beside_ddp, layout_of(next(self.children()))[0].values())):
                warnings.warn(f"this state dict {_ONE_SHARE}", stacklevel=2)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._place.world > 1 and self._is_managed:
            raise RuntimeError(f"this pickle {_ONE_SHARE}")
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sharded":
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self._group)] = self._group
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SETTINGS and hasattr(shard := next(self.children()), name):
            return setattr(shard, name, value)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: x for k, x in state.items() if k != "columns"})  # once stored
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


def take_hooks(module: nn.Module, sharded: Sharded, keeps_weights: bool) -> None:
    name, depth = f"the {type(module).__name__}", 1 + keeps_weights
    carry_over(module, sharded, name, True, depth, keeps_weights)


def shard(module: nn.Module, group: ranks.Group = None) -> nn.Module:
    """Spread the rows of a plain or hashed table, pooled or not, or of a collection over the ranks.

    The result is a new module, called as ``module`` is, on each rank's own batch. Its parameters
    are this rank's rows, and their gradients are the mean over ranks, as DDP's are. All the ranks
    must call it and run its backward pass together. Bad input on one raises on all, with nothing
    changed. Tables on the meta device are initialised in their shards, and are never whole. The
    module's hooks carry over to the result. For a model in DDP or a trainer, use `shard_tables`.

    Raises:
        TypeError: the module is of another kind.
        ValueError: the ranks' modules differ, a table has ``scale_grad_by_freq`` or a tied weight,
            or a hashed table's ids would overflow a rank.

    >>> shard(fp.EmbeddingBag(1000, 8, sparse=True))(torch.tensor([[1, 2, 999]])).shape
    torch.Size([1, 8])
    """
    with ranks.together(group):
        lines = describe(module)
    token, seeds = agree_on(lines, [x._shard_seed() for x in layout_of(module)[0].values()], group)
    place = Place(dist.get_rank(group), dist.get_world_size(group))
    with ranks.together(group):
        own = split(module, place, seeds, group)
    take_hooks(module, sharded := Sharded(own, place, group, token), keeps_weights=False)
    if own is not (tables := layout_of(own)[0]).get(""):
        whole = layout_of(module)[0]
        for table, name in {table: name for name, table in tables.items()}.items():
            carry_over(whole[name], table, f"table {name!r}", with_backward=False)
    return sharded
