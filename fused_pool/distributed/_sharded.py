"""A module whose rows are spread over the ranks."""

import inspect
import secrets
import zlib
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._core.bags import NO_PADDING, Bags, Lookup, Matrix, Options
from .._core.batch import Batch
from .._core.forms import Call, drop_in_offsets, shaped
from .._core.layout import Place
from .._core.modes import SUM
from .._extension import ops
from .._grad import norm, notes
from .._pool import route
from .._tables import driver, wrappers
from .._tables.collection import weight_for_call
from .._tables.hashed_edits import HashedEdits
from .._tables.hooks import carry_over
from .._tables.protocol import Trainable
from ._exchange import Exchange, Served, fetch
from ._split import describe, layout_of, split

_SIGNATURE = inspect.signature(Trainable.forward)
_SETTINGS = {"mode", "include_last_offset", "padding_idx", "sparse", "max_norm", "norm_type"}
_SETTINGS |= {"admit_after", "init_std", "seed", "shrink_on_load", "columns"}


class _Request(NamedTuple):
    """What this rank's batch needs of one table."""

    ids: Tensor  # distinct, in the order of their owners
    repeats: Tensor
    places: Tensor  # of each of the batch's ids among them; their number for padding
    sizes: list[int]  # by owner


class Sharded(nn.Module):
    """What `shard` returns. Its one child is this rank's shard, and is named after the rank.

    So the ranks' state dicts have different keys, and no tool can mistake them for replicas.
    """

    def __init__(self, shard: nn.Module, place: Place, group: ranks.Group, token: int) -> None:
        super().__init__()
        self._place, self._group = place, group
        self._token = token  # the same on all ranks, and different for every module and call
        self.add_module(f"rank{place.rank}of{place.world}", shard)
        self._mark_shards()

    def __getattr__(self, name: str) -> Any:
        if name in _SETTINGS or name in ("num_embeddings", "embedding_dim"):
            return getattr(next(self.children()), name)
        return super().__getattr__(name)

    def _mark_shards(self) -> None:
        norm.guard_shards()
        for name, table in layout_of(next(self.children()))[0].items():
            table._shard_name = f"{self._token} {name}"
            table._is_shard, table._place, table._shard_group = True, self._place, self._group
            notes.mark_shard(table.weight, self._group)
            wrappers.watch(table)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and hasattr(shard := next(self.children()), name):
            return setattr(shard, name, value)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "columns" in state:  # where stored modules have them
            self.columns = vars(self).pop("columns")
        self._mark_shards()

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        forward = _untraced_forward if torch.compiler.is_compiling() else _forward
        return forward(self, arguments, keywords)

    # A hashed table's methods. In a collection, `table` names it.

    def remove(self, ids: Any, *, table: str | None = None) -> int:
        """Erase the ids that any rank gives, and return how many of them had a row."""
        return self._edited(table).remove(ids)

    def expire(self, older_than: int, *, table: str | None = None) -> int:
        """Remove the ids that no rank has used in its last batches, and return their number."""
        return self._edited(table).expire(older_than)

    def assign(self, ids: Any, vectors: Any, *, table: str | None = None) -> None:
        """Import every rank's ids and vectors. The ranks may give the same ones."""
        self._edited(table).assign(ids, vectors)

    def freeze(self, mode: bool = True, *, table: str | None = None) -> "Sharded":
        """Stop admission and eviction, which all the ranks must do alike."""
        self._hashed(table).freeze(mode)
        return self

    def misses(self, *, table: str | None = None) -> int:
        """How often the ranks have asked this one for an id that it does not know."""
        return self._hashed(table).misses()

    def _edited(self, name: str | None) -> HashedEdits:
        with ranks.together(self._group):
            table = self._hashed(name)
        return table

    def _hashed(self, name: str | None) -> HashedEdits:
        tables = layout_of(next(self.children()))[0]
        if not isinstance(table := tables.get(name or ""), HashedEdits):
            names = [key or None for key, x in tables.items() if isinstance(x, HashedEdits)]
            raise ValueError(f"table={name!r} is no hashed table of this module, which has {names}")
        return table


def _whole(table: Trainable) -> Matrix:
    """A stand-in with the whole table's shape, to check a call against."""
    if table._has_raw_ids():
        return table.weight
    return table.weight.new_empty(1, 1).expand(table.num_embeddings, table.embedding_dim)


def _read_table(table: Trainable, /, *arguments: Any, **keywords: Any) -> list[driver.Feature]:
    (given := _SIGNATURE.bind(table, *arguments, **keywords)).apply_defaults()
    _, ids, offsets, weights, lengths = given.arguments.values()
    call = Call(ids, drop_in_offsets(ids, offsets), lengths, weights, not table.include_last_offset)
    return [driver.Feature(None, None, table, _whole(table), call)]


def _read_unpooled(table: Trainable, /, input: Any) -> list[driver.Feature]:
    return [driver.Feature(None, None, table, _whole(table), Call(input, None, None, None, False))]


def _left_out(table: Trainable) -> int | None:
    """The id that is never fetched. An unpooled table's padding row is, if it has one."""
    return table.padding_idx if table._is_pooled or table._has_raw_ids() else None


def _read_collection(collection: Any, /, inputs: Any) -> list[driver.Feature]:
    return collection._read_inputs(inputs, {k: _whole(x) for k, x in collection._tables().items()})


def _agree(
    module: Sharded, tables: list[Trainable], requests: list[_Request], error: Any
) -> Exchange:
    """Tell each rank how many ids to expect, or that this rank's input was bad."""
    group, world = module._group, module._place.world
    learns = torch.is_grad_enabled()
    states = [(x.training, x._calls_change_it(), learns and x.weight.requires_grad) for x in tables]
    call = zlib.crc32(f"{module._token} {states}".encode())
    asking = [x.sizes for x in requests] if error is None else [[0] * world] * len(tables)
    header = torch.tensor([[error is not None] * world, [call] * world, *asking], device="cpu")
    header = header.T.contiguous().to(tables[0].weight.device)
    answer = torch.empty_like(header)
    dist.all_to_all_single(answer, header, group=group)
    failures, calls, *asked = answer.T.tolist()
    if any(failures):
        ranks.raise_everywhere(error, group)
    if set(calls) != {call}:
        raise RuntimeError("the ranks must call the same module, in the same mode and grad mode")
    module._token += 1
    return Exchange(asking, asked, group, call)


def _serve(
    module: Sharded, tables: list[Trainable], requests: list[_Request], exchange: Exchange
) -> list[Served]:
    """Send the ids. Those that arrive are each shard's batch, which it checks and commits."""
    device, messages = tables[0].weight.device, []
    for table, request in zip(tables, requests, strict=True):
        has_repeats = table._repeats_counted() > 1
        messages.append(torch.stack(request[:2], 1) if has_repeats else request.ids[:, None])
    batches, arrived = [], exchange.to_owners([x.to(device) for x in messages])
    for table, ids in zip(tables, arrived, strict=True):
        if not table._has_raw_ids():
            ids = ids // module._place.world
        elif (most := table._repeats_counted()) > 1:
            more = ids[:, 0].repeat_interleave(ids[:, 1].clamp(max=most) - 1)
            ids = torch.cat([ids[:, 0], more])[:, None]
        rows, singly = table._pooled_rows(table.weight), Bags(ids, None, None, False, NO_PADDING)
        batches.append(Batch([Lookup(rows, None, singly, Options(SUM))]))
    if any(table._has_raw_ids() for table in tables):  # the senders have checked row numbers
        with ranks.together(module._group):
            for table, batch in zip(tables, batches, strict=True):
                table._check_batch(batch)

    served = []
    for table, batch, ids in zip(tables, batches, arrived, strict=True):
        bags = driver.through_gates([table], partial(table._commit_batch, batch))[0].bags
        rows = bags.ids[: len(ids), 0].long()
        known = None if bags.padding == NO_PADDING else rows != bags.padding
        notes.mark_shard(table.weight, module._group)  # the Parameter may have been replaced
        rows = rows if known is None else rows * known
        if not table._is_pooled and (padding := table._padding_row()) is not None:
            known = rows != padding
        served.append(Served(table.weight, rows, known, table.sparse))
    return served


def _places(
    tables: list[Trainable], requests: list[_Request], served: list[Served], exchange: Exchange
) -> list[Tensor]:
    """Each id's place among the fetched rows. One that its owner does not know is left out."""
    places = [x.places.to(tables[0].weight.device) for x in requests]
    if raw := [t for t, table in enumerate(tables) if table._has_raw_ids()]:
        flags = [
            torch.ones_like(rows, dtype=torch.uint8) if known is None else known.to(torch.uint8)
            for _, rows, known, _ in (served[t] for t in raw)
        ]
        for t, known in zip(raw, exchange.only(raw).from_owners(flags), strict=True):
            if not known.all():
                is_known = torch.cat([known, known.new_zeros(1)]).bool()[places[t]]
                places[t] = places[t].where(is_known, len(known))
    return places


def _forward(module: Sharded, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    """The driver's stages, with the commit at the rows' owners and the pooling on fetched rows."""
    by_name, names = layout_of(shard := next(module.children()))
    if _torch.is_observed() and any(table._has_raw_ids() for table in by_name.values()):
        with _torch.without_modes():  # an id map takes only eager calls
            return _forward(module, arguments, keywords)
    tables = list(dict.fromkeys(by_name[x] for x in (by_name if names is None else names.values())))
    read: Any = _read_table if tables[0]._is_pooled else _read_unpooled
    read = read if names is None else _read_collection
    requests, error = [], None
    try:
        for name, table in by_name.items():
            weight_for_call(name, table)
        features = read(shard, *arguments, **keywords)
        driver.check_values(features, lookups := driver.read(features))
        batches = driver.by_table(features, lookups)
        for table in tables:
            wrappers.refuse_ddp(table, table.weight)
            table._confirm_rows()
            how = module._place.world, table._has_raw_ids(), _left_out(table)
            requests.append(_Request(*ops._cpu_route(batches[table].ids(), *how)))
    except Exception as caught:
        error = caught
    exchange = _agree(module, tables, requests, error)
    served = _serve(module, tables, requests, exchange)
    places, ready, dtype = _places(tables, requests, served, exchange), {}, tables[0].weight.dtype
    for table, rows, own in zip(tables, fetch(exchange, served), places, strict=True):
        has_gaps = _left_out(table) is not None or table._has_raw_ids()
        moved = batches[table].with_rows(rows, own, has_gaps)
        ready[table] = (x._replace(options=x.options._replace(sparse=True)) for x in moved)
    if names is None:
        out = route.cast(route.pool(next(ready[shard])), dtype)
        return shaped(out, lookups[0], features[0].call.ids)
    return route.pool_many([next(ready[x.table]) for x in features], dtype)


_untraced_forward = _torch.untraced_because(
    "a sharded table exchanges rows outside torch.compile's graph; drop fullgraph=True", _forward
)


def shard(module: nn.Module, group: ranks.Group = None) -> nn.Module:
    """Spread the rows of a plain or hashed table, pooled or not, or of a collection over the ranks.

    The result is a new module, called as ``module`` is, on each rank's own batch. Its parameters
    are this rank's rows, and their gradients are the mean over ranks, as DDP's are. All the ranks
    must call it and run its backward pass together. Bad input on one raises on all, with nothing
    changed. Tables on the meta device are initialised in their shards, and are never whole. The
    module's hooks carry over to the result.

    Raises:
        TypeError: the module is of another kind.
        ValueError: the ranks' modules differ, a table has ``scale_grad_by_freq`` or a tied weight,
            or a hashed table's ids would overflow a rank.

    >>> shard(fp.EmbeddingBag(1000, 8, sparse=True))(torch.tensor([[1, 2, 999]])).shape
    torch.Size([1, 8])
    """
    with ranks.together(group):
        identity = describe(module)
    seeds = [secrets.randbits(62), *(x._shard_seed() for x in layout_of(module)[0].values())]
    identities, all_seeds = zip(*ranks.gather_objects((identity, seeds), group), strict=True)
    if len(set(identities)) > 1:
        raise ValueError(
            "the ranks' modules differ; build them from the same seed, or on the meta device: "
            + " | ".join(dict.fromkeys(identities))
        )
    place = Place(dist.get_rank(group), dist.get_world_size(group))
    with ranks.together(group):
        own = split(module, place, all_seeds[0][1:], ranks.device_of(group))
    sharded = Sharded(own, place, group, all_seeds[0][0])
    carry_over(module, sharded, f"the {type(module).__name__}", with_backward=True)
    _torch.share_forward_hooks(module, sharded)
    if own is not (tables := layout_of(own)[0]).get(""):
        whole = layout_of(module)[0]
        for table, name in {table: name for name, table in tables.items()}.items():
            carry_over(whole[name], table, f"table {name!r}", with_backward=False)
    return sharded
