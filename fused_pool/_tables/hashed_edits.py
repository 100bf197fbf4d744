"""The methods that edit a hashed table's ids: remove, expire, assign and freeze."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _torch
from .._core import ranks
from .._core.arrays import Array, as_table
from .._core.changes import Steps, commit, holding
from .._core.raw_ids import INT64, integer, read_raw_ids
from .._grad import eviction
from .._index.map import EDIT, Plan, drawing, drawn
from .._weight.journal import marking
from .._weight.published import unseen
from .._weight.writable import check_writable, writable
from . import wrappers
from .hashed_state import HashedState

_Self = TypeVar("_Self", bound="HashedEdits")


class HashedEdits(HashedState, is_base=True):
    """On a shard, `remove`, `expire` and `assign` are collectives over all the ranks' ids."""

    _has_frozen_ids = False

    def remove(self, ids: Any) -> int:
        """Erase these ids, and return how many of them had a row.

        Their rows are zeroed and free at once, and their optimizer state, their pending gradients
        and their counts towards ``admit_after`` are dropped. They count as ``evictions``.

        >>> table = fp.HashedEmbeddingBag(4, 2)
        >>> _ = table(torch.tensor([[7, 8]]))
        >>> table.remove([7, 99]), 7 in table
        (1, False)
        """
        with self._opening_edit("remove"):
            own = read_raw_ids(ids).flatten()
        (own,) = self._at_owners(own)
        return self._edit(lambda: (own,))

    def expire(self, older_than: int) -> int:
        """`remove` the ids that were in none of the last ``older_than`` training batches.

        >>> table = fp.HashedEmbeddingBag(4, 2)
        >>> _ = [table(torch.tensor([[x]])) for x in (7, 8, 9)]
        >>> table.expire(older_than=2), 7 in table, 8 in table
        (1, False, True)
        """
        with self._opening_edit(f"expire({older_than})"):
            batches = integer("older_than", older_than, 0, INT64[1])
        return self._edit(lambda: (self._id_index.current().older_than(batches),))

    def assign(self, ids: Any, vectors: Array) -> None:
        """Give ``[n]`` ids these ``[n, embedding_dim]`` vectors, such as pretrained ones.

        Each starts afresh as the most recently used, whatever ``admit_after`` says, and without the
        optimizer state or pending gradients that it had. A full table evicts, unless it is frozen.

        Raises:
            ValueError: the ids do not fit, or one is the padding id or has two different vectors.

        >>> table = fp.HashedEmbeddingBag(4, 2)
        >>> table.assign([10**15], torch.tensor([[1.0, 2.0]]))
        >>> table(torch.tensor([[10**15]])).tolist()
        [[1.0, 2.0]]
        """
        with self._opening_edit("assign"):
            pairs = self._read_pairs(ids, vectors)
        own, rows = self._at_owners(*pairs)
        self._edit(lambda: (own[:0], *self._with_room(*_distinct(own, rows))))

    def freeze(self: _Self, mode: bool = True) -> _Self:
        """Have calls treat the ids as in ``eval()``, whatever ``train()`` says. Returns the table.

        None is admitted, evicted or aged, while the rows that there are go on learning.

        >>> table = fp.HashedEmbeddingBag(4, 2).freeze()
        >>> table(torch.tensor([[7]])).tolist(), len(table)
        ([[0.0, 0.0]], 0)
        """
        if not isinstance(mode, bool):
            raise TypeError(f"mode must be True or False, not {mode!r}")
        self._has_frozen_ids = mode
        return self

    def _calls_change_it(self) -> bool:
        return self.training and not self._has_frozen_ids

    def _on_all_ranks(self) -> AbstractContextManager[None]:
        return ranks.together(self._shard_group) if self._is_shard else nullcontext()

    @contextmanager
    def _opening_edit(self, what: str) -> Iterator[None]:
        """Check the table, then the arguments in the block. An error is raised on all ranks."""
        with self._on_all_ranks():
            self._check_editable()
            yield
        own = self._shard_name, what
        if self._is_shard and set(ranks.gather_objects(own, self._shard_group)) != {own}:
            raise RuntimeError("the ranks must make the same change to the same table")

    def _at_owners(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if not self._is_shard:
            return tensors
        owners = self._place.owners(tensors[0])
        return tuple(ranks.deal(tensors, owners, self._shard_group))

    def _edit(self, arguments: Callable[[], tuple[Tensor, ...]]) -> int:
        """Make the change of `_prepare_edit` on all the ranks or none. Returns the rows freed."""

        def edit() -> int:
            with self._on_all_ranks():
                steps, freed = self._prepare_edit(*arguments())
            commit(steps, [self._id_index])
            return freed

        freed = holding([self._id_index], edit)
        return ranks.total(freed, self._shard_group) if self._is_shard else freed

    def _check_editable(self) -> None:
        table = _torch.parameters(self).get("weight")
        if table is None or table.is_meta or not _torch.is_eager():
            raise NotImplementedError(
                "a hashed table's ids can be changed only while it has its own weight, off the "
                "meta device, and outside tracing and dispatch modes"
            )
        self._check_movable(table)
        self._check_capacity(table)
        self._id_index.attach(table)
        self._confirm_rows()

    def _check_capacity(self, table: Tensor) -> None:
        if not table.shape[0] == self.capacity == self._id_index.capacity:
            raise ValueError(
                "capacity or the weight's rows have been changed; to grow a hashed table, "
                "build a larger one and load this one's state"
            )

    def _check_movable(self, table: Tensor) -> None:
        """Raise if this table's rows must not be given to other ids now."""
        wrappers.refuse_moves(self, table)
        check_writable(table)
        is_shared = table.is_cpu and unseen(table).untyped_storage().is_shared()
        if is_shared and not self._id_index.buffers["ids"].is_shared():
            raise ValueError(
                "a hashed table's weight is in shared memory, but its ids are not; call "
                "share_memory() on the module"
            )

    def _read_pairs(self, ids: Any, vectors: Array) -> tuple[Tensor, Tensor]:
        own, rows = read_raw_ids(ids), as_table("vectors", vectors)
        if not rows.is_floating_point() or rows.layout is not torch.strided or rows.is_meta:
            raise TypeError(f"vectors must be dense floats, not {rows.dtype} on {rows.device}")
        if own.dim() != 1 or rows.shape != (len(own), self.embedding_dim):
            raise ValueError(
                f"expected ids of shape [n] and vectors of shape [n, {self.embedding_dim}], not "
                f"{list(own.shape)} and {list(rows.shape)}"
            )
        if self.padding_idx is not None and (own == self.padding_idx).any():
            raise ValueError(f"{self.padding_idx} is the padding id, which takes no row")
        return own, rows.detach().to(self.weight.device, self.weight.dtype, copy=True)

    def _with_room(self, ids: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        if len(ids) > self.capacity:
            raise ValueError(f"{len(ids)} ids are more than the capacity of {self.capacity}")
        new, free = (
            self._id_index.current().find(ids).absent,
            self.capacity - self._id_index.map.size(),
        )
        if self._has_frozen_ids and new > free:
            raise ValueError(f"{new} ids are new, but the table is frozen with {free} free rows")
        return ids, vectors

    def _prepare_edit(
        self, gone: Tensor, ids: Tensor | None = None, vectors: Tensor | None = None
    ) -> tuple[Steps, int]:
        """The steps that remove ids and assign distinct ones, and how many rows they free."""
        table, ids = _torch.parameters(self)["weight"], gone[:0] if ids is None else ids
        plan = self._id_index.plan(EDIT, ids, None, self.admit_after, gone)
        assert plan.moves
        own, freed, given = writable(table), plan.moves.freed, plan.found.rows.long()
        writes: Steps = [partial(own.index_fill_, 0, freed.to(own.device), 0)] * bool(len(freed))
        if vectors is not None and len(given):
            writes.append(partial(own.index_copy_, 0, given.to(own.device), vectors))
        rows = torch.cat([freed, given])
        lost = rows[self._id_index.map.recency[rows] >= 0]
        return self._moving(plan, table, rows, writes, lost), len(freed)

    def _prepare_change(self, plan: Plan, table: Tensor) -> Steps:
        """The commit steps of a batch, in which new ids get their initial vectors."""
        if plan.moves is None:
            return self._id_index.applying(plan, [])
        self._check_movable(table)
        taken, owners, _, evicted = plan.moves
        writes = drawing(writable(table), taken, owners, self._id_index.seed, self.init_std)
        return self._moving(plan, table, taken, writes, taken[-evicted:] if evicted else ())

    def _moving(self, plan: Plan, table: Tensor, rows: Tensor, writes: Steps, lost: Any) -> Steps:
        """The commit steps of a plan that resets ``rows``, of which ``lost`` now have ids."""
        index, evicts = self._id_index, len(lost) > 0
        if evicts and index.may_have_other_optimizer(table):
            # Without any optimizer, the rows are as they were drawn.
            first = drawn(table, index.map.ids[lost], index.seed, self.init_std)
            if not writable(table)[lost].equal(first):
                raise ValueError(eviction.UNTRACKED)
        if writes:
            writes += marking(table, rows) + eviction.forgetting(table, rows, evicts)
        return index.applying(plan, writes)


def _distinct(ids: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Drop repeated pairs, which ranks that read one file give. Raise if two vectors differ."""
    distinct, places = ids.unique(return_inverse=True)
    if len(distinct) == len(ids):
        return ids, vectors
    positions = torch.arange(len(ids), device="cpu")
    first = distinct.scatter_reduce(0, places, positions, "amin", include_self=False)
    differs = ~vectors.isclose(vectors[first[places]], 0, 0, equal_nan=True).all(1).cpu()
    if differs.any():
        raise ValueError(f"the id {int(ids[differs][0])} is given two different vectors")
    kept = first.sort().values
    return ids[kept], vectors[kept]
