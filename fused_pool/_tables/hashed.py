"""A table for raw ids, which gives each a row of its own and evicts the least recently used."""

import math
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _torch
from .._core.bags import NO_PADDING, Bags, Lookup, Matrix, stored
from .._core.batch import Batch, with_sorted_ids
from .._core.checks import MAX_IDS, check_bounds
from .._core.forms import Call, check_dtype, read_call, read_options
from .._core.id_map import COUNTS, LAST_BATCH, IdMap, Mapped, draw_rows
from .._core.layout import Moves, Place
from .._core.modes import SUM, mode_named
from .._core.ranks import refuse_ddp
from .._grad import eviction, notes
from .._pool import eager, route
from .hashed_state import FORMAT_VERSION, NAMES, checked_map, resharded
from .protocol import SortedIds, Trainable

_SETTINGS = "mode", "include_last_offset", "padding_idx", "sparse", "admit_after", "init_std"
_INT64 = -(2**63), 2**63 - 1
_REMEMBERED_CALLS = 4096


def _integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= (number := operator.index(value)) <= most:
        raise ValueError(f"{name} = {number}; expected {least} to {most}")
    return number


class _Calls(OrderedDict[int, tuple[int, int]]):
    """The clock and the absent ids of each call since the last step, by its ids' fingerprint."""

    weight_version = -1


class HashedEmbeddingBag(Trainable):
    """An `EmbeddingBag` for any int64 ids, in which no two ever share a row.

    In training, a new id takes a free row or that of the least recently used id, and the row starts
    afresh. In ``eval()`` nothing changes, and an unknown id is left out like padding.

    Args:
        capacity: the number of rows. A training batch with more distinct ids raises `ValueError`.
        padding_idx: a raw id that is left out, and never takes a row.
        admit_after: how often an id must have appeared to take a row, at most 255. Until then it
            is left out.
        init_std: new rows are normal with this deviation.
        seed: a new row depends only on this and its id. By default it is drawn from torch.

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
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        mode_named(mode)
        if not 0 <= init_std < math.inf:
            raise ValueError(f"init_std = {init_std}; expected a finite number of at least 0")
        check_dtype(torch.float32 if dtype is None else dtype)
        self.capacity = _integer("capacity", capacity, 1, MAX_IDS)
        self.embedding_dim = _integer("embedding_dim", embedding_dim, 1, MAX_IDS)
        self.admit_after = _integer("admit_after", admit_after, 1, 255)
        self.padding_idx = padding_idx
        if padding_idx is not None:
            self.padding_idx = _integer("padding_idx", padding_idx, *_INT64)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        self.seed = _integer("seed", seed, *_INT64)
        self.mode, self.include_last_offset = mode, include_last_offset
        self.sparse, self.init_std = sparse, float(init_std)
        shape = self.capacity, self.embedding_dim
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self._id_map: IdMap | None = None  # made on first use, so a table on meta costs nothing
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Forget every id."""
        self._adopt(None)
        nn.init.zeros_(self.weight)

    def resident(self) -> tuple[Tensor, Tensor]:
        """The ids that have a row, ``[n]``, and a copy of their vectors, ``[n, embedding_dim]``."""
        size = len(self)
        ids = self._map().state()["ids"][:size]
        return ids.to(self.weight.device), self.weight.detach()[:size].clone()

    def counts(self) -> dict[str, int]:
        """The ``hits``, ``insertions`` and ``evictions`` in training. Each repeat is a hit."""
        return dict(zip(COUNTS, self._map().counts(), strict=True))

    def __len__(self) -> int:
        return 0 if self._id_map is None else len(self._id_map)

    def __bool__(self) -> bool:
        return True  # torch often asks `if module:`

    def __contains__(self, raw_id: Any) -> bool:
        if not _INT64[0] <= (number := operator.index(raw_id)) <= _INT64[1]:
            return False
        return not self._map().find(torch.tensor([number], device="cpu"), None).absent

    def extra_repr(self) -> str:
        return f"{self.capacity}, {self.embedding_dim}, mode={self.mode!r}"

    def _map(self) -> IdMap:
        if self._id_map is None:
            self._adopt(IdMap(self.capacity, self.admit_after))
        assert self._id_map is not None
        return self._id_map

    def _adopt(self, id_map: IdMap | None) -> None:
        """Replace the map, and drop the gradients that are meant for the old one's rows."""
        if self._id_map is not None:
            self._id_map.is_retired = True
            self.weight.grad = None
        self._id_map = id_map
        self._calls = _Calls()
        self._prepare_table()

    def _prepare_table(self) -> None:
        super()._prepare_table()
        notes.mark_hashed(self.weight, self._id_map)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.weight.is_meta
        super()._apply(fn, recurse)
        if was_meta:
            self.reset_parameters()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._calls = _Calls()
        self._prepare_table()

    def _has_raw_ids(self) -> bool:
        return True

    def _is_traceable(self, weight: Tensor) -> bool:
        return False

    def _read_call(self, call: Call, rows: Matrix) -> Lookup:
        lookup = read_call(call, rows, read_options(self.mode, self.sparse), None, raw=True)
        if torch.compiler.is_exporting() and not self.training:
            return lookup._replace(bags=self._exported(lookup.bags, rows.device))
        if not (table := stored(rows)).is_meta:
            if not (route.is_eager(table, lookup.bags.ids) and "weight" in _torch.parameters(self)):
                raise NotImplementedError(
                    "a hashed table can be exported only in eval(), and cannot be parametrized or "
                    "used under torch.func"
                )
            if self.training:
                refuse_ddp(table)
            check_bounds(lookup.bags, self.capacity, self.embedding_dim)
        return lookup

    def _exported(self, bags: Bags, device: torch.device) -> Bags:
        """The bags by row number, through a copy of the map that is a constant of the graph."""
        with _torch.without_modes(), _torch.without_functions():
            ids, rows, size = self._sorted_ids("cpu")
            ids = ids[: max(size, 1)].clone()
            rows = F.pad(rows[: len(ids)], (0, 1), value=self.capacity)
        places = with_sorted_ids(bags, ids.to(device), size, self.padding_idx).ids
        return bags._replace(ids=rows.to(device)[places], padding=self.capacity)

    def _check_batch(self, batch: Batch) -> None:
        if _needs_mapping(batch) and _is_recomputing():
            self._recomputed_rows(batch.ids())
        elif _needs_mapping(batch) and self.training and batch.ids().numel() > self.capacity:
            self._map().check_room(batch.ids(), self.padding_idx)

    def _commit_batch(self, batch: Batch) -> list[Lookup]:
        if not _needs_mapping(batch):
            return batch.lookups
        (rows, absent, _), table = self._rows(batch.ids()), batch.lookups[0].table
        lookups = batch.with_rows(table, rows, absent > 0)
        return [x if eager.is_plain(table, rows, x.weights) else _on_a_copy(x) for x in lookups]

    def _rows(self, ids: Tensor) -> Mapped:
        id_map, table, calls = self._map(), self.weight, self._calls
        notes.mark_hashed(table, id_map)  # the Parameter may have been replaced
        if _is_recomputing():
            return self._recomputed_rows(ids)
        if (version := _torch.version(table)) < 0 or version != calls.weight_version:
            calls.clear()
        mapped = self._assign(table, ids) if self.training else id_map.find(ids, self.padding_idx)
        calls = self._calls  # new, if the clock ran out
        calls.weight_version = _torch.version(table)
        calls.setdefault(mapped.fingerprint, (self._map().clock, mapped.absent))
        if len(calls) > _REMEMBERED_CALLS:
            calls.popitem(last=False)
        return mapped

    def _assign(self, table: Tensor, ids: Tensor) -> Mapped:
        id_map = self._map()
        if id_map.clock == LAST_BATCH:
            grad = table.grad
            self._adopt(id_map := IdMap(self.capacity, self.admit_after, id_map.state()))
            table.grad = grad
        mapped, taken, owners = id_map.assign(ids, self.padding_idx)
        if taken.numel():
            draw_rows(table, taken, owners, self.seed, self.init_std)
            eviction.forget(table, taken, id_map)
        return mapped

    def _recomputed_rows(self, ids: Tensor) -> Mapped:
        id_map = self._map()
        mapped = id_map.find(ids, self.padding_idx)
        clock, absent = self._calls.get(mapped.fingerprint, (0, None))
        if mapped.absent != absent or id_map.taken_since(mapped.rows, clock).any():
            raise RuntimeError(
                "a hashed table's call cannot be recomputed: its ids no longer have the same rows. "
                "Call the table outside the checkpointed function, or raise its capacity"
            )
        return mapped

    def _repeats_counted(self) -> int:
        return self.admit_after

    def _sorted_ids(self, device: torch.device | str) -> SortedIds:
        ids, rows = torch.zeros(2, self.capacity, dtype=torch.int64, device=device)
        if size := len(self):
            ids[:size], rows[:size] = self._map().state()["ids"][:size].sort()
        return SortedIds(ids.clone(), rows.clone(), size)

    def _shard_settings(self) -> list[Any]:
        return [getattr(self, name) for name in _SETTINGS]

    def _shard_seed(self) -> int:
        return self.seed

    def _make_shard(self, place: Place, seed: int, device: torch.device) -> Trainable:
        options: Any = dict(zip(_SETTINGS, self._shard_settings(), strict=True), device=device)
        shape = -(-self.capacity // place.world), self.embedding_dim
        shard = HashedEmbeddingBag(*shape, **options, seed=seed, dtype=self.weight.dtype)
        if self._id_map is not None:
            whole = self.state_dict(keep_vars=True)
            _, state = resharded(lambda name, _: whole[name].detach(), 1, place, shard.capacity)
            shard.load_state_dict(state)
            shard.seed = seed
        return shard

    def _resharded_state(
        self, read: Callable[[str, int], Tensor], old_world: int, place: Place
    ) -> tuple[Moves, dict[str, Tensor]]:
        moves, state = resharded(read, old_world, place, self.capacity)
        checked_map(state, self.capacity, self.embedding_dim, self.admit_after)
        return moves, state

    def _check_state(self, state: dict[str, Any]) -> None:
        checked_map(state, self.capacity, self.embedding_dim, self.admit_after)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # A copy, like the map's: live rows would soon belong to other ids than the saved ones.
        destination[prefix + "weight"] = self.weight if keep_vars else self.weight.detach().clone()
        numbers = {"format_version": FORMAT_VERSION, "seed": self.seed}
        state = {name: torch.tensor(number, device="cpu") for name, number in numbers.items()}
        for name, tensor in (state | self._map().state()).items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        _, _, missing, _, errors = rest
        state = {x: state_dict.pop(prefix + x) for x in NAMES if prefix + x in state_dict}
        if not state:
            missing.extend(prefix + name for name in NAMES)
            return
        try:
            id_map = checked_map(state, self.capacity, self.embedding_dim, self.admit_after)
        except ValueError as error:
            errors.append(f"the hashed table {prefix[:-1]!r} was not loaded: {error}")
            return
        weight, before = state["weight"], len(errors)
        if len(weight) < self.capacity:
            weight = F.pad(weight.detach(), (0, 0, 0, self.capacity - len(weight)))
        super()._load_from_state_dict({**state_dict, prefix + "weight": weight}, prefix, *rest)
        if len(errors) == before:
            self.seed = int(state["seed"])
            self._adopt(id_map)


def _needs_mapping(batch: Batch) -> bool:
    return not (stored(batch.lookups[0].table).is_meta or torch.compiler.is_exporting())


def _is_recomputing() -> bool:
    """Whether activation checkpointing is at work: this forward pass is within a backward pass."""
    return _torch.backward_pass() != -1


def _on_a_copy(lookup: Lookup) -> Lookup:
    """The lookup on a copy of its rows. Eviction may overwrite them before backward reads them."""
    table, weights, bags, options = lookup
    rows, ids = bags.ids.unique(return_inverse=True)
    singly = Bags(rows[:, None], None, None, False, bags.padding)
    copy = route.pool(Lookup(table, None, singly, options._replace(mode=SUM)))
    has_padding = len(rows) > 0 and int(rows[-1]) == bags.padding
    bags = bags._replace(ids=ids, padding=len(rows) - 1 if has_padding else NO_PADDING)
    return Lookup(copy, weights, bags, options._replace(sparse=False))
