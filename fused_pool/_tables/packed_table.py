"""A quantised table's state and calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._core import forms
from .._core.arrays import Array, as_table
from .._core.bags import Lookup, Matrix, Options
from .._core.batch import Batch, with_sorted_ids
from .._core.changes import holding, reading
from .._core.checks import check_bounds
from .._core.forms import Call, padding_row
from .._core.id_map import IdMap
from .._core.packed import TRAILERS, Packed, check_packed
from .._core.raw_ids import asked_id
from .._core.seal import checksum
from .._extension import use_huge_pages
from .._pool import route
from .gated import Gated

FORMAT_VERSION = 1
_BEING_LOADED = (
    "another process is loading other ids into this table's shared memory. Call again when it has "
    "finished, or give each process its own copy"
)
_UNSORTED = (
    "a quantised hashed table that a Subscriber refreshes cannot be exported, traced or "
    "transformed; use a copy.deepcopy of it"
)


def check_bits(bits: Any) -> None:
    if type(bits) is not int or bits not in TRAILERS:
        raise ValueError(f"bits is {bits!r}; expected 8 or 4")


class PackedTable(Gated, is_base=True):
    """All of a quantised table but whether it pools."""

    ids: Tensor | None  # of a hashed table's rows
    size: Tensor | None  # how many of those are real
    _like: Tensor
    _described_as = "quantised table"
    _mapped: tuple[Any, Tensor, IdMap] | None = None  # the map of `ids`, and when it was made
    _has_sorted_ids = True  # as `ids` are when stored; see live_rows.py

    format = property(lambda self: torch.tensor(self._format(), device="cpu"))

    def __init__(
        self,
        packed: Array,
        bits: int = 8,
        *,
        embedding_dim: int | None = None,
        padding_idx: int | None = None,
        dtype: torch.dtype = torch.float32,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self._use_backend(backend)
        check_bits(bits)
        forms.check_dtype(dtype)
        data = as_table("packed", packed)
        if embedding_dim is None:
            embedding_dim = (data.shape[-1] - bits) * 8 // bits if data.dim() else 0
        check_packed(Packed(data, bits, embedding_dim))
        self.bits, self.num_embeddings, self.embedding_dim = bits, len(data), embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, len(data))
        for name, buffer in {"weight": data, "ids": None, "size": None}.items():
            self.register_buffer(name, buffer)
        use_huge_pages(data)
        # No buffer, so that it is never saved; it follows `.half()` and the like.
        self._like = torch.empty(0, embedding_dim, dtype=dtype, device="cpu")

    def extra_repr(self) -> str:
        mode = f", mode={self.mode!r}" if self._is_pooled else ""
        kind = ", hashed=True" * self._has_raw_ids() + self._backend_repr()
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}{mode}{kind}"

    def resident(self) -> tuple[Tensor, Tensor]:
        """The ids that have a row, ``[n]``, and their vectors, ``[n, embedding_dim]``."""

        def read() -> tuple[Tensor, Tensor]:
            rows = torch.arange(len(self), device=self.weight.device)
            vectors = Packed(self.weight, self.bits, self.embedding_dim).index_select(0, rows)
            return rows if self.ids is None else self.ids[rows], vectors.to(self._like.dtype)

        return reading([self._table_gate], read)

    def __len__(self) -> int:
        if (size := self.size) is None:
            return self.num_embeddings
        return 0 if size.is_meta else int(size)

    def __contains__(self, raw_id: Any) -> bool:
        ids = asked_id(raw_id)

        def has_row() -> bool:
            if self.ids is None:
                return any(0 <= x < self.num_embeddings for x in ids.tolist())
            return self._map(self.ids).find(ids, None).absent < len(ids)

        return reading([self._table_gate], has_row)

    def _has_raw_ids(self) -> bool:
        return self.ids is not None

    def _calls_change_it(self) -> bool:
        return False

    def _shortcut_options(self) -> Options | None:
        is_usual = _torch.buffers(self)["ids"] is None and self._like.dtype is torch.float32
        return self._call_options(False) if is_usual else None

    def _pooled_rows(self, weight: Tensor) -> Matrix:
        return Packed(weight, self.bits, self.embedding_dim)

    def _result_dtype(self, weight: Tensor) -> torch.dtype:
        return self._like.dtype

    def _read_call(self, call: Call, rows: Matrix) -> Lookup:
        options, is_raw = self._call_options(False), self._has_raw_ids()
        lookup = forms.read_call(call, rows, options, self.padding_idx, is_raw)
        if is_raw and route.is_eager(self.weight, lookup.bags.ids):
            check_bounds(lookup.bags, *rows.shape)
        if (weights := lookup.weights) is None:
            return lookup
        if weights.requires_grad and torch.is_grad_enabled() and not _torch.is_exporting():
            raise ValueError("a quantised table gives no gradients; call it under torch.no_grad()")
        return Lookup(rows, weights.detach(), lookup.bags, options)

    def _commit_batch(self, batch: Batch) -> list[Lookup]:
        lookups, padding = batch.lookups, self.padding_idx
        if (ids := self.ids) is None:
            return lookups
        if not all(route.is_eager(self.weight, x.bags.ids) for x in lookups):
            if not self._has_sorted_ids:
                raise NotImplementedError(_UNSORTED)
            known = ids, self.size, padding
            return [x._replace(bags=with_sorted_ids(x.bags, *known)) for x in lookups]
        mapped = self._map(ids).find(batch.ids(), padding)
        self._table_misses.propose(mapped.absent - mapped.padded)
        return batch.with_rows(lookups[0].table, mapped.rows, mapped.absent > 0)

    def _map(self, ids: Tensor) -> IdMap:
        """The map of the ids as they are now: a load, a tool or another process may write them."""
        self._follow_rows(ids)
        if (
            (mapped := self._mapped) is None
            or mapped[1] is not ids
            or mapped[0] != self._ids_version()
        ):
            return holding([self._table_gate], self._make_map)
        return mapped[2]

    def _ids_version(self) -> tuple[Any, ...]:
        ids, size = (buffers := _torch.buffers(self))["ids"], buffers["size"]
        epoch = self._table_seal.read()[0]
        return epoch, _torch.version(ids), _torch.version(size)

    def _make_map(self) -> IdMap:
        when, own = self._ids_version(), self._own_buffers()
        if when[0] < 0:
            raise RuntimeError(_BEING_LOADED)
        ids, mapped = own["ids"], self._mapped
        if mapped is None or mapped[1] is not ids or mapped[0] != when:
            self._table_seal.epoch = when[0]
            self._mapped = mapped = when, ids, IdMap.of(ids[: int(own["size"])], len(ids))
        return mapped[2]

    def _forget_map(self, is_sorted: bool = True) -> None:
        self._mapped, self._has_sorted_ids = None, is_sorted

    def _keep_map(self, id_map: IdMap) -> None:
        """Take the map of ids that have just been written, so that no call has to make one."""
        self._mapped = self._ids_version(), self._own_buffers()["ids"], id_map

    def _confirm_rows(self) -> None:
        if (
            self._mapped is not None
            and _torch.is_eager()
            and self._table_seal.read()[0] != self._table_seal.epoch
        ):
            raise RuntimeError(_BEING_LOADED)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._like = self._like.to(fn(self._like).dtype)
        super()._apply(fn, recurse)
        use_huge_pages(self.weight)
        self._table_seal.follow(self._sealed_rows())
        return self

    def __getstate__(self) -> dict[str, Any]:
        read = super().__getstate__
        state, buffers = holding([self._table_gate], lambda: (read(), self._sorted_buffers()))
        if buffers:
            own = _torch.buffers(self)
            state = {name: own | buffers if x is own else x for name, x in state.items()}
            del state["_has_sorted_ids"], state["_seal_state"]  # the copy shares no memory
        return state | {"_mapped": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: x for name, x in state.items() if name != "_id_map"})
        use_huge_pages(self.weight)
        self._table_seal.follow(self._sealed_rows())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "format" and isinstance(value, Tensor):  # from a tool that loads by name
            return self._check_format(value)
        super().__setattr__(name, value)

    def _format(self) -> list[int]:
        return [FORMAT_VERSION, self.bits, self.embedding_dim]

    def _own_buffers(self) -> dict[str, Tensor]:
        buffers = _torch.buffers(self)
        return {x: buffers[x] for x in ("weight", "ids", "size") if buffers.get(x) is not None}

    def _sorted_buffers(self) -> dict[str, Tensor]:
        """Copies in the order of the ids, if that is not the buffers' own."""
        if self._has_sorted_ids:
            return {}
        own = self._own_buffers()
        order = torch.arange(len(own["ids"]), device=self.weight.device)
        order[: len(self)] = own["ids"][: len(self)].argsort()
        return {name: x[order] if x.dim() else x.clone() for name, x in own.items()}

    def _entry_names(self) -> Sequence[str]:
        return *self._own_buffers(), "format"

    def _sealed_rows(self) -> Tensor:
        return self.weight if self.ids is None else self.ids

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        save_as_they_lie = partial(super()._save_to_state_dict, destination, prefix, keep_vars)

        def save() -> None:
            save_as_they_lie()
            destination.update({prefix + name: x for name, x in self._sorted_buffers().items()})

        holding([self._table_gate], save)
        destination[prefix + "format"] = torch.tensor(self._format(), device="cpu")

    def _load_entries(self, state: dict[str, Any], assign: bool) -> None:
        self._check_state(state)
        tensors = {name: state[name] for name in self._own_buffers()}
        ids = (int(state["size"]), checksum(state["ids"]), 0) if "ids" in tensors else (0, 0, 0)
        self._replace_state(tensors, assign, ids, self._forget_map)
        use_huge_pages(self.weight)

    def _check_format(self, entry: Any) -> None:
        found = entry.tolist() if isinstance(entry, Tensor) else None
        if found != self._format():
            raise ValueError(f"its version, bits and width are {found}, not {self._format()}")

    def _check_state(self, state: dict[str, Any]) -> None:
        self._check_format(state.get("format"))
        for name, x in self._own_buffers().items():
            new = state.get(name)
            if not isinstance(new, Tensor) or (new.dtype, new.shape) != (x.dtype, x.shape):
                raise ValueError(f"{name} must be {x.dtype} of shape {list(x.shape)}")
        if self.ids is not None:
            ids, size = state["ids"], int(state["size"])
            rises = ids[1:] > ids[:-1]
            if not (0 <= size <= len(ids) and rises[: max(size - 1, 0)].all()):
                raise ValueError("its ids are not sorted and distinct")
