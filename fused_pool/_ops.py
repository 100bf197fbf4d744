"""The registered operators: schemas, kernels, shape functions and vmap rules.

``pool``, ``accumulate`` and ``dots`` are the three partial derivatives of the trilinear form
``Σ weights[i] · <grad[bag of i], table[ids[i]]>``. So the derivatives of each are the others, to
any order; `_autograd` says how.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._backends import choose
from ._bags import Bags, Options, sum_dtype
from ._checks import checked_entries
from ._packed import Packed, check_packed

# Every operator ends with the fields of Bags and of Options. torch reserves the name "mode".
_TAIL = (
    "Tensor ids, Tensor? offsets, Tensor? lengths, bool open_end, int padding, "
    "str reduce, bool sparse, bool by_frequency, str? backend"
)
_BAGS, _OPTIONS = len(Bags._fields), len(Options._fields)

library = torch.library.Library("fused_pool", "FRAGMENT")


def structured(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt ``function(..., bags, options)`` to an operator's flat arguments."""

    def flat(*args: Any) -> Any:
        head, tail = args[: -_BAGS - _OPTIONS], args[-_BAGS - _OPTIONS :]
        return function(*head, Bags(*tail[:_BAGS]), Options(*tail[_BAGS:]))

    return flat


def _define(
    name: str, head: str, result: str, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    # The checks wait for the device, so torch.compile must keep these out of its CUDA graphs.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    library.define(f"{name}({head}, {_TAIL}) -> {result}", tags=tags)
    library.impl(name, structured(kernel), "CompositeExplicitAutograd")
    op = getattr(torch.ops.fused_pool, name).default
    torch.library.register_fake(op, structured(fake), lib=library)

    def one_by_one(info: Any, axes: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
        results = [
            op(
                *(
                    a if axis is None else a.select(axis, i)
                    for a, axis in zip(args, axes, strict=True)
                )
            )
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])

    if result != "()":
        torch.library.register_vmap(op, one_by_one, lib=library)
    return op


def _pool(
    table: Tensor, weights: Tensor | None, bags: Bags, options: Options
) -> tuple[Tensor, Tensor]:
    backend = choose(options.backend, table, options.mode)
    out, winners = backend.pool(table, weights, bags, options.mode, True)
    return out, out.new_empty(0, dtype=torch.int32) if winners is None else winners


def _pool_fake(
    table: Tensor, weights: Tensor | None, bags: Bags, options: Options
) -> tuple[Tensor, Tensor]:
    out = table.new_empty((bags.size(), table.shape[1]))
    return out, out.new_empty(out.shape if options.mode == "max" else (0,), dtype=torch.int32)


def accumulate_kernel(
    grad: Tensor,
    weights: Tensor | None,
    winners: Tensor | None,
    rows: int,
    dtype: torch.dtype,
    bags: Bags,
    options: Options,
) -> Tensor:
    backend = choose(options.backend, grad, options.mode)
    return backend.accumulate(grad, weights, winners, bags, options, rows, dtype)


def _accumulate_fake(
    grad: Tensor,
    weights: Tensor | None,
    winners: Tensor | None,
    rows: int,
    dtype: torch.dtype,
    bags: Bags,
    options: Options,
) -> Tensor:
    dense = grad.new_empty((rows, grad.shape[1]), dtype=dtype)
    if not options.sparse:
        return dense
    if torch._guards.detect_fake_mode([grad]):
        raise NotImplementedError("a sparse gradient cannot be traced; use sparse=False here")
    return torch.zeros(dense.shape, dtype=dtype, device=grad.device, layout=torch.sparse_coo)


def _dots(grad: Tensor, table: Tensor, bags: Bags, options: Options) -> Tensor:
    return choose(options.backend, table, "sum").dots(grad, table, bags)


def _dots_fake(grad: Tensor, table: Tensor, bags: Bags, options: Options) -> Tensor:
    return grad.new_empty(bags.ids.shape, dtype=sum_dtype(table.dtype))


def _pool_packed(
    data: Tensor, bits: int, dim: int, weights: Tensor | None, bags: Bags, options: Options
) -> Tensor:
    check_packed(table := Packed(data, bits, dim))
    return choose(options.backend, data, options.mode).pool_packed(
        table, weights, bags, options.mode
    )


def _pool_packed_fake(
    data: Tensor, bits: int, dim: int, weights: Tensor | None, bags: Bags, options: Options
) -> Tensor:
    return data.new_empty((bags.size(), dim), dtype=torch.float32)


def _renorm(table: Tensor, max_norm: float, norm_type: float, bags: Bags, options: Options) -> None:
    # Whatever would make the pooling raise must do so before the table changes.
    choose(options.backend, table, options.mode)
    rows = checked_entries(bags, table.shape[0], table.shape[1]).row
    torch.embedding_renorm_(table, rows, max_norm, norm_type)


pool = _define("pool", "Tensor table, Tensor? weights", "(Tensor, Tensor)", _pool, _pool_fake)
accumulate = _define(
    "accumulate",
    "Tensor grad, Tensor? weights, Tensor? winners, SymInt rows, ScalarType dtype",
    "Tensor",
    accumulate_kernel,
    _accumulate_fake,
)
dots = _define("dots", "Tensor grad, Tensor table", "Tensor", _dots, _dots_fake)
pool_packed = _define(
    "pool_packed",
    "Tensor table, int bits, int dim, Tensor? weights",
    "Tensor",
    _pool_packed,
    _pool_packed_fake,
)
renorm_ = _define(
    "renorm_", "Tensor(a!) table, float max_norm, float norm_type", "()", _renorm, lambda *_: None
)
