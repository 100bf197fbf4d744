"""The drop-ins for `torch.nn.EmbeddingBag` and `torch.nn.Embedding`."""

import copy
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from .._backends import check_name
from .._core.arrays import Array, as_table
from .._core.bags import Lookup, Matrix, Options, stored
from .._core.batch import Batch
from .._core.changes import commit, holding
from .._core.forms import Call, check_renorm, padding_row, read_call
from .._core.layout import Place
from .._core.modes import mode_named
from .._core.pages import use_huge_pages
from .._pool import route
from .._weight import draws, record
from .._weight.journal import write_rows
from .._weight.published import unseen
from .._weight.shard_tensor import local
from .._weight.writable import READ_ONLY, check_writable, guard_if_read_only, would_crash
from .protocol import Trainable, Unpooled


class _Plain(Trainable, is_base=True):
    """A table whose ids are row numbers. It comes before torch's module among the bases."""

    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool

    @classmethod
    def from_pretrained(
        cls, embeddings: Array, *arguments: Any, backend: str | None = None, **options: Any
    ) -> Any:
        """As torch's, but ``embeddings`` may also be a NumPy array, such as a memory map.

        It is not copied. A read-only one raises `ValueError` with ``freeze=False`` or ``max_norm``.
        """
        theirs: Any = super()
        table = theirs.from_pretrained(as_table("embeddings", embeddings), *arguments, **options)
        is_marked = isinstance(embeddings, np.ndarray) and not embeddings.flags.writeable
        if is_marked and (table.weight.requires_grad or table.max_norm is not None):
            raise ValueError("embeddings is read-only, so it needs freeze=True and no max_norm")
        if backend is not None:
            table._use_backend(backend)
        return table

    def extra_repr(self) -> str:
        return super().extra_repr() + self._backend_repr()

    def reset_parameters(self) -> None:
        check_writable(self.weight)
        use_huge_pages(self.weight)
        if self._is_shard:
            nn.init.normal_(self.weight)
            if (row := self._padding_row()) is not None:
                unseen(self.weight)[row] = 0
        else:
            super().reset_parameters()  # type: ignore[misc]
        self._intact_at = None

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        own = _torch.parameters(self).items()
        loaded = [(x, state_dict[prefix + name]) for name, x in own if prefix + name in state_dict]
        if not rest[0].get("assign_to_params_buffers") and any(starmap(would_crash, loaded)):
            return rest[-1].append(f"the table {prefix[:-1]!r} was not loaded: {READ_ONLY}")
        errors = len(rest[-1])
        with record.swappable(_torch.parameters(self).get("weight")):
            super()._load_from_state_dict(state_dict, prefix, *rest)
        if loaded and len(rest[-1]) == errors and self._intact_at is not None:
            self._intact_at = None
        if loaded and (gate := self._table_gate):  # so that its subscriber knows
            holding([gate], partial(commit, [], [gate]))
        for parameter in self.parameters(recurse=False):
            use_huge_pages(local(parameter))
            guard_if_read_only(parameter)
        self._type_shard()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (weight := _torch.parameters(self).get("weight")) is not None:
            use_huge_pages(local(weight))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:
            self._confirm_rows()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _padding_row(self) -> int | None:
        if self.padding_idx is None or not self._is_shard:
            return self.padding_idx
        row, rank = divmod(self.padding_idx % self.num_embeddings, self._place.world)
        return row if rank == self._place.rank else None

    def _calls_change_it(self) -> bool:
        return self.max_norm is not None

    def _why_untraced(self, weight: Tensor) -> str | None:
        return route.why_untraced(weight, self.sparse)

    def _shortcut_options(self) -> Options | None:
        is_usual = self.max_norm is None and not self.scale_grad_by_freq
        return self._call_options(self.sparse) if is_usual else None

    def _read_call(self, call: Call, rows: Matrix) -> Lookup:
        if self.max_norm is not None:
            check_renorm(self.max_norm, self.norm_type)
        options = self._call_options(self.sparse, self.scale_grad_by_freq)
        return read_call(call, rows, options, self.padding_idx)

    def _commit_batch(self, batch: Batch) -> list[Lookup]:
        if self.max_norm is not None:
            for lookup in batch.lookups:
                own = lookup._replace(table=local(table := stored(lookup.table)))
                renormalise = partial(route.renormalise, own, self.max_norm, self.norm_type)
                if route.is_eager(stored(own.table), lookup.bags.ids):
                    write_rows(table, Batch([lookup]).ids, renormalise)
                else:
                    renormalise()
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
            draws.fill(weight, place, seed)
            if self.padding_idx is not None and self.padding_idx % world == rank:
                weight[self.padding_idx // world] = 0
        shard = copy.copy(self)
        nn.Module.__init__(shard)
        shard.weight, shard.num_embeddings = nn.Parameter(weight), len(whole)
        shard._prepare_table()
        return shard


class EmbeddingBag(_Plain, nn.EmbeddingBag):
    """A drop-in for `torch.nn.EmbeddingBag`: the same arguments, initialisation and state dict.

    It adds mode ``"sqrtn"``, per-id weights in mean, sparse gradients in max, and more input
    forms. Modes and errors are those of `embedding_seq_pool`. A sparse half-precision table gets
    a float32 gradient, since torch can neither add nor unscale sparse float16 ones.

    Args:
        backend: one of `available_backends`, or None for the device's default.

    Attributes:
        weight: the ``[num_embeddings, embedding_dim]`` rows.

    Raises:
        ValueError: ``mode`` or ``backend`` is unknown, or ``padding_idx`` is outside the table.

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
        *,
        backend: str | None = None,
    ) -> None:
        check_name(backend)
        mode_named(mode)
        padding_row(padding_idx, num_embeddings)
        how = max_norm, norm_type, scale_grad_by_freq, mode, sparse, _weight, include_last_offset
        super().__init__(num_embeddings, embedding_dim, *how, padding_idx, device, dtype)
        self._use_backend(backend)
        self._prepare_table()


class Embedding(Unpooled, _Plain, nn.Embedding):
    """A drop-in for `torch.nn.Embedding`: the same arguments, initialisation and state dict.

    The padding id gives its stored row, which gets no gradient. Gradients are summed in float32 or
    wider, and a sparse one has sorted, distinct rows. Errors are those of `embedding`.

    Args:
        backend: one of `available_backends`, or None for the device's default.

    Attributes:
        weight: the ``[num_embeddings, embedding_dim]`` rows.

    Raises:
        ValueError: ``backend`` is unknown, or ``padding_idx`` is outside the table.

    >>> Embedding(1000, 16, padding_idx=0)(torch.tensor([[1, 2, 0], [4, 0, 0]])).shape
    torch.Size([2, 3, 16])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        check_name(backend)
        padding_row(padding_idx, num_embeddings)
        how = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight, _freeze
        super().__init__(num_embeddings, embedding_dim, *how, device, dtype)
        self._use_backend(backend)
        self._prepare_table()
