"""Checkpoints that load on any number of ranks. `stored.py` describes the format."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._core import ranks
from ..._core.changes import Gate, holding
from ..._core.layout import Place
from ..._tables.indexed import Indexed
from ..._tables.protocol import Trainable
from ..._weight.shard_tensor import local
from .._names import Names, suffix
from .._sharded import Sharded
from . import replicas
from .vote import Vote, place_in

Optimizers = Optimizer | Sequence[Optimizer]


def _listed(optimizers: Optimizers) -> list[Optimizer]:
    return [optimizers] if isinstance(optimizers, Optimizer) else list(optimizers)


def _gates(model: nn.Module) -> list[Gate]:
    return [x._id_index for x in model.modules() if isinstance(x, Indexed)]


def _gathered(value: Any, group: ranks.Group) -> list[Any]:
    return ranks.gather_objects(value, group) if dist.is_initialized() else [value]


def _check_same_path(path: str | os.PathLike[str], group: ranks.Group) -> None:
    if len(set(paths := _gathered(str(path), group))) > 1:
        raise ValueError(f"the ranks must name one folder that all of them see, not {paths}")


def _check_same_checkpoint(path: str | os.PathLike[str], group: ranks.Group) -> None:
    try:
        identity = zlib.crc32(Path(path, ".metadata").read_bytes())
    except OSError:
        identity = None  # the load itself will say why
    if len(set(_gathered(identity, group)) - {None}) > 1:
        raise OSError(f"the ranks see different checkpoints at {path}; share the folder")


def _check_savable(names: Names, world: int) -> None:
    for path, module in names.modules.items():
        if isinstance(module, Sharded) and module._place.world != world:
            raise ValueError(f"{path!r} is on {module._place.world} ranks, but {world} are saving")
        is_hashed = isinstance(module, Trainable) and module._has_raw_ids()
        if is_hashed and names(f"{path}.weight".lstrip("."))[1].world != world:
            raise ValueError(f"the hashed table {path!r} differs between ranks; shard it")
        if isinstance(module, Trainable):
            module._confirm_rows()


def _entries(names: Names, optimizers: list[Optimizer]) -> dict[str, Any]:
    spread = (x for x in names.modules.values() if isinstance(x, Sharded) and x._place.world > 1)
    entries, shards = {}, {next(x.named_children())[0] for x in spread}
    for key, value in names.modules[""].state_dict(keep_vars=True).items():
        name, place = names(key)
        if shards.intersection(name.split(".")):
            raise ValueError(f"a wrapper has renamed {key}; pass the module that it wraps")
        value = local(value).detach() if isinstance(value, Tensor) else value
        entries[f"model.{name}{suffix(place)}"] = value
    for i, optimizer in enumerate(optimizers):
        own, keys = optimizer.state_dict(), names.of(optimizer)
        groups = list(zip(own["param_groups"], keys, strict=True))
        by_name = [g | {"params": [names(key)[0] for key in listed]} for g, listed in groups]
        entries[f"optimizer.{i}.groups"] = by_name
        for number, key in (x for g, ks in groups for x in zip(g["params"], ks, strict=True)):
            name, place = names(key)
            for field, x in own["state"].get(number, {}).items():
                x = local(x).to_dense() if isinstance(x, Tensor) else x
                entries[f"optimizer.{i}.{name}/{field}{suffix(place)}"] = x
    return entries


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Any = None,
    group: ranks.Group = None,
) -> None:
    """Write a model, which may have sharded tables, and its optimizers to a folder.

    All ranks must see the folder. ``extra`` is anything that pickles, such as the step number. Of
    it, and of all else that is not sharded, the first rank's is saved. The checkpoint is complete
    once the folder has a ``.metadata`` file.

    Raises:
        FileExistsError: the folder holds a complete checkpoint, which a crash could then destroy.
        ValueError: a table that is not sharded, or its optimizer's state, differs between ranks.

    >>> save("step-100", model := fp.EmbeddingBag(10, 4), fp.optim.Adam(model.parameters()))
    """
    from .stored import write  # slow to import

    world, entries, digests = place_in(group).world, {"extra": [extra]}, replicas.Digests()

    def collect() -> None:
        if Path(path, ".metadata").exists():
            raise FileExistsError(f"{path} already holds a checkpoint; save to a new folder")
        names, listed = Names(model), _listed(optimizers)
        _check_savable(names, world)
        entries.update(_entries(names, listed))
        if world > 1:
            digests.update(replicas.digests(names, entries, len(listed)))

    def confirm() -> None:
        if not Path(path, ".metadata").exists():
            raise OSError(f"{path} is not the folder that the first rank wrote to")

    def run() -> None:
        Vote(group, collect).run()
        replicas.compare(_gathered(digests, group))
        write(Path(path), entries, group)
        Vote(group, confirm).run()

    _check_same_path(path, group)
    holding(_gates(model), run)  # the rows are written as they lie, so no thread may evict


class _Load:
    """The two steps of a load. All that can be checked is, on every rank, before the second."""

    def __init__(
        self, path: Path, model: nn.Module, optimizers: list[Optimizer], place: Place
    ) -> None:
        self._path, self._model, self._optimizers, self._place = path, model, optimizers, place
        # Loading replaces an optimizer's attributes. A trainer's own wraps the real one.
        held = (x for own in optimizers for x in (own, *vars(own).values()))
        self._before = [(vars(x), vars(x).copy()) for x in held if isinstance(x, Optimizer)]
        self._is_settled = False

    def prepare(self) -> None:
        """Read everything, and load the optimizers, which check their state only as they do."""
        from .fit import Fit, load_optimizer  # slow to import
        from .stored import Stored

        fit = Fit(stored := Stored(self._path), Names(self._model))
        self._new = fit.model(self._model.state_dict(keep_vars=True))
        (self.extra,) = stored.read("extra")
        prefixes = [f"optimizer.{i}." for i in range(len(self._optimizers))]
        for prefix, optimizer in zip(prefixes, self._optimizers, strict=True):
            load_optimizer(optimizer, fit.optimizer(prefix, optimizer))
        stored.check_rest(("model.", *prefixes), self._place)

    def commit(self) -> None:
        try:
            self._model.load_state_dict(self._new)
        except Exception as error:
            self._is_settled = not isinstance(error, MemoryError)  # the model's own code has failed
            raise
        self._is_settled = True

    def settle(self, is_checked: bool) -> None:
        """Finish a commit that was cut short, or put the optimizers back. It can be repeated."""
        if not is_checked:
            for attributes, before in self._before:
                attributes.update(before)
        elif not self._is_settled:
            self.commit()


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    group: ranks.Group = None,
) -> Any:
    """Load what `save` wrote, on any number of ranks or into unsharded tables. Returns ``extra``.

    It also works without a process group. Like all of `torch.distributed.checkpoint` it unpickles,
    so load only what you trust. Errors are raised on every rank. All is checked before the model
    changes, so only a failure of its own load hooks can leave it partly loaded. After an interrupt,
    either nothing has changed or everything has.

    Raises:
        OSError: the checkpoint is missing, incomplete, damaged, or mixed with another's files.
        ValueError: it does not fit, or a hashed table would overflow a rank.

    >>> fp.distributed.save("step-7", model := fp.EmbeddingBag(10, 4), extra={"step": 7})
    >>> load("step-7", model)
    {'step': 7}
    """
    _check_same_path(path, group)
    _check_same_checkpoint(path, group)
    steps = _Load(Path(path), model, _listed(optimizers), place_in(group))
    vote = Vote(group, steps.prepare, steps.commit)

    def run() -> None:
        try:
            try:
                vote.run()
            finally:
                steps.settle(vote.has_passed(0))
        finally:
            steps.settle(vote.has_passed(0))  # the first may have been interrupted

    holding(_gates(model), run)
    return steps.extra
