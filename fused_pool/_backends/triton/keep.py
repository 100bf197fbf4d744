"""Copies deferred products, and divides their upstream gradients so that each is a plain sum."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..._core.bags import Bags, new, sum_dtype
from ..._core.modes import SQRTN, SUM
from ..._core.parts import Product
from . import launch
from .bags import LAYOUT_WORDS, describe_all, extent_of, layout_in, row_at, step_of
from .jobs import Fields, Jobs, own_job, pointer_in
from .launch import Variant, address, divide, kernel, pointer


class _Job(NamedTuple):
    """One product that has a denominator, after its layout."""

    grad: int  # contiguous
    dim: int
    weights: int
    squares: int  # the mode is sqrtn


_JOB = Fields(_Job, LAYOUT_WORDS)


@kernel
def _divide(
    words: tl.int64,
    listed: tl.int64,
    count: tl.int64,
    stage: tl.int64,
    SUM: tl.constexpr,
    BAGS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    job, tile = own_job(words, listed, count)
    layout, weights = layout_in(job), tl.load(job + _JOB.weights)
    dim, squares = tl.load(job + _JOB.dim), tl.load(job + _JOB.squares) != 0
    bag, ahead = (
        tile.to(tl.int64) * BAGS + tl.arange(0, BAGS)[:, None],
        tl.arange(0, WIDTH)[None, :],
    )
    start, length, _ = extent_of(bag, layout)
    total = length.to(tl.float64)
    if (weights != 0) | (layout.padding >= 0):
        terms, done, most = (
            tl.zeros((BAGS, WIDTH), tl.float64),
            tl.zeros((), tl.int64),
            tl.max(length),
        )
        while done < most:
            position = start + (done + ahead) * step_of(layout)
            used = row_at(position, done + ahead < length, layout)[1]
            x = tl.load(pointer(weights, SUM, 1) + position, used & (weights != 0), 1).to(
                tl.float64
            )
            terms += tl.where(used, tl.where(squares, x * x, x), 0)
            done += WIDTH
        total = tl.sum(terms, 1, keep_dims=True)
    denominator = tl.where(squares, tl.sqrt(total), total).to(SUM)
    rows, first = pointer_in(job + _JOB.grad, SUM, 1) + bag * dim, tl.zeros((), tl.int64)
    while first < dim:
        mask = (bag < layout.bags) & (first + ahead < dim)
        quotient = divide(tl.load(rows + first + ahead, mask, 0), denominator)
        tl.store(rows + first + ahead, tl.where(denominator == 0, 0, quotient), mask)
        first += WIDTH


_DIVIDE = {
    dtype: Variant(_divide, SUM=launch.STORED[dtype], BAGS=8, WIDTH=64, num_warps=4)
    for dtype in (torch.float32, torch.float64)
}
VARIANTS = list(_DIVIDE.values())


def _copies(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Contiguous copies, with floats in their sum dtype. Those of one width are made together."""
    results: list[Any] = list(tensors)
    alike: dict[Any, dict[int, Tensor]] = {}
    for number, x in enumerate(tensors):
        if x is not None:
            alike.setdefault((x.dtype, x.shape[1:]), {})[number] = x
    for (dtype, _), own in alike.items():
        dtype = sum_dtype(dtype) if dtype.is_floating_point else dtype
        if len(own) == 1:
            ((number, x),) = own.items()
            results[number] = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
        else:
            pieces = torch.cat([*own.values()]).to(dtype).split([len(x) for x in own.values()])
            for number, piece in zip(own, pieces, strict=True):
                results[number] = piece
    return results


def _is_ready(product: Product) -> bool:
    grad = product.grad
    has_whole_rows = (grad.stride(1) == 1 or grad.shape[1] == 1) and not grad.is_neg()
    return has_whole_rows and grad.dtype.itemsize > 2 and not product.options.mode.denominator


def as_sums(products: Sequence[Product], copy: bool) -> list[Product]:
    """The same products without denominators, and with gradients of whole rows in the sum dtype.

    With ``copy``, they share no tensor with the caller.
    """
    grads = _copies([x.grad if copy or not _is_ready(x) else None for x in products])
    inputs = _copies([y for x in products for y in (*x.bags[:3], x.weights)] if copy else ())
    results, divided = [], []
    for number, ((grad, bags, weights, argmax, options, rows), own) in enumerate(
        zip(products, grads, strict=True)
    ):
        if copy:
            *of_bags, weights = inputs[4 * number : 4 * number + 4]
            bags = new(Bags, (*of_bags, *bags[3:]))
        product = Product(grad if own is None else own, bags, weights, argmax, options, rows)
        if options.mode.denominator:
            divided.append(product)
            product = product._replace(options=options._replace(mode=SUM))
        results.append(product)
    if divided:
        _divide_in_place(divided)
    return results


def _divide_in_place(products: Sequence[Product]) -> None:
    jobs = Jobs(products[0].grad.device)
    layouts = describe_all([(x.bags, x.rows) for x in products], jobs.alive)
    for x, layout in zip(products, layouts, strict=True):
        jobs.alive.append(weights := launch.flat(x.weights))
        job = _Job(address(x.grad), x.grad.shape[1], address(weights), x.options.mode is SQRTN)
        run = _DIVIDE[x.grad.dtype]
        jobs.queue(run, jobs.add(layout + job), launch.tiles(len(x.grad), run.settings["BAGS"]))
    jobs.run()
