"""Makes one rank's shard of a table, once the ranks have agreed that they have the same one."""

import secrets
import zlib
from typing import Any

import torch
from torch import Tensor

from .._core import ranks
from .._core.layout import Place
from .._tables.collection import EmbeddingBagCollection
from .._tables.indexed import Indexed
from .._tables.protocol import Trainable
from .._weight.published import unseen

_CHUNK = 1 << 18  # elements copied at once


def layout_of(module: Any) -> tuple[dict[str, Any], dict[str, str] | None]:
    """The module's tables by name, and its features if it is a collection."""
    if isinstance(module, EmbeddingBagCollection):
        return module._tables(), module._features
    return {"": module}, None


def describe(x: Tensor) -> str:
    """A tensor's shape and dtype, and a checksum of all its values."""
    checksum, rows = 0, torch.atleast_1d(unseen(x))
    for part in () if x.is_meta else rows.split(max(_CHUNK * len(rows) // max(x.numel(), 1), 1)):
        flat = torch.empty(part.numel(), dtype=part.dtype, device="cpu")
        flat.view(part.shape).copy_(part)
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return f"{list(x.shape)} {x.dtype}" + ("" if x.is_meta else f"; values {checksum:x}")


def describe_table(name: str, table: Trainable) -> str:
    table._confirm_rows()
    ids = describe(table._id_index.buffers["ids"]) if isinstance(table, Indexed) else ""
    return f"{name} {table._shard_settings()} {describe(table.weight)} {ids}"


def agree_on(lines: list[str], seeds: list[int], group: ranks.Group) -> tuple[int, list[int]]:
    """Raise unless the ranks' descriptions are equal. Returns rank 0's random token and seeds."""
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
