"""Tables of 8 or 4 bits an element, for inference."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._core import forms
from .._core.bags import Lookup, Matrix, Options
from .._core.batch import Batch, with_sorted_ids
from .._core.changes import holding
from .._core.checks import check_bounds
from .._core.forms import Array, Call, Ids, padding_row
from .._core.id_map import IdMap
from .._core.modes import mode_named
from .._core.packed import TRAILERS, Packed, check_packed, pack, row_bytes
from .._core.seal import checksum
from .._extension import use_huge_pages
from .._pool import route
from .attributes import Entry
from .driver import _forward
from .gated import Gated
from .hooks import carry_over, current_weight
from .protocol import SortedIds, Trainable

torch.fx.wrap("_forward")

FORMAT_VERSION = 1
_CHUNK = 1 << 20  # elements quantised at once
_BEING_LOADED = (
    "another process is loading other ids into this table's shared memory. Call again when it has "
    "finished, or give each process its own copy"
)


def check_bits(bits: Any) -> None:
    if type(bits) is not int or bits not in TRAILERS:
        raise ValueError(f"bits is {bits!r}; expected 8 or 4")


class QuantizedEmbeddingBag(Gated):
    """An `EmbeddingBag` for inference, whose rows have 8 or 4 bits an element.

    Make one with `from_float`, or from a table that is already packed. It gives no gradients:
    per-id weights that need one raise `ValueError`.

    Args:
        packed: uint8 rows in the layout of torch's ``embedding_bag_byte_prepack`` or its 4-bit
            twin. A tensor or a NumPy array, which is not copied and may be a read-only map.
        embedding_dim: needed only for an odd width at 4 bits.
        dtype: of the results, which are computed in float32.

    Attributes:
        weight: the packed rows, a buffer: ``[rows, D + 8]`` at 8 bits, ``[rows, ⌈D/2⌉ + 4]`` at 4.

    Raises:
        ValueError, TypeError: ``packed`` is not in that layout, or an option is wrong.

    >>> QuantizedEmbeddingBag.from_float(fp.EmbeddingBag(10, 64), bits=4).weight.shape
    torch.Size([10, 36])
    """

    ids: Tensor | None  # of a hashed table's rows, sorted
    size: Tensor | None  # how many of those are real
    _like: Tensor
    _described_as = "quantised table"
    _mapped: tuple[Any, Tensor, IdMap] | None = None  # the map of `ids`, and when it was made

    format = Entry(lambda self: torch.tensor(self._format(), device="cpu"))

    def __init__(
        self,
        packed: Array,
        bits: int = 8,
        *,
        embedding_dim: int | None = None,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        check_bits(bits)
        mode_named(mode)
        forms.check_dtype(dtype)
        data = forms.as_table("packed", packed)
        if embedding_dim is None:
            embedding_dim = (data.shape[-1] - bits) * 8 // bits if data.dim() else 0
        check_packed(Packed(data, bits, embedding_dim))
        self.bits, self.num_embeddings, self.embedding_dim = bits, len(data), embedding_dim
        self.mode, self.include_last_offset = mode, include_last_offset
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, len(data))
        for name, buffer in {"weight": data, "ids": None, "size": None}.items():
            self.register_buffer(name, buffer)
        use_huge_pages(data)
        # No buffer, so that it is never saved; it follows `.half()` and the like.
        self._like = torch.empty(0, embedding_dim, dtype=dtype, device="cpu")

    @classmethod
    def from_float(cls, bag: nn.Module, bits: int = 8) -> "QuantizedEmbeddingBag":
        """Quantise torch's table or one of ours, which is left as it is.

        Its settings and forward hooks carry over. A hashed table keeps its ids, and then acts as it
        did in ``eval()``.

        Raises:
            ValueError: a row has NaN or infinity or, at 4 bits, lies outside float16's range.
            TypeError: ``bag`` is no embedding table.
        """
        check_bits(bits)
        if not isinstance(bag, nn.EmbeddingBag | Trainable):
            raise TypeError(f"expected an EmbeddingBag, not {type(bag).__name__}")
        gates = [bag._table_gate] if isinstance(bag, Gated) else []
        result = holding(gates, lambda: cls._packed(bag, bits))
        carry_over(bag, result, f"the {type(bag).__name__}", with_backward=False)
        return result.train(bag.training)

    @classmethod
    def _packed(cls, bag: Any, bits: int) -> "QuantizedEmbeddingBag":
        table, is_ours = current_weight(bag).detach(), isinstance(bag, Trainable)
        known = bag._sorted_ids(table.device) if is_ours and bag._has_raw_ids() else None
        settings: Any = {name: getattr(bag, name) for name in ("mode", "include_last_offset")}
        settings |= {"embedding_dim": table.shape[1], "dtype": table.dtype}
        padding = bag._padding_row() if is_ours else bag.padding_idx
        rows = _packed_rows(bag, table, bits, padding, known)
        result = cls(rows, bits, padding_idx=padding, **settings)
        if known is not None:
            result.ids, result.size = known.ids, torch.tensor(known.size, device=table.device)
            result.padding_idx = bag.padding_idx
            result._table_seal.close(known.size, 0 if table.is_meta else checksum(known.ids))
            result._table_seal.follow(known.ids)
        if is_ours:
            bag._confirm_rows()
        return result

    def forward(
        self,
        input: Ids,
        offsets: Array | None = None,
        per_sample_weights: Array | None = None,
        *,
        lengths: Array | None = None,
    ) -> Tensor:
        """Pool each bag, with the forms, results and errors of `EmbeddingBag.forward`."""
        # A small call would notice nn.Module's search, which only a subclass can redirect.
        is_ours = type(self) is QuantizedEmbeddingBag
        data = _torch.buffers(self)["weight"] if is_ours else self.weight
        return _forward(self, data, input, offsets, lengths, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}, mode={self.mode!r}"

    def _has_raw_ids(self) -> bool:
        return self.ids is not None

    def _calls_change_it(self) -> bool:
        return False

    def _shortcut_options(self) -> Options | None:
        return forms.read_options(self.mode, False) if _torch.buffers(self)["ids"] is None else None

    def _pooled_rows(self, weight: Tensor) -> Matrix:
        return Packed(weight, self.bits, self.embedding_dim, self._like)

    def _result_dtype(self, weight: Tensor) -> torch.dtype:
        return self._like.dtype

    def _read_call(self, call: Call, rows: Matrix) -> Lookup:
        options, is_raw = forms.read_options(self.mode, False), self._has_raw_ids()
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
            known = ids, self.size, padding
            return [x._replace(bags=with_sorted_ids(x.bags, *known)) for x in lookups]
        mapped = self._map(ids).find(batch.ids(), padding)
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
        return epoch, self._table_gate.version, _torch.version(ids), _torch.version(size)

    def _make_map(self) -> IdMap:
        when, own = self._ids_version(), self._own_buffers()
        if when[0] < 0:
            raise RuntimeError(_BEING_LOADED)
        ids, mapped = own["ids"], self._mapped
        if mapped is None or mapped[1] is not ids or mapped[0] != when:
            self._table_seal.epoch = when[0]
            self._mapped = mapped = when, ids, IdMap.of(ids[: int(own["size"])], len(ids))
        return mapped[2]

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
        return holding([self._table_gate], super().__getstate__) | {"_mapped": None}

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

    def _entry_names(self) -> Sequence[str]:
        return *self._own_buffers(), "format"

    def _sealed_rows(self) -> Tensor:
        return self.weight if self.ids is None else self.ids

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        holding(
            [self._table_gate], partial(super()._save_to_state_dict, destination, prefix, keep_vars)
        )
        destination[prefix + "format"] = torch.tensor(self._format(), device="cpu")

    def _load_entries(self, state: dict[str, Any], assign: bool) -> None:
        self._check_state(state)
        tensors = {name: state[name] for name in self._own_buffers()}
        ids = (int(state["size"]), checksum(state["ids"]), 0) if "ids" in tensors else (0, 0, 0)
        self._replace_state(tensors, assign, ids, lambda: None)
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


def _packed_rows(
    module: Any, table: Tensor, bits: int, padding: int | None, known: SortedIds | None
) -> Tensor:
    """The module's rows, in the order of its raw ids if it has any. Unused ones are zeros."""
    rows, dim = table.shape
    packed = table.new_empty((rows, row_bytes(dim, bits)), dtype=torch.uint8)
    use_huge_pages(packed)
    step = max(_CHUNK // dim, 1)
    for start in range(0, 0 if table.is_meta else rows, step):
        numbers = torch.arange(start, min(start + step, rows), device=table.device)
        sources = numbers if known is None else known.rows[numbers]
        chunk = table[sources].float()
        if getattr(module, "max_norm", None) is not None:  # which every lookup would have applied
            torch.embedding_renorm_(chunk, numbers - start, module.max_norm, module.norm_type)
        if known is not None:
            chunk[numbers >= known.size] = 0
        elif padding is not None:
            chunk[numbers == padding % rows] = 0
        packed[start : start + step], is_bad = pack(chunk, bits)
        if is_bad.any():
            row, limit = int(sources[is_bad][0]), "float16" if bits == 4 else "float32"
            raise ValueError(f"row {row} has NaN or infinity, or lies outside {limit}'s range")
    return packed
