"""One publisher's changes as a flat dict of tensors.

``:header`` is bytes: a big-endian CRC-32 of the rest, and then `Header` as JSON. A later format
must keep that much, and ``version``. The other tensors are named after the unsharded model's keys:

    <key>          a dense tensor; or rows of a table, which are packed if it has ``bits``
    <key>:ids      int64: whose rows those are. A whole table of row numbers has none; on rank r of
                   w its rows are r, r + w and so on
    <key>:removed  int64: the raw ids that have lost their rows, unless the table is whole

Version 1 differs only in that its entries have no ``settings``.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT_VERSION = 2
_HEADER = ":header"


class Entry(NamedTuple):
    """What the changes say of one key of the model."""

    source: str  # the key that its tensors are under, which is another's if the two are tied
    shape: list[int]  # over all ranks, before packing; a table of raw ids has only its width
    is_whole: bool = True
    is_raw: bool = False
    is_sharded: bool = False
    bits: int | None = None
    renorm: Any = None  # max_norm and norm_type, which whoever packs the rows applies
    settings: dict[str, Any] | None = None  # of a table: all else that its answers depend on


class Header(NamedTuple):
    publisher: str
    number: int  # from 0
    is_full: bool
    rank: int
    world: int
    entries: dict[str, Entry]


class Changes(NamedTuple):
    header: Header
    tensors: dict[str, Tensor]


def write(header: Header, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors must be contiguous copies on the CPU."""
    entries = {key: x._asdict() for key, x in header.entries.items()}
    own = {"version": FORMAT_VERSION, **header._asdict(), "entries": entries}
    text = json.dumps(own | {"tensors": {key: _summary(x) for key, x in tensors.items()}}).encode()
    data = bytearray(zlib.crc32(text).to_bytes(4, "big") + text)
    return {_HEADER: torch.frombuffer(data, dtype=torch.uint8), **tensors}


def read(changes: Mapping[str, Tensor]) -> Changes:
    """`ValueError` if any bit differs from what was written."""
    if not isinstance(changes, Mapping) or not all(isinstance(x, Tensor) for x in changes.values()):
        raise TypeError("changes must be a dict of tensors, as Publisher.changes() returns")
    if _HEADER not in changes:
        raise ValueError("these are not a publisher's changes, or their header is missing")
    if any(x.is_meta or x.layout is not torch.strided for x in changes.values()):
        raise ValueError("the changes are damaged: a tensor is not dense, or has no values")
    tensors = {key: x.detach().cpu().contiguous() for key, x in changes.items()}
    data = bytes(_bytes(tensors.pop(_HEADER)))
    if len(data) <= 4 or zlib.crc32(data[4:]).to_bytes(4, "big") != data[:4]:
        raise ValueError("the changes are damaged: their header fails its checksum")
    fields = json.loads(data[4:])
    if (version := fields.pop("version")) not in (1, FORMAT_VERSION):
        raise ValueError(f"the changes have format version {version}: upgrade fused_pool")
    listed = fields.pop("tensors")
    for key in sorted(listed.keys() | tensors.keys()):
        if key not in tensors or listed.get(key) != _summary(tensors[key]):
            raise ValueError(f"the changes are damaged: {key!r} is missing, altered or foreign")
    entries = {key: Entry(**x) for key, x in fields.pop("entries").items()}
    return Changes(Header(**fields, entries=entries), tensors)


def _bytes(tensor: Tensor) -> memoryview:
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def _summary(tensor: Tensor) -> list[Any]:
    return [str(tensor.dtype), list(tensor.shape), zlib.crc32(_bytes(tensor))]
