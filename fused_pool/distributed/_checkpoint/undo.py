"""Takes back a load that has failed, without a third copy of the tables.

A model's load runs its own code, which may fail anywhere and may read the tables. So the tables
cannot wait until last: they load in torch's order, and their old rows move into the memory that
the new ones leave. All else is copied beforehand.
"""

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch
from ..._core.changes import commit
from ..._tables.indexed import Indexed
from ..._tables.protocol import Trainable
from ..._weight.writable import writable
from .._names import TABLES

_CHUNK = 1 << 15  # elements exchanged at once: they stay in the cache, and wake no threads


class _Attributes:
    """An object's attributes, and the members of those that are dicts, lists or sets."""

    def __init__(self, holder: Any) -> None:
        kinds = dict, list, set
        own = [vars(holder), *(x for x in vars(holder).values() if isinstance(x, kinds))]
        self._kept = [(x, list(x.items() if isinstance(x, dict) else x)) for x in own]

    def restore(self) -> None:
        for container, members in self._kept:
            if isinstance(container, dict):
                # Never emptied, since another thread may be calling the module.
                for key in container.keys() - {key for key, _ in members}:
                    del container[key]
                for key, value in members:
                    if key not in container or container[key] is not value:
                        container[key] = value
            elif list(map(id, container)) != list(map(id, members)):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(members)


class _Copy:
    """A tensor's values, kept in a copy."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._changes = tensor, _torch.version(tensor)
        self._old = self._local().to("cpu", copy=True)

    def _local(self) -> Tensor:
        values: Any = self._tensor.detach()
        return values.to_local() if hasattr(values, "to_local") else values

    def restore(self) -> None:
        values, is_written = self._local(), _torch.version(self._tensor) != self._changes
        # What no load has written may be read-only. Writes through `.data` count no version.
        if is_written or (values.layout is torch.strided and not values.cpu().equal(self._old)):
            writable(values).copy_(self._old)


class _Exchange:
    """A tensor's values, kept in the memory of those that replace them."""

    def __init__(self, tensor: Tensor, new: Tensor) -> None:
        self._live, self._other = tensor.detach(), new
        chunk = _CHUNK if tensor.is_cpu else 64 * _CHUNK  # a GPU is waited for at each copy
        self._rows = max(chunk * len(new) // new.numel(), 1)
        self._spare = torch.empty_like(new[: self._rows])
        self._moves = 0  # three for each chunk

    def finish(self) -> None:
        """Exchange the rest. Each move is safe to repeat until it has been counted."""
        with torch.inference_mode(self._live.is_inference() or self._other.is_inference()):
            while (start := self._moves // 3 * self._rows) < len(self._live):
                live, other = (x[start : start + self._rows] for x in (self._live, self._other))
                ring = self._spare[: len(live)], live, other
                for move in range(self._moves % 3, 3):
                    ring[move].copy_(ring[(move + 1) % 3])
                    self._moves += 1

    def restore(self) -> None:
        self.finish()
        writable(self._live).copy_(self._other)

    def release(self) -> None:
        """Give the new values back to their tensor, which a load hook may have kept."""
        writable(self._other).copy_(self._live)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    own = {**_torch.parameters(module), **_torch.buffers(module)}
    return {name: x for name, x in own.items() if x is not None and not x.is_meta}


def _loads_as_torch_does(table: nn.Module) -> bool:
    """Whether it writes its rows only after its load hooks have run."""
    return type(table)._load_from_state_dict.__module__.startswith(("torch.", "fused_pool."))


class Undo:
    """What is needed to put optimizers and a model back as they were."""

    def __init__(self) -> None:
        self._attributes: list[_Attributes] = []
        self._indexes: list[tuple[Any, dict[str, Any]]] = []
        self._members: list[nn.Module] = []
        self._tensors: dict[int, _Copy | _Exchange] = {}  # by id() of the tensor
        self._grads: list[tuple[Tensor, Tensor | None]] = []
        self._extra_states: list[tuple[nn.Module, Any]] = []
        self._hooks: list[Any] = []
        self._is_settled = False

    def keep(self, holder: Any) -> None:
        """Remember an object whose load replaces its attributes, as an optimizer's does."""
        self._attributes.append(_Attributes(holder))

    def keep_model(
        self, modules: dict[str, nn.Module], old: dict[str, Any], new: dict[str, Any]
    ) -> None:
        """Remember a model whose state dict is ``old``, and which is about to load ``new``."""
        tables, first_paths = [], {id(x): path for path, x in reversed(modules.items())}
        for path in first_paths.values():
            module = modules[path]
            self.keep(module)
            if isinstance(module, Indexed):
                self._keep_index(module._id_index)
            self._members.append(module)
            if (key := f"{path}._extra_state".lstrip(".")) in old:
                self._extra_states.append((module, _copied(old[key])))
            is_table = isinstance(module, TABLES) and _loads_as_torch_does(module)
            if is_table:
                tables.append(module)
            for name, x in _own_tensors(module).items():
                if isinstance(x, nn.Parameter):
                    self._grads.append((x, x.grad))
                if not (is_table and name.startswith("weight")) and id(x) not in self._tensors:
                    self._tensors[id(x)] = _Copy(x)
                elif is_table and type(new.get(key := f"{path}.{name}".lstrip("."))) is Tensor:
                    new[key] = new[key].to(x.dtype)  # so that it can hold the old rows
        hook = self._hook(set(map(id, new.values())))
        self._hooks += [table.register_load_state_dict_pre_hook(hook) for table in tables]

    def _keep_index(self, index: Any) -> None:
        """Remember an index, and the states of other optimizers that would follow its ids."""
        self._indexes.append((index, vars(index).copy()))
        for state in index.following_states():
            self._tensors.setdefault(id(state), _Copy(state))

    def _hook(self, ours: set[int]) -> Callable[..., None]:
        """A table's last load hook, which keeps its rows just before torch would overwrite them."""

        def hook(table: nn.Module, state: Any, prefix: str, options: Any, *_: Any) -> None:
            if self._is_settled or options.get("assign_to_params_buffers"):
                return
            _shut(table)  # its rows change before its ids do
            for name, live in _own_tensors(table).items():
                kept, new = self._tensors.get(id(live)), state.get(prefix + name)
                if isinstance(kept, _Exchange):
                    kept.finish()  # the table is shared, or is repeating a load that was cut short
                elif kept is None and id(new) in ours and _can_exchange(live, new):
                    self._tensors[id(live)] = kept = _Exchange(live, new)
                    kept.finish()
                    state[prefix + name] = live.detach()
                elif kept is None and new is not None:
                    self._tensors[id(live)] = _Copy(live)

        return hook

    def settle(self, has_loaded: bool) -> None:
        """Keep the load, or take it back. It is safe to repeat, and then does only what is left."""
        if self._is_settled:
            return
        for hook in self._hooks:
            hook.remove()
        if has_loaded:
            for kept in self._tensors.values():
                if isinstance(kept, _Exchange):
                    kept.release()
        else:
            self._restore()
        for index, _ in self._indexes:
            commit([], [index])  # which opens a gate that is still shut
        self._is_settled = True
        self._tensors.clear()

    def _restore(self) -> None:
        for module, state in self._extra_states:
            with contextlib.suppress(Exception):  # it may be what failed; the attributes follow
                module.set_extra_state(state)
        for module in self._members:
            _shut(module)
        for kept in reversed(self._tensors.values()):
            kept.restore()
        for index, facts in self._indexes:
            own = facts | {"generation": index.generation}  # which never goes back
            added = vars(index).keys() - own.keys()
            commit([*(partial(delattr, index, x) for x in added), partial(vars(index).update, own)])
        for attributes in reversed(self._attributes):
            attributes.restore()
        for module in self._members:
            if isinstance(module, Trainable):
                module._prepare_table()
        for parameter, grad in self._grads:
            if parameter.grad is not grad:
                parameter.grad = grad


def _shut(module: nn.Module) -> None:
    """Send readers to the lock."""
    if isinstance(module, Indexed):
        module._id_index.generation |= 1


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except (RuntimeError, TypeError):  # a tensor within a graph, say
        return value


def _can_exchange(live: Tensor, new: Any) -> bool:
    is_plain = type(live) in _torch.PLAIN_TYPES and type(new) is Tensor
    is_alike = is_plain and (live.shape, live.dtype) == (new.shape, new.dtype)
    return is_alike and live.dim() > 0 and live.numel() > 0
