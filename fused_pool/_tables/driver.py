"""Runs the stages of `protocol.Table` for a module, for a collection, and for a shard."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _torch
from .._backends import choose
from .._core.bags import Lookup, Matrix, stored
from .._core.batch import Batch
from .._core.changes import holding, reading
from .._core.checks import check_bags, check_bounds
from .._core.forms import Call, drop_in_offsets, shaped
from .._pool import direct, route

if TYPE_CHECKING:
    from .protocol import Table

_T = TypeVar("_T")
RAW_IDS = "a hashed table maps its ids outside torch.compile's graph; drop fullgraph=True"
_LIVE = (
    "a table that a Subscriber refreshes runs outside torch.compile's graph; drop fullgraph=True"
)


def _forward(
    table: "Table", weight: Tensor, ids: Any, offsets: Any, lengths: Any, weights: Any
) -> Tensor:
    """The call of one module. Stored fx graphs have this signature."""
    is_pooled, gate = table._is_pooled, table._table_gate
    open_end = is_pooled and not table.include_last_offset
    if (options := table._shortcut_options()) is not None:
        rows, before = table._pooled_rows(weight), gate and gate.generation
        direct_call = rows, ids, offsets, lengths, weights, open_end, table.padding_idx, options
        out = direct.pool([direct_call])
        if out is not None and (gate is None or (before == gate.generation and not before & 1)):
            return out
    elif gate and type(ids) is Tensor and _torch.is_eager(True):
        rest, is_usual = (offsets, lengths, weights, open_end), lengths is None or ids.dim() == 1
        if is_usual and (out := table._call_directly(weight, ids, rest)) is not None:
            return out
    call = ids, drop_in_offsets(ids, offsets), lengths, weights, open_end
    if is_compiling() and (why := why_untraced(table, weight)):
        return _untraced_runs[why](table, weight, *call)
    return _run(table, weight, *call)


def _run(table: "Table", weight: Tensor, *call: Any) -> Tensor:
    if table._table_gate is None or is_compiling():
        return _stages(table, weight, call)
    return through_gates([table], partial(_stages, table, None, call))


def why_untraced(table: "Table", weight: Tensor) -> str | None:
    """Why a call runs outside torch.compile's graph, if it does."""
    return table._why_untraced(weight) or (_LIVE if table._is_subscribed else None)


def untraced(call: Callable[..., Tensor]) -> dict[str, Callable[..., Tensor]]:
    """For each reason, a wrapper that runs ``call`` outside torch.compile's graph."""
    reasons = RAW_IDS, _LIVE, route.SPARSE, route.DEFERRED
    return {why: _torch.untraced_because(why, call) for why in reasons}


_untraced_runs = untraced(_run)


def _stages(table: "Table", weight: Tensor | None, call: tuple[Any, ...]) -> Tensor:
    weight = table._stored_weight() if weight is None else weight  # a load may have replaced it
    lookup = _read_one(table, Call(*call), table._pooled_rows(weight))
    (ready,) = table._commit_batch(Batch([lookup]))  # alone, it needs no check before it
    return shaped(route.cast(route.pool(ready), table._result_dtype(weight)), lookup, call[0])


def _read_one(table: "Table", call: Call, rows: Matrix) -> Lookup:
    lookup = table._read_call(call, rows)
    mode, _, _, backend = lookup.options
    if backend is not None and not (is_compiling() or stored(rows).is_meta):
        choose(backend, stored(rows), mode)  # so that it refuses before the commit
    return lookup


def through_gates(tables: Sequence["Table"], call: Callable[[], _T]) -> _T:
    """Make a call so that it sees each of its tables wholly before or after any change."""
    gated = [table for table in tables if getattr(table, "_table_gate", None)]
    if not gated:
        return call()
    if _torch.is_observed() and any(table._has_raw_ids() for table in gated):
        with _torch.without_modes():  # an id map takes only eager calls
            return through_gates(tables, call)
    gates: Any = [table._table_gate for table in gated]
    if any(table._calls_change_it() for table in tables):
        out = holding(gates, call)
    else:
        out = reading(gates, partial(_confirmed, gated, call))
    for table in gated:
        table._end_call()
    return out


def _confirmed(tables: Sequence[Any], call: Callable[[], _T]) -> _T:
    """Make a read-only call. Raise if another process changes a table meanwhile."""
    for table in tables:
        table._confirm_rows()
    out, before = call(), [table._table_gate.generation for table in tables]
    for table, generation in zip(tables, before, strict=True):
        table._confirm_rows()
        if table._table_gate.generation != generation:
            raise RuntimeError("another process changed a table's raw ids during this call")
    return out


class Feature(NamedTuple):
    """One use of a table in a call. Its names are for errors, and None outside a collection."""

    name: str | None
    table_name: str | None
    table: "Table"
    rows: Matrix
    call: Call


def pool_features(features: Sequence[Feature], dtype: torch.dtype) -> Tensor:
    """The call of a collection: the features' results side by side."""
    calls = ((x.rows, *x.call, x.table.padding_idx, x.table._shortcut_options()) for x in features)
    try:
        if (out := direct.pool(calls, is_alone=False)) is not None:
            return out
    except (IndexError, ValueError):
        check_values(features, read(features))  # to name the feature
        raise
    lookups = read(features)
    batches = by_table(features, lookups)
    if any(table._calls_change_it() for table in batches):
        check_values(features, lookups)
        for table, batch in batches.items():
            try:
                table._check_batch(batch)
            except ValueError as error:
                name = next(x.table_name for x in features if x.table is table)
                raise ValueError(f"table {name!r}: {error}") from None
    ready = {table: iter(table._commit_batch(batch)) for table, batch in batches.items()}
    try:
        return route.pool_many([next(ready[x.table]) for x in features], dtype)
    except (IndexError, ValueError):
        check_values(features, lookups)  # to name the feature
        raise


def by_table(features: Sequence[Feature], lookups: Sequence[Lookup]) -> dict["Table", Batch]:
    """Each distinct table's batch, which is all of its features."""
    batches = {x.table: Batch([]) for x in features}
    for feature, lookup in zip(features, lookups, strict=True):
        batches[feature.table].lookups.append(lookup)
    return batches


def read(features: Sequence[Feature]) -> list[Lookup]:
    lookups = []
    for name, _, table, rows, call in features:
        try:
            lookups.append(lookup := _read_one(table, call, rows))
            if name is not None and not lookup.bags.is_flat():
                shape = list(lookup.bags.ids.shape)
                raise ValueError(f"ids must be [N] with offsets or [B, L] without, not {shape}")
        except (TypeError, ValueError) as error:
            raise named(error, name) from None
    first = lookups[0].bags.size()
    for feature, lookup in zip(features, lookups, strict=True):
        if (size := lookup.bags.size()) != first:
            check_values(features, lookups)  # B offsets in place of B+1 are the likelier slip
            raise ValueError(
                f"feature {feature.name!r} has {size} bags, but {features[0].name!r} has {first}"
            )
    return lookups


def check_values(features: Sequence[Feature], lookups: Sequence[Lookup]) -> None:
    if is_compiling() or lookups[0].table.device.type == "meta":
        return
    for feature, lookup in zip(features, lookups, strict=True):
        (rows, _, bags, _), is_raw = lookup.as_product(), feature.table._has_raw_ids()
        try:
            if not (is_raw and route.is_eager(stored(rows), bags.ids)):  # else the read has checked
                (check_bounds if is_raw else check_bags)(bags, *rows.shape)
        except (IndexError, ValueError) as error:
            raise named(error, feature.name) from None


def named(error: Exception, feature: str | None) -> Exception:
    return error if feature is None else type(error)(f"feature {feature!r}: {error}")
