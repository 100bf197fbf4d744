"""A sharded module's forward. It has the stages of `_tables.driver`, but the rows' owners commit.

A row's *owner* is the rank whose shard has it. Each rank sends the owners *requests*, each for one
row or for the sum of several, and pools its result from their *replies*.
"""

from __future__ import annotations

import inspect
import zlib
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._core import ranks
from .._core.bags import Lookup, Matrix, sum_dtype
from .._core.batch import Batch
from .._core.forms import Call, drop_in_offsets, shaped
from .._pool import route
from .._tables import driver
from .._tables.collection import weight_for_call
from .._tables.protocol import Trainable
from .._weight.shard_tensor import local, shard_of
from ._combine import as_lookups, in_one_call
from ._exchange import agree
from ._replies import serve
from ._requests import Requests, request, uses_of
from ._split import layout_of

if TYPE_CHECKING:
    from ._sharded import Sharded

_SIGNATURE = inspect.signature(Trainable.forward)


def _whole(table: Any, rows: Matrix) -> Matrix:
    """A dummy with the unsharded table's shape, against which a call is checked."""
    if not (table._is_shard and isinstance(rows, Tensor)):
        return rows
    if table._has_raw_ids():
        return local(rows)
    return local(rows).new_empty_strided((table.num_embeddings, rows.shape[1]), (0, 0))


def _alone(table: Trainable, call: Call) -> list[driver.Feature]:
    rows = _whole(table, table._pooled_rows(weight_for_call("", table)))
    return [driver.Feature(None, None, table, rows, call)]


def _read_table(table: Trainable, /, *arguments: Any, **keywords: Any) -> list[driver.Feature]:
    (given := _SIGNATURE.bind(table, *arguments, **keywords)).apply_defaults()
    _, ids, offsets, weights, lengths = given.arguments.values()
    open_end = not table.include_last_offset
    return _alone(table, Call(ids, drop_in_offsets(ids, offsets), lengths, weights, open_end))


def _read_unpooled(table: Trainable, /, input: Any) -> list[driver.Feature]:
    return _alone(table, Call(input, None, None, None, False))


def _read_collection(collection: Any, /, inputs: Any) -> list[driver.Feature]:
    tables, (rows, _) = collection._tables(), collection._read_tables()
    return collection._read_inputs(inputs, {k: _whole(tables[k], x) for k, x in rows.items()})


def _request(
    features: list[driver.Feature], lookups: list[Lookup], batches: dict[Any, Batch], world: int
) -> Requests:
    """Check all that this rank can, and sort its ids by their owners."""
    for table in batches:
        if getattr(shard_of(table.weight), "weight", 0) != id(table.weight):
            table._type_shard()  # it has been replaced
        table._confirm_rows()
    if whole := [x for x in zip(features, lookups, strict=True) if x[0].table not in batches]:
        driver.check_values(*zip(*whole, strict=True))
    try:
        return request(batches, world)
    except (IndexError, ValueError):
        driver.check_values(features, lookups)  # to name the culprit
        raise


def _check_ddp(ddp: Any, tables: list[Trainable], group: ranks.Group) -> None:
    if _torch.averaged_by(ddp).intersection(id(p) for x in tables for p in x.parameters()):
        raise ValueError(
            "DistributedDataParallel would mix the rows of a sharded table; call "
            "fused_pool.distributed.shard_tables last, on the very module that it wraps"
        )
    groups = ddp.process_group, group or dist.group.WORLD
    theirs, own = map(dist.get_process_group_ranks, groups)
    if set(own) != set(theirs):
        raise ValueError(
            f"a table is sharded over the ranks {own}, but DistributedDataParallel is on {theirs}; "
            "give both the same group"
        )


def forward(module: Sharded, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    by_name, names = layout_of(shard := next(module.children()))
    if _torch.is_observed() and any(table._has_raw_ids() for table in by_name.values()):
        with _torch.without_modes():  # an id map takes only eager calls
            return forward(module, arguments, keywords)
    used = dict.fromkeys(by_name[x] for x in (by_name if names is None else names.values()))
    if not (tables := [table for table in used if table._is_shard]):
        return shard(*arguments, **keywords)
    read: Any = _read_table if tables[0]._is_pooled else _read_unpooled
    read = read if names is None else _read_collection
    world, error, call = module._place.world, None, None
    try:
        if (ddp := _torch.active_ddp()) is not None:
            _check_ddp(ddp, tables, module._group)
        lookups = driver.read(features := read(shard, *arguments, **keywords))
        whole = driver.by_table(features, lookups)
        batches = {table: whole.pop(table) for table in tables}
        sizes = (requests := _request(features, lookups, batches, world)).sizes
    except Exception as caught:
        error, sizes = caught, torch.zeros(world, len(tables), 2, dtype=torch.int64, device="cpu")
    weights = [table.weight for table in tables]
    if error or (call := module._recent.repeated(requests)) is None:
        exchange = agree(sizes, _number(module, tables), error, module._group)
        module._token += 1
        replies = serve(tables, requests.message.to(weights[0].device), exchange)
        if ddp is not None and world > 1:
            call = module._recent.add(requests, replies)
    replies, late = call[1:] if call else (replies, None)
    own = dict(zip(tables, map(iter, uses_of(requests, batches, replies)), strict=True))
    uses = [next(own[x.table]) for x in features if x.table in own]
    if whole or (out := in_one_call(replies, uses, late)) is None:
        out = _pool(features, as_lookups(replies, uses, late), whole, weights[0].dtype)
    out = route.cast(out, weights[0].dtype)
    return shaped(out, lookups[0], features[0].call.ids) if names is None else out


def _number(module: Sharded, tables: list[Trainable]) -> int:
    """A checksum of this call's identity and settings, on which all the ranks must agree."""
    states = [
        (x.training, x._calls_change_it(), x._repeats_counted(), x._table_backend) for x in tables
    ]
    learners = [torch.is_grad_enabled() and x.weight.requires_grad for x in tables]
    return zlib.crc32(f"{module._token} {states} {learners}".encode())


def _pool(
    features: list[driver.Feature],
    sharded: list[Lookup],
    whole: dict[Any, Batch],
    dtype: torch.dtype,
) -> Tensor:
    """Pool the features side by side, from the shards' replies and the replicated tables."""
    ready = {x: iter(driver.through_gates([x], partial(x._commit_batch, whole[x]))) for x in whole}
    rest = iter(sharded)
    lookups = [next(ready.get(x.table, rest)) for x in features]
    if features[0].name is None:
        return route.pool(lookups[0])
    if whole and dtype is not sum_dtype(dtype):  # their rows are narrower than the replies
        return torch.cat([route.cast(route.pool(x), dtype) for x in lookups], 1)
    return route.pool_many(lookups, dtype)
