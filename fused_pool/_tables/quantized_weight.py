"""The ``weight`` of a quantised table: a read-only float tensor that is stored as packed rows.

Lookups dequantise only their rows, and products with the whole table never hold a float copy of it.
Any other operation is given such a copy, and a write raises.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .._core.changes import Gate, reading
from .._core.packed import Packed
from .._pool import route
from .._pool.scores import dequantised, scores
from .._weight.writable import is_in_place

_T = TypeVar("_T")
READ_ONLY = (
    "a quantised table's weight can only be read, and has no gradient. Change the float table and "
    "quantise it again, or use weight.clone() for a float copy; the bytes are table.packed"
)
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
# These ask nothing of the values.
_FACTS = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_floating_point"}
# These read a tensor's memory without an operator.
_READERS = {"numpy", "tolist", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__"}
_READERS |= {"__repr__", "__format__"}


class QuantizedWeight(Tensor):
    """A quantised table's rows or their transpose, as floats of the table's dtype.

    Any other view of them holds a float copy, and has this type only so that a write raises.
    """

    _source: Packed | Tensor
    _gate: Gate
    _is_transposed: bool

    @staticmethod
    def of(source: Any, dtype: torch.dtype, gate: Gate, transposed: bool = False) -> Tensor:
        shape = source.shape[::-1] if transposed else source.shape
        facts = {"dtype": dtype, "device": source.device}
        strides = source.stride() if isinstance(source, Tensor) else (source.dim, 1)
        with torch.inference_mode(False):  # a view's type of tensor must be its base's
            weight = _torch.make_wrapper(
                QuantizedWeight, shape, strides[::-1] if transposed else strides, **facts
            )
        _torch.forbid_data(weight)
        weight._source, weight._gate, weight._is_transposed = source, gate, transposed
        return weight

    def data_ptr(self) -> int:
        raise RuntimeError("a quantised table's weight has no memory; its bytes are table.packed")

    def _view(self, source: Packed | Tensor, transposed: bool = False) -> Tensor:
        dtype = source.dtype if isinstance(source, Tensor) else self.dtype
        return self.of(source, dtype, self._gate, transposed)

    def _read(self, action: Callable[[Packed], _T]) -> _T:
        """Read the rows wholly before or after any change by another thread."""
        assert isinstance(self._source, Packed)
        return reading([self._gate], partial(action, self._source))

    def _float(self, ids: Tensor | None = None) -> Tensor:
        """The view as a plain tensor, or these rows of the table."""
        if isinstance(self._source, Tensor):
            return self._source
        rows = self._read(partial(dequantised, ids=ids)).to(self.dtype)
        return rows.T if self._is_transposed else rows

    @classmethod
    @_torch.untraced
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # torch.fx records the call
        if name == "requires_grad_" or func == _SET_REQUIRES_GRAD:
            if (*args, *kwargs.values())[-1] is not False:
                raise RuntimeError(READ_ONLY)
        elif (is_in_place(name) or name == "__set__") and any(
            type(x) is cls for x in _torch.leaves(args[:1])
        ):
            raise RuntimeError(READ_ONLY)
        with _torch.without_subclasses():
            shortcut = None if "out" in kwargs else _SHORTCUTS.get(func)
            if shortcut and (result := shortcut(*args, **kwargs)) is not None:
                return result
            # A tracer or another subclass would see this tensor before `__torch_dispatch__` did.
            is_alone = _torch.is_eager() and {*types} <= {cls, Tensor}
            if name in _FACTS or (is_alone and name not in _READERS):
                return func(*args, **kwargs)
            args, kwargs = _floats((args, kwargs))
        if isinstance(result := func(*args, **kwargs), np.ndarray):
            result.flags.writeable = False
        return result

    @classmethod
    @_torch.untraced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, composite operators such as `to` come here whole
        for place, argument in enumerate(_torch.arguments_of(func)):
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(type(x) is cls for x in _torch.leaves(value)):
                raise RuntimeError(READ_ONLY)
        result = func(*_floats(args), **_floats(kwargs))
        is_view = func.is_view and type(args[0]) is cls
        return _torch.map_only(Tensor, args[0]._view, result) if is_view else result


def packed_rows(x: Any, transposed: bool = False) -> Packed | None:
    """The rows under a quantised weight that is as it is stored, or else is transposed."""
    is_such = type(x) is QuantizedWeight and x._is_transposed == transposed
    return x._source if is_such and isinstance(x._source, Packed) else None


def _floats(arguments: Any) -> Any:
    return _torch.map_only(QuantizedWeight, QuantizedWeight._float, arguments)


def _are_ids(x: Any) -> bool:
    is_dense = isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested
    return is_dense and x.dtype in (torch.int64, torch.int32)


# Each shortcut has the arguments of torch's function, and gives None to leave a call to that.


def _transposed(input: Any, *dims: Any, **named: Any) -> Tensor | None:
    if (packed := packed_rows(input) or packed_rows(input, True)) is None:
        return None
    first, second = (range(2)[axis] for axis in (*dims, *named.values()))
    return input._view(packed, input._is_transposed != (first != second))


def _permuted(input: Any, *order: Any, dims: Any = ()) -> Tensor | None:
    is_swapped = _torch.leaves((order, dims)) in ([1, 0], [-1, -2])
    return _transposed(input, 0, 1) if is_swapped else None


def _alias(input: Any) -> Tensor:
    return input._view(input._source, input._is_transposed)


def _like(function: Any, input: Any, *arguments: Any, **options: Any) -> Tensor:
    empty = torch.empty(0, dtype=input.dtype, device=input.device)
    return function(empty, *_floats(arguments), **options)


def _item(weight: Any, index: Any) -> Tensor | None:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    is_simple = all(type(x) in (slice, int, type(None)) for x in rest)
    if not is_simple or (packed := packed_rows(weight)) is None:
        return None
    if isinstance(first, np.ndarray) or (type(first) is list and {*map(type, first)} == {int}):
        first = torch.as_tensor(np.array(first))
    rows = packed.shape[0]
    if isinstance(first, slice):
        result = weight._view(packed._replace(data=packed.data[first]))
    elif isinstance(first, int | np.integer) and type(first) is not bool:
        one = weight._view(packed._replace(data=packed.data[first, None]))
        result = weight._view(one._float()[0])
    elif _are_ids(first):
        ids = first.to(weight.device)
        result = weight._float(torch.where((ids < 0) & (ids >= -rows), ids + rows, ids))
        if not ids.dim() and _torch.is_eager():  # in torch it is a view
            result = weight._view(result)
    else:
        return None
    if rest in ([], [slice(None)]):
        return result
    result = result if _torch.is_eager() else _floats(result)
    return result[(slice(None),) * (result.dim() - 1) + (*rest,)]


def _index_select(input: Any, dim: Any, index: Any) -> Tensor | None:
    is_lookup = packed_rows(input) and dim in (0, -2) and _are_ids(index) and index.dim() == 1
    return input._float(index) if is_lookup and index.device == input.device else None


def _lookup(function: Any, input: Any, weight: Any, *arguments: Any, **options: Any) -> Any:
    """`F.embedding` or `F.embedding_bag`, on a float copy of the rows that it reads."""
    if not (packed_rows(weight) and _are_ids(input) and input.device == weight.device):
        return None
    padding, rows = options.pop("padding_idx", None), weight._float(input.flatten())
    places = torch.arange(input.numel(), device=input.device).view(input.shape)
    if function is F.embedding_bag and padding is not None:  # it gets a row of its own, the last
        is_padding = input == range(len(weight))[padding]
        places, options["padding_idx"] = places.masked_fill(is_padding, len(rows)), len(rows)
        rows = F.pad(rows, (0, 0, 0, 1))
    return function(places.to(input.dtype), rows, *arguments, **options)


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if (packed := packed_rows(weight)) is None:
        return None
    input, kind = _floats(input), weight.device.type
    is_dense = type(input) in _torch.PLAIN_TYPES and input.layout is torch.strided
    if not (is_dense and route.is_eager(packed.data, input) and input.device == weight.device):
        return None
    is_cast = torch.is_autocast_enabled(kind) and torch.float64 not in (input.dtype, weight.dtype)
    fits = input.is_floating_point() if is_cast else input.dtype is weight.dtype
    if input.is_nested or not (fits and input.shape[-1:] == (packed.dim,)):
        return None
    with torch.autocast(kind, enabled=False):
        out = weight._read(partial(scores, input.reshape(-1, packed.dim).float()))
    out = _torch.reshape_own(out, (*input.shape[:-1], packed.shape[0]))
    out = out if bias is None else out.add_(bias)
    return out.to(torch.get_autocast_dtype(kind) if is_cast else weight.dtype)


def _matmul(input: Any, other: Any) -> Tensor | None:
    if packed_rows(other, True):
        return _linear(input, _transposed(other, 0, 1))
    if not (packed_rows(input) and isinstance(other := _floats(other), Tensor)):
        return None
    if other.dim() < 2:
        return _linear(other, input)
    return None if (out := _linear(other.mT, input)) is None else out.mT.contiguous()


def _mm(input: Any, mat2: Any) -> Tensor | None:
    return _matmul(input, mat2) if input.dim() == mat2.dim() == 2 else None


def _mv(input: Any, vec: Any) -> Tensor | None:
    return _matmul(input, vec) if (input.dim(), vec.dim()) == (2, 1) else None


def _addmm(input: Any, mat1: Any, mat2: Any, **factors: Any) -> Tensor | None:
    is_linear = packed_rows(mat2, True) and mat1.dim() == 2 and not factors
    return _linear(mat1, _transposed(mat2, 0, 1), input) if is_linear else None


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


_NEW = "empty", "zeros", "ones", "full", "tensor"
_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys(
        (torch.t, Tensor.t, _getter("T"), _getter("mT")), lambda input: _transposed(input, 0, 1)
    ),
    **dict.fromkeys((torch.transpose, Tensor.transpose), _transposed),
    **dict.fromkeys((torch.permute, Tensor.permute), _permuted),
    **dict.fromkeys((torch.detach, Tensor.detach, _getter("data")), _alias),
    **{x: partial(_like, x) for x in (getattr(Tensor, f"new_{x}") for x in _NEW)},
    Tensor.__getitem__: _item,
    **dict.fromkeys((torch.index_select, Tensor.index_select), _index_select),
    **{x: partial(_lookup, x) for x in (F.embedding, F.embedding_bag)},
    F.linear: _linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), _mm),
    **dict.fromkeys((torch.mv, Tensor.mv), _mv),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
}
