"""The norm of a sparse tensor: the one kernel that `clip_grad_norm_` lacks before torch 2.14."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._core.bags import HALF_DTYPES

_library = torch.library.Library("aten", "IMPL")
NAME, KEYS = "aten::linalg_vector_norm", ("SparseCPU", "SparseCUDA")
SERVED_BY_TORCH = [key for key in KEYS if _torch.has_kernel(NAME, key)]


def of_values(values: Tensor, order: float, dtype: torch.dtype | None = None) -> Tensor:
    """The norm of a tensor that has these values, and zeros elsewhere."""
    values = values if values.numel() else values.new_zeros(1)  # an empty one has no maximum
    if values.dim() > 1 and (dtype or values.dtype) not in HALF_DTYPES:
        # Row by row first, which is parallel and loses less to rounding.
        values, dtype = torch.linalg.vector_norm(values.flatten(1), order, 1, dtype=dtype), None
    return torch.linalg.vector_norm(values, order, dtype=dtype)


def of_sparse(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    if dim is not None or not ord > 0:
        raise NotImplementedError("a sparse tensor's vector_norm takes no dim, and an ord above 0")
    indices, values = _torch.coo_parts(x)
    # Autograd drops the flag of a coalesced gradient, and torch would sort it again.
    if not (len(indices) == 1 and (indices[0, 1:] > indices[0, :-1]).all()):
        values = _torch.coo_parts(x.coalesce())[1]
    norm = of_values(values, ord, dtype)
    return norm.reshape([1] * x.dim()) if keepdim else norm


def register() -> None:
    for key in KEYS:
        if key not in SERVED_BY_TORCH:
            _library.impl(NAME, of_sparse, key)
