"""When a hashed table's row changes hands, nothing of its old owner may reach the new one.

That is the row's optimizer state, its part of ``.grad``, and its part of any gradient that a graph
has yet to compute.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._id_map import IdMap

Guard = Callable[[Tensor], Tensor]

# By id(): an attribute of the Parameter would be pickled with it.
_maps: dict[int, Callable[[], IdMap | None]] = {}
optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def register(table: Tensor, id_map: IdMap | None) -> None:
    if id(table) not in _maps:
        weakref.finalize(table, _maps.pop, id(table), None).atexit = False
    elif (old := _maps[id(table)]()) is not None and old is not id_map and not old.is_retired:
        raise ValueError("hashed tables cannot share a weight; share the whole module")
    _maps[id(table)] = (lambda: None) if id_map is None else weakref.ref(id_map)


def is_hashed(table: Tensor) -> bool:
    return id(table) in _maps


def guard(table: Tensor) -> Guard | None:
    """For a hashed table, what its gradient from the present call must be passed through."""
    if id(table) not in _maps or (id_map := _maps[id(table)]()) is None:
        return None
    return functools.partial(_without_taken, id_map, id_map.clock)


def _without_taken(id_map: IdMap, clock: int, grad: Tensor) -> Tensor:
    if id_map.is_retired:
        raise RuntimeError("a hashed table was loaded or reset between forward and backward")
    if id_map.last_change <= clock:
        return grad
    if grad.is_sparse:
        return _without(grad, id_map.taken_since(grad._indices()[0], clock))
    rows = torch.arange(len(grad), device=grad.device)
    return grad.masked_fill(id_map.taken_since(rows, clock)[:, None], 0)


def _without(sparse: Tensor, dropped: Tensor) -> Tensor:
    """Not zeros: a lazy optimizer would still decay a row that is listed."""
    if not dropped.any():
        return sparse
    kept = (~dropped).nonzero()[:, 0]
    values = sparse.values() if sparse.is_coalesced() else sparse._values()
    return torch.sparse_coo_tensor(
        sparse._indices()[:, kept],
        values.index_select(0, kept),
        sparse.shape,
        check_invariants=False,
        is_coalesced=sparse.is_coalesced(),
    )


def _cleared(x: Tensor, rows: Tensor, value: Any, id_map: IdMap) -> Tensor:
    x = x.detach() if x.requires_grad else x
    if x.is_sparse:
        return _without(x, id_map.taken_since(x._indices()[0], id_map.clock - 1))
    return x.index_fill_(0, rows.to(x.device), value)


def forget(table: Tensor, rows: Tensor, id_map: IdMap) -> None:
    """Clear the gradient and the optimizers' state of the rows that the last batch took."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return forget(table, rows, id_map)
    if table.grad is not None:
        table.grad = _cleared(table.grad, rows, 0, id_map)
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
    """
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError(f"expected an optimizer with state by row, not {type(optimizer).__name__}")
    optimizers.add(optimizer)
