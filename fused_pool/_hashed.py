"""A table for raw ids, which gives each a row of its own and evicts the least recently used."""

import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from . import _eager, _owners, _ranks
from ._bags import NO_PADDING, TABLE_DTYPES, Bags, Lookup, Options
from ._checks import MAX_IDS, check_bounds
from ._extension import use_huge_pages
from ._forms import Array, Ids, check_mode, check_table, drop_in_offsets, read_bags
from ._id_map import COUNTS, LAST_BATCH, IdMap, Mapped, draw_rows
from ._listing import listed_ids, with_ids, with_sorted_ids
from ._modules import set_grad_dtype

FORMAT_VERSION = 1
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


class HashedEmbeddingBag(nn.Module):
    """An `EmbeddingBag` for any int64 ids, in which no two ever share a row.

    In training, a new id takes a free row or that of the least recently used id, and the row starts
    afresh. In ``eval()`` nothing changes, and an unknown id is left out like padding.

    Args:
        capacity: the number of rows. A batch may not have more distinct ids.
        padding_idx: a raw id that is left out, and never takes a row.
        admit_after: how often an id must have appeared to take a row, at most 255. Until then it
            is left out.
        init_std: new rows are normal with this deviation.
        seed: a new row depends only on this and its id. By default it is drawn from torch.

    Attributes:
        weight: the ``[capacity, embedding_dim]`` rows.

    Raises:
        ValueError, TypeError: an argument is out of range, or of the wrong type.
    """

    _STATE = ("weight", "format_version", "seed", "ids", "recency", "candidates", "counts")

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
        check_mode(mode)
        if not 0 <= init_std < math.inf:
            raise ValueError(f"init_std = {init_std}; expected a finite number of at least 0")
        if dtype not in (None, *TABLE_DTYPES):
            raise TypeError(f"dtype must be float32, float64, float16 or bfloat16, not {dtype}")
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

    def forward(
        self,
        input: Ids,
        offsets: Array | None = None,
        per_sample_weights: Array | None = None,
        *,
        lengths: Array | None = None,
    ) -> Tensor:
        """Pool each bag, with the forms, results and errors of `EmbeddingBag.forward`.

        In training, a batch with more distinct ids than the capacity raises `ValueError`. No error
        leaves the table changed.
        """
        forward = _untraced_forward if torch.compiler.is_compiling() else _forward
        return forward(self, input, drop_in_offsets(input, offsets), lengths, per_sample_weights)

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

    def _options(self) -> Options:
        return Options(self.mode, bool(self.sparse), False, None)

    def _map(self) -> IdMap:
        if self._id_map is None:
            self._adopt(IdMap(self.capacity, self.admit_after))
        assert self._id_map is not None
        return self._id_map

    def _sorted_ids(self, device: torch.device | str) -> tuple[Tensor, Tensor]:
        """The resident ids in order, and their rows. Both are filled up to the capacity."""
        ids, rows = torch.zeros(2, self.capacity, dtype=torch.int64, device=device)
        if size := len(self):
            ids[:size], rows[:size] = self._map().state()["ids"][:size].sort()
        return ids.clone(), rows.clone()

    def _exported(self, lookup: Lookup) -> Lookup:
        """The map as it is now becomes a constant of the graph."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            size = len(self)
            ids, rows = (x[: max(size, 1)].clone() for x in self._sorted_ids("cpu"))
            rows = F.pad(rows, (0, 1), value=self.capacity)
        device = lookup.table.device
        bags = with_sorted_ids(lookup.bags, ids.to(device), size, self.padding_idx)
        return lookup._replace(
            bags=bags._replace(ids=rows.to(device)[bags.ids], padding=self.capacity)
        )

    def _adopt(self, id_map: IdMap | None) -> None:
        """Replace the map, and drop the gradients that are meant for the old one's rows."""
        if self._id_map is not None:
            self._id_map.is_retired = True
            self.weight.grad = None
        self._id_map = id_map
        self._calls = _Calls()
        self._prepare_table()

    def _prepare_table(self) -> None:
        use_huge_pages(self.weight)
        if self.sparse:
            set_grad_dtype(self.weight)
        _owners.register(self.weight, self._id_map)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.weight.is_meta
        super()._apply(fn, recurse)
        self.reset_parameters() if was_meta else self._prepare_table()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._calls = _Calls()
        self._prepare_table()

    # A call has stages, so that a collection can finish each for all its tables before the next.
    # Only `_map_lookups` changes anything.

    def _read(
        self, ids: Ids, offsets: Any, lengths: Any, weights: Any, open_end: bool
    ) -> tuple[Lookup, tuple[int, ...] | None]:
        table = self.weight
        check_table(table)
        check_mode(self.mode)
        bags, weights, shape = read_bags(
            ids, offsets, lengths, weights, open_end, NO_PADDING, self.mode, table, raw=True
        )
        lookup = Lookup(table, weights, bags, self._options())
        if torch.compiler.is_exporting() and not self.training:
            return self._exported(lookup), shape
        if not table.is_meta:
            if not (_eager.is_eager(table, bags.ids, None) and "weight" in self._parameters):
                raise NotImplementedError(
                    "a hashed table can be exported only in eval(), and cannot be parametrized or "
                    "used under torch.func"
                )
            if self.training:
                _ranks.refuse_ddp(table)
            check_bounds(bags, self.capacity, self.embedding_dim)
        return lookup, shape

    def _check_batch(self, ids: Tensor) -> None:
        if _is_recomputing():
            self._recomputed_rows(ids)
        elif self.training and ids.numel() > self.capacity:
            self._map().check_room(ids, self.padding_idx)

    def _map_lookups(self, lookups: Sequence[Lookup], ids: Tensor) -> list[Lookup]:
        """The same lookups with rows in place of their `listed_ids`."""
        mapped, results = self._rows(ids), []
        rows = mapped.rows if lookups[0].table.is_cpu else mapped.rows.to(lookups[0].table.device)
        batches = with_ids([x.bags for x in lookups], rows, self.capacity, mapped.absent > 0)
        for (table, weights, _, options), bags in zip(lookups, batches, strict=True):
            lookup = Lookup(table, weights, bags, options)
            results.append(lookup if _eager.is_plain(table, rows, weights) else _on_a_copy(lookup))
        return results

    def _rows(self, ids: Tensor) -> Mapped:
        id_map, table, calls = self._map(), self.weight, self._calls
        _owners.register(table, id_map)  # the Parameter may have been replaced
        if self.sparse:
            set_grad_dtype(table)
        if _is_recomputing():
            return self._recomputed_rows(ids)
        if table.is_inference() or table._version != calls.weight_version:
            calls.clear()
        mapped = self._assign(table, ids) if self.training else id_map.find(ids, self.padding_idx)
        calls = self._calls  # new, if the clock ran out
        calls.weight_version = -1 if table.is_inference() else table._version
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
            _owners.forget(table, taken, id_map)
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

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # A copy, like the map's: live rows would soon belong to other ids than the saved ones.
        destination[prefix + "weight"] = self.weight if keep_vars else self.weight.detach().clone()
        numbers = {"format_version": FORMAT_VERSION, "seed": self.seed}
        state = {name: torch.tensor(number, device="cpu") for name, number in numbers.items()}
        for name, tensor in (state | self._map().state()).items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        _, _, missing, _, errors = rest
        state = {
            name: state_dict.pop(prefix + name)
            for name in self._STATE
            if prefix + name in state_dict
        }
        if not state:
            missing.extend(prefix + name for name in self._STATE)
            return
        try:
            id_map = self._checked_map(state)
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

    def _checked_map(self, state: dict[str, Any]) -> IdMap:
        version = state.get("format_version")
        if isinstance(version, Tensor) and version.tolist() != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version.tolist()}, and this release reads version "
                f"{FORMAT_VERSION}: upgrade fused_pool"
            )
        for name in self._STATE:
            x = state.get(name)
            if not isinstance(x, Tensor) or x.is_meta or x.layout is not torch.strided:
                raise ValueError(f"{name} is missing, or is not a dense tensor with values")
        weight, seed = state["weight"], state["seed"]
        if seed.dim() or seed.dtype is not torch.int64 or not weight.is_floating_point():
            raise ValueError("the seed must be one int64, and the weight floats")
        if weight.shape != (*state["ids"].shape, self.embedding_dim) or len(weight) > self.capacity:
            raise ValueError(
                f"its weight of shape {list(weight.shape)} and ids of shape "
                f"{list(state['ids'].shape)} do not fit {list(self.weight.shape)}"
            )
        return IdMap(self.capacity, self.admit_after, state)


def _forward(bag: HashedEmbeddingBag, ids: Ids, offsets: Any, lengths: Any, weights: Any) -> Tensor:
    lookup, shape = bag._read(ids, offsets, lengths, weights, not bag.include_last_offset)
    if needs_mapping(lookup):
        (lookup,) = bag._map_lookups([lookup], listed_ids([lookup.bags]))
    out = _eager.pool(*lookup)
    return out if shape is None else out.view(shape)


_untraced_forward = torch._disable_dynamo(_forward)


def needs_mapping(lookup: Lookup) -> bool:
    return not (lookup.table.is_meta or torch.compiler.is_exporting())


def _is_recomputing() -> bool:
    """A forward pass within a backward pass is activation checkpointing at work."""
    return torch._C._current_graph_task_id() != -1


def _on_a_copy(lookup: Lookup) -> Lookup:
    """The weights' gradient needs the rows as they are now, and they may change hands meanwhile."""
    table, weights, bags, options = lookup
    rows, ids = bags.ids.unique(return_inverse=True)
    singly = Bags(rows[:, None], None, None, False, bags.padding)
    copy = _eager.pool(table, None, singly, options._replace(mode="sum"))
    has_padding = len(rows) > 0 and int(rows[-1]) == bags.padding
    bags = bags._replace(ids=ids, padding=len(rows) - 1 if has_padding else NO_PADDING)
    return Lookup(copy, weights, bags, options._replace(sparse=False))
