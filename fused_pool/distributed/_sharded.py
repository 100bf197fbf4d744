"""A module whose rows are spread over the ranks."""

import secrets
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _eager, _ranks
from .._bags import Lookup
from .._checks import check_bags
from .._collection import EmbeddingBagCollection, check_values, read_features, read_lookup
from .._extension import ops
from .._forms import drop_in_offsets
from .._hashed import HashedEmbeddingBag
from .._listing import listed_ids, with_ids
from .._modules import set_grad_dtype
from ._exchange import Exchange, Fetch, Served
from ._layout import Place
from ._split import describe, seed_of, split, tables_of


class _Request(NamedTuple):
    """What this rank's batch needs of one table."""

    ids: Tensor  # distinct, in the order of their owners
    repeats: Tensor
    places: Tensor  # of each of the batch's ids among them; their number for padding
    sizes: list[int]  # by owner


class Sharded(nn.Module):
    """Its one child is this rank's share, and is named after the rank.

    So the ranks' state dicts have different keys, and no tool can mistake them for replicas.
    """

    def __init__(self, share: nn.Module, place: Place, group: _ranks.Group, token: int) -> None:
        super().__init__()
        self._place, self._group = place, group
        self._token = token  # the same on all ranks, and different for every module and call
        self.add_module(f"rank{place.rank}of{place.world}", share)
        if isinstance(share, EmbeddingBagCollection):
            self.columns = share.columns
        self._register()

    def _share(self) -> Any:
        return next(self.children())

    def _register(self) -> None:
        for parameter in self.parameters():
            _ranks.register(parameter, self._group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        forward = _untraced_forward if torch.compiler.is_compiling() else _forward
        return forward(self, arguments, keywords)


def _whole(bag: Any) -> Tensor:
    """A stand-in with the whole table's shape, to check a call against."""
    if isinstance(bag, HashedEmbeddingBag):
        return bag.weight
    return bag.weight.new_empty(1, 1).expand(bag.num_embeddings, bag.embedding_dim)


def _read_bag(
    bag: Any,
    /,
    input: Any,
    offsets: Any = None,
    per_sample_weights: Any = None,
    *,
    lengths: Any = None,
) -> tuple[list[Lookup], tuple[int, ...] | None]:
    call = input, drop_in_offsets(input, offsets), lengths, per_sample_weights
    lookup, shape = read_lookup(bag, _whole(bag), *call, not bag.include_last_offset)
    if not isinstance(bag, HashedEmbeddingBag):
        check_bags(lookup.bags, *lookup.table.shape)
    return [lookup], shape


def _read_collection(collection: Any, /, inputs: Any) -> tuple[list[Lookup], None]:
    tables = {name: _whole(bag) for name, bag in collection._bags().items()}
    lookups = read_features(collection, tables, inputs)
    check_values(collection, lookups)
    return list(lookups.values()), None


def _agree(module: Sharded, bags: list[Any], requests: list[_Request], error: Any) -> Exchange:
    """Tell each rank how many ids to expect, or that this rank's input was bad."""
    group, world = module._group, module._place.world
    states = [(bag.training, bag.weight.requires_grad and torch.is_grad_enabled()) for bag in bags]
    call = zlib.crc32(f"{module._token} {states}".encode())
    asking = [x.sizes for x in requests] if error is None else [[0] * world] * len(bags)
    header = torch.tensor([[error is not None] * world, [call] * world, *asking], device="cpu")
    header = header.T.contiguous().to(bags[0].weight.device)
    answer = torch.empty_like(header)
    dist.all_to_all_single(answer, header, group=group)
    failures, calls, *asked = answer.T.tolist()
    if any(failures):
        _ranks.raise_everywhere(error, group)
    if set(calls) != {call}:
        raise RuntimeError("the ranks must call the same module, in the same mode and grad mode")
    module._token += 1
    return Exchange(asking, asked, group, call)


def _serve(
    module: Sharded, bags: list[Any], requests: list[_Request], exchange: Exchange
) -> list[Served]:
    """Send the ids, and find the rows for those that arrive."""
    device, messages = bags[0].weight.device, []
    for bag, request in zip(bags, requests, strict=True):
        counts = getattr(bag, "admit_after", 1) > 1  # then it matters how often an id appeared
        messages.append(torch.stack(request[:2], 1) if counts else request.ids[:, None])
    arrived = exchange.to_owners([x.to(device) for x in messages])

    raw = {}
    for t, bag in enumerate(bags):
        if isinstance(bag, HashedEmbeddingBag):
            ids, *repeats = arrived[t].cpu().unbind(1)
            more = [ids.repeat_interleave(x.clamp(max=bag.admit_after) - 1) for x in repeats]
            raw[t] = torch.cat([ids, *more])
    if raw:
        with _ranks.together(module._group):
            for t, ids in raw.items():
                bags[t]._check_batch(ids)

    served = []
    for t, bag in enumerate(bags):
        known, table = None, bag.weight
        if t in raw:
            mapped = bag._rows(raw[t])
            rows = mapped.rows[: len(arrived[t])].to(device, torch.int64)
            if mapped.absent:
                known = rows < bag.capacity
                rows *= known
        else:
            rows = arrived[t][:, 0] // module._place.world
            if bag.max_norm is not None:
                torch.embedding_renorm_(table.detach(), rows, bag.max_norm, bag.norm_type)
        if bag.sparse:
            set_grad_dtype(table)
        _ranks.register(table, module._group)  # the Parameter may have been replaced
        served.append(Served(rows, known, bag.sparse))
    return served


def _places(
    bags: list[Any], requests: list[_Request], served: list[Served], exchange: Exchange
) -> list[Tensor]:
    """An id that its owner does not know is left out like padding."""
    places = [x.places.to(bags[0].weight.device) for x in requests]
    if hashed := [t for t, bag in enumerate(bags) if isinstance(bag, HashedEmbeddingBag)]:
        flags = [
            torch.ones_like(rows, dtype=torch.uint8) if known is None else known.to(torch.uint8)
            for rows, known, _ in (served[t] for t in hashed)
        ]
        for t, known in zip(hashed, exchange.only(hashed).from_owners(flags), strict=True):
            if not known.all():
                is_known = torch.cat([known, known.new_zeros(1)]).bool()[places[t]]
                places[t] = places[t].where(is_known, len(known))
    return places


def _forward(module: Sharded, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    share, requests, error = module._share(), [], None
    is_collection = isinstance(share, EmbeddingBagCollection)
    of_features = [
        tables_of(share)[x] for x in (share._features.values() if is_collection else [""])
    ]
    bags = list(dict.fromkeys(of_features))
    users = [[f for f, other in enumerate(of_features) if other is bag] for bag in bags]
    try:
        read = _read_collection if is_collection else _read_bag
        lookups, shape = read(share, *arguments, **keywords)
        for bag, features in zip(bags, users, strict=True):
            _ranks.refuse_ddp(bag.weight)
            ids = listed_ids([lookups[f].bags for f in features])
            how = module._place.world, isinstance(bag, HashedEmbeddingBag), bag.padding_idx
            requests.append(_Request(*ops._cpu_route(ids, *how)))
    except Exception as caught:
        error = caught
    exchange = _agree(module, bags, requests, error)
    served = _serve(module, bags, requests, exchange)
    places = _places(bags, requests, served, exchange)
    fetched = Fetch.apply(exchange, served, *(bag.weight for bag in bags))

    for bag, features, rows, own in zip(bags, users, fetched, places, strict=True):
        has_gaps = bag.padding_idx is not None or isinstance(bag, HashedEmbeddingBag)
        old = [lookups[f].bags for f in features]
        for f, new in zip(features, with_ids(old, own, len(rows), has_gaps), strict=True):
            options = lookups[f].options._replace(sparse=True)
            lookups[f] = Lookup(rows, lookups[f].weights, new, options)
    out = _eager.pool_many(lookups) if is_collection else _eager.pool(*lookups[0])
    out = out.to(bags[0].weight.dtype)
    return out if shape is None else out.view(shape)


_untraced_forward = torch._disable_dynamo(_forward)


def shard(module: nn.Module, group: _ranks.Group = None) -> nn.Module:
    """Spread the rows of an `EmbeddingBag`, a `HashedEmbeddingBag` or a collection over the ranks.

    The result is a new module, called as ``module`` is, on each rank's own batch. Its parameters
    are this rank's rows, and their gradients are the mean over ranks, as DDP's are. All the ranks
    must call it and run its backward pass together. Bad input on one raises on all, with nothing
    changed. Tables on the meta device are initialised in their shares, and are never whole.

    Raises:
        TypeError: the module is of another kind.
        ValueError: the ranks' modules differ, a table has ``scale_grad_by_freq`` or a tied weight,
            or a hashed table's ids would overflow a rank.
    """
    with _ranks.together(group):
        identity = describe(module)
    seeds = [secrets.randbits(62), *map(seed_of, tables_of(module).values())]
    identities, all_seeds = zip(*_ranks.gather_objects((identity, seeds), group), strict=True)
    if len(set(identities)) > 1:
        raise ValueError(
            "the ranks' modules differ; build them from the same seed, or on the meta device: "
            + " | ".join(dict.fromkeys(identities))
        )
    place = Place(dist.get_rank(group), dist.get_world_size(group))
    with _ranks.together(group):
        share = split(module, place, all_seeds[0][1:], _ranks.device_of(group))
    return Sharded(share, place, group, all_seeds[0][0])
