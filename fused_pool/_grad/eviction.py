"""Clears what an evicted id leaves in its row, so that none of it reaches the row's next id.

That is the row's optimizer state, its part of ``.grad``, and its part of any gradient that a graph
has yet to compute.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.id_map import IdMap
from .._torch import coo_parts
from . import notes


def guard(table: Tensor) -> Callable[[Tensor], Tensor] | None:
    """For a hashed table, what drops from this call's gradient the rows that are evicted later."""
    if (id_map := notes.read(table).id_map()) is None:
        return None
    return functools.partial(_without_taken, id_map, id_map.clock)


def _without_taken(id_map: IdMap, clock: int, grad: Tensor) -> Tensor:
    if id_map.is_retired:
        raise RuntimeError("a hashed table was loaded or reset between forward and backward")
    if id_map.last_change <= clock:
        return grad
    if grad.is_sparse:
        return _without(grad, id_map, clock)
    rows = torch.arange(len(grad), device=grad.device)
    return grad.masked_fill(id_map.taken_since(rows, clock)[:, None], 0)


def _without(sparse: Tensor, id_map: IdMap, clock: int) -> Tensor:
    """Drop the rows taken since ``clock``. As zeros, a lazy optimizer would still decay them."""
    indices, values = coo_parts(sparse)
    if not (dropped := id_map.taken_since(indices[0], clock)).any():
        return sparse
    kept = (~dropped).nonzero()[:, 0]
    values = sparse.values() if sparse.is_coalesced() else values  # which can be differentiated
    return torch.sparse_coo_tensor(
        indices[:, kept],
        values.index_select(0, kept),
        sparse.shape,
        check_invariants=False,
        is_coalesced=sparse.is_coalesced(),
    )


def _cleared(x: Tensor, rows: Tensor, value: Any, id_map: IdMap) -> Tensor:
    x = x.detach() if x.requires_grad else x
    if x.is_sparse:
        return _without(x, id_map, id_map.clock - 1)
    return x.index_fill_(0, rows.to(x.device), value)


def forget(table: Tensor, rows: Tensor, id_map: IdMap) -> None:
    """Clear the gradient and the optimizers' state of the rows that the last batch took."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return forget(table, rows, id_map)
    if table.grad is not None:
        table.grad = _cleared(table.grad, rows, 0, id_map)
    for optimizer in list(notes.optimizers):
        state = optimizer.state.get(table, {})
        for name, x in state.items():
            if isinstance(x, Tensor) and x.dim() and x.shape[0] == table.shape[0]:
                state[name] = _cleared(x, rows, _first_value(optimizer, table, name), id_map)


def _first_value(optimizer: torch.optim.Optimizer, table: Tensor, name: str) -> Any:
    # Every other state of torch's optimizers, and of ours, starts at 0.
    if (setting := {"sum": "initial_accumulator_value", "step_size": "lr"}.get(name)) is None:
        return 0
    groups = optimizer.param_groups
    own = (group for group in groups if len(groups) == 1 or id(table) in map(id, group["params"]))
    return next(own, optimizer.defaults).get(setting, 0)


def track_evictions(optimizer: torch.optim.Optimizer) -> None:
    """Have one of torch's optimizers start afresh on each row that a hashed table gives a new id.

    One call covers all its tables. The optimizers of `fused_pool.optim` need none.

    Raises:
        TypeError: it is no optimizer, or is L-BFGS, whose state is not kept by row.

    Example:
        >>> track_evictions(torch.optim.Adagrad(fp.HashedEmbeddingBag(100, 8).parameters()))
    """
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError(f"expected an optimizer with state by row, not {type(optimizer).__name__}")
    notes.optimizers.add(optimizer)
