"""Shards all of a model's tables, in place."""

import warnings
from collections.abc import Container
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._core.layout import WHOLE, Place
from .._core.raw_ids import INT64, integer
from .._tables.collection import EmbeddingBagCollection
from .._tables.convert import unusable_weight
from .._tables.protocol import Trainable
from .._weight import record
from . import _ddp
from ._choice import as_ours, choose
from ._replicas import keep_equal
from ._sharded import SETTINGS, Sharded, take_hooks
from ._split import agree_on, describe_table, describe_weight, split_table

_Model = TypeVar("_Model", bound=nn.Module)
_CALLS = 2**40  # between two modules' tokens, which each call raises by one


def shard_tables(model: _Model, group: ranks.Group = None, *, min_rows: int = 0) -> _Model:
    """Spread the rows of every table in ``model`` over the ranks, in place, and return ``model``.

    It takes torch's tables and ours, pooled or not, hashed or in collections. Each becomes what
    `shard` would return and keeps its Parameter, so shared tables stay shared. The model can then
    be wrapped whole in DDP, and torch's ``clip_grad_norm_`` gets the norm over all ranks. On
    several ranks its ``state_dict()`` raises, since that would hold only one's rows: use `save`.

    Args:
        min_rows: tables with fewer rows stay whole on every rank, unless they are hashed or have
            ``max_norm``, and each backward pass ends by averaging their gradients. So do, with a
            warning, those that cannot be sharded, such as one that is tied to a linear layer.

    Raises:
        ValueError: the ranks' tables differ, a table is wrapped already or tied to a module outside
            the model, or a hashed one cannot be sharded. The model is then unchanged on every rank.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(1000, 8), torch.nn.Linear(8, 1))
    >>> torch.nn.parallel.DistributedDataParallel(shard_tables(model))(torch.tensor([1, 999])).shape
    torch.Size([2, 1])
    """
    place = Place(dist.get_rank(group), dist.get_world_size(group))
    with ranks.together(group):
        sharded, small, refused = choose(model, integer("min_rows", min_rows, 0, INT64[1]))
        drawn = [x for x in small if _can_draw(x)]
        twins = {table: as_ours(table) for table in (*sharded, *drawn)}
        collections = {
            x: name
            for name, x in model.named_modules()
            if isinstance(x, EmbeddingBagCollection) and sharded.keys() & x._tables().values()
        }
        lines = [describe_table(name, twins[x]) for x, name in sharded.items()]
        for x, name in (small | refused).items():
            lines.append(f"{name} whole {unusable_weight(x) or describe_weight(x.weight)}")
        lines += [f"{name} {x._features}" for x, name in collections.items()]
        own_seeds = [twin._shard_seed() for twin in twins.values()]
    token, seeds = agree_on(lines, own_seeds, group)
    with ranks.together(group):
        made = {
            table: split_table(twin, place if table in sharded else WHOLE, seed, group)
            for (table, twin), seed in zip(twins.items(), seeds, strict=True)
        }
        for table, new in made.items():
            for _ in range(2 * table.weight.is_meta):  # to learn now if torch would refuse
                record.swap(table.weight, new.weight)
        for notice in refused.values():
            warnings.warn(notice, stacklevel=2)
        is_new = not any(isinstance(x, Sharded) for x in model.modules())
        if is_new and not (sharded or small or refused):
            warnings.warn("shard_tables changed nothing: the model has no table", stacklevel=2)

    _hand_over(made, sharded)
    for table in (*small, *refused):
        vars(table)["_is_replica"] = True
    shards: dict[Any, nn.Module] = {table: made[table] for table in sharded}
    for collection in collections:
        tables = {name: shards.get(x, x) for name, x in collection._tables().items()}
        shards[collection] = EmbeddingBagCollection(tables, collection._features)
    for number, (module, own) in enumerate(shards.items()):
        _become(module, Sharded(own, place, group, token + number * _CALLS))
    for module in model.modules():
        if isinstance(module, Sharded):
            module._manage()
    _ddp.watch()
    keep_equal(model, group)
    return model


def _can_draw(table: Any) -> bool:
    """Whether it is on the meta device, and of a kind whose first values we know."""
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
            if weight.is_meta:  # which cannot be given another device's data
                record.swap(weight, new.weight)
            else:
                # Only a change of dtype makes autograd forget the old shape while a graph lives.
                weight.data = weight.new_empty(0, dtype=torch.complex64)
                weight.data = new.weight.detach()
        if table in sharded:
            new.weight = weight
            new._prepare_table()


def _become(module: nn.Module, sharded: Sharded) -> None:
    """Turn the very object into the sharded one, so that nothing is left holding a stale table."""
    take_hooks(module, sharded, keeps_weights=True)
    public = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    vars(sharded).update({name: x for name, x in public.items() if name not in SETTINGS})
    object.__setattr__(module, "__class__", Sharded)
    object.__setattr__(module, "__dict__", vars(sharded))
