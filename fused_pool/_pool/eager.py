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
from .._torch import PLAIN_TYPES


def is_plain(table: Any, ids: Any, weights: Any) -> bool:
    """Whether these are ordinary tensors, of which at most the table needs a gradient."""
    has_plain_weights = weights is None or (type(weights) is Tensor and not weights.requires_grad)
    return has_plain_weights and type(table) in PLAIN_TYPES and type(ids) is Tensor


def pool(lookups: Sequence[Lookup]) -> Tensor:
    """The results side by side. A quantised table's lookup must be the only one."""
    backend = choose_many([x.options for x in lookups], stored(lookups[0].table))
    if not (torch.is_grad_enabled() and any(x.table.requires_grad for x in lookups)):
        return backend.pool(lookups, False)[0]
    with torch.set_grad_enabled(False):
        out, all_argmax = backend.pool(lookups, True)
    return record(out, all_argmax, lookups, backend)


def record(
    out: Tensor, all_argmax: Sequence[Tensor | None], lookups: Sequence[Lookup], backend: Backend
) -> Tensor:
    """Put the lookups' result into the graph."""
    tables: dict[int, Any] = {}  # those that learn, by id()
    sparse: dict[int, bool] = {}
    saved: list[Tensor | None] = []
    features, widths = list[Any](), list[int]()
    for (table, weights, bags, options), argmax in zip(lookups, all_argmax, strict=True):
        rows, dim = table.shape
        if table.requires_grad:
            tables[key := id(table)] = table
            sparse[key] = options.sparse and sparse.get(key, True)
            saved += weights, argmax, *bags[:3]
            features.append((key, len(widths), rows, bags[3:], options))
        widths.append(dim)
    parts_of = partial(_products, features, widths)
    return attach(out, tables.values(), sparse.values(), saved, parts_of, backend)


def _products(
    features: list[Any], widths: list[int], saved: Sequence[Any], grad: Tensor
) -> list[tuple[Part, ...]]:
    """Each table's parts: a product for each of its features."""
    if grad.dim() != 2:
        grad = grad.reshape(-1, widths[0])
    columns = grad.split_with_sizes(widths, 1) if len(widths) > 1 else (grad,)
    parts: dict[int, tuple[Part, ...]] = {}
    for feature, tensors in zip(features, zip(*[iter(saved)] * 5, strict=True), strict=True):
        key, place, rows, settings, options = feature
        bags = new(Bags, tensors[2:] + settings)
        part = new(Product, (columns[place], bags, tensors[0], tensors[1], options, rows))
        parts[key] = (*parts.get(key, ()), part)
    return list(parts.values())
