"""Makes one rank's shard of a table or of a collection."""

import warnings
import zlib
from typing import Any

import torch
from torch import nn

from .. import _torch
from .._core.layout import Place
from .._tables.collection import EmbeddingBagCollection
from .._tables.protocol import Trainable, check_member

_SAMPLED_ROWS = 4096  # to see that the ranks have the same table


def layout_of(module: Any) -> tuple[dict[str, Any], dict[str, str] | None]:
    """The module's tables by name, and its features if it is a collection."""
    if isinstance(module, EmbeddingBagCollection):
        return module._tables(), module._features
    return {"": module}, None


def describe(module: nn.Module) -> str:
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
        table._confirm_rows()
        lines.append(f"{name} {list(weight.shape)} {weight.dtype} {table._shard_settings()}")
        if not weight.is_meta:
            sample = weight.detach()[:: len(weight) // _SAMPLED_ROWS + 1].to("cpu", torch.float64)
            lines.append(f"values {zlib.crc32(sample.numpy().tobytes()):x}")
    return "; ".join(lines)


def split(module: nn.Module, place: Place, seeds: list[int], device: torch.device) -> nn.Module:
    """This rank's shard. Tables on the meta device are made on ``device``, each from its seed."""
    (tables, features), shards = layout_of(module), dict[Trainable, Trainable]()
    for table, seed in zip(tables.values(), seeds, strict=True):
        if table not in shards:
            where = device if table.weight.is_meta else table.weight.device
            shards[table] = table._make_shard(place, seed, where).train(table.training)
            shards[table].weight.requires_grad_(table.weight.requires_grad)
    own = {name: shards[table] for name, table in tables.items()}
    return own[""] if features is None else EmbeddingBagCollection(own, features)
