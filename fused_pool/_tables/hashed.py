"""A table for raw ids, which gives each a row of its own and evicts the least recently used."""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch
from .._core.bags import NO_PADDING, Bags, Lookup, Matrix, new
from .._core.bags import stored as tensor_of
from .._core.batch import Batch, with_sorted_ids
from .._core.changes import commit, holding, reading
from .._core.checks import MAX_IDS, check_bounds
from .._core.forms import Call, check_dtype, read_call
from .._core.layout import Place
from .._core.modes import UNPOOLED, mode_named
from .._core.pages import use_huge_pages
from .._core.raw_ids import INT64, asked_id, integer
from .._extension import kernels
from .._grad import eviction
from .._index import stored
from .._index.map import BATCH, FILL, Found, Moves, Plan
from .._pool import direct, eager, route
from .._weight.published import unseen
from .._weight.record import nobody, records
from . import wrappers
from .driver import RAW_IDS
from .hashed_edits import HashedEdits
from .protocol import Trainable, Unpooled

_SETTINGS = "padding_idx", "sparse", "admit_after", "init_std", "shrink_on_load"


class _CallableBuffer:
    """Lets a method share a buffer's name: the attribute is that buffer, made callable."""

    class Bound(Tensor):
        __torch_function__ = _torch.no_torch_function
        __call__: Any = property(attrgetter("method"))

    def __init__(self, method: Callable[[Any], Any]) -> None:
        self._method = method

    def __get__(self, table: Any, _: Any = None) -> Any:
        if table is None:
            return self._method
        own: Any = _torch.buffers(table)[self._method.__name__].as_subclass(self.Bound)
        own.method = partial(self._method, table)
        return own


class _Hashed(HashedEdits, is_base=True):
    """The base of both hashed tables, which differ only in whether they pool."""

    seed: Any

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
        self.admit_after, self.padding_idx, self.sparse = admit_after, padding_idx, sparse
        if seed is None:
            with _torch.without_modes():  # such as FakeTensorMode
                seed = int(torch.randint(2**62, (), device="cpu"))
        self._table_gate = self._id_index = self._new_index()
        _torch.buffers(self).update(stored.empty(0, 0))
        self.seed = seed
        shape = self.capacity, self.embedding_dim
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        use_huge_pages(self.weight)
        self.reset_parameters()

    def resident(self) -> tuple[Tensor, Tensor]:
        """The ids that have a row, ``[n]``, and a copy of their vectors, ``[n, embedding_dim]``."""

        def read() -> tuple[Tensor, Tensor]:
            self._confirm_rows()
            (rows, ids), vectors = self._id_index.current().owners(), unseen(self.weight)
            return ids.to(vectors.device), vectors.index_select(0, rows.to(vectors.device))

        return holding([self._id_index], read)

    @_CallableBuffer
    def counts(self) -> dict[str, int]:
        """The ``hits``, ``insertions`` and ``evictions`` in training. Each repeat is a hit."""
        with self._id_index.lock:
            size, (hits, insertions, _) = len(self), _torch.buffers(self)["counts"].tolist()
        return {"hits": hits, "insertions": insertions, "evictions": insertions - size}

    def __len__(self) -> int:
        index = self._id_index
        return reading([index], lambda: index.current().size()) if self._has_values() else 0

    def __contains__(self, raw_id: Any) -> bool:
        ids, index = asked_id(raw_id), self._id_index
        if not len(self):
            return False
        return reading([index], lambda: index.current().find(ids).absent) < len(ids)

    def extra_repr(self) -> str:
        mode = f", mode={self.mode!r}" if self._is_pooled else ""
        frozen = ", frozen=True" * self._has_frozen_ids
        return f"{self.capacity}, {self.embedding_dim}{mode}{frozen}{self._backend_repr()}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "admit_after":
            value = integer(name, value, 1, 255)
            if index := vars(self).get("_id_index"):
                index.make_room(stored.room_for(index.capacity, value))
        elif name == "padding_idx" and value is not None:
            value = integer(name, value, *INT64)
        elif name == "seed" and not isinstance(value, Tensor):
            self._id_index.seed = integer(name, value, *INT64)
            value = torch.full((), self._id_index.seed, device="cpu")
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

    def _call_directly(self, weight: Tensor, ids: Tensor, rest: Any) -> Tensor | None:
        index, options = self._id_index, self._call_options(self.sparse)
        if not (index.is_settled and records.get(id(weight), nobody)() is index.record):
            return None
        if _torch.is_within_more() or not weight.shape[0] == self.capacity == index.capacity:
            return None
        if not self.training or self._has_frozen_ids:
            return self._read_directly(weight, ids, rest, options)
        offsets, lengths, weights, open_end = rest
        if not (weight.requires_grad and torch.is_grad_enabled() and weight.is_cpu):
            return None
        if weights is not None or options.backend or index.calls or not index.is_on_host:
            return None
        with index.lock:
            if not index.is_current():
                return None
            own, clock = index.map, index.generation + 2 - index.map.born
            plan = kernels.map_plan(
                own, ids, self.padding_idx, BATCH, self.admit_after, None, clock
            )
            if isinstance(plan, str):
                return None
            (rows, absent, _, _), number, moves = plan
            call = [(weight, rows, *rest, direct.GAPS if absent else None, options)]
            if moves is None:
                if (out := direct.pool(call)) is not None:
                    kernels.map_apply(own, number, rows, clock)
                return out
            # New rows are drawn before they are pooled, so all else is checked first.
            if not (type(offsets) in direct.BOUNDS and type(lengths) in direct.BOUNDS):
                return None
            bags = new(Bags, (rows, offsets, lengths, open_end, NO_PADDING))
            is_flat = ids.dim() <= (2 if offsets is None else 1) and ids.dim() > 0
            if not is_flat or (self._is_pooled and kernels.check_bounds(bags)):
                return None
            plan = new(Plan, (new(Found, plan[0]), number, new(Moves, moves)))
            commit(self._prepare_change(plan, weight), [index])
            return direct.pool(call)

    def _read_call(self, call: Call, rows: Matrix) -> Lookup:
        lookup = read_call(call, rows, self._call_options(self.sparse), None, raw=True)
        if torch.compiler.is_exporting() and not self._calls_change_it():
            return lookup._replace(bags=self._exported(lookup.bags, rows.device))
        if not (table := tensor_of(rows)).is_meta:
            if not (route.is_eager(table, lookup.bags.ids) and "weight" in _torch.parameters(self)):
                raise NotImplementedError(
                    "a hashed table needs real tensors and its own weight: it cannot be traced, "
                    "pruned, parametrized or used under torch.func, and is exported only in eval()"
                )
            self._check_capacity(table)
            wrappers.refuse_ddp(self, table)
            check_bounds(lookup.bags, self.capacity, self.embedding_dim)
        return lookup

    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        # An exporter comes here to list the buffers, and then puts stand-ins in their place.
        if not torch.compiler.is_dynamo_compiling() and type(self.ids) is Tensor:
            self._id_index.listed = _torch.buffers(self).copy()
        return super().named_modules(*arguments, **options)

    def _exported(self, bags: Bags, device: torch.device) -> Bags:
        """The bags by row number, through a copy of the ids that is a constant of the graph."""
        with _torch.without_modes(), _torch.without_functions():
            rows, ids = self._id_index.exported().owners()
            (ids, order), size = ids.sort(), len(ids)
            ids = F.pad(ids, (0, int(not size)))
            rows = F.pad(rows[order], (0, len(ids) + 1 - size), value=self.capacity)
        places = with_sorted_ids(bags, ids.to(device), size, self.padding_idx).ids
        return bags._replace(ids=rows.to(device)[places], padding=self.capacity)

    def _check_batch(self, batch: Batch) -> None:
        if _needs_mapping(batch):
            batch.prepared = self._prepare_rows(batch.ids())

    def _commit_batch(self, batch: Batch) -> list[Lookup]:
        if not _needs_mapping(batch):
            return batch.lookups
        rows, absent, *_ = (batch.prepared or self._prepare_rows(batch.ids()))()
        lookups = batch.with_rows(table := batch.lookups[0].table, rows, absent > 0)
        return [x if eager.is_plain(table, rows, x.weights) else _on_a_copy(x) for x in lookups]

    def _prepare_rows(self, ids: Tensor) -> Callable[[], Found]:
        """Check and prepare a batch's changes to the table. Returns a function that commits."""
        index, weight = self._id_index, _torch.parameters(self)["weight"]
        changes, is_repeat = self._calls_change_it(), _torch.backward_pass() != -1
        learns = weight.requires_grad and (
            torch.is_grad_enabled() or _torch.is_in_recorded_function()
        )
        self._settle(weight, changes, learns)
        if changes and not is_repeat:
            plan = index.plan(BATCH if learns else FILL, ids, self.padding_idx, self.admit_after)
            found, steps = plan.found, self._prepare_change(plan, weight)
        else:
            found, steps, plan = index.map.find(ids, self.padding_idx), [], None
            if is_repeat:
                index.calls.check(found, index.map, index.loaded_at)

        def finish() -> Found:
            index.misses.propose(0 if is_repeat or (changes and learns) else found.unknown)
            if is_repeat:
                index.calls.repeat(found)
                return found
            if (version := _torch.version(weight)) < 0 or version != index.weight_version:
                index.calls.step()
            if plan:
                commit(steps, [index] if plan.moves else [])
            index.weight_version = _torch.version(weight)
            if _torch.may_be_recomputed():
                index.calls.note(found, index.generation)
            return found

        return finish

    def _settle(self, weight: Tensor, changes: bool, learns: bool) -> None:
        """Check for what may have happened since the last call: a load, a new weight, an init."""
        index = self._id_index
        if records.get(id(weight), nobody)() is not index.record:
            index.attach(weight)  # the Parameter has been replaced
        self._confirm_rows()
        if index.is_settled:
            return
        if index.is_displaced and self.training and learns:
            raise ValueError(eviction.UNTRACKED)
        if is_unused := not stored.batches_of(index.map.counts):
            self._check_initialisation(weight, changes)
        index.is_idle = is_unused and not (self.training or self._has_frozen_ids)
        index.note_states(index.is_loaded or (learns and changes))  # else a load may be to come
        index.is_settled = not (is_unused or index.is_displaced or wrappers.is_under_fsdp(self))

    def _repeats_counted(self) -> int:
        return self.admit_after

    def _shard_settings(self) -> list[Any]:
        own = (getattr(self, name) for name in _SETTINGS)
        return [*self._pooling_settings().values(), *own, self._has_frozen_ids]

    def _shard_seed(self) -> int:
        return self._id_index.seed if self.seed.is_meta else int(self.seed)

    def _make_shard(self, place: Place, seed: int, device: torch.device) -> Trainable:
        options: Any = {name: getattr(self, name) for name in _SETTINGS} | self._pooling_settings()
        shape = -(-self.capacity // place.world), self.embedding_dim
        shard = self._table_kind(
            *shape, **options, seed=seed, device=device, dtype=self.weight.dtype
        )
        shard._use_backend(self._table_backend)
        if self._has_values() and stored.batches_of(self._id_index.current().counts):
            whole = self.state_dict()
            shard.load_state_dict(stored.resharded(lambda x, _: whole[x], 1, place, shape[0])[1])
            shard.seed = seed
        elif self._has_values():
            self._check_initialisation(self.weight, True)
        return shard.freeze(self._has_frozen_ids)


class HashedEmbeddingBag(_Hashed):
    """An `EmbeddingBag` for any 64-bit ids, in which no two ever share a row.

    In training, a new id takes a free row or that of the least recently used id, and the row starts
    afresh. A call that cannot learn, as under ``no_grad``, evicts no id. In ``eval()`` or once
    frozen nothing changes, and unknown ids are left out.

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
        ids: a buffer with the raw id of each row, or 0 if the row is free.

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
    return not (tensor_of(batch.lookups[0].table).is_meta or torch.compiler.is_exporting())


def _on_a_copy(lookup: Lookup) -> Lookup:
    """The lookup on a copy of its rows. Eviction may overwrite them before backward reads them."""
    table, weights, bags, options = lookup
    rows, ids = bags.ids.unique(return_inverse=True)
    singly = Bags(rows[:, None], None, None, False, bags.padding)
    copy = route.pool(Lookup(table, None, singly, options._replace(mode=UNPOOLED)))
    has_padding = len(rows) > 0 and int(rows[-1]) == bags.padding
    bags = bags._replace(ids=ids, padding=len(rows) - 1 if has_padding else NO_PADDING)
    return Lookup(copy, weights, bags, options._replace(sparse=False))
