"""A quantised table's state and calls.

The packed rows are the buffer ``weight``, since state dicts and exported models have that key. As
an attribute they are ``packed``, and ``weight`` gives their float values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._core import forms
from .._core.arrays import Array, as_table
from .._core.bags import Lookup, Matrix, Options
from .._core.batch import Batch, with_sorted_ids
from .._core.changes import Steps, holding, reading
from .._core.checks import check_bounds
from .._core.forms import Call, padding_row
from .._core.packed import TRAILERS, Packed, check_packed
from .._core.pages import use_huge_pages
from .._core.raw_ids import asked_id
from .._index.frozen import FrozenIndex, check_sorted
from .._pool import route
from .._pool.scores import dequantised
from .indexed import Indexed
from .quantized_weight import READ_ONLY, QuantizedWeight, packed_rows

FORMAT_VERSION = 1
_UNSORTED = (
    "a quantised hashed table that a Subscriber refreshes cannot be exported, traced or "
    "transformed; use a copy.deepcopy of it"
)


def check_bits(bits: Any) -> None:
    if type(bits) is not int or bits not in TRAILERS:
        raise ValueError(f"bits is {bits!r}; expected 8 or 4")


class _Buffers(dict[str, Any]):
    """A table's buffers, which keep ``weight`` packed.

    `torch.export` and `torch.func` read it as an attribute, and later put back here what they got.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, _bytes_of(value) if name == "weight" else value)


def _bytes_of(weight: Any) -> Tensor:
    if packed := packed_rows(weight):
        return packed.data
    if getattr(weight, "dtype", None) is not torch.uint8:
        raise TypeError(READ_ONLY)
    return weight


class PackedTable(Indexed, is_base=True):
    """The base of both quantised tables, the one that pools and the one that does not."""

    ids: Tensor | None  # of a hashed table's rows
    size: Tensor | None  # how many of those are real
    _like: Tensor
    _described_as = "quantised table"
    _id_index: FrozenIndex
    # The float table's settings, for code that reads them. Calls ignore them: `max_norm` was
    # applied as the rows were packed, and the others concern gradients.
    max_norm: float | None = None
    norm_type = 2.0
    scale_grad_by_freq = sparse = False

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
        if type(data := as_table("packed", packed)) is QuantizedWeight:
            raise TypeError("expected the uint8 rows table.packed, not the floats table.weight")
        if embedding_dim is None:
            embedding_dim = (data.shape[-1] - bits) * 8 // bits if data.dim() else 0
        check_packed(Packed(data, bits, embedding_dim))
        self.bits, self.num_embeddings, self.embedding_dim = bits, len(data), embedding_dim
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, len(data))
        vars(self)[_torch.BUFFERS] = _Buffers(weight=data, ids=None, size=None)
        self._table_gate = self._id_index = self._new_index()
        self._prepare_table()
        # No buffer, so that it is never saved; it follows `.half()` and the like.
        self._like = torch.empty(0, embedding_dim, dtype=dtype, device="cpu")

    @property
    def packed(self) -> Tensor:
        """The uint8 rows, each with its scale and minimum. State dicts have them as ``weight``."""
        return _torch.buffers(self)["weight"]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The rows as a read-only float tensor, which dequantises as little as it can."""
        # Loaders fill a model on the meta device by name, and compare this shape with the file's.
        if (packed := self.packed).is_meta:
            return packed
        if not torch.compiler.is_dynamo_compiling():
            return self._float_weight()
        if _torch.may_break_graph() and not _torch.is_exporting():
            return _untraced_weight(self)
        return dequantised(self._pooled_rows(packed)).to(self._like.dtype)

    def _float_weight(self) -> Tensor:
        rows = Packed(self.packed, self.bits, self.embedding_dim)
        return QuantizedWeight.of(rows, self._like.dtype, self._id_index)

    def _stored_weight(self) -> Tensor:
        if type(self) is self._table_kind or type(self).weight is PackedTable.weight:
            return _torch.buffers(self)["weight"]
        return _bytes_of(self.weight)  # a subclass computes it

    def extra_repr(self) -> str:
        mode = f", mode={self.mode!r}" if self._is_pooled else ""
        kind = ", hashed=True" * self._has_raw_ids() + self._backend_repr()
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}{mode}{kind}"

    def resident(self) -> tuple[Tensor, Tensor]:
        """The ids that have a row, ``[n]``, and their vectors, ``[n, embedding_dim]``."""

        def read() -> tuple[Tensor, Tensor]:
            rows = torch.arange(len(self), device=self.packed.device)
            vectors = Packed(self.packed, self.bits, self.embedding_dim).index_select(0, rows)
            return rows if self.ids is None else self.ids[rows], vectors.to(self._like.dtype)

        return reading([self._id_index], read)

    def __len__(self) -> int:
        if (size := self.size) is None:
            return self.num_embeddings
        return 0 if size.is_meta else int(size)

    def __contains__(self, raw_id: Any) -> bool:
        ids = asked_id(raw_id)

        def has_row() -> bool:
            if self.ids is None:
                return any(0 <= x < self.num_embeddings for x in ids.tolist())
            return self._id_index.current().find(ids).absent < len(ids)

        return reading([self._id_index], has_row)

    def _has_raw_ids(self) -> bool:
        return self.ids is not None

    def _calls_change_it(self) -> bool:
        return False

    def _shortcut_options(self) -> Options | None:
        is_usual = _torch.buffers(self)["ids"] is None and self._like.dtype is torch.float32
        return self._call_options(False) if is_usual else None

    def _call_directly(self, weight: Tensor, ids: Tensor, rest: Any) -> Tensor | None:
        if _torch.buffers(self)["ids"] is None or self._like.dtype is not torch.float32:
            return None
        return self._read_directly(self._pooled_rows(weight), ids, rest, self._call_options(False))

    def _pooled_rows(self, weight: Tensor) -> Packed:
        if type(weight) is QuantizedWeight:  # an fx graph reads the attribute
            weight = _bytes_of(weight)
        return Packed(weight, self.bits, self.embedding_dim)

    def _result_dtype(self, weight: Tensor) -> torch.dtype:
        return self._like.dtype

    def _read_call(self, call: Call, rows: Matrix) -> Lookup:
        options, is_raw = self._call_options(False), self._has_raw_ids()
        lookup = forms.read_call(call, rows, options, self.padding_idx, is_raw)
        if is_raw and route.is_eager(self.packed, lookup.bags.ids):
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
        if not all(route.is_eager(self.packed, x.bags.ids) for x in lookups):
            if not self._id_index.is_sorted:
                raise NotImplementedError(_UNSORTED)
            known = ids, self.size, padding
            return [x._replace(bags=with_sorted_ids(x.bags, *known)) for x in lookups]
        found = self._id_index.current().find(batch.ids(), padding)
        self._id_index.misses.propose(found.unknown)
        return batch.with_rows(lookups[0].table, found.rows, found.absent > 0)

    def _confirm_rows(self) -> None:
        if self._id_index.map is not None and _torch.is_eager() and not self.packed.is_meta:
            self._id_index.current()

    def _new_index(self) -> FrozenIndex:
        # It is the table's, so that torch.multiprocessing sends it along with the rows.
        if (loads := vars(self).get("_loads")) is None or not loads.is_cpu:
            with _torch.without_modes(), torch.inference_mode(False):
                self._loads = torch.tensor(0, device="cpu")
        return FrozenIndex(self, self._loads)

    def _prepare_table(self) -> None:
        use_huge_pages(weight := _torch.buffers(self)["weight"])
        device = "cpu" if weight.is_meta else weight.device
        _torch.buffers(self)["format"] = torch.tensor(self._format(), device=device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._like = self._like.to(fn(self._like).dtype)
        super()._apply(fn, recurse)
        if self.ids is not None and self.ids.is_cpu and self.ids.is_shared():
            self._loads.share_memory_()
        self._prepare_table()
        return self

    def __getstate__(self) -> dict[str, Any]:
        read = super().__getstate__
        state, buffers = holding([self._id_index], lambda: (read(), self._sorted_buffers()))
        state[_torch.BUFFERS] = {**_torch.buffers(self), **buffers}
        if buffers:
            del state["_loads"]  # the copy shares no memory
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {_torch.BUFFERS: _Buffers(state[_torch.BUFFERS])})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "format" and isinstance(value, Tensor):  # from a tool that loads by name
            self._check_format(value)
        if name == "weight" and isinstance(value, nn.Parameter):  # torch would drop the buffer
            raise TypeError(READ_ONLY)
        if name == "weight" and (new := packed_rows(value)):
            theirs, ours = (
                (new.shape, new.bits),
                ((self.num_embeddings, self.embedding_dim), self.bits),
            )
            if theirs != ours:
                raise ValueError(f"the new weight's shape and bits are {theirs}, not {ours}")
        super().__setattr__(name, value)

    def _format(self) -> list[int]:
        return [FORMAT_VERSION, self.bits, self.embedding_dim]

    def _own_buffers(self) -> dict[str, Tensor]:
        buffers = _torch.buffers(self)
        return {x: buffers[x] for x in ("weight", "ids", "size") if buffers.get(x) is not None}

    def _sorted_buffers(self) -> dict[str, Tensor]:
        """Copies in the order of the ids, if that is not the buffers' own."""
        if self._id_index.is_sorted:
            return {}
        own = self._own_buffers()
        order = torch.arange(len(own["ids"]), device=self.packed.device)
        order[: len(self)] = own["ids"][: len(self)].argsort()
        return {name: x[order] if x.dim() else x.clone() for name, x in own.items()}

    def _entry_names(self) -> Sequence[str]:
        return *self._own_buffers(), "format"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        save_as_they_lie = partial(super()._save_to_state_dict, destination, prefix, keep_vars)

        def save() -> None:
            save_as_they_lie()
            destination.update({prefix + name: x for name, x in self._sorted_buffers().items()})

        holding([self._id_index], save)

    def _prepare_load(self, state: dict[str, Any], assign: bool) -> Steps:
        self._check_state(state)
        each = (self._loading(name, state[name], assign) for name in self._own_buffers())
        return self._id_index.loading([step for steps in each for step in steps])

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
            check_sorted(state["ids"], int(state["size"]))


_untraced_weight = _torch.untraced(PackedTable._float_weight)
