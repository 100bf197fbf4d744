"""Tables of 8 or 4 bits an element, for inference, and how they are made from float ones."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._backends import BACKENDS
from .._core.arrays import Array
from .._core.changes import holding
from .._core.forms import Ids
from .._core.modes import mode_named
from .._core.packed import pack_table
from .._weight.published import unseen
from .driver import _forward
from .hooks import carry_over, current_weight
from .packed_table import PackedTable, check_bits
from .protocol import SortedIds, Table, Trainable, Unpooled

torch.fx.wrap("_forward")

_Quantized = TypeVar("_Quantized", bound=PackedTable)


class QuantizedEmbeddingBag(PackedTable):
    """An `EmbeddingBag` for inference, whose rows have 8 or 4 bits an element.

    Make one with `from_float`, or from a table that is already packed. It gives no gradients:
    per-id weights that need one raise `ValueError`.

    Args:
        packed: uint8 rows in the layout of torch's ``embedding_bag_byte_prepack`` or its 4-bit
            twin. A tensor or a NumPy array, which is not copied and may be a read-only map.
        embedding_dim: needed only for an odd width at 4 bits.
        dtype: of the results, which are computed in float32.
        backend: one of `available_backends` but ``"mkl"``, or None for the device's default.

    Attributes:
        weight: the ``[rows, D]`` floats, read-only. ``weight[ids]`` dequantises only those rows,
            and ``x @ weight.T`` and `F.linear` need no float copy of the table.
        packed: the uint8 rows: ``[rows, D + 8]`` at 8 bits, and ``[rows, ⌈D/2⌉ + 4]`` at 4.

    Raises:
        ValueError, TypeError: ``packed`` is not in that layout, or an option is wrong.

    >>> table = QuantizedEmbeddingBag.from_float(fp.EmbeddingBag(10, 64), bits=4)
    >>> table.packed.shape, (torch.ones(3, 64) @ table.weight.T).shape
    (torch.Size([10, 36]), torch.Size([3, 10]))
    """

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
        backend: str | None = None,
    ) -> None:
        mode_named(mode)
        super().__init__(
            packed,
            bits,
            embedding_dim=embedding_dim,
            padding_idx=padding_idx,
            dtype=dtype,
            backend=backend,
        )
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_float(cls, bag: nn.Module, bits: int = 8) -> "QuantizedEmbeddingBag":
        """Quantise torch's table or one of ours, which is left as it is.

        Its settings and forward hooks carry over, and its back end if that takes quantised rows. A
        hashed table keeps its ids, and then acts as it did in ``eval()``.

        Raises:
            ValueError: a row has NaN or infinity or, at 4 bits, lies outside float16's range.
            TypeError: ``bag`` is no embedding table.
        """
        return _from_float(cls, bag, bits, nn.EmbeddingBag)

    def forward(
        self,
        input: Ids,
        offsets: Array | None = None,
        per_sample_weights: Array | None = None,
        *,
        lengths: Array | None = None,
    ) -> Tensor:
        """Pool each bag, with the forms, results and errors of `EmbeddingBag.forward`."""
        # A forward of its own, since torch.compile allows each only eight variants.
        return _forward(self, self._stored_weight(), input, offsets, lengths, per_sample_weights)


class QuantizedEmbedding(Unpooled, PackedTable):
    """An `Embedding` for inference: a `QuantizedEmbeddingBag` that does not pool.

    It has the same arguments, errors and state dict. The padding id gives its stored row.

    >>> QuantizedEmbedding.from_float(torch.nn.Embedding(10, 4))(torch.tensor([[1, 2]])).shape
    torch.Size([1, 2, 4])
    """

    @classmethod
    def from_float(cls, embedding: nn.Module, bits: int = 8) -> "QuantizedEmbedding":
        """As `QuantizedEmbeddingBag.from_float`, for torch's `Embedding` or one of ours."""
        return _from_float(cls, embedding, bits, nn.Embedding)

    def forward(self, input: Ids) -> Tensor:  # type: ignore[override]
        """Each id's row, as ``[*input.shape, D]``."""
        return _forward(self, self._stored_weight(), input, None, None, None)


def _from_float(kind: type[_Quantized], module: Any, bits: int, theirs: type) -> _Quantized:
    check_bits(bits)
    is_ours = isinstance(module, Trainable) and module._is_pooled == kind._is_pooled
    if not (is_ours or isinstance(module, theirs)):
        raise TypeError(f"expected an {theirs.__name__}, not {type(module).__name__}")
    gates = [gate] if is_ours and (gate := module._table_gate) else []
    result = holding(gates, lambda: _packed(kind, module, bits))
    carry_over(module, result, with_backward=False, depth=1)
    return result.train(module.training)


def _packed(kind: Any, module: Any, bits: int) -> Any:
    table, is_ours = unseen(current_weight(module)), isinstance(module, Trainable)
    known = module._sorted_ids(table.device) if is_ours and module._has_raw_ids() else None
    settings = Table._pooling_settings(module) if kind._is_pooled else {}
    settings |= {"embedding_dim": table.shape[1], "dtype": table.dtype}
    padding = module._padding_row() if is_ours else module.padding_idx
    rows = _packed_rows(module, table, bits, padding if kind._is_pooled else None, known)
    result = kind(rows, bits, padding_idx=padding, **settings)
    for name in ("max_norm", "norm_type", "scale_grad_by_freq", "sparse"):
        setattr(result, name, getattr(module, name, getattr(result, name)))
    if known is not None:
        result.ids, result.size = known.ids, torch.tensor(known.size, device=table.device)
        result.padding_idx = module.padding_idx
    if is_ours:
        module._confirm_rows()
        if (name := module._table_backend) and BACKENDS[name].takes_quantised:
            result._use_backend(name)
    return result


def _packed_rows(
    module: Any, table: Tensor, bits: int, padding: int | None, known: SortedIds | None
) -> Tensor:
    """The module's rows, in the order of its raw ids if it has any. Free ones are zeros."""
    numbers, renorm = torch.arange(len(table), device=table.device), renorm_of(module)
    if known is not None:
        rows, unread = known.rows, numbers >= known.size
        packed = pack_table(table, bits, renorm, rows, unread, lambda i: f"row {rows[i]}")
        packed[known.size :] = 0
        return packed
    is_padding = None if padding is None else numbers == padding % len(table)
    return pack_table(table, bits, renorm, None, is_padding, lambda i: f"row {i}")


def renorm_of(table: Any) -> tuple[float, float] | None:
    """The ``max_norm`` and ``norm_type`` that a table's lookups apply, if they apply any."""
    max_norm = None if isinstance(table, PackedTable) else getattr(table, "max_norm", None)
    return None if max_norm is None else (float(max_norm), float(table.norm_type))
