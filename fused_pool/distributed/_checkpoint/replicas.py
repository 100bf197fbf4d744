"""Finds what differs between ranks although a checkpoint keeps only one rank's copy of it."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..._tables.protocol import Table, Trainable
from .._names import TABLES, Names
from .._split import describe

# By entry: whether a difference is refused, and a digest of the value.
Digests = dict[str, tuple[bool, str]]


def _digest(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, int | float) else ""
    # Of a DTensor, say, all the parts are kept.
    return describe(value) if type(value) is Tensor and value.layout is torch.strided else ""


def digests(names: Names, entries: dict[str, Any], optimizers: int) -> Digests:
    """Those of the unsharded tables with their optimizers' state, and of the other parameters."""
    model, found = names.modules[""], Digests()
    is_strict: dict[str, bool] = {}
    rows: set[int] = set()
    for path, table in names.modules.items():
        # max_norm rescales only the rows that a rank looks up, so those replicas drift by design.
        if isinstance(table, TABLES) and getattr(table, "max_norm", None) is None:
            rows.update(map(id, table.parameters()))
            is_strict |= dict.fromkeys(dict(table.named_buffers(path)), True)  # a pruning mask
            if isinstance(table, Table) and not isinstance(table, Trainable):
                own = table.state_dict(prefix=f"{path}.".lstrip("."), keep_vars=True)
                is_strict |= dict.fromkeys(own, True)
    for key, parameter in model.named_parameters(remove_duplicate=False):
        is_strict[key] = id(parameter) in rows
    states = dict[str, list[str]]()
    for entry in entries:
        owner, _, field = entry.rpartition("/")
        states.setdefault(owner, []).append(field)
    for key, refuses in is_strict.items():
        name, place = names(key)
        if place.world == 1 and (entry := f"model.{name}") in entries:
            found[entry] = refuses, _digest(entries[entry])
            for owner in (f"optimizer.{i}.{name}" for i in range(optimizers) if refuses):
                if fields := sorted(states.get(owner, [])):  # one rank may step for all
                    found[owner] = (
                        True,
                        str([(x, _digest(entries[f"{owner}/{x}"])) for x in fields]),
                    )
    return found


def compare(by_rank: list[Digests]) -> None:
    """Raise if the ranks' tables differ, and warn if their other parameters do."""
    first: dict[str, tuple[int, str]] = {}
    others: dict[str, None] = {}
    for rank, own in enumerate(by_rank):
        for entry, (refuses, digest) in own.items():
            holder, kept = first.setdefault(entry, (rank, digest))
            if digest != kept and refuses:
                raise ValueError(
                    f"{entry} differs between ranks {holder} and {rank}, but only one copy would "
                    "be saved. Shard the table, or keep its replicas equal: build them from one "
                    "seed, and call fused_pool.distributed.average_gradients before each step"
                )
            if digest != kept:
                others[entry] = None
    if others:
        message = f"{list(others)} differ between ranks; only the first rank's values are saved"
        warnings.warn(message, stacklevel=5)
