"""Torch's clipping and loss scaling on a shard's gradient, which is one rank's share of a table's.

Both decide for all the ranks from what one of them sees. So the norm is made the whole table's, or
is refused, and the ranks tell each other of an overflow.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from .. import _torch
from .._core import ranks
from .._weight import record
from . import norm

_library = torch.library.Library("aten", "IMPL")


def mark(weight: Tensor, group: ranks.Group, world: int, is_managed: bool) -> None:
    """Note that this is a shard's weight. That of a managed one has the whole table's norm."""
    own = record.for_life(weight)
    own.is_shard, own.group, own.is_managed, own.has_peers = True, group, is_managed, world > 1
    if own.has_peers and not own.is_hooked:
        _guard_torch()
        if weight.is_leaf and weight.requires_grad:
            own.is_hooked = bool(_torch.after_accumulation(weight, _tag_gradient))


def _whole_norm(own: record.Record, order: float, of_share: Callable[[], Tensor]) -> Tensor:
    if not (own.is_managed and order > 0):
        raise NotImplementedError(
            "a sharded table's gradient is one rank's share, and clipping by its norm would part "
            "the ranks; use fused_pool.optim.clip_grad_norm_, which takes the norm over all"
        )
    local = of_share()
    norms = torch.cat(ranks.gather(local.detach().view(1), own.group))
    return torch.linalg.vector_norm(norms, order).view(local.shape)


class _DenseShare(Tensor):
    """A shard's dense gradient. Replacing the dense kernel instead would slow every other norm.

    It has its shard's record as ``_share_of``, and so has a deferred one.
    """

    def _untagged(self) -> Tensor:
        return self.as_subclass(Tensor)

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in NORMS:
            return NORMS[func](*args, **kwargs)
        if func in _AS_PLAIN:
            return _AS_PLAIN[func](args[0]._untagged(), *args[1:], **kwargs)
        with _torch.without_subclasses():
            return tag_alias(func, args, func(*args, **kwargs))


def _tag(grad: Any, own: record.Record) -> None:
    if type(grad) is Tensor:
        grad.__class__ = _DenseShare
    grad._share_of = own


def is_tagged(x: Any) -> bool:
    return any(map(is_tagged, x)) if isinstance(x, list | tuple) else hasattr(x, "_share_of")


def tag_alias(func: Any, args: Any, result: Any) -> Any:
    """Return the result of a call, which is a share too if it is a bare alias of one."""
    if func in _ALIASES and is_tagged(args[0]):
        _tag(result, args[0]._share_of)
    return result


def _tag_gradient(weight: Any) -> None:
    grad = weight.grad
    if (type(grad) is Tensor or hasattr(grad, "_untagged")) and not grad.is_sparse:
        _tag(grad, record.read(weight))


def _tag_gradients() -> None:
    """For those that the program has replaced since the backward pass."""
    for weight in record.shards():
        if weight.is_leaf and record.read(weight).has_peers:
            _tag_gradient(weight)


def plain(grad: Any) -> Tensor:
    """The gradient, or for a share an alias whose norm is that of its own values."""
    return grad._untagged() if hasattr(grad, "_share_of") else grad


def _dense_norm(
    x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any
) -> Tensor:
    options = {name: value for name, value in options.items() if value is not None}
    rest, values = () if dim is None and not keepdim else (dim, keepdim), plain(x)
    # Beside `shard`, a program may add up the ranks' norms itself.
    if (
        values is x
        or dim is not None
        or not (x._share_of.is_managed or _torch.is_within(clip_grad_norm_))
    ):
        return torch.linalg.vector_norm(values, ord, *rest, **options)
    values = values if x.numel() else x.new_zeros([1] * x.dim())  # an empty one has no maximum
    local = functools.partial(torch.linalg.vector_norm, values, ord, *rest, **options)
    return _whole_norm(x._share_of, ord, local)


def _dense_norms(xs: Any, ord: float = 2, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    return tuple(_dense_norm(x, ord, dtype=dtype) for x in xs)


NORMS: dict[Any, Callable[..., Any]] = {
    torch.linalg.vector_norm: _dense_norm,
    _torch.foreach_norm: _dense_norms,
}
_ALIASES = {Tensor.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
_AS_PLAIN: dict[Any, Any] = {x: x for x in (Tensor.__reduce_ex__, Tensor.__repr__)}
_AS_PLAIN[Tensor.__deepcopy__] = copy.deepcopy


def _memory(x: Any) -> Any:
    if hasattr(x, "_pending") and not isinstance(x := x._pending.value, Tensor):
        return None  # it is still deferred
    return (_torch.coo_parts(x)[1] if x.is_sparse else x).untyped_storage()


def _owners(tensors: list[Tensor]) -> list[record.Record]:
    """The records of the shards, among several ranks, whose gradients lie in these tensors."""
    grads = [(x.grad, record.read(x)) for x in record.shards() if x.is_leaf]
    shares = [(grad, own) for grad, own in grads if own.has_peers and grad is not None]
    if len(tensors) == 1 and (same := [own for grad, own in shares if grad is tensors[0]]):
        return same
    memory = set(map(_memory, tensors))
    return [own for grad, own in shares if _memory(grad) in memory]


def _sparse_norm(kernel: Any, keys: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not (owners := _owners([x])):
        return kernel.call_boxed(keys, x, *args, **kwargs)
    order = args[0] if args else kwargs.get("ord", 2)
    return _whole_norm(owners[0], order, lambda: norm.of_sparse(x, *args, **kwargs))


def _unscale(kernel: Any, keys: Any, grads: list[Tensor], found: Tensor, scale: Tensor) -> None:
    kernel.call_boxed(keys, grads, found, scale)
    for group in dict.fromkeys(own.group for own in _owners(grads)):
        dist.all_reduce(found, dist.ReduceOp.MAX, group)


@functools.cache
def _guard_torch() -> None:
    """Only a process that shards over several ranks needs it."""
    _torch.before_clipping(_tag_gradients)
    guards = (norm.NAME, norm.KEYS, _sparse_norm), (_torch.UNSCALE, ("CPU", "CUDA"), _unscale)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, keys, guard in guards:
            for key in (key for key in keys if _torch.has_kernel(name, key)):
                guarded = functools.partial(guard, torch.library.get_kernel(name, key))
                _library.impl(name, guarded, key, with_keyset=True, allow_override=True)
