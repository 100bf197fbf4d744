"""The drop-in for `torch.nn.EmbeddingBag`."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from ._bags import Options, sum_dtype
from ._extension import use_huge_pages
from ._forms import Array, Ids, as_table, check_mode, padding_row
from ._functional import pool_like_torch, shortcut, traces_backward

_Model = TypeVar("_Model", bound=nn.Module)


class EmbeddingBag(nn.EmbeddingBag):
    """A drop-in for `torch.nn.EmbeddingBag`: the same arguments, initialisation and state dict.

    It adds mode ``"sqrtn"``, per-id weights in mean, sparse gradients in max, and more input
    forms. Modes and errors are those of `embedding_seq_pool`. A sparse half-precision table gets
    a float32 gradient, since torch can neither add nor unscale sparse float16 ones.

    Attributes:
        weight: the ``[num_embeddings, embedding_dim]`` rows.

    Raises:
        ValueError: ``mode`` is unknown, or ``padding_idx`` is outside the table.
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
        check_mode(mode)
        padding_row(padding_idx, num_embeddings)
        super().__init__(
            num_embeddings,
            embedding_dim,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            mode,
            sparse,
            _weight,
            include_last_offset,
            padding_idx,
            device,
            dtype,
        )
        self._prepare_table()

    @classmethod
    def from_pretrained(cls, embeddings: Array, *arguments: Any, **options: Any) -> Any:
        """As torch's, but ``embeddings`` may also be a NumPy array, such as a memory map.

        It is not copied. A read-only one raises `ValueError` with ``freeze=False`` or ``max_norm``.
        """
        bag = super().from_pretrained(as_table("embeddings", embeddings), *arguments, **options)
        is_read_only = isinstance(embeddings, np.ndarray) and not embeddings.flags.writeable
        if is_read_only and (bag.weight.requires_grad or bag.max_norm is not None):
            raise ValueError("embeddings is read-only, so it needs freeze=True and no max_norm")
        return bag

    def reset_parameters(self) -> None:
        use_huge_pages(self.weight)
        super().reset_parameters()

    def forward(
        self,
        input: Ids,
        offsets: Array | None = None,
        per_sample_weights: Array | None = None,
        *,
        lengths: Array | None = None,
    ) -> Tensor:
        """Pool each bag.

        ``input`` is ``[N]`` with ``offsets`` or ``lengths``, ``[B, L]`` with or without
        ``lengths``, ``[..., L]``, a jagged tensor or a CSR matrix. The result is ``[B, D]``, or
        ``[..., D]``.
        """
        return _forward(self, self.weight, input, offsets, lengths, per_sample_weights)

    def _options(self) -> Options:
        return Options(self.mode, bool(self.sparse), bool(self.scale_grad_by_freq), None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._prepare_table()
        return self

    def _prepare_table(self) -> None:
        if (weight := self._parameters.get("weight")) is not None:
            use_huge_pages(weight)
            if self.sparse:
                set_grad_dtype(weight)


def _forward(
    bag: EmbeddingBag,
    weight: Tensor,
    ids: Ids,
    offsets: Array | None,
    lengths: Array | None,
    weights: Array | None,
) -> Tensor:
    if bag.sparse:
        # deepcopy, pickle and load_state_dict(assign=True) all drop the setting.
        if not torch.compiler.is_compiling():
            set_grad_dtype(weight)
        elif traces_backward(weight):
            _untraced_set_grad_dtype(weight)
    call = ids, weight, offsets, lengths, weights, not bag.include_last_offset, bag.padding_idx
    is_usual = bag.max_norm is None and not bag.scale_grad_by_freq
    if is_usual and (out := shortcut(*call, bag.mode, bag.sparse)) is not None:
        return out
    renorm = None if bag.max_norm is None else (bag.max_norm, bag.norm_type)
    return pool_like_torch(*call, bag._options(), renorm)


torch.fx.wrap("_forward")


def set_grad_dtype(weight: Any) -> None:
    wanted = sum_dtype(weight.dtype)
    if weight.is_leaf and weight.grad_dtype is not wanted and weight.is_floating_point():
        grad, weight.grad = weight.grad, None
        weight.grad_dtype = wanted
        weight.grad = None if grad is None else grad.to(wanted)


_untraced_set_grad_dtype = torch._disable_dynamo(set_grad_dtype)


def convert(model: _Model) -> _Model:
    """Turn every `torch.nn.EmbeddingBag` in ``model``, or ``model`` itself, into an `EmbeddingBag`.

    The modules change in place and keep their Parameters and hooks, so existing optimizers go on
    working. Subclasses may behave differently, and are left as they are with a warning. Returns
    ``model``.

    Raises:
        TypeError: ``model`` is no `torch.nn.Module`.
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
