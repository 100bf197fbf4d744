"""A table for raw ids, which gives each a row of its own and evicts the least recently used."""

import math
import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch
from .._core.bags import NO_PADDING, Bags, Lookup, Matrix, stored
from .._core.batch import Batch, with_sorted_ids
from .._core.changes import holding, reading
from .._core.checks import MAX_IDS, check_bounds
from .._core.forms import Call, check_dtype, read_call
from .._core.id_map import COUNTS, Mapped, draw_rows
from .._core.layout import Place
from .._core.modes import UNPOOLED, mode_named
from .._core.raw_ids import INT64, asked_id, integer
from .._grad import eviction
from .._pool import eager, route
from .._weight import record
from .._weight.journal import write_rows
from .._weight.writable import is_read_only
from . import wrappers
from .attributes import Scalar, shaped
from .driver import RAW_IDS
from .hashed_edits import HashedEdits
from .hashed_format import resharded
from .protocol import Trainable, Unpooled
from .recompute import is_recomputing

_SETTINGS = "padding_idx", "sparse", "admit_after", "init_std", "shrink_on_load"


class _Hashed(HashedEdits, is_base=True):
    """All of a hashed table but whether it pools."""

    _has_warned_of_eviction = False

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        sparse: bool = True,
        admit_after: int = 1,
        init_std: float = 1.0,
        seed: int | None = None,
        shrink_on_load: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self._use_backend(backend)
        self.init_std, self.shrink_on_load = init_std, shrink_on_load
        check_dtype(torch.float32 if dtype is None else dtype)
        self.capacity = integer("capacity", capacity, 1, MAX_IDS)
        self.embedding_dim = integer("embedding_dim", embedding_dim, 1, MAX_IDS)
        self.admit_after = integer("admit_after", admit_after, 1, 255)
        self.padding_idx = padding_idx
        if padding_idx is not None:
            self.padding_idx = integer("padding_idx", padding_idx, *INT64)
        if seed is None:
            with _torch.without_modes():  # such as FakeTensorMode
                seed = int(torch.randint(2**62, (), device="cpu"))
        self.seed = integer("seed", seed, *INT64)
        self.sparse = sparse
        shape = self.capacity, self.embedding_dim
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self._adopt(None)
        self.reset_parameters()
        if self.weight.is_meta:
            self._arrived, self.seed = {}, Scalar(self.seed)

    def resident(self) -> tuple[Tensor, Tensor]:
        """The ids that have a row, ``[n]``, and a copy of their vectors, ``[n, embedding_dim]``."""

        def read() -> tuple[Tensor, Tensor]:
            (rows, ids), vectors = self._map().owners(), self.weight.detach()
            result = ids.to(vectors.device), vectors.index_select(0, rows.to(vectors.device))
            self._confirm_rows()
            return result

        return holding([self._table_gate], read)

    @shaped(len(COUNTS))
    def counts(self) -> dict[str, int]:
        """The ``hits``, ``insertions`` and ``evictions`` in training. Each repeat is a hit."""
        return dict(zip(COUNTS, self._map().counts(), strict=True))

    def __len__(self) -> int:
        return reading([self._table_gate], lambda: len(self._id_map or ()))

    def __contains__(self, raw_id: Any) -> bool:
        ids = asked_id(raw_id)
        return self._map().find(ids, None).absent < len(ids)

    def extra_repr(self) -> str:
        mode = f", mode={self.mode!r}" if self._is_pooled else ""
        frozen = ", frozen=True" * self._has_frozen_ids
        return f"{self.capacity}, {self.embedding_dim}{mode}{frozen}{self._backend_repr()}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "admit_after":
            value = integer(name, value, 1, 255)
            if (id_map := vars(self).get("_id_map")) is not None:
                id_map.set_threshold(value)
        elif name == "init_std":
            if not 0 <= value < math.inf:
                raise ValueError(f"init_std = {value}; expected a finite number of at least 0")
            value = float(value)
        elif name == "shrink_on_load" and not isinstance(value, bool):
            raise TypeError(f"shrink_on_load must be True or False, not {value!r}")
        super().__setattr__(name, value)

    def _has_raw_ids(self) -> bool:
        return True

    def _why_untraced(self, weight: Tensor) -> str | None:
        return RAW_IDS

    def _read_call(self, call: Call, rows: Matrix) -> Lookup:
        lookup = read_call(call, rows, self._call_options(self.sparse), None, raw=True)
        if torch.compiler.is_exporting() and not self._calls_change_it():
            return lookup._replace(bags=self._exported(lookup.bags, rows.device))
        if not (table := stored(rows)).is_meta:
            if not (route.is_eager(table, lookup.bags.ids) and "weight" in _torch.parameters(self)):
                raise NotImplementedError(
                    "a hashed table needs real tensors and its own weight: it cannot be traced, "
                    "pruned, parametrized or used under torch.func, and is exported only in eval()"
                )
            self._check_capacity(table)
            if self._calls_change_it():
                wrappers.refuse_ddp(self, table)
            self._follow_rows(table)
            check_bounds(lookup.bags, self.capacity, self.embedding_dim)
        return lookup

    def _exported(self, bags: Bags, device: torch.device) -> Bags:
        """The bags by row number, through a copy of the map that is a constant of the graph."""
        with _torch.without_modes(), _torch.without_functions():
            self._confirm_rows()
            ids, rows, size = self._sorted_ids("cpu")
            ids = ids[: max(size, 1)].clone()
            rows = F.pad(rows[: len(ids)], (0, 1), value=self.capacity)
        places = with_sorted_ids(bags, ids.to(device), size, self.padding_idx).ids
        return bags._replace(ids=rows.to(device)[places], padding=self.capacity)

    def _check_batch(self, batch: Batch) -> None:
        if not _needs_mapping(batch):
            return
        self._confirm_rows()
        id_map, ids = self._map(), batch.ids()
        if is_recomputing():
            self._calls.check(id_map.find(ids, self.padding_idx), id_map)
        elif self._calls_change_it():
            if ids.numel() > self.capacity:
                id_map.check_room(ids, self.padding_idx)
            if (refusal := self._refusal()) and id_map.lacks_any(ids, self.padding_idx):
                raise refusal

    def _commit_batch(self, batch: Batch) -> list[Lookup]:
        if not _needs_mapping(batch):
            return batch.lookups
        (rows, absent, *_), table = self._rows(batch.ids()), batch.lookups[0].table
        lookups = batch.with_rows(table, rows, absent > 0)
        return [x if eager.is_plain(table, rows, x.weights) else _on_a_copy(x) for x in lookups]

    def _rows(self, ids: Tensor) -> Mapped:
        id_map, table, calls = self._map(), _torch.parameters(self)["weight"], self._calls
        record.mark_hashed(table, id_map)  # the Parameter may have been replaced
        if is_recomputing():
            self._table_misses.propose(0)
            calls.repeat(mapped := id_map.find(ids, self.padding_idx), id_map)
            return mapped
        if (version := _torch.version(table)) < 0 or version != calls.weight_version:
            calls.step()
        if self._calls_change_it():
            self._table_misses.propose(0)
            mapped = self._admit_batch(table, ids)
            id_map, version = self._map(), _torch.version(table)
        else:
            mapped = id_map.find(ids, self.padding_idx)
            self._table_misses.propose(mapped.absent - mapped.padded)
        calls.weight_version = version
        calls.note(mapped, id_map.clock)
        return mapped

    def _admit_batch(self, table: Tensor, ids: Tensor) -> Mapped:
        if self._intact_at is not None or self._arrived:
            self._confirm_rows()
        may_take = not (wrappers.is_under_fsdp(self) or is_read_only(table))
        clock = (id_map := self._ready_map(1)).clock
        evictions = (
            None if table.requires_grad or self._has_warned_of_eviction else id_map.counts()[2]
        )

        def renew(taken: Tensor, owners: Tensor) -> None:
            if taken.numel():
                draw = partial(draw_rows, table, taken, owners, self.seed, self.init_std)
                write_rows(table, taken, draw)
                eviction.forget(table, taken, id_map)

        def change() -> Mapped:
            mapped, *new = id_map.assign(ids, self.padding_idx, self._table_seal, may_take)
            renew(*new)
            return mapped

        def redo() -> None:
            with _torch.without_modes():
                renew(*id_map.recover(clock))

        try:
            mapped = self._table_gate.change(change, redo)
        except ValueError as error:
            if "another map" not in str(error):
                raise
            raise self._refusal() or error from None
        if evictions is not None and id_map.counts()[2] > evictions:
            self._has_warned_of_eviction = True
            warnings.warn(
                "a hashed table that needs no gradient has evicted an id, whose vector cannot be "
                "learnt again. Call freeze() or eval() on it to keep its ids",
                stacklevel=2,
            )
        return mapped

    def _repeats_counted(self) -> int:
        return self.admit_after

    def _shard_settings(self) -> list[Any]:
        own = (getattr(self, name) for name in _SETTINGS)
        return [*self._pooling_settings().values(), *own, self._has_frozen_ids]

    def _shard_seed(self) -> int:
        return self.seed

    def _make_shard(self, place: Place, seed: int, device: torch.device) -> Trainable:
        options: Any = {name: getattr(self, name) for name in _SETTINGS} | self._pooling_settings()
        shape = -(-self.capacity // place.world), self.embedding_dim
        shard = self._table_kind(
            *shape, **options, seed=seed, device=device, dtype=self.weight.dtype
        )
        shard._use_backend(self._table_backend)
        if self._id_map is not None:
            whole = self.state_dict(keep_vars=True)
            _, state = resharded(lambda name, _: whole[name].detach(), 1, place, shard.capacity)
            shard.load_state_dict(state)
            shard.seed = seed
        return shard.freeze(self._has_frozen_ids)


class HashedEmbeddingBag(_Hashed):
    """An `EmbeddingBag` for any 64-bit ids, in which no two ever share a row.

    In training, a new id takes a free row or that of the least recently used id, and the row starts
    afresh. In ``eval()`` or once frozen nothing changes, and unknown ids are left out.

    Args:
        capacity: the number of rows. A training batch with more distinct ids raises `ValueError`.
        padding_idx: a raw id that is left out, and never takes a row.
        admit_after: how often an id must have appeared to take a row, at most 255. Until then it
            is left out.
        init_std: new rows are normal with this deviation.
        seed: a new row depends only on this and its id. By default it is drawn from torch.
        shrink_on_load: take the state of a larger table, and keep its most recent ids.
        backend: one of `available_backends`, or None for the device's default.

    Attributes:
        weight: the ``[capacity, embedding_dim]`` rows.

    Raises:
        ValueError, TypeError: an argument is out of range, or of the wrong type.

    >>> table = HashedEmbeddingBag(capacity=2, embedding_dim=8)
    >>> _ = table(torch.tensor([[10**15, -7]])), table(torch.tensor([[-7, 42]]))
    >>> 42 in table, 10**15 in table
    (True, False)
    """

    def __init__(
        self,
        capacity: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        sparse: bool = True,
        admit_after: int = 1,
        init_std: float = 1.0,
        seed: int | None = None,
        shrink_on_load: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        backend: str | None = None,
    ) -> None:
        mode_named(mode)
        super().__init__(
            capacity,
            embedding_dim,
            padding_idx=padding_idx,
            sparse=sparse,
            admit_after=admit_after,
            init_std=init_std,
            seed=seed,
            shrink_on_load=shrink_on_load,
            device=device,
            dtype=dtype,
            backend=backend,
        )
        self.mode, self.include_last_offset = mode, include_last_offset


class HashedEmbedding(Unpooled, _Hashed):
    """An `Embedding` for any 64-bit ids: a `HashedEmbeddingBag` that does not pool.

    It has the same arguments, methods and state dict. An id without a row gives zeros: the padding
    id, one that is not yet admitted, and in ``eval()`` an unknown one.

    >>> HashedEmbedding(capacity=100, embedding_dim=8)(torch.tensor([[10**15, -7]])).shape
    torch.Size([1, 2, 8])
    """


def _needs_mapping(batch: Batch) -> bool:
    return not (stored(batch.lookups[0].table).is_meta or torch.compiler.is_exporting())


def _on_a_copy(lookup: Lookup) -> Lookup:
    """The lookup on a copy of its rows. Eviction may overwrite them before backward reads them."""
    table, weights, bags, options = lookup
    rows, ids = bags.ids.unique(return_inverse=True)
    singly = Bags(rows[:, None], None, None, False, bags.padding)
    copy = route.pool(Lookup(table, None, singly, options._replace(mode=UNPOOLED)))
    has_padding = len(rows) > 0 and int(rows[-1]) == bags.padding
    bags = bags._replace(ids=ids, padding=len(rows) - 1 if has_padding else NO_PADDING)
    return Lookup(copy, weights, bags, options._replace(sparse=False))
