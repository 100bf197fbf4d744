"""Clears what an evicted id leaves in its row, so that none of it reaches the row's next id.

That is the row's optimizer state, its part of ``.grad``, and its part of any gradient that a graph
has yet to compute.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .._core.bags import row_sparse
from .._core.id_map import IdMap
from .._core.parts import Erasure
from .._torch import coo_parts
from .deferred import real, unmultiplied
from .rows import store_gradient

optimizers = weakref.WeakSet[torch.optim.Optimizer]()  # those that evictions reach


def without_evicted(grad: Tensor, id_map: IdMap, clock: int) -> Tensor:
    """A call's gradient, without the rows that have been evicted since the map's ``clock`` then."""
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
    if sparse.requires_grad and not sparse.is_coalesced():
        return _without(sparse.coalesce(), id_map, clock)
    kept, is_sorted = (~dropped).nonzero()[:, 0], sparse.is_coalesced()
    values = sparse.values() if sparse.requires_grad else values  # which can be differentiated
    return row_sparse(indices[:, kept], values.index_select(0, kept), sparse.shape, is_sorted)


def _cleared(x: Tensor, rows: Tensor, value: Any, id_map: IdMap) -> Tensor:
    """In place, unless it is sparse or has a graph, which is kept."""
    if x.grad_fn is not None:
        # Checkpointing counts what a call saves, and its recomputation will not come here.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            if x.is_sparse:
                return _without(x, id_map, id_map.clock - 1)
            rows = rows.to(x.device)
            return x.index_fill(0, rows, value) if (x[rows] != value).any() else x
    plain = x.detach()  # whose parts stay, if a signal's handler clears x meanwhile
    if x.is_sparse:
        return x if (new := _without(plain, id_map, id_map.clock - 1)) is plain else new
    plain.index_fill_(0, rows.to(x.device), value)
    return x


def forget(table: Tensor, rows: Tensor, id_map: IdMap) -> None:
    """Clear the gradient and the optimizers' state of rows that were just taken or freed."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return forget(table, rows, id_map)
    pending = unmultiplied(table.grad)
    if not (pending and pending.extend((Erasure(rows.long()),))) and table.grad is not None:
        store_gradient(table, _cleared(real(table.grad), rows, 0, id_map))
    for optimizer in list(optimizers):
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

    >>> track_evictions(torch.optim.Adagrad(fp.HashedEmbeddingBag(100, 8).parameters()))
    """
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError(f"expected an optimizer with state by row, not {type(optimizer).__name__}")
    optimizers.add(optimizer)
