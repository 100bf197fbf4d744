"""Pools the replies into a call's result, and puts that into the autograd graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _torch
from .._backends import default
from .._backends.base import Backend, written
from .._core.bags import Bags, Lookup, Options
from .._core.parts import Gradient, Rows
from .._extension import accepted, kernels
from .._grad.attach import attach
from .._pool import eager
from ._exchange import Flats
from ._replies import Replies


class Use(NamedTuple):
    """One feature's lookup among the replies of a table, which is given by its number."""

    table: int
    weights: Tensor | None
    bags: Bags
    options: Options


def in_one_call(replies: Replies, uses: Sequence[Use]) -> Tensor | None:
    """The results side by side from one native call and one node, or None if it cannot be."""
    learners = replies.learners()
    if not (replies.is_native and _torch.is_eager() and len(learners) in (0, len(replies.widths))):
        return None
    for _, weights, bags, options in uses:
        is_plain = eager.is_plain(replies.flats[0], bags.ids, weights)
        if options.mode.is_max or options.by_frequency or not is_plain:
            return None
    layout = replies.exchange.asking, replies.widths, uses
    out = accepted(kernels.combine(replies.flats, *layout))
    if not learners:
        return out
    # They are saved too, so that autograd refuses any that has changed.
    saved = [x for use in uses for x in (use.weights, *use.bags[1:3]) if x is not None]
    return _attach(out, replies, learners, saved, lambda x: accepted(kernels.spread(x, *layout)))


def as_lookups(replies: Replies, uses: Sequence[Use]) -> list[Lookup]:
    """The features' lookups on a matrix for each table, which any route can pool."""
    layout, learners = replies.exchange.asking, replies.learners()
    tables = layout.by_table(replies.flats, replies.widths)

    def gradient(*grads: Tensor) -> Flats:
        return layout.by_rank(dict(zip(learners, map(_every_row, grads), strict=True)))

    if learners:
        attached = _attach(tuple(tables[t] for t in learners), replies, learners, (), gradient)
        for t, own in zip(learners, attached, strict=True):
            tables[t] = own
    return [Lookup(tables[x.table], *x[1:]) for x in uses]


def _every_row(grad: Tensor) -> Tensor:
    """The replies' gradient as a matrix. It nearly always lists them all already."""
    if not grad.is_sparse:
        return grad
    _, values = default(grad).coalesce(*_torch.coo_parts(grad), grad.shape[0])
    return values if values.shape == grad.shape else grad.to_dense()


def _attach(
    results: Any, replies: Replies, learners: list[int], saved: Sequence[Tensor], gradient: Any
) -> Any:
    """``gradient`` gives the replies', from the results'."""
    weights, _, _, sparse, _ = zip(*(replies.shards[t] for t in learners), strict=True)
    parts_of = partial(_parts, replies.way_back(learners), gradient)
    return attach(results, weights, sparse, saved, parts_of, _Summed())


def _parts(collect: Any, gradient: Any, _: Any, *grads: Tensor) -> list[tuple[Rows]]:
    means: list[Rows] = []
    values = _means(collect, gradient, means, *grads)
    values = [values] if isinstance(values, Tensor) else values  # torch unwraps one
    return [(Rows(mean.indices, own),) for mean, own in zip(means, values, strict=True)]


@once_differentiable
def _means(collect: Any, gradient: Any, means: list[Rows], *grads: Tensor) -> Any:
    """Adds each shard's rows to ``means``, and returns their values."""
    means += collect(gradient(*grads))
    return tuple(x.values for x in means)


class _Summed(Backend):
    """The back end of gradients whose only part is new, sorted rows, as a shard's is."""

    def accumulate(self, gradients: Sequence[Gradient]) -> list[Tensor]:
        return [written(rows, x) for x in gradients for rows in x.parts if isinstance(rows, Rows)]
