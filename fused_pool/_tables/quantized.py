"""Tables of 8 or 4 bits an element, for inference."""

import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import _torch
from .._core import forms
from .._core.bags import Lookup, Matrix, Options
from .._core.batch import Batch, with_sorted_ids
from .._core.checks import check_bounds
from .._core.forms import Array, Call, Ids, padding_row
from .._core.id_map import IdMap
from .._core.modes import mode_named
from .._core.packed import TRAILERS, Packed, check_packed, pack, row_bytes
from .._extension import use_huge_pages
from .._pool import route
from .driver import _forward
from .protocol import SortedIds, Table, Trainable

FORMAT_VERSION = 1
_CHUNK = 1 << 20  # elements quantised at once


def _check_bits(bits: Any) -> None:
    if type(bits) is not int or bits not in TRAILERS:
        raise ValueError(f"bits is {bits!r}; expected 8 or 4")


class QuantizedEmbeddingBag(Table):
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
        _check_bits(bits)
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
        # No buffer, so that it is never saved; it follows `.half()` and the like.
        self._like = torch.empty(0, embedding_dim, dtype=dtype, device="cpu")
        self._id_map: IdMap | None = None

    @classmethod
    def from_float(cls, bag: nn.Module, bits: int = 8) -> "QuantizedEmbeddingBag":
        """Quantise torch's table or one of ours, which is left as it is. Its settings carry over.

        A hashed table keeps its ids, and then acts as it did in ``eval()``.

        Raises:
            ValueError: a row has NaN or infinity or, at 4 bits, lies outside float16's range.
            TypeError: ``bag`` is no embedding table.
        """
        _check_bits(bits)
        if not isinstance(bag, nn.EmbeddingBag | Trainable):
            raise TypeError(f"expected an EmbeddingBag, not {type(bag).__name__}")
        table, is_raw = bag.weight.detach(), isinstance(bag, Trainable) and bag._has_raw_ids()
        known = cast(Trainable, bag)._sorted_ids(table.device) if is_raw else None
        settings: Any = {name: getattr(bag, name) for name in ("mode", "include_last_offset")}
        settings |= {"embedding_dim": table.shape[1], "dtype": table.dtype}
        padding = None if is_raw else bag.padding_idx
        result = cls(_packed_rows(bag, bits, known), bits, padding_idx=padding, **settings)
        if known is not None:
            result.ids, result.size = known.ids, torch.tensor(known.size, device=table.device)
            result.padding_idx = bag.padding_idx
        return result.train(bag.training)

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
        if self._id_map is None:
            self._id_map = IdMap.of(ids[: int(cast(Tensor, self.size))], len(ids))
        mapped = self._id_map.find(batch.ids(), padding)
        return batch.with_rows(lookups[0].table, mapped.rows, mapped.absent > 0)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._like = self._like.to(fn(self._like).dtype)
        return super()._apply(fn, recurse)

    def _format(self) -> list[int]:
        return [FORMAT_VERSION, self.bits, self.embedding_dim]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "format"] = torch.tensor(self._format(), device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        own = {name: x for name, x in _torch.buffers(self).items() if x is not None}
        state = {name: state_dict.get(prefix + name) for name in (*own, "format")}
        state_dict.pop(prefix + "format", None)
        if any(x is not None for x in state.values()):
            try:
                self._check_state(state)
            except ValueError as error:
                rest[-1].append(f"the quantised table {prefix[:-1]!r} was not loaded: {error}")
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._id_map = None

    def _check_state(self, state: dict[str, Any]) -> None:
        own = {name: x for name, x in _torch.buffers(self).items() if x is not None}
        found = state["format"].tolist() if isinstance(state["format"], Tensor) else None
        if found != self._format():
            raise ValueError(f"its version, bits and width are {found}, not {self._format()}")
        for name, x in own.items():
            new = state[name]
            if not isinstance(new, Tensor) or (new.dtype, new.shape) != (x.dtype, x.shape):
                raise ValueError(f"{name} must be {x.dtype} of shape {list(x.shape)}")
        if "ids" in own:
            ids, size = state["ids"], int(state["size"])
            rises = ids[1:] > ids[:-1]
            if not (0 <= size <= len(ids) and rises[: max(size - 1, 0)].all()):
                raise ValueError("its ids are not sorted and distinct")


def _packed_rows(module: Any, bits: int, known: SortedIds | None) -> Tensor:
    """The module's rows, in the order of its raw ids if it has any. Unused ones are zeros."""
    table = module.weight.detach()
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
        elif module.padding_idx is not None:
            chunk[numbers == module.padding_idx % rows] = 0
        packed[start : start + step], is_bad = pack(chunk, bits)
        if is_bad.any():
            row, limit = int(sources[is_bad][0]), "float16" if bits == 4 else "float32"
            raise ValueError(f"row {row} has NaN or infinity, or lies outside {limit}'s range")
    return packed


def quantize(model: nn.Module, bits: int = 8) -> nn.Module:
    """Replace every embedding table in ``model``, torch's or ours, by a `QuantizedEmbeddingBag`.

    Returns ``model``, or its replacement if it is itself a table. Subclasses of the tables may
    behave differently, and are left as they are with a warning.

    Raises:
        ValueError: a table has a row that cannot be quantised. The model is then unchanged.

    >>> quantize(torch.nn.Sequential(torch.nn.EmbeddingBag(10, 4)))[0]
    QuantizedEmbeddingBag(10, 4, bits=8, mode='mean')
    """
    _check_bits(bits)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    new: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, Table) and module._is_shard:
            raise ValueError(f"{name or 'the model'} is sharded; load it into whole tables first")
        if type(module) is nn.EmbeddingBag or Trainable in type(module).__bases__:
            try:
                new[module] = QuantizedEmbeddingBag.from_float(module, bits)
            except ValueError as error:
                raise ValueError(f"{name or 'the model'}: {error}") from None
        elif isinstance(module, nn.EmbeddingBag | Trainable):
            message = f"{name or 'the model'} is a {type(module).__name__}, and was not quantised"
            warnings.warn(message, stacklevel=2)
    for holder in list(model.modules()):
        # A collection also keeps some of its tables as plain attributes.
        for names in (_torch.submodules(holder), vars(holder)):
            names |= {k: new[x] for k, x in names.items() if isinstance(x, nn.Module) and x in new}
    return new.get(model, model)
