"""Clears what an evicted id leaves in its row, so that none of it reaches the row's next id.

That is the row's optimizer state, its row of ``.grad``, and its row of any gradient that a graph
has yet to compute. When a table is loaded, the state moves with the ids. A state's *mark* is its
version when it was last known to match the table's ids. Functions that return `Steps` change
nothing themselves; see `_core.changes`.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.optim import Optimizer

from .. import _torch
from .._core.bags import row_sparse
from .._core.changes import Steps, setting
from .._weight import record
from .._weight.shard_tensor import ShardTensor, local, shard_of, typed
from .._weight.writable import writable
from .deferred import real, unmultiplied

optimizers = weakref.WeakSet[Optimizer]()  # the tracked ones, whose state evictions clear
Marks = list[tuple[Callable[[], Any], int]]  # weak references to states, with their versions

# The states by row of torch's optimizers and ours. Each starts at 0, or at a group's setting.
_FIRST_VALUES = {"sum": "initial_accumulator_value", "step_size": "lr"} | dict.fromkeys(
    [
        "exp_avg",
        "exp_avg_sq",
        "max_exp_avg_sq",
        "exp_inf",
        "momentum_buffer",
        "square_avg",
        "grad_avg",
        "acc_delta",
        "prev",
        "ax",
        "row_var",
        "z",
        "n",
    ],
    "",
)
UNTRACKED = (
    "a hashed table's rows cannot change owners while an optimizer that fused_pool does not track "
    "trains them, since a new id would inherit the old one's state. Call "
    "fused_pool.optim.track_evictions(optimizer) when you make it, or use fused_pool.optim. "
    "If nothing trains the table, call its requires_grad_(False)"
)


def note_gradient(index: Any, was_idle: bool) -> None:
    """Tell a hashed table's index of a gradient. Raise if it was empty, unfrozen and in eval()."""
    if was_idle:
        raise RuntimeError(
            "a hashed table that has no ids was called in eval(), where it admits none, so it "
            "cannot learn. Call train() on it, or freeze() if it is meant to stay empty"
        )
    index.note_gradient()


def without_evicted(grad: Tensor, index: Any, generation: int) -> Tensor:
    """A call's gradient, without the rows that have changed owners since its ``generation``."""
    if index.generation == generation:
        return grad
    if index.loaded_at > generation:
        raise RuntimeError("a hashed table was loaded or reset between forward and backward")
    is_evicted = partial(index.map.changed_since, generation=generation)
    if grad.is_sparse:
        return _without(grad, is_evicted)
    return grad.masked_fill(is_evicted(torch.arange(len(grad), device=grad.device))[:, None], 0)


def _without(sparse: Tensor, is_dropped: Callable[[Tensor], Tensor]) -> Tensor:
    """Drop rows from a sparse tensor. As zeros, a lazy optimizer would still decay them."""
    indices, values = _torch.coo_parts(sparse)
    if not (dropped := is_dropped(indices[0])).any():
        return sparse
    if sparse.requires_grad and not sparse.is_coalesced():
        return _without(sparse.coalesce(), is_dropped)
    kept, is_sorted = (~dropped).nonzero()[:, 0], sparse.is_coalesced()
    values = sparse.values() if sparse.requires_grad else values  # which can be differentiated
    return row_sparse(indices[:, kept], values.index_select(0, kept), sparse.shape, is_sorted)


def _cleared(x: Tensor, rows: Tensor, value: Any) -> Tensor:
    """Clear rows out of place, in a tensor that is sparse or has a graph. The graph is kept."""

    def is_among(listed: Tensor) -> Tensor:
        if len(x) > 256 * len(listed):  # else a mask of the table's size is quicker than sorting
            return torch.isin(listed, rows)
        return rows.new_zeros(len(x), dtype=torch.bool).index_fill_(0, rows, True)[listed]

    if x.grad_fn is None:
        with torch.inference_mode(False):
            new = _without(plain := local(x).detach(), is_among)
            return x if new is plain else typed(new, shard_of(x))
    # Checkpointing counts what a call saves, and its recomputation will not come here.
    hooks = saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        if x.is_sparse:
            return _without(x, is_among)
        return x.index_fill(0, rows.clone(), value) if (x[rows] != value).any() else x


def dropping_gradient(table: Tensor, rows: Tensor) -> Steps:
    """The steps that take rows out of ``.grad``, in place if they can, so that aliases follow."""
    if (grad := table.grad) is None:
        return []
    if (pending := unmultiplied(grad)) and (steps := pending.erasing(rows)):
        return steps
    grad, rows = real(grad), rows.to(table.device)
    if not grad.is_sparse and grad.grad_fn is None:
        return [partial(writable(grad).index_fill_, 0, rows, 0)]
    if (new := _cleared(grad, rows, 0)) is grad:
        return []
    return setting(table, grad=new) if new.requires_grad else setting(grad, data=new)


def _states(table: Tensor, is_strict: bool) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield the dict, name and initial value of each per-row state in the tracked optimizers."""
    for optimizer in list(optimizers):
        state = optimizer.state.get(table, {})
        for name, x in state.items():
            is_floats = type(x) in (Tensor, ShardTensor) and x.is_floating_point() and x.dim()
            if is_floats and name in _FIRST_VALUES and x.shape[0] == table.shape[0]:
                setting = _FIRST_VALUES[name]
                yield state, name, (setting and _group(optimizer, table).get(setting, 0)) or 0
            elif is_strict and not _is_for_all_rows(name, x):
                raise ValueError(
                    f"a hashed table's rows cannot change owners under {type(optimizer).__name__}, "
                    f"whose state {name!r} we cannot start afresh for one row. Give the table to "
                    "one of torch's optimizers or of fused_pool.optim, or freeze() it"
                )


def _is_for_all_rows(name: str, x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.numel() == 1 or name == "col_var"  # Adafactor's
    return isinstance(x, int | float | str | None)


def _group(optimizer: Optimizer, table: Tensor) -> dict[str, Any]:
    groups = optimizer.param_groups
    own = (group for group in groups if len(groups) == 1 or id(table) in map(id, group["params"]))
    return next(own, optimizer.defaults)


def forgetting(table: Tensor, rows: Tensor, evicts: bool) -> Steps:
    """The steps that clear the gradient and the states of rows that are taken or freed."""
    steps = dropping_gradient(table, rows)
    for state, name, first in _states(table, evicts):
        own = rows if (x := state[name]).is_cpu else rows.to(x.device)
        if x.is_sparse or x.grad_fn is not None:
            steps.append(partial(state.__setitem__, name, _cleared(x, own, first)))
        else:  # through `.data`, so that its version stays that of its mark
            steps.append(partial(writable(x.data).index_fill_, 0, own, first))
    return steps


def marks(table: Any) -> Marks:
    states = (x for optimizer in list(optimizers) for x in optimizer.state.get(table, {}).values())
    return [(weakref.ref(x), _torch.version(x)) for x in states if isinstance(x, Tensor)]


def unwritten(known: Marks) -> list[Tensor]:
    """The states not written since they were marked. Others were loaded, for ids yet to come."""
    return [
        x for ref, version in known if (x := ref()) is not None and _torch.version(x) == version
    ]


def following(
    table: Tensor, rows: Tensor, sources: Tensor, own: list[Tensor], evicts: bool
) -> Steps:
    """The steps that copy rows ``sources`` to ``rows`` in the optimizer states ``own``.

    A source past the table's end stands for a new id, whose state gets its initial value.
    """
    if not (wanted := set(map(id, own))):
        return []
    steps, is_known = Steps(), sources < len(table)
    for state, name, first in _states(table, evicts):
        if id(x := state[name]) not in wanted:
            continue
        every, to, back = (each.to(x.device) for each in (rows, rows[is_known], sources[is_known]))
        values = (plain := local(x).detach()).index_select(0, back)
        if x.is_sparse:
            places, values = _torch.coo_parts(values)
            moved = row_sparse(to[places], values, x.shape, is_sorted=False)
            steps += setting(x, data=typed(_cleared(plain, every, 0) + moved, shard_of(x)))
        else:
            plain = writable(x.data)
            steps += [partial(plain.index_fill_, 0, every, first)]
            steps += [partial(plain.index_copy_, 0, to, values)]
    return steps


def is_tracked(table: Tensor) -> bool:
    each = list(optimizers)
    groups = (group for optimizer in each for group in optimizer.param_groups)
    return any(table in x.state for x in each) or any(
        id(table) in map(id, group["params"]) for group in groups
    )


def _indexes(optimizer: Optimizer, also_idle: bool = False) -> list[Any]:
    own = (p for group in optimizer.param_groups for p in group["params"])
    return [x for p in own if (x := record.read(p).index()) and (also_idle or p.grad is not None)]


def add(optimizer: Optimizer, is_copy: bool = False) -> None:
    """Track an optimizer. With ``is_copy`` it was copied with its tables, so its state fits."""
    optimizers.add(optimizer)
    for index in _indexes(optimizer, also_idle=True):
        index.note_tracking()
        if is_copy and index.source:
            index.note_states()


@_torch.untraced
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    for index in _indexes(optimizer):
        index.current()


@_torch.untraced
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for index in _indexes(optimizer):
        index.note_step()


def wrapped(optimizer: Any) -> list[Optimizer]:
    """An optimizer and those that it wraps, as in Lightning and accelerate. The last one steps."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    inner = getattr(optimizer, "optimizer", None)
    is_wrapper = isinstance(inner, Optimizer) and inner is not optimizer
    return [optimizer, *(wrapped(inner) if is_wrapper else ())]


def track_evictions(optimizer: Optimizer) -> None:
    """Have one of torch's optimizers start afresh on each row that a hashed table gives a new id.

    One call covers all its tables, and its state then also follows their ids through a load. The
    optimizers of `fused_pool.optim` need none, nor does one that `fused_pool.fuse` has been given.

    Raises:
        TypeError: it is no optimizer, or is L-BFGS, whose state is not kept by row.

    >>> track_evictions(torch.optim.Adagrad(fp.HashedEmbeddingBag(100, 8).parameters()))
    """
    *wrappers, own = wrapped(optimizer)
    if isinstance(own, torch.optim.LBFGS):
        raise TypeError(f"expected an optimizer with state by row, not {type(own).__name__}")
    if own not in optimizers:
        own.register_step_pre_hook(_before_step)
        own.register_step_post_hook(_after_step)
        _after_step(own)
    add(own)
    optimizers.update(wrappers)  # a wrapper may have state of its own
