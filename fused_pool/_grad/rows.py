"""Row-sparse gradients from any source, as sorted, distinct rows."""

import torch
from torch import Tensor

from .._backends import default
from .._core.bags import TABLE_DTYPES, row_sparse, sum_dtype
from .._core.parts import Rows
from .._torch import coo_parts
from .._weight.shard_tensor import local, shard_of, typed
from .deferred import real


def checked_gradient(parameter: Tensor) -> Tensor | Rows:
    """The parameter's gradient, dense or as rows. Raises if it is malformed; changes nothing."""
    grad, shape = local(real(parameter.grad)), parameter.shape
    assert grad is not None
    if grad.shape != shape or grad.device != parameter.device:
        raise ValueError(
            f"a parameter of shape {list(shape)} on {parameter.device} has a gradient of shape "
            f"{list(grad.shape)} on {grad.device}"
        )
    if not grad.is_sparse:
        if grad.layout is not torch.strided:
            raise ValueError(f"a gradient must be dense or sparse COO, not {grad.layout}")
        return grad
    if parameter.dtype not in TABLE_DTYPES or parameter.layout is not torch.strided:
        raise TypeError(f"a sparse gradient needs a dense float parameter, not {parameter.dtype}")

    (indices, values), dtype = coo_parts(grad), sum_dtype(parameter.dtype)
    if values.dtype is not dtype:
        values = values.to(dtype)
    axes, count = indices.shape
    if values.shape != (count, *shape[axes:]):
        raise ValueError(
            f"a sparse gradient has {count} indices for values of {list(values.shape)}"
        )
    if axes == 0:
        return values.sum(0)
    if axes > 1:
        return _rows_of_elements(indices, values, shape)
    try:
        return Rows(*default(grad).coalesce(indices, values, shape[0]))
    except IndexError:
        _check_indices(indices, shape)
        raise


def store_gradient(parameter: Tensor, grad: Tensor) -> None:
    """Set ``.grad``, in place if it can be, so that its aliases follow as they do in torch."""
    old = real(parameter.grad)
    if old is None or grad.requires_grad or old.layout is not grad.layout:
        parameter.grad = grad
    elif old is not grad:
        old.data = typed(grad, shard_of(old))


def _check_indices(indices: Tensor, shape: torch.Size) -> None:
    sizes = indices.new_tensor(shape[: len(indices)])[:, None]
    if len(faults := ((indices < 0) | (indices >= sizes)).nonzero()):
        axis, at = faults[0].tolist()
        raise IndexError(
            f"a sparse gradient's indices[{axis}, {at}] = {int(indices[axis, at])} is outside "
            f"its parameter of shape {list(shape)}"
        ) from None


def _rows_of_elements(indices: Tensor, values: Tensor, shape: torch.Size) -> Rows:
    """The rows of a gradient that lists elements. A row with any listed counts as touched."""
    _check_indices(indices, shape)
    rows, group = indices[0].unique(return_inverse=True)
    places = torch.cat([group[None], indices[1:]])
    compact = row_sparse(places, values, (len(rows), *shape[1:]), is_sorted=False)
    return Rows(rows[None], compact.coalesce().to_dense())
