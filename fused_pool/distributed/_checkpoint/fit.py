"""Turns a checkpoint's entries into this rank's state dicts, or says why they do not fit."""

import functools
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core.layout import Moves, moved
from ..._tables.protocol import Table, Trainable
from ..._weight.shard_tensor import shard_of, typed
from ..._weight.writable import check_writable
from .._names import Names
from .stored import Stored


class Fit:
    """One checkpoint and one model. The model's state must be asked for first."""

    def __init__(self, stored: Stored, names: Names) -> None:
        self._stored, self._names = stored, names
        self._moves: dict[str, Moves] = {}  # by the key of a table's weight
        self._fields = defaultdict[str, list[str]](list)
        for entry in stored.worlds:
            owner, _, field = entry.rpartition("/")
            self._fields[owner].append(field)

    def _moved(self, entry: str, key: str, rows: int) -> Tensor:
        return moved(functools.partial(self._stored.read, entry), self._moves[key], rows)

    def _moved_table(self, key: str, table: Any) -> dict[str, Tensor]:
        """The entries of a table whose rows may have to move, by their short names."""
        stored, (name, place) = self._stored, self._names(key)
        prefix, world = f"model.{name}"[: -len("weight")], stored.worlds.get(f"model.{name}", 1)
        if isinstance(table, Trainable) and table._has_raw_ids():
            self._moves[key], state = table._resharded_state(
                lambda field, rank: stored.read(prefix + field, rank), world, place
            )
            return state
        if world == place.world == 1:
            return {}
        rows = sum(stored.shape(prefix + "weight", rank)[0] for rank in range(world))
        if rows != table.num_embeddings:
            raise ValueError(f"{name} has {table.num_embeddings} rows, but was saved with {rows}")
        self._moves[key] = place.moves(rows, world)
        return {"weight": self._moved(prefix + "weight", key, len(table.weight))}

    def model(self, current: dict[str, Any]) -> dict[str, Any]:
        """What is to replace the model's ``current`` state dict."""
        stored, names, tables = self._stored, self._names, dict[str, Tensor]()
        for path, table in names.modules.items():
            if isinstance(table, nn.EmbeddingBag | nn.Embedding | Trainable):
                own = self._moved_table(f"{path}.weight".lstrip("."), table)
                tables |= {f"{path}.{field}".lstrip("."): x for field, x in own.items()}
        entries = {key: f"model.{names(key)[0]}" for key in current}
        known = set(entries.values())
        if unknown := [x for x in stored.worlds if x.startswith("model.") and x not in known]:
            raise ValueError(f"the checkpoint has entries that the model lacks: {unknown}")
        state, by_module = dict[str, Any](), defaultdict[str, dict[str, Any]](dict)
        for key, now in current.items():
            state[key] = tables[key] if key in tables else stored.read(entries[key], like=now)
            if isinstance(now, Tensor) and not (key in tables and key.endswith("candidates")):
                _check_tensor(key, now, state[key])
            path, _, field = key.rpartition(".")
            by_module[path][field] = state[key]
        for path, own in by_module.items():
            table, is_checked = names.modules.get(path), f"{path}.weight".lstrip(".") in tables
            if isinstance(table, Table) and "weight" in own and not is_checked:
                try:
                    table._check_state(own)
                except ValueError as error:
                    raise ValueError(f"the saved table {path!r} does not fit: {error}") from None
        return state

    def optimizer(self, prefix: str, optimizer: Optimizer) -> dict[str, Any]:
        stored, names = self._stored, self._names
        groups, keys = stored.read(prefix + "groups"), names.of(optimizer)
        state, number = dict[int, Any](), 0
        if [set(g["params"]) for g in groups] != [{names(key)[0] for key in own} for own in keys]:
            raise ValueError("an optimizer's groups do not have the parameters that were saved")
        for group, own, live in zip(groups, keys, optimizer.param_groups, strict=True):
            group["params"] = list(range(number, number + len(own)))
            group.pop("param_names", None)  # they hold the rank
            for key, parameter in zip(own, live["params"], strict=True):
                name, fields = names(key)[0], {}
                rows = stored.shape(f"model.{name}")[:1] if key in self._moves else None
                for field in self._fields[prefix + name]:
                    if stored.shape(entry := f"{prefix}{name}/{field}")[:1] == rows:
                        moved_rows = self._moved(entry, key, len(parameter))
                        fields[field] = typed(moved_rows, shard_of(parameter))
                    else:
                        fields[field] = stored.read(entry, like=parameter)
                state |= {number: fields} if fields else {}
                number += 1
        return {"state": state, "param_groups": groups}


def _check_tensor(key: str, now: Tensor, new: Any) -> None:
    if now.is_meta:
        raise ValueError(f"{key} is on the meta device, and can hold no values; call to_empty")
    check_writable(now)
    if not isinstance(new, Tensor) or new.shape != now.shape:
        found = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
        raise ValueError(f"{key} has shape {list(now.shape)}, but was saved as {found}")


def load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load it, and raise `ValueError` where torch's own would take another kind's state."""
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim."):
        optimizer.load_state_dict(state)
        return
    try:
        optimizer.load_state_dict(state)  # which fills in the settings that older releases lacked
    except KeyError as error:
        if not {*error.args} & {"step", *optimizer.defaults}:  # it is a hook's
            raise
        raise ValueError(f"the saved optimizer is no {kind.__name__}: it lacks {error}") from error
    needed = optimizer.defaults.keys() - {"differentiable"}  # which loading adds to every kind
    if lacking := {name for group in optimizer.param_groups for name in needed - group.keys()}:
        raise ValueError(f"the saved optimizer is no {kind.__name__}: it lacks {sorted(lacking)}")
