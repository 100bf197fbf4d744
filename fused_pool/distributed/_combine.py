"""Pools the replies into a call's result, and puts that into the autograd graph."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _torch
from .._backends import choose, default
from .._backends.native import Native
from .._core.bags import Bags, Lookup, Options
from .._core.modes import SUM
from .._core.parts import Gradient, Product
from .._ddp.late import delayed
from .._extension import accepted, kernels
from .._grad.attach import Edge, attach
from .._pool import eager
from ._exchange import Flats
from ._replies import Replies, WayBack


class Use(NamedTuple):
    """One feature's lookup in the replies of a table, which is given by its number."""

    table: int
    weights: Tensor | None
    bags: Bags
    options: Options


class Late(NamedTuple):
    """What a call whose gradient exchange is delayed shares with its repeats by checkpointing."""

    number: int  # which orders the exchanges
    edges: list[Edge]  # by table


def in_one_call(replies: Replies, uses: Sequence[Use], late: Late | None) -> Tensor | None:
    """Pool all the features in one native call and one autograd node, or return None."""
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
    return _attach((out,), replies, saved, lambda x: accepted(kernels.spread(x, *layout)), late)[0]


def as_lookups(replies: Replies, uses: Sequence[Use], late: Late | None) -> list[Lookup]:
    """The features' lookups on a matrix for each table, which any route can pool."""
    layout, learners = replies.exchange.asking, replies.learners()
    tables = layout.by_table(replies.flats, replies.widths)

    def gradient(*grads: Tensor) -> Flats:
        means = (_every_row(x) / len(layout.words) for x in grads)
        return layout.by_rank(dict(zip(learners, means, strict=True)))

    if learners:
        attached = _attach(tuple(tables[t] for t in learners), replies, (), gradient, late)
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
    results: tuple[Tensor, ...], replies: Replies, saved: Any, gradient: Any, late: Late | None
) -> tuple[Tensor, ...]:
    """Attach the results to the shards' weights in the autograd graph.

    ``gradient`` maps the results' gradients to the replies', divided by the number of ranks.
    """
    learners = replies.learners()
    weights, _, _, sparse, names = zip(*(replies.shards[t] for t in learners), strict=True)
    backend = choose(names[0] if len(set(names)) == 1 else None, results[0], SUM)
    backend = _UNCOPIED if type(backend) is Native else backend
    parts_of = partial(_parts, replies.way_back(), gradient)
    if not (late and all(x.is_leaf for x in weights)):
        return attach(results, weights, sparse, saved, parts_of, backend)
    results = attach(results, weights, sparse, (), parts_of, backend)
    vars(node := results[0].grad_fn)["edges"] = [late.edges[t] for t in learners]
    _torch.set_turn(node, late.number)
    return delayed(results, weights, saved)


def _parts(way: WayBack, gradient: Any, _: Any, *grads: Tensor) -> list[tuple[Product, ...]]:
    return way.parts(_sent(way, gradient, *grads))


@once_differentiable
def _sent(way: WayBack, gradient: Any, *grads: Tensor) -> tuple[Tensor, ...]:
    return tuple(way.exchange.to_owners(gradient(*grads), way.widths))


class _Uncopied(Native):
    """A CPU back end that defers parts uncopied: they have just arrived, and are not shared."""

    def keep(self, gradients: Sequence[Gradient]) -> Sequence[Gradient]:
        return gradients


_UNCOPIED = _Uncopied()
