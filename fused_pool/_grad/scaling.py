"""Lets `torch.amp.GradScaler` unscale a deferred gradient and leave it deferred.

The scaler passes torch's kernel a dense gradient itself, but a sparse gradient's values. On a GPU
the host does not know how many values there are, so they get a stand-in of their own.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _torch
from .._weight.shard import agree_on_overflow
from .._weight.shard_tensor import local, shard_of
from .pending import Pending, Values, sum_together


class DeferredValues(Tensor):
    """The values of a deferred sparse gradient. Any use but unscaling writes that gradient out."""

    _pending: Pending
    _own: Values

    def _real(self) -> Tensor:
        if self._own.tensor is None:
            self._pending.tensor()
        assert self._own.tensor is not None
        return self._own.tensor

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTS:
            with _torch.without_functions():
                return func(*args)
        if func is _torch.unscale and args:
            return unscale(*args, **kwargs or {})
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _torch.map_only(cls, cls._real, (args, kwargs or {}))
        return func(*args, **kwargs)


_FACTS = Tensor.device.__get__, Tensor.dtype.__get__  # type: ignore[attr-defined]


def values_of(pending: Pending) -> Tensor:
    value = pending.value
    how = {
        "dtype": value.dtype,
        "device": pending.device,
        "_extra_dispatch_keys": _torch.NO_KERNELS,
    }
    values = _torch.make_wrapper(DeferredValues, (0, value.shape[1]), **how)
    _torch.forbid_data(values)
    values._pending, values._own = pending, pending.lend_values()
    return values


def unscale(grads: Sequence[Any], found: Tensor, scale: Tensor) -> None:
    """Run torch's unscaling kernel, on the summed rows of each gradient that is still deferred."""
    pendings = [getattr(x, "_pending", None) for x in grads]
    sum_together(pendings)
    tensors = []
    for grad, own in zip(grads, pendings, strict=True):
        if own and (rows := own.listed()) and rows.values.dtype is own.value.dtype:
            tensors += [rows.values, own.decay.factor] if own.decay else [rows.values]
        elif type(grad) is DeferredValues:
            tensors.append(grad._real())
        else:
            tensors.append(own.tensor() if own else grad)
    _torch.unscale(list(map(local, tensors)), found, scale)
    shards = (own.shard() if own else shard_of(x) for x, own in zip(grads, pendings, strict=True))
    agree_on_overflow(list(filter(None, shards)), found)
