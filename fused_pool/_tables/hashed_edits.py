"""What a hashed table's owner may do to its ids: remove, expire, import and freeze them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _torch
from .._core import ranks
from .._core.arrays import Array, as_table
from .._core.changes import holding
from .._core.id_map import IdMap
from .._core.raw_ids import INT64, integer, read_raw_ids
from .._grad import eviction
from .._weight import record
from .._weight.journal import write_rows
from .._weight.writable import check_writable, writing
from . import wrappers
from .hashed_state import UNDER_FSDP, HashedState

_Self = TypeVar("_Self", bound="HashedEdits")


class HashedEdits(HashedState, is_base=True):
    """On a shard the first three methods are collectives, which take the ids of all the ranks."""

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
        return self._sum_over_ranks(holding([self._table_gate], partial(self._edit_ids, own)))

    def expire(self, older_than: int) -> int:
        """`remove` the ids that were in none of the last ``older_than`` training batches.

        >>> table = fp.HashedEmbeddingBag(4, 2)
        >>> _ = [table(torch.tensor([[x]])) for x in (7, 8, 9)]
        >>> table.expire(older_than=2), 7 in table, 8 in table
        (1, False, True)
        """
        with self._opening_edit(f"expire({older_than})"):
            batches = integer("older_than", older_than, 0, INT64[1])

        def expire() -> int:
            return self._edit_ids(self._map().older_than(batches))

        return self._sum_over_ranks(holding([self._table_gate], expire))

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

        def assign() -> None:
            with self._on_all_ranks():
                distinct = _distinct(own, rows)
                self._check_room(distinct[0])
            self._edit_ids(own[:0], *distinct)

        holding([self._table_gate], assign)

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
        """Check the table, and then in the block the arguments. Ranks fail together."""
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

    def _sum_over_ranks(self, count: int) -> int:
        return ranks.total(count, self._shard_group) if self._is_shard else count

    def _check_editable(self) -> None:
        if wrappers.is_under_fsdp(self):
            raise ValueError(UNDER_FSDP)
        if wrappers.is_under_ddp(self):
            raise ValueError(
                "DistributedDataParallel needs every rank's ids in the same rows; change them "
                "before wrapping the table, or spread it with fused_pool.distributed.shard"
            )
        table = _torch.parameters(self).get("weight")
        if table is None or table.is_meta or not _torch.is_eager():
            raise NotImplementedError(
                "a hashed table's ids can be changed only while it has its own weight, off the "
                "meta device, and outside tracing and dispatch modes"
            )
        check_writable(table)
        self._check_capacity(table)
        self._follow_rows(table)
        holding([self._table_gate], self._confirm_rows)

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

    def _check_room(self, ids: Tensor) -> None:
        if len(ids) > self.capacity:
            raise ValueError(f"{len(ids)} ids are more than the capacity of {self.capacity}")
        new, free = self._map().find(ids, None).absent, self.capacity - len(self._map())
        if self._has_frozen_ids and new > free:
            raise ValueError(f"{new} ids are new, but the table is frozen with {free} free rows")

    def _edit_ids(
        self, gone: Tensor, ids: Tensor | None = None, vectors: Tensor | None = None
    ) -> int:
        """Remove ids and assign other, distinct ones, as one change. Returns how many it freed."""
        id_map, table = self._ready_map(2), _torch.parameters(self)["weight"]
        record.mark_hashed(table, id_map)
        freed, clock = id_map.rows_of(gone).unique(), id_map.clock
        freed, new = freed[freed != self.capacity], gone[:0] if ids is None else ids
        moves_rows = len(freed) + len(new) > 0  # else tables that share the rows are not concerned

        def change() -> None:
            if moves_rows:
                self._table_seal.open_cut()
            # The clock says how far a change that was cut short has come.
            if id_map.read_clock() == clock:
                id_map.remove(gone)
            if id_map.clock == clock + 1:
                _renew(table, freed, None, id_map)
                id_map.insert(new)
            if moves_rows:
                _renew(table, id_map.rows_of(new), vectors, id_map)
                id_map.note_change()
                self._table_seal.cut(len(id_map), id_map.counts()[2])

        self._table_gate.change(change, change)
        return len(freed)


def _renew(table: Tensor, rows: Tensor, vectors: Tensor | None, id_map: IdMap) -> None:
    """Overwrite the rows that the map's last change took or freed."""

    def write() -> None:
        with writing(table):
            own, where = table.detach(), rows.to(table.device)
            own.index_fill_(0, where, 0) if vectors is None else own.index_copy_(0, where, vectors)

    if len(rows):
        write_rows(table, rows, write)
        eviction.forget(table, rows, id_map)


def _distinct(ids: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's first appearance. Ranks that read one file all give the same pairs."""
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
