"""The host's side of summing gradients: from their parts to sorted entries, and on to rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.bags import NO_PADDING, Bags, Options, new, sum_dtype
from ..._core.checks import check_sizes
from ..._core.modes import SUM
from ..._core.parts import Erasure, Gradient, PaddedRows, Part, Product, Rows
from ..faults import watch
from .accumulate import write_sums
from .group import Span, by_row, row_counts
from .keep import as_sums

_PLAIN = Options(SUM)


def _as_product(part: Product | Rows, rows: int) -> Product:
    if isinstance(part, Product):
        check_sizes(part.bags, rows, part.grad.shape[1])
        return part
    padding, values = rows if type(part) is PaddedRows else NO_PADDING, part.values
    bags = new(Bags, (part.indices.T, None, None, False, padding))
    matrix = values.flatten(1) if values.dim() > 1 else values[:, None]
    return new(Product, (matrix, bags, None, None, _PLAIN, rows))


def _after_erasures(gradient: Gradient, flags: Tensor) -> list[Product | Rows]:
    """Parts with the same sum, of which none is an erasure."""
    parts: list[Product | Rows] = []
    for part in gradient.parts:
        if isinstance(part, Erasure):
            ((indices, values),) = summed([gradient._replace(parts=tuple(parts))], flags)
            is_erased = torch.isin(indices, part.indices.to(indices.device))
            indices = indices.masked_fill_(is_erased, gradient.shape[0])
            parts = [PaddedRows(indices, values.masked_fill_(is_erased.T, 0))]
        else:
            parts.append(part)
    return parts


def _spans(tables: Sequence[Sequence[Product]], flags: Tensor) -> list[Span | None]:
    filled = [[x for x in own if not x.bags.is_empty()] for own in tables]
    ready = iter(as_sums([x for own in filled for x in own], copy=False))
    return by_row([[next(ready) for _ in own] for own in filled], flags)


def _is_by_frequency(part: Part) -> bool:
    return isinstance(part, Product) and part.options.by_frequency


def sorted_entries(gradients: Sequence[Gradient], flags: Tensor) -> list[Span | None]:
    """Each gradient's entries, or None if it has none. Bad ids are flagged and left out."""
    tables = [[_as_product(x, g.shape[0]) for x in _after_erasures(g, flags)] for g in gradients]
    # A frequency is that within one call, so such a product is summed by itself first.
    counted = [(own, i) for own in tables for i, x in enumerate(own) if _is_by_frequency(x)]
    if counted:
        alone = [[own[i]] for own, i in counted]
        likes = [(x.grad, x.grad.shape[1]) for (x,) in alone]
        for (own, i), rows in zip(counted, _written(_spans(alone, flags), likes), strict=True):
            own[i] = _as_product(rows, own[i].rows)
    return _spans(tables, flags)


def _written(
    spans: Sequence[Span | None],
    likes: Sequence[tuple[Tensor, int]],
    counts: list[int] | None = None,
) -> list[Rows]:
    """The spans' sums. One without entries gets no rows, as wide as its ``likes`` says."""
    filled = [x for x in spans if x]
    results = iter(write_sums(filled, counts) if filled else ())
    return [next(results) if x else _no_rows(*like) for x, like in zip(spans, likes, strict=True)]


def _no_rows(like: Tensor, dim: int) -> Rows:
    indices = like.new_empty((1, 0), dtype=torch.int64)
    return PaddedRows(indices, like.new_empty((0, dim), dtype=sum_dtype(like.dtype)))


def _likes(gradients: Sequence[Gradient]) -> list[tuple[Tensor, int]]:
    firsts = (x.parts[0] for x in gradients)
    tensors = (x.values if isinstance(x, Rows) else x[0] for x in firsts)
    return [(like, x.shape[1]) for like, x in zip(tensors, gradients, strict=True)]


def summed(gradients: Sequence[Gradient], flags: Tensor) -> list[Rows]:
    """Each gradient as padded rows. Nothing is read from the device."""
    return _written(sorted_entries(gradients, flags), _likes(gradients))


def exact(gradients: Sequence[Gradient], device: torch.device) -> list[Rows]:
    """Each gradient's rows, unpadded. It syncs to read their number, and raises for bad input."""
    flags = (own := watch()).flags_on(device)
    spans, counts = sorted_entries(gradients, flags), {}
    products = [x for g in gradients for x in g.parts if isinstance(x, Product)]
    for dtype in torch.float32, torch.float64:
        if alike := {i: x for i, x in enumerate(spans) if x and x.products[0].grad.dtype is dtype}:
            found, faults = row_counts([*alike.values()], flags)
            own.report(faults, device, [(x.bags, x.rows, x.grad.shape[1]) for x in products])
            counts.update(zip(alike, found, strict=True))
    results = _written(spans, _likes(gradients), [counts[i] for i in sorted(counts)])
    return [Rows(*x) for x in results]
