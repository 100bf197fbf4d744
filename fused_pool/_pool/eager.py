"""The eager route: a back end is called without the registered operators, which cost more."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._backends import Backend, choose_many
from .._core.bags import Bags, Lookup, new, stored
from .._core.parts import Part, Product
from .._grad.attach import attach
from .._torch import PLAIN_TYPES, accumulator, set_grad_mode, without_subclasses


def is_plain(table: Any, ids: Any, weights: Any) -> bool:
    """Whether these are ordinary tensors, of which at most the table needs a gradient."""
    has_plain_weights = weights is None or (type(weights) is Tensor and not weights.requires_grad)
    return has_plain_weights and type(table) in PLAIN_TYPES and type(ids) is Tensor


def pool(lookups: Sequence[Lookup]) -> Tensor:
    """The results side by side. A quantised table's lookup must be the only one."""
    backend = choose_many([x.options for x in lookups], stored(lookups[0].table))
    learns = torch.is_grad_enabled() and any(x.table.requires_grad for x in lookups)
    with without_subclasses():  # a published weight would take a back end for a writer
        return pool_on(backend, lookups, learns)


def pool_guarded(lookup: Lookup, rows: Tensor) -> Tensor:
    """Look up a guarded weight. The kernels read ``rows``, its plain alias, in its place."""
    backend = choose_many([lookup.options], rows)
    with without_subclasses():
        learns = torch.is_grad_enabled() and lookup.table.requires_grad
        out, all_argmax = backend.pool([lookup._replace(table=rows)], learns)
        return record_guarded(out, all_argmax, lookup, backend) if learns else out


def record_guarded(
    out: Tensor, all_argmax: Sequence[Tensor | None], lookup: Lookup, backend: Backend
) -> Tensor:
    """`record` for a guarded weight, made safe against deadlock with other threads' use of it."""
    _node = accumulator(stored(lookup.table))
    return record(out, all_argmax, [lookup], backend)


def pool_on(backend: Backend, lookups: Sequence[Lookup], learns: bool) -> Tensor:
    if not learns:
        return backend.pool(lookups, False)[0]
    try:
        set_grad_mode(False)
        out, all_argmax = backend.pool(lookups, True)
    finally:
        set_grad_mode(True)
    return record(out, all_argmax, lookups, backend)


def record(
    out: Tensor, all_argmax: Sequence[Tensor | None], lookups: Sequence[Lookup], backend: Backend
) -> Tensor:
    """Attach the lookups' result to the autograd graph."""
    tables: list[Any] = []
    saved: list[Tensor | None] = []
    sparse, features, widths = [], [], []
    numbers: dict[int, int] = {}  # of the tables that learn, by id()
    for place, (table, weights, bags, options) in enumerate(lookups):
        rows, dim = table.shape
        widths.append(dim)
        if table.requires_grad:
            if (number := numbers.setdefault(id(table), len(tables))) == len(tables):
                tables.append(table)
                sparse.append(options.sparse)
            else:
                sparse[number] &= options.sparse
            ids, offsets, lengths, open_end, padding = bags
            saved += ids, offsets, lengths, weights, all_argmax[place]
            features.append((number, place, open_end, padding, options, rows))
    parts_of = partial(_products, len(tables), features, widths)
    return attach(out, tables, sparse, saved, parts_of, backend)


def _products(
    tables: int, features: list[Any], widths: list[int], saved: Sequence[Any], grad: Tensor
) -> list[tuple[Part, ...]]:
    """Each table's parts: a product for each of its features."""
    if grad.dim() != 2:
        grad = grad.reshape(-1, widths[0])
    columns = grad.split_with_sizes(widths, 1) if len(widths) > 1 else (grad,)
    parts: list[tuple[Part, ...]] = [()] * tables
    for at, (number, place, open_end, padding, options, rows) in enumerate(features):
        ids, offsets, lengths, weights, argmax = saved[5 * at : 5 * at + 5]
        bags = new(Bags, (ids, offsets, lengths, open_end, padding))
        parts[number] += (new(Product, (columns[place], bags, weights, argmax, options, rows)),)
    return parts
