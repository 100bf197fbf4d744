"""Sorts torch's operators by what they do with the rows of a matrix.

An operator that is not known to treat each row by itself is taken to mix them. So a new one, or
another library's, is refused for a shard until it is listed here.
"""

import functools
from typing import Any, NamedTuple

import torch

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


class Operator(NamedTuple):
    """What is known of an operator, whatever its arguments."""

    name: str
    sort: str  # one of those above, "along" an axis that it is given, or "composite"
    is_batched: bool  # it takes lists, and treats each item by itself
    defaults: dict[str, Any]  # all of its arguments, in order
    written: list[str]  # those that it changes

    def bound(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        return self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs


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
    """Whether torch says so of all its forms. It has not tagged those in place, or for lists."""
    if has_dim or name in ("max", "min") or not (forms := getattr(torch.ops.aten, name, None)):
        return False
    return any(torch.Tag.pointwise in getattr(forms, x).tags for x in forms.overloads())


def axes(dim: Any, ndim: int) -> set[int]:
    """The axes that a ``dim`` argument names. Without any, that is all of them."""
    listed = [dim] if isinstance(dim, int) else dim or range(ndim)
    return {max(x + ndim, 0) if x < 0 else x for x in listed}
