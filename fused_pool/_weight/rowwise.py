"""Classifies torch's operators by what they do with the rows of a matrix: each has a *sort*.

An operator that is not known to treat each row by itself is taken to mix them. So a new one, or
another library's, is refused for a shard until it is listed here.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch

# By name, without the underscore that marks a change in place.
_ELEMENTWISE = """
    alias clone copy detach fill zero empty_like full_like ones_like zeros_like masked_fill where
    _to_copy _pin_memory _to_dense _to_sparse _coalesce _coalesced sparse_mask floor_divide
    copy_sparse_to_sparse resize_as_sparse sparse_resize_and_clear
"""
_SORTS = {
    "elementwise": _ELEMENTWISE,
    "values": "_values values _sparse_coo_tensor_with_dims_and_tensors",
    "view": "view _unsafe_view _reshape_alias expand",
    "new": "new_empty new_empty_strided new_full new_ones new_zeros",
    "fact": """
        _indices indices _nnz dense_dim sparse_dim is_coalesced is_pinned is_same_size is_set_to
        record_stream _is_any_true
    """,
    "normal": "normal randn_like",
    "uniform": "uniform rand_like",
    "norm": "linalg_vector_norm norm native_norm",
    "truth": "any all",
    "unscale": "_amp_foreach_non_finite_check_and_unscale",
    "masked": "index_put _index_put_impl",
    # Though they take a dim, or are tagged as pointwise.
    "mixing": "renorm unique_dim unique_consecutive _weight_norm_interface equal allclose",
}
_SORT_OF = {name: sort for sort, names in _SORTS.items() for name in names.split()}
KEEPING = "elementwise", "along", "values", "view", "new"  # whose results have the same rows
_OPEN_END = 2**62  # of a slice


class Operator(NamedTuple):
    """What is known of an operator, whatever its arguments."""

    name: str
    sort: str  # one of those above, "along" an axis that it is given, or "composite"
    is_batched: bool  # it takes lists, and treats each item by itself
    defaults: dict[str, Any]  # all of its arguments, in order
    written: list[str]  # those that it changes

    def bound(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs

    def sort_of(self, call: dict[str, Any], ndim: int, is_ours: Callable[[Any], bool]) -> str:
        """The sort of this call of the operator. ``is_ours`` tells which tensors are shards."""
        sort, is_copy = self.sort, self.name == "copy" or "out" in self.written
        plain = (x for x in tensors(*map(call.get, self.written)) if not is_ours(x))
        # A shard may be added into a plain tensor, which a loaded optimizer state is. It may not
        # be copied into one, or written into a view, as of DDP's bucket.
        if sort != "unscale" and any(is_copy or _torch.is_view(x) for x in plain):
            return "mixing"
        if sort == "masked":  # as in `x[x > 1] = 1`
            are_masks = all(is_ours(x) and x.dtype is torch.bool for x in call["indices"])
            return "elementwise" if are_masks and not call["values"].dim() else "mixing"
        if sort == "normal" and not (self.name.endswith("_like") or "self" in self.written):
            return "mixing"
        if sort not in ("along", "norm", "truth"):
            return sort
        axes = _axes(call.get("dim"), ndim)
        if sort != "along" and len(axes) == ndim and not self.written:
            return sort
        is_all = self.name == "slice" and (call["start"] or 0, call["step"]) == (0, 1)
        is_all = is_all and (call["end"] is None or call["end"] >= _OPEN_END)
        return "along" if is_all or 0 not in axes else "mixing"


@functools.cache
def described(func: Any) -> Operator:
    full, arguments = func.overloadpacket.__name__.removesuffix("_"), _torch.arguments_of(func)
    name = full.removeprefix("_foreach_")
    is_step = name.startswith(("_fused_adam", "_fused_adagrad", "_fused_sgd"))
    defaults = {x.name: x.default_value for x in arguments}
    written = [x.name for x in arguments if x.alias_info and x.alias_info.is_write]
    if func.namespace != "aten":
        sort = "mixing"
    elif func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        sort = "composite"
    elif name in _SORT_OF:
        sort = _SORT_OF[name]
    elif torch.Tag.nondeterministic_seeded in func.tags:
        sort = "mixing"  # the ranks may all have one seed
    elif is_step or torch.Tag.pointwise in func.tags or _is_pointwise(name, "dim" in defaults):
        sort = "elementwise"
    else:
        sort = "along" if "dim" in defaults else "mixing"
    return Operator(name, sort, is_step or name != full, defaults, written)


def _is_pointwise(name: str, has_dim: bool) -> bool:
    """Whether torch tags any overload of this name pointwise. In-place and list forms lack tags."""
    if has_dim or name in ("max", "min") or not (forms := getattr(torch.ops.aten, name, None)):
        return False
    return any(torch.Tag.pointwise in getattr(forms, x).tags for x in forms.overloads())


def _axes(dim: Any, ndim: int) -> set[int]:
    """The axes that a ``dim`` argument names. Without any, that is all of them."""
    listed = [dim] if isinstance(dim, int) else dim or range(ndim)
    return {max(x + ndim, 0) if x < 0 else x for x in listed}


def tensors(*values: Any) -> list[Any]:
    """The tensors among some arguments or results, also in lists."""
    each = (x for own in values for x in (own if isinstance(own, list | tuple) else [own]))
    return [x for x in each if isinstance(x, Tensor)]


def in_parts(func: Any, args: Any, kwargs: dict[str, Any], is_ours: Callable[[Any], bool]) -> Any:
    """Run a foreach or fused operator on each shard alone, and on the other items together."""
    count, results = len(args[0]), dict[int, Tensor]()
    lists = [x for x in args if isinstance(x, list | tuple) and len(x) == count]
    alone = [[i] for i in range(count) if any(is_ours(x[i]) for x in lists)]
    others = sorted({*range(count)} - {i for (i,) in alone})

    def part(x: Any, chosen: list[int]) -> Any:
        if isinstance(x, Tensor) and x.shape == (count,):  # a number for each item
            return x[chosen]
        return [x[i] for i in chosen] if any(x is listed for listed in lists) else x

    for chosen in filter(None, [*alone, others]):
        out = func(*(part(x, chosen) for x in args), **kwargs)
        results |= dict(zip(chosen, out or (), strict=False))
    return [results[i] for i in range(count)] if results else None
