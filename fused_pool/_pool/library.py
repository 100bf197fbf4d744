"""The registered operators: schemas, kernels, shape functions and vmap rules.

``pool``, ``accumulate`` and ``dots`` are the three partial derivatives of the trilinear form
``Σ weights[i] · <grad[bag of i], table[ids[i]]>``. So the derivatives of each are the others, to
any order; `derivatives` says how.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._backends import choose
from .._core.bags import Bags, Lookup, Options, sum_dtype
from .._core.checks import checked_entries
from .._core.modes import SUM, UNPOOLED, Mode, mode_named
from .._core.packed import Packed, check_packed
from .._core.parts import Gradient, Product
from .._weight.writable import READ_ONLY, is_read_only

# Exported models store the schemas, so they never change. torch reserves the name "mode".
_TAIL = (
    "Tensor ids, Tensor? offsets, Tensor? lengths, bool open_end, int padding, "
    "str reduce, bool sparse, bool by_frequency, str? backend"
)
_PACKED = "Tensor table, int bits, int dim, Tensor? weights"
_RENORM = "Tensor(a!) table, float max_norm, float norm_type"
_ACCUMULATE = "Tensor grad, Tensor? weights, Tensor? winners, SymInt rows, ScalarType dtype"

library = torch.library.Library("fused_pool", "FRAGMENT")


def _mode(name: str) -> Mode:
    return UNPOOLED if name == UNPOOLED.name else mode_named(name)


def structured(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt ``function(..., bags, options)`` to an operator's flat arguments."""
    return lambda *x: function(*x[:-9], Bags(*x[-9:-4]), Options(_mode(x[-4]), *x[-3:]))


def _define(name: str, head: str, result: str, kernel: Any, fake: Any) -> Callable[..., Any]:
    """Register an operator, and return it as a function of ``(..., bags, options)``."""
    # The checks wait for the device, so torch.compile must keep these out of its CUDA graphs.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    library.define(f"{name}({head}, {_TAIL}) -> {result}", tags=tags)
    library.impl(name, structured(kernel), "CompositeExplicitAutograd")
    op = getattr(torch.ops.fused_pool, name).default
    torch.library.register_fake(op, structured(fake), lib=library)

    def one_by_one(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        pairs, batch = list(zip(args, axes, strict=True)), range(info.batch_size)
        results = [op(*(x if at is None else x.select(at, i) for x, at in pairs)) for i in batch]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])

    def call(*args: Any) -> Any:
        *head, bags, (mode, sparse, by_frequency, backend) = args
        return op(*head, *bags, mode.name, sparse, by_frequency, backend)

    if result != "()":
        torch.library.register_vmap(op, one_by_one, lib=library)
    return call


def _pool(table: Tensor, weights: Any, bags: Bags, options: Options) -> tuple[Tensor, Tensor]:
    backend = choose(options.backend, table, options.mode)
    out, (argmax,) = backend.pool([Lookup(table, weights, bags, options)], True)
    return out, out.new_empty(0, dtype=torch.int32) if argmax is None else argmax


def _pool_fake(table: Tensor, weights: Any, bags: Bags, options: Options) -> tuple[Tensor, Tensor]:
    out = table.new_empty((bags.size(), table.shape[1]))
    return out, out.new_empty(out.shape if options.mode.is_max else (0,), dtype=torch.int32)


def _accumulate(grad: Tensor, *args: Any) -> Tensor:
    weights, argmax, rows, dtype, bags, options = args
    product = Product(grad, bags, weights, argmax, options, rows)
    gradient = Gradient((product,), (rows, grad.shape[1]), dtype, options.sparse)
    return choose(options.backend, grad, options.mode).accumulate([gradient])[0]


def _accumulate_fake(grad: Tensor, *args: Any) -> Tensor:
    _, _, rows, dtype, _, options = args
    dense = grad.new_empty((rows, grad.shape[1]), dtype=dtype)
    if not options.sparse:
        return dense
    if _torch.fake_mode([grad]):
        raise NotImplementedError("a sparse gradient cannot be traced; use sparse=False here")
    return torch.zeros(dense.shape, dtype=dtype, device=grad.device, layout=torch.sparse_coo)


def _dots(grad: Tensor, table: Tensor, bags: Bags, options: Options) -> Tensor:
    return choose(options.backend, table, SUM).dots(grad, table, bags)


def _dots_fake(grad: Tensor, table: Tensor, bags: Bags, options: Options) -> Tensor:
    return grad.new_empty(bags.ids.shape, dtype=sum_dtype(table.dtype))


def _packed(data: Tensor, bits: int, dim: int, weights: Any, bags: Bags, options: Options) -> Any:
    check_packed(table := Packed(data, bits, dim))
    backend = choose(options.backend, data, options.mode)
    return backend.pool([Lookup(table, weights, bags, options)], False)[0]


def _packed_fake(data: Tensor, bits: int, dim: int, weights: Any, bags: Bags, _: Options) -> Tensor:
    return data.new_empty((bags.size(), dim), dtype=torch.float32)


def _renorm(table: Tensor, max_norm: float, norm_type: float, bags: Bags, options: Options) -> None:
    # Whatever would make the pooling raise must do so before the table changes.
    choose(options.backend, table, options.mode)
    rows = checked_entries(Lookup(table, None, bags, options).as_product().bags, *table.shape).row
    if not is_read_only(table):
        (torch.embedding_renorm_ if table.is_cpu else _rescale)(table, rows, max_norm, norm_type)
    elif (table[rows.unique()].norm(norm_type, 1) > max_norm).any():
        raise ValueError(READ_ONLY)


def _rescale(table: Tensor, rows: Tensor, max_norm: float, norm_type: float) -> None:
    """torch's rescaling, which on CUDA fails on no rows, and takes their stride for the width."""
    if rows.numel() == 0:
        return
    if table.stride(0) == table.shape[1]:
        torch.embedding_renorm_(table, rows, max_norm, norm_type)
    else:
        copies = table.index_select(0, rows := rows.unique())
        places = torch.arange(len(rows), device=rows.device)
        table[rows] = torch.embedding_renorm_(copies, places, max_norm, norm_type)


pool = _define("pool", "Tensor table, Tensor? weights", "(Tensor, Tensor)", _pool, _pool_fake)
accumulate = _define("accumulate", _ACCUMULATE, "Tensor", _accumulate, _accumulate_fake)
dots = _define("dots", "Tensor grad, Tensor table", "Tensor", _dots, _dots_fake)
_pool_packed = _define("pool_packed", _PACKED, "Tensor", _packed, _packed_fake)
renorm_ = _define("renorm_", _RENORM, "()", _renorm, lambda *_: None)


def pool_lookup(lookup: Lookup) -> Tensor:
    table, weights, bags, options = lookup
    if isinstance(table, Packed):
        return _pool_packed(table.data, table.bits, table.dim, weights, bags, options)
    return pool(table, weights, bags, options)[0]
