"""The drop-in for `torch.nn.EmbeddingBag`."""

import copy
import warnings
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from .._core.bags import Lookup, Matrix, Options
from .._core.batch import Batch
from .._core.forms import Array, Call, as_table, check_renorm, padding_row, read_call, read_options
from .._core.id_map import draw_rows
from .._core.layout import Place
from .._core.modes import mode_named
from .._extension import use_huge_pages
from .._pool import route
from .protocol import Trainable

_DRAWN_AT_ONCE = 1 << 14
_Model = TypeVar("_Model", bound=nn.Module)


class EmbeddingBag(Trainable, nn.EmbeddingBag):
    """A drop-in for `torch.nn.EmbeddingBag`: the same arguments, initialisation and state dict.

    It adds mode ``"sqrtn"``, per-id weights in mean, sparse gradients in max, and more input
    forms. Modes and errors are those of `embedding_seq_pool`. A sparse half-precision table gets
    a float32 gradient, since torch can neither add nor unscale sparse float16 ones.

    Attributes:
        weight: the ``[num_embeddings, embedding_dim]`` rows.

    Raises:
        ValueError: ``mode`` is unknown, or ``padding_idx`` is outside the table.

    >>> table = EmbeddingBag(1000, 16, mode="sum", sparse=True)
    >>> table(torch.tensor([1, 2, 4]), offsets=torch.tensor([0, 2])).shape
    torch.Size([2, 16])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        mode_named(mode)
        padding_row(padding_idx, num_embeddings)
        how = max_norm, norm_type, scale_grad_by_freq, mode, sparse, _weight, include_last_offset
        super().__init__(num_embeddings, embedding_dim, *how, padding_idx, device, dtype)
        self._prepare_table()

    @classmethod
    def from_pretrained(cls, embeddings: Array, *arguments: Any, **options: Any) -> Any:
        """As torch's, but ``embeddings`` may also be a NumPy array, such as a memory map.

        It is not copied. A read-only one raises `ValueError` with ``freeze=False`` or ``max_norm``.
        """
        table = super().from_pretrained(as_table("embeddings", embeddings), *arguments, **options)
        is_read_only = isinstance(embeddings, np.ndarray) and not embeddings.flags.writeable
        if is_read_only and (table.weight.requires_grad or table.max_norm is not None):
            raise ValueError("embeddings is read-only, so it needs freeze=True and no max_norm")
        return table

    def reset_parameters(self) -> None:
        use_huge_pages(self.weight)
        super().reset_parameters()

    def _calls_change_it(self) -> bool:
        return self.max_norm is not None

    def _is_traceable(self, weight: Tensor) -> bool:
        return not (self.sparse and route.traces_backward(weight))

    def _shortcut_options(self) -> Options | None:
        is_usual = self.max_norm is None and not self.scale_grad_by_freq
        return read_options(self.mode, self.sparse) if is_usual else None

    def _read_call(self, call: Call, rows: Matrix) -> Lookup:
        if self.max_norm is not None:
            check_renorm(self.max_norm, self.norm_type)
        options = read_options(self.mode, self.sparse, self.scale_grad_by_freq)
        return read_call(call, rows, options, self.padding_idx)

    def _commit_batch(self, batch: Batch) -> list[Lookup]:
        if self.max_norm is not None:
            for lookup in batch.lookups:
                route.renormalise(lookup, self.max_norm, self.norm_type)
        return batch.lookups

    def _shard_settings(self) -> list[Any]:
        if self.scale_grad_by_freq:
            raise ValueError("a table with scale_grad_by_freq cannot be sharded")
        return [*super()._shard_settings(), self.max_norm, self.norm_type]

    def _make_shard(self, place: Place, seed: int, device: torch.device) -> Trainable:
        whole, (rank, world) = self.weight.detach(), place
        weight = whole.new_empty((place.rows_of(len(whole)), whole.shape[1]), device=device)
        use_huge_pages(weight)
        if not whole.is_meta:
            weight.copy_(whole[rank::world])
        else:
            # By row number: the ranks' generators may all have the same seed.
            for start in range(0, len(weight), _DRAWN_AT_ONCE):
                rows = torch.arange(start, min(start + _DRAWN_AT_ONCE, len(weight)), device="cpu")
                draw_rows(weight, rows, rows * world + rank, seed, 1.0)
            if self.padding_idx is not None and self.padding_idx % world == rank:
                weight[self.padding_idx // world] = 0
        shard = copy.copy(self)
        nn.Module.__init__(shard)
        shard.weight, shard.num_embeddings = nn.Parameter(weight), len(whole)
        shard._prepare_table()
        return shard


def convert(model: _Model) -> _Model:
    """Turn every `torch.nn.EmbeddingBag` in ``model``, or ``model`` itself, into an `EmbeddingBag`.

    The modules change in place and keep their Parameters and hooks, so existing optimizers go on
    working. Subclasses may behave differently, and are left as they are with a warning. Returns
    ``model``.

    Raises:
        TypeError: ``model`` is no `torch.nn.Module`.

    >>> type(convert(torch.nn.Sequential(torch.nn.EmbeddingBag(10, 4)))[0])
    <class 'fused_pool.EmbeddingBag'>
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        if type(module) is nn.EmbeddingBag:
            module.__class__ = EmbeddingBag
            cast(EmbeddingBag, module)._prepare_table()
        elif isinstance(module, nn.EmbeddingBag) and not isinstance(module, EmbeddingBag):
            warnings.warn(
                f"{name or 'the model'} is a {type(module).__name__}, a subclass of "
                "nn.EmbeddingBag, and was not converted; derive it from fused_pool.EmbeddingBag",
                stacklevel=2,
            )
    return model
