"""Makes one rank's shard of a table or of a collection."""

import secrets
import warnings
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._core.layout import Place
from .._tables.collection import EmbeddingBagCollection
from .._tables.protocol import Trainable, check_member

_SAMPLED_ROWS = 4096  # to see that the ranks have the same table


def layout_of(module: Any) -> tuple[dict[str, Any], dict[str, str] | None]:
    """The module's tables by name, and its features if it is a collection."""
    if isinstance(module, EmbeddingBagCollection):
        return module._tables(), module._features
    return {"": module}, None


def describe_weight(weight: Tensor) -> str:
    kind = f"{list(weight.shape)} {weight.dtype}"
    if weight.is_meta:
        return kind
    sample = weight.detach()[:: len(weight) // _SAMPLED_ROWS + 1].to("cpu", torch.float64)
    return f"{kind}; values {zlib.crc32(sample.numpy().tobytes()):x}"


def describe_table(name: str, table: Trainable) -> str:
    table._confirm_rows()
    return f"{name} {table._shard_settings()} {describe_weight(table.weight)}"


def describe(module: nn.Module) -> list[str]:
    """What the ranks must agree on. Raises if the module cannot be sharded."""
    tables, features = layout_of(module)
    if features is not None and type(module).forward is not EmbeddingBagCollection.forward:
        message = f"a {type(module).__name__} has its own forward, which its shard will not run"
        warnings.warn(message + "; shard a plain EmbeddingBagCollection inside it", stacklevel=3)
    lines, owners = [repr(features)], dict[int, Trainable]()
    for name, table in tables.items():
        check_member(name, table, Trainable)
        weight = _torch.parameters(table).get("weight")
        if weight is None or owners.setdefault(id(weight), table) is not table:
            raise ValueError("a table whose weight is parametrized or tied cannot be sharded")
        lines.append(describe_table(name, table))
    return lines


def agree_on(lines: list[str], seeds: list[int], group: ranks.Group) -> tuple[int, list[int]]:
    """Raise unless the ranks' descriptions are equal. Returns a token, and the first's seeds."""
    everyone = ranks.gather_objects((lines, secrets.randbits(62), seeds), group)
    described = [own for own, _, _ in everyone]
    if any(own != lines for own in described):
        common = set.intersection(*map(set, described))
        apart = ("; ".join([x for x in own if x not in common] or own) for own in described)
        raise ValueError(
            "the ranks' modules differ; build them from the same seed, or on the meta device: "
            + " | ".join(dict.fromkeys(apart))
        )
    return everyone[0][1:]


def split_table(table: Trainable, place: Place, seed: int, group: ranks.Group) -> Trainable:
    """This rank's shard. That of a table on the meta device is drawn from the seed."""
    device = ranks.table_device(group) if table.weight.is_meta else table.weight.device
    shard = table._make_shard(place, seed, device).train(table.training)
    shard.weight.requires_grad_(table.weight.requires_grad)
    vars(shard).pop("_is_replica", None)
    return shard


def split(module: nn.Module, place: Place, seeds: list[int], group: ranks.Group) -> nn.Module:
    """This rank's shard of a table, or a collection of those of a collection's tables."""
    (tables, features), shards = layout_of(module), dict[Trainable, Trainable]()
    for table, seed in zip(tables.values(), seeds, strict=True):
        if table not in shards:
            shards[table] = split_table(table, place, seed, group)
    own = {name: shards[table] for name, table in tables.items()}
    return own[""] if features is None else EmbeddingBagCollection(own, features)
