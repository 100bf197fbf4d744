"""Shards all of a model's tables, in place."""

import warnings
from collections.abc import Container
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._core.layout import WHOLE, Place
from .._core.raw_ids import INT64, integer
from .._ddp.ignored import keep_out
from .._ddp.replicas import keep_equal
from .._tables.collection import EmbeddingBagCollection
from .._tables.convert import OURS, unusable_weight
from .._tables.hooks import carry_over
from .._tables.protocol import Trainable
from .._weight import record
from ._choice import WRAPPED, as_ours, choose
from ._sharded import SETTINGS, Sharded
from ._split import agree_on, describe, describe_table, split_table

_Model = TypeVar("_Model", bound=nn.Module)
_CALLS = 2**40  # between two modules' tokens, which each call raises by one


def shard(module: _Model, group: ranks.Group = None) -> _Model:
    """Spread the rows of one table or collection over the ranks, in place, and return it.

    It is `shard_tables` for a module that is nothing else, and raises where that would leave a
    table whole. Each rank calls the result as before, on its own batch.

    Raises:
        TypeError: the module is no trainable table or collection.
        ValueError: as in `shard_tables`, or a table cannot be sharded.

    >>> shard(fp.EmbeddingBag(1000, 8, sparse=True))(torch.tensor([[1, 2, 999]])).shape
    torch.Size([1, 8])
    """
    with ranks.together(group):
        if not isinstance(module, (Trainable, EmbeddingBagCollection, Sharded, *OURS)):
            raise TypeError(
                f"expected a trainable table or a collection, not {type(module).__name__}; "
                "shard_tables takes a whole model"
            )
    return _shard_in_place(module, group, 0, is_strict=True)


def shard_tables(model: _Model, group: ranks.Group = None, *, min_rows: int = 0) -> _Model:
    """Spread the rows of every table in ``model`` over the ranks, in place, and return ``model``.

    It takes torch's tables and ours, pooled or not, hashed or in collections. Each keeps its
    Parameter, which then has this rank's rows and gets the mean gradient over the ranks. Tables on
    the meta device are initialised in their shards, and are never whole. All the ranks must call
    each table, and run its backward pass, together. The model can be wrapped whole in DDP.

    Norms of a shard's weight or gradient cover all the ranks, and whatever would take its rows for
    the table raises. On several ranks so does ``state_dict()``: use `save`.

    Args:
        min_rows: tables with fewer rows stay whole on every rank, unless they are hashed or have
            ``max_norm``, and each backward pass ends by averaging their gradients. So do, with a
            warning, those that cannot be sharded, such as one that is tied to a linear layer.

    Raises:
        ValueError: the ranks' tables differ, a table is wrapped already, or a hashed one cannot be
            sharded. The model is then unchanged on every rank.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(1000, 8), torch.nn.Linear(8, 1))
    >>> torch.nn.parallel.DistributedDataParallel(shard_tables(model))(torch.tensor([1, 999])).shape
    torch.Size([2, 1])
    """
    return _shard_in_place(model, group, min_rows, is_strict=False)


def _shard_in_place(model: _Model, group: ranks.Group, min_rows: int, is_strict: bool) -> _Model:
    place = Place(dist.get_rank(group), dist.get_world_size(group))
    with ranks.together(group):
        min_rows = integer("min_rows", min_rows, 0, INT64[1])
        sharded, small, refused = choose(model, min_rows, is_strict)
        drawn = [x for x in small if _can_draw(x)]
        twins = {table: as_ours(table) for table in (*sharded, *drawn)}
        collections = {
            x: name
            for name, x in model.named_modules()
            if isinstance(x, EmbeddingBagCollection) and sharded.keys() & x._tables().values()
        }
        lines = [describe_table(name, twins[x]) for x, name in sharded.items()]
        for x, name in (small | refused).items():
            lines.append(f"{name} whole {unusable_weight(x) or describe(x.weight)}")
        lines += [f"{name} {x._features}" for x, name in collections.items()]
        own_seeds = [twin._shard_seed() for twin in twins.values()]
    token, seeds = agree_on(lines, own_seeds, group)
    with ranks.together(group):
        made = {
            table: split_table(twin, place if table in sharded else WHOLE, seed, group)
            for (table, twin), seed in zip(twins.items(), seeds, strict=True)
        }
        for table, new in made.items():
            _check_swap(table.weight, new.weight)
        for notice in refused.values():
            warnings.warn(notice, stacklevel=3)
        is_new = not any(isinstance(x, Sharded) for x in model.modules())
        if is_new and not (sharded or small or refused):
            warnings.warn("shard_tables changed nothing: the model has no table", stacklevel=3)

    _hand_over(made, sharded)
    for table in (*small, *refused):
        vars(table)["_is_replica"] = True
    shards: dict[Any, nn.Module] = {table: made[table] for table in sharded}
    for collection in collections:
        tables = {name: shards.get(x, x) for name, x in collection._tables().items()}
        shards[collection] = EmbeddingBagCollection(tables, collection._features)
    for number, (module, own) in enumerate(shards.items()):
        _become(module, Sharded(own, place, group, token + number * _CALLS))
    for module in model.modules():  # DDP may be given any part of the model
        if any(isinstance(x, Sharded) or "_is_replica" in vars(x) for x in module.modules()):
            keep_out(module)
    keep_equal(model, group)
    return model


def _check_swap(weight: Tensor, new: Tensor) -> None:
    """Raise now, before anything changes, if torch would refuse to swap this Parameter."""
    if guard := record.read(weight).guard():
        guard.lower()
    try:
        for _ in range(2):
            record.swap(weight, new)
    except RuntimeError as error:
        raise ValueError(
            f"something else holds a table's weight: {WRAPPED}, and let go of any graph, script "
            "module or weak reference that has it"
        ) from error


def _can_draw(table: Any) -> bool:
    """Whether a table is on the meta device, and of a kind that we know how to initialise."""
    weight = _torch.parameters(table).get("weight")
    return weight is not None and weight.is_meta and isinstance(as_ours(table), Trainable)


def _hand_over(made: dict[Any, Trainable], sharded: Container[Any]) -> None:
    """Put the new rows into the old Parameters, which ties and optimizers refer to."""
    done = set[Tensor]()
    for table, new in made.items():
        if (weight := table.weight) not in done:
            done.add(weight)
            weight.grad = None
            if (own := record.read(weight)).is_hashed:
                own.index = record.nobody  # the shard's takes its place
            record.refill(weight, new.weight)
        if table in sharded:
            new.weight = weight


def _become(module: nn.Module, sharded: Sharded) -> None:
    """Turn the module object itself into the sharded one, so that no reference to it goes stale."""
    carry_over(module, sharded, with_backward=True, depth=2)
    public = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    vars(sharded).update({name: x for name, x in public.items() if name not in SETTINGS})
    object.__setattr__(module, "__class__", Sharded)
    object.__setattr__(module, "__dict__", vars(sharded))
