"""The eager route: a back end is called without the registered operators, which cost more."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._backends import choose, default
from .._core.bags import Bags, Lookup, Options, Transpose, stored, sum_dtype
from .._grad.attach import Edge, attach
from .._torch import PLAIN_TYPES
from . import library


def is_plain(table: Any, ids: Any, weights: Any) -> bool:
    """Whether these are ordinary tensors, of which at most the table needs a gradient."""
    has_plain_weights = weights is None or (type(weights) is Tensor and not weights.requires_grad)
    return has_plain_weights and type(table) in PLAIN_TYPES and type(ids) is Tensor


def pool(lookup: Lookup) -> Tensor:
    table, weights, bags, options = lookup
    backend = choose(options.backend, data := stored(table), options.mode)
    if not (data.requires_grad and torch.is_grad_enabled()):
        return backend.pool(lookup, False)[0]
    out, argmax = backend.pool(Lookup(data.detach(), weights, bags, options), True)
    return record(out, data, argmax, weights, bags, options)


def record(out: Tensor, table: Tensor, argmax: Any, weights: Any, bags: Any, how: Options) -> Any:
    """Put one lookup's result into the graph. ``bags`` has the fields of `Bags`."""
    saved, backward = (weights, argmax, *bags[:3]), partial(_of_one, (bags[3:], how))
    return attach(out, (table,), (how.sparse,), saved, backward)


def _of_one(call: Any, saved: Any, edges: Any, is_plain: bool, grad: Tensor) -> list[list[Tensor]]:
    ((open_end, padding), options), (weights, argmax, ids, offsets, lengths) = call, saved
    bags = Bags(ids, offsets, lengths, open_end, padding)
    transpose = Transpose(weights, argmax, bags, options, edges[0].shape, edges[0].dtype)
    if is_plain:
        return [[choose(options.backend, grad, options.mode).accumulate(grad, transpose)]]
    return [[library.accumulate_transpose(grad, transpose)]]


def pool_many(lookups: Sequence[Lookup]) -> Tensor:
    """The results of lookups in float tables, side by side. None may have an open end."""
    backend = default(stored(lookups[0].table))
    tables: dict[int, Any] = {id(x.table): x.table for x in lookups if x.table.requires_grad}
    if not (tables and torch.is_grad_enabled()):
        return backend.pool_many(lookups, False)[0]
    with torch.set_grad_enabled(False):
        out, all_argmax = backend.pool_many(lookups, True)
    edges, sparse = {key: edge for edge, key in enumerate(tables)}, [True] * len(tables)
    saved: list[Tensor | None] = []
    features, start = [], 0
    for (table, weights, bags, options), argmax in zip(lookups, all_argmax, strict=True):
        if table.requires_grad:
            sparse[edge := edges[id(table)]] &= options.sparse
            saved += weights, argmax, *bags[:3]
            features.append((edge, start, bags.padding, options))
        start += table.shape[1]
    return attach(out, [*tables.values()], sparse, saved, partial(_of_many, features))


def _of_many(
    features: list[Any], saved: Any, edges: list[Edge], is_plain: bool, grad: Tensor
) -> list[list[Tensor]]:
    counts, transposes = Counter([feature[0] for feature in features]), []
    for i, (index, start, padding, options) in enumerate(features):
        weights, argmax, ids, offsets, lengths = saved[5 * i : 5 * i + 5]
        edge, dtype = edges[index], edges[index].dtype
        if counts[index] > 1:  # the features of a shared table are added as rows, and rounded once
            dtype, options = sum_dtype(dtype), options._replace(sparse=edge.sparse or is_plain)
        bags = Bags(ids, offsets, lengths, False, padding)
        transposes.append(Transpose(weights, argmax, bags, options, edge.shape, dtype, start))
    if is_plain:
        grads = default(grad).accumulate_many(grad, transposes)
    else:
        grads = [library.accumulate_transpose(x.columns_of(grad), x) for x in transposes]
    terms: list[list[Tensor]] = [[] for _ in edges]
    for feature, term in zip(features, grads, strict=True):
        terms[feature[0]].append(term)
    return terms
