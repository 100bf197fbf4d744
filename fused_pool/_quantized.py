"""Tables of 8 or 4 bits an element, for inference."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _eager
from ._bags import NO_PADDING, TABLE_DTYPES, Lookup, Options
from ._checks import check_bounds
from ._extension import use_huge_pages
from ._forms import Array, Ids, as_table, check_mode, drop_in_offsets, padding_row, read_bags
from ._functional import packed_shortcut
from ._hashed import HashedEmbeddingBag
from ._id_map import IdMap
from ._listing import listed_ids, with_ids, with_sorted_ids
from ._modules import EmbeddingBag
from ._packed import TRAILERS, Packed, check_packed, pack, row_bytes

FORMAT_VERSION = 1
_CHUNK = 1 << 20  # elements quantised at once


def _check_bits(bits: Any) -> None:
    if type(bits) is not int or bits not in TRAILERS:
        raise ValueError(f"bits is {bits!r}; expected 8 or 4")


class QuantizedEmbeddingBag(nn.Module):
    """An `EmbeddingBag` for inference, whose rows have 8 or 4 bits an element.

    Make one with `from_float`, or from a table that is already packed.

    Args:
        packed: uint8 rows in the layout of torch's ``embedding_bag_byte_prepack`` or its 4-bit
            twin. A tensor or a NumPy array, which is not copied and may be a read-only map.
        embedding_dim: needed only for an odd width at 4 bits.
        dtype: of the results, which are computed in float32.

    Attributes:
        weight: the packed rows, a buffer: ``[rows, D + 8]`` at 8 bits, ``[rows, ⌈D/2⌉ + 4]`` at 4.

    Raises:
        ValueError, TypeError: ``packed`` is not in that layout, or an option is wrong.
    """

    weight: Tensor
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
        check_mode(mode)
        if dtype not in TABLE_DTYPES:
            raise TypeError(f"dtype must be float32, float64, float16 or bfloat16, not {dtype}")
        data = as_table("packed", packed)
        if embedding_dim is None:
            embedding_dim = (data.shape[-1] - bits) * 8 // bits if data.dim() else 0
        check_packed(Packed(data, bits, embedding_dim))
        self.bits, self.num_embeddings, self.embedding_dim = bits, len(data), embedding_dim
        self.mode, self.include_last_offset = mode, include_last_offset
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, len(data))
        self.register_buffer("weight", data)
        self.register_buffer("ids", None)
        self.register_buffer("size", None)
        # No buffer, so that it is never saved; it follows `.half()` and the like.
        self._like = torch.empty(0, embedding_dim, dtype=dtype, device="cpu")
        self._id_map: IdMap | None = None

    @classmethod
    def from_float(cls, bag: nn.Module, bits: int = 8) -> "QuantizedEmbeddingBag":
        """Quantise torch's bag or one of ours, which is left as it is. Its settings carry over.

        A hashed table keeps its ids, and then acts as it did in ``eval()``.

        Raises:
            ValueError: a row has NaN or infinity or, at 4 bits, lies outside float16's range.
            TypeError: ``bag`` is no bag.
        """
        _check_bits(bits)
        if not isinstance(bag, nn.EmbeddingBag | HashedEmbeddingBag):
            raise TypeError(f"expected an EmbeddingBag, not {type(bag).__name__}")
        table, is_hashed = bag.weight.detach(), isinstance(bag, HashedEmbeddingBag)
        order = None
        if isinstance(bag, HashedEmbeddingBag):
            ids, order = bag._sorted_ids(table.device)
        result = cls(
            _packed_rows(bag, bits, order),
            bits,
            embedding_dim=table.shape[1],
            mode=bag.mode,
            include_last_offset=bag.include_last_offset,
            padding_idx=None if is_hashed else bag.padding_idx,
            dtype=table.dtype,
        )
        if isinstance(bag, HashedEmbeddingBag):
            result.ids, result.size = ids, torch.tensor(len(bag), device=table.device)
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
        """Pool each bag, with the forms, results and errors of `EmbeddingBag.forward`.

        There are no gradients: weights that need one raise `ValueError`.
        """
        call = input, offsets, lengths, per_sample_weights, not self.include_last_offset
        if self._buffers["ids"] is None and (out := packed_shortcut(self, *call)) is not None:
            return out
        lookup, shape = self._read(input, drop_in_offsets(input, offsets), *call[2:])
        out = self._pool(lookup)
        return out if shape is None else out.view(shape)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}, mode={self.mode!r}"

    def _read(
        self, ids: Ids, offsets: Any, lengths: Any, weights: Any, open_end: bool
    ) -> tuple[Lookup, tuple[int, ...] | None]:
        table: Any = Packed(self.weight, self.bits, self.embedding_dim)
        check_mode(self.mode)
        is_raw = self.ids is not None
        padding = NO_PADDING if is_raw else padding_row(self.padding_idx, table.shape[0])
        bags, weights, shape = read_bags(
            ids, offsets, lengths, weights, open_end, padding, self.mode, table, is_raw
        )
        learns = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        if learns and not _eager.is_exporting():
            raise ValueError("a quantised table gives no gradients; call it under torch.no_grad()")
        if self.ids is not None and _eager.is_eager(self.weight, bags.ids, None):
            check_bounds(bags, *table.shape)
            mapped = self._map().find(listed_ids([bags]), self.padding_idx)
            rows = mapped.rows.to(table.device)
            (bags,) = with_ids([bags], rows, table.shape[0], mapped.absent > 0)
        elif self.ids is not None:
            bags = with_sorted_ids(bags, self.ids, self.size, self.padding_idx)
        return Lookup(table, weights, bags, Options(self.mode, False, False, None)), shape

    def _pool(self, lookup: Any) -> Tensor:
        return _eager.pool_packed(*lookup).to(self._like.dtype)

    def _map(self) -> IdMap:
        if self._id_map is None:
            assert self.ids is not None and self.size is not None
            self._id_map = IdMap.of(self.ids[: int(self.size)], len(self.ids))
        return self._id_map

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._like = self._like.to(fn(self._like).dtype)
        return super()._apply(fn, recurse)

    def _format(self) -> list[int]:
        return [FORMAT_VERSION, self.bits, self.embedding_dim]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "format"] = torch.tensor(self._format(), device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        own = {name: x for name, x in self._buffers.items() if x is not None}
        state = {name: state_dict.get(prefix + name) for name in (*own, "format")}
        state_dict.pop(prefix + "format", None)
        if any(x is not None for x in state.values()):
            try:
                self._check_state(own, state)
            except ValueError as error:
                rest[-1].append(f"the quantised table {prefix[:-1]!r} was not loaded: {error}")
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._id_map = None

    def _check_state(self, own: dict[str, Tensor], state: dict[str, Any]) -> None:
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


def _packed_rows(bag: Any, bits: int, order: Tensor | None) -> Tensor:
    table = bag.weight.detach()
    rows, dim = table.shape
    packed = table.new_empty((rows, row_bytes(dim, bits)), dtype=torch.uint8)
    use_huge_pages(packed)
    step = max(_CHUNK // dim, 1)
    for start in range(0, 0 if table.is_meta else rows, step):
        numbers = torch.arange(start, min(start + step, rows), device=table.device)
        chunk = table[numbers if order is None else order[numbers]].float()
        if getattr(bag, "max_norm", None) is not None:  # which every lookup would have applied
            torch.embedding_renorm_(chunk, numbers - start, bag.max_norm, bag.norm_type)
        if order is not None:
            chunk[numbers >= len(bag)] = 0
        elif bag.padding_idx is not None:
            chunk[numbers == bag.padding_idx % rows] = 0
        packed[start : start + step], is_bad = pack(chunk, bits)
        if is_bad.any():
            row = int(numbers[is_bad][0] if order is None else order[numbers[is_bad][0]])
            limit = "float16's range" if bits == 4 else "float32's range"
            raise ValueError(f"row {row} has NaN or infinity, or lies outside {limit}")
    return packed


def quantize(model: nn.Module, bits: int = 8) -> nn.Module:
    """Replace every bag in ``model``, torch's or ours, by a `QuantizedEmbeddingBag`.

    Returns ``model``, or its replacement if it is itself a bag. Subclasses of the bags may behave
    differently, and are left as they are with a warning.

    Raises:
        ValueError: a table has a row that cannot be quantised. The model is then unchanged.
    """
    _check_bits(bits)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    new: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        if hasattr(module, "_place"):
            raise ValueError(f"{name or 'the model'} is sharded; load it into whole tables first")
        if type(module) in (nn.EmbeddingBag, EmbeddingBag, HashedEmbeddingBag):
            try:
                new[module] = QuantizedEmbeddingBag.from_float(module, bits)
            except ValueError as error:
                raise ValueError(f"{name or 'the model'}: {error}") from None
        elif isinstance(module, nn.EmbeddingBag | HashedEmbeddingBag):
            message = f"{name or 'the model'} is a {type(module).__name__}, and was not quantised"
            warnings.warn(message, stacklevel=2)
    for holder in list(model.modules()):
        # A collection also keeps some of its tables as plain attributes.
        for names in (holder._modules, vars(holder)):
            names.update(
                {k: new[x] for k, x in names.items() if isinstance(x, nn.Module) and x in new}
            )
    return new.get(model, model)
