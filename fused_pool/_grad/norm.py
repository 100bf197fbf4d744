"""The norm of a sparse tensor: the one kernel that `clip_grad_norm_` lacks before torch 2.14."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._core.bags import HALF_DTYPES
from . import notes

_library = torch.library.Library("aten", "IMPL")
_NAME, _KEYS = "aten::linalg_vector_norm", ("SparseCPU", "SparseCUDA")
SERVED_BY_TORCH = [key for key in _KEYS if _torch.has_kernel(_NAME, key)]


def of_values(values: Tensor, order: float, dtype: torch.dtype | None = None) -> Tensor:
    """The norm of a tensor that has these values, and zeros elsewhere."""
    values = values if values.numel() else values.new_zeros(1)  # an empty one has no maximum
    if values.dim() > 1 and (dtype or values.dtype) not in HALF_DTYPES:
        # Row by row first, which is parallel and loses less to rounding.
        values, dtype = torch.linalg.vector_norm(values.flatten(1), order, 1, dtype=dtype), None
    return torch.linalg.vector_norm(values, order, dtype=dtype)


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if dim is not None or not ord > 0:
        raise NotImplementedError("a sparse tensor's vector_norm takes no dim, and an ord above 0")
    _refuse_share(x)
    indices, values = _torch.coo_parts(x)
    # Autograd drops the flag of a coalesced gradient, and torch would sort it again.
    if not (len(indices) == 1 and (indices[0, 1:] > indices[0, :-1]).all()):
        values = _torch.coo_parts(x.coalesce())[1]
    norm = of_values(values, ord, dtype)
    return norm.reshape([1] * x.dim()) if keepdim else norm


def _refuse_share(x: Tensor) -> None:
    groups = [notes.read(shard).group for shard in notes.shards() if _is_alias(x, shard.grad)]
    if any(torch.distributed.get_world_size(group) > 1 for group in groups):
        raise NotImplementedError(
            "a sharded table's gradient is one rank's share, and clipping by its norm would part "
            "the ranks; use fused_pool.optim.clip_grad_norm_, which takes the norm over all"
        )


def _is_alias(x: Tensor, grad: Tensor | None) -> bool:
    if grad is None or not grad.is_sparse:
        return False
    own, theirs = (_torch.coo_parts(sparse)[1].data_ptr() for sparse in (x, grad))
    return x is grad or own == theirs != 0


def register() -> None:
    for key in _KEYS:
        if key not in SERVED_BY_TORCH:
            _library.impl(_NAME, _vector_norm, key)


def _guarded(kernel: Any, keys: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    _refuse_share(x)
    return kernel.call_boxed(keys, x, *args, **kwargs)


@functools.cache
def guard_shards() -> None:
    """Have torch's own kernels refuse a rank's share too. Only a process that shards needs it."""
    for key in SERVED_BY_TORCH:
        guarded = functools.partial(_guarded, torch.library.get_kernel(_NAME, key))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _library.impl(_NAME, guarded, key, with_keyset=True, allow_override=True)
