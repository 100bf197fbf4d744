"""Checkpoints that load on any number of ranks, stored by `torch.distributed.checkpoint`.

Format 1 is a flat dict. Beside ``format_version``, ``extra`` and ``optimizer.<i>.groups``, it has
``model.<key>`` and ``optimizer.<i>.<parameter>/<state>``, named as in the unsharded model without
DDP. An entry that belongs to one rank's shard ends in ``@<rank>of<world>``.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._core import ranks
from .._core.layout import WHOLE, Moves, Place, moved
from .._tables.protocol import Trainable
from ._sharded import Sharded

FORMAT_VERSION = 1

Optimizers = Optimizer | Sequence[Optimizer]


class _Names:
    """The stored name and the place of each of a model's keys."""

    def __init__(self, model: nn.Module) -> None:
        self._prefixes = {"": ("", WHOLE)}
        modules = dict(model.named_modules(remove_duplicate=False))
        for path in filter(None, modules):
            parent, _, child = path.rpartition(".")
            (prefix, place), holder = self._prefixes[parent], modules[parent]
            is_wrapped = isinstance(holder, Sharded | DistributedDataParallel)
            place = holder._place if isinstance(holder, Sharded) else place
            self._prefixes[path] = prefix if is_wrapped else f"{prefix}{child}.", place
        self.modules = modules
        self.keys = {id(parameter): key for key, parameter in model.named_parameters()}

    def __call__(self, key: str) -> tuple[str, Place]:
        path = key.rpartition(".")[0]
        while path not in self._prefixes:
            path = path.rpartition(".")[0]
        prefix, place = self._prefixes[path]
        return prefix + key[len(path) + bool(path) :], place

    def of(self, optimizer: Optimizer) -> list[list[str]]:
        """The key of each parameter of each group."""
        try:
            return [[self.keys[id(p)] for p in group["params"]] for group in optimizer.param_groups]
        except KeyError:
            raise ValueError("an optimizer has a parameter that is not the model's") from None


def _suffix(place: Place) -> str:
    return "" if place.world == 1 else f"@{place.rank}of{place.world}"


def _listed(optimizers: Optimizers) -> Sequence[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else optimizers


def _together(group: ranks.Group) -> Any:
    return ranks.together(group) if dist.is_initialized() else contextlib.nullcontext()


def _check_same_path(path: str | os.PathLike[str], group: ranks.Group) -> None:
    paths = ranks.gather_objects(str(path), group) if dist.is_initialized() else []
    if len(set(paths)) > 1:
        raise ValueError(f"the ranks must name one folder that all of them see, not {paths}")


def _has_raw_ids(module: nn.Module) -> bool:
    return isinstance(module, Trainable) and module._has_raw_ids()


def _check_savable(names: _Names, world: int) -> None:
    for path, module in names.modules.items():
        if isinstance(module, Sharded) and module._place.world != world:
            raise ValueError(f"{path!r} is on {module._place.world} ranks, but {world} are saving")
        if _has_raw_ids(module) and names(f"{path}.weight".lstrip("."))[1].world != world:
            raise ValueError(f"the hashed table {path!r} differs between ranks; shard it")


def _run(name: str, state: dict[str, Any], path: Path, **options: Any) -> None:
    import torch.distributed.checkpoint as dcp  # slow to import

    planner = (dcp.DefaultSavePlanner if name == "save" else dcp.DefaultLoadPlanner)(False, False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*single process")
        try:
            getattr(dcp, name)(state, checkpoint_id=path, planner=planner, **options)
        except dcp.CheckpointException as error:  # which is no Exception
            cause = next(iter(error.failures.values()))[0]
            raise OSError(f"could not {name} the checkpoint {path}: {cause!r}") from error


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Any = None,
    group: ranks.Group = None,
) -> None:
    """Write a model, which may have sharded tables, and its optimizers to a folder.

    All ranks must see the folder. ``extra`` is anything that pickles, such as the step number, and
    is the same on all ranks. The checkpoint is complete once the folder has a ``.metadata`` file.

    Raises:
        FileExistsError: the folder holds a complete checkpoint, which a crash could then destroy.

    >>> save("step-100", model := fp.EmbeddingBag(10, 4), fp.optim.Adam(model.parameters()))
    """
    _check_same_path(path, group)
    with _together(group):
        if Path(path, ".metadata").exists():
            raise FileExistsError(f"{path} already holds a checkpoint; save to a new folder")
        names, state = _Names(model), {"format_version": FORMAT_VERSION, "extra": [extra]}
        _check_savable(names, dist.get_world_size(group) if dist.is_initialized() else 1)
        for key, value in model.state_dict(keep_vars=True).items():
            name, place = names(key)
            value = value.detach() if isinstance(value, Tensor) else value
            state[f"model.{name}{_suffix(place)}"] = value
        for i, optimizer in enumerate(_listed(optimizers)):
            own, keys = optimizer.state_dict(), names.of(optimizer)
            groups = list(zip(own["param_groups"], keys, strict=True))
            by_name = [g | {"params": [names(key)[0] for key in listed]} for g, listed in groups]
            state[f"optimizer.{i}.groups"] = by_name
            for number, key in (x for g, ks in groups for x in zip(g["params"], ks, strict=True)):
                name, place = names(key)
                for field, x in own["state"].get(number, {}).items():
                    x = x.to_dense() if isinstance(x, Tensor) else x
                    state[f"optimizer.{i}.{name}/{field}{_suffix(place)}"] = x
    _run("save", state, Path(path), process_group=group, no_dist=not dist.is_initialized())
    with _together(group):
        if not Path(path, ".metadata").exists():
            raise OSError(f"{path} is not the folder that the first rank wrote to")


class _Stored:
    """A checkpoint on disk. It reads one entry at a time, with no collective."""

    def __init__(self, path: Path) -> None:
        import torch.distributed.checkpoint as dcp

        if not (path / ".metadata").exists():
            raise FileNotFoundError(f"{path} holds no complete checkpoint")
        self._path = path
        self._entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        self.worlds: dict[str, int] = {}
        for key in self._entries:
            name, _, place = key.rpartition("@")
            is_shard = bool(name) and place.replace("of", "", 1).isdecimal()
            self.worlds[name if is_shard else key] = int(place.split("of")[1]) if is_shard else 1
        if (version := self.read("format_version")) != FORMAT_VERSION:
            raise ValueError(f"the checkpoint has format version {version}: upgrade fused_pool")

    def _key(self, name: str, rank: int) -> str:
        if name not in self.worlds:
            raise ValueError(f"the checkpoint has no {name!r}")
        return name + _suffix(Place(rank, self.worlds[name]))

    def shape(self, name: str, rank: int = 0) -> tuple[int, ...]:
        return tuple(getattr(self._entries[self._key(name, rank)], "size", ()))

    def read(self, name: str, rank: int = 0) -> Any:
        key = self._key(name, rank)
        entry: Any = self._entries[key]
        state: dict[str, Any] = {key: None}
        if hasattr(entry, "size"):
            state[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        _run("load", state, self._path, no_dist=True)
        return state[key]

    def entry(self, prefix: str, name: str, rank: int) -> Any:
        return self.read(prefix + name, rank)

    def moved(self, name: str, moves: Moves, rows: int) -> Tensor:
        return moved(functools.partial(self.read, name), moves, rows)


def _read_tables(stored: _Stored, names: _Names) -> tuple[dict[str, Moves], dict[str, Tensor]]:
    """For the tables whose rows may have to move: how they move, and their state."""
    all_moves, state = {}, dict[str, Tensor]()
    for path, table in names.modules.items():
        if not isinstance(table, nn.EmbeddingBag | Trainable):
            continue
        name, place = names(key := f"{path}.weight".lstrip("."))
        prefix, world = f"model.{name}"[: -len("weight")], stored.worlds.get(f"model.{name}", 1)
        if isinstance(table, Trainable) and table._has_raw_ids():
            read = functools.partial(stored.entry, prefix)
            all_moves[key], own = table._resharded_state(read, world, place)
        elif world > 1 or place.world > 1:
            rows = sum(stored.shape(prefix + "weight", rank)[0] for rank in range(world))
            if rows != table.num_embeddings:
                raise ValueError(
                    f"{name} has {table.num_embeddings} rows, but was saved with {rows}"
                )
            all_moves[key] = place.moves(rows, world)
            own = {"weight": stored.moved(prefix + "weight", all_moves[key], len(table.weight))}
        else:
            continue
        state |= {key[: -len("weight")] + field: x for field, x in own.items()}
    return all_moves, state


def _read_model(stored: _Stored, names: _Names, tables: dict[str, Tensor]) -> dict[str, Any]:
    state, current = dict[str, Any](), names.modules[""].state_dict(keep_vars=True)
    known = {f"model.{names(key)[0]}" for key in current}
    if unknown := [x for x in stored.worlds if x.startswith("model.") and x not in known]:
        raise ValueError(f"the checkpoint has entries that the model lacks: {unknown}")
    for key, now in current.items():
        state[key] = new = tables[key] if key in tables else stored.read(f"model.{names(key)[0]}")
        may_differ = key in tables and key.endswith("candidates")
        if isinstance(now, Tensor) and new.shape != now.shape and not may_differ:
            raise ValueError(
                f"{key} has shape {list(now.shape)}, but was saved as {list(new.shape)}"
            )
    return state


def _read_optimizer(
    stored: _Stored, names: _Names, moves: dict[str, Moves], prefix: str, optimizer: Optimizer
) -> dict[str, Any]:
    groups, keys = stored.read(prefix + "groups"), names.of(optimizer)
    state, number = dict[int, Any](), 0
    if [set(g["params"]) for g in groups] != [{names(key)[0] for key in own} for own in keys]:
        raise ValueError("an optimizer's groups do not have the parameters that were saved")
    for group, own, live in zip(groups, keys, optimizer.param_groups, strict=True):
        group["params"] = list(range(number, number + len(own)))
        group.pop("param_names", None)  # they hold the rank
        for key, parameter in zip(own, live["params"], strict=True):
            name, fields = names(key)[0], {}
            for entry in (x for x in stored.worlds if x.startswith(f"{prefix}{name}/")):
                field = entry.rpartition("/")[2]
                if key in moves and stored.shape(entry)[:1] == stored.shape(f"model.{name}")[:1]:
                    fields[field] = stored.moved(entry, moves[key], len(parameter))
                else:
                    fields[field] = stored.read(entry)
            state |= {number: fields} if fields else {}
            number += 1
    return {"state": state, "param_groups": groups}


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    group: ranks.Group = None,
) -> Any:
    """Load what `save` wrote, on any number of ranks or into unsharded tables. Returns ``extra``.

    It also works without a process group. Like all of `torch.distributed.checkpoint` it unpickles,
    so load only what you trust. Errors are raised on every rank, and change nothing.

    Raises:
        OSError: the checkpoint is missing, incomplete or unreadable.
        ValueError: it does not fit, or a hashed table would overflow a rank.

    >>> fp.distributed.save("step-7", model := fp.EmbeddingBag(10, 4), extra={"step": 7})
    >>> load("step-7", model)
    {'step': 7}
    """
    _check_same_path(path, group)
    before = [(x, x.state, x.param_groups) for x in _listed(optimizers)]
    try:
        with _together(group):
            stored, names = _Stored(Path(path)), _Names(model)
            moves, tables = _read_tables(stored, names)
            state, (extra,) = _read_model(stored, names, tables), stored.read("extra")
            for i, optimizer in enumerate(_listed(optimizers)):
                own = _read_optimizer(stored, names, moves, f"optimizer.{i}.", optimizer)
                optimizer.load_state_dict(own)
    except BaseException:
        for optimizer, old_state, old_groups in before:
            optimizer.state, optimizer.param_groups = old_state, old_groups
        raise
    model.load_state_dict(state)
    return extra
