"""A model's tables and dense tensors, by the keys that it would have unsharded and unwrapped."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .. import _torch
from .._core.changes import Gate
from .._core.layout import Place
from .._core.ranks import is_dtensor
from .._index.map import Map
from .._tables.convert import is_pooled
from .._tables.hashed_state import HashedState
from .._tables.indexed import Indexed
from .._tables.packed_table import PackedTable
from .._tables.protocol import Table
from ..distributed._names import TABLES, Names

_COMPUTED_FROM = {f"weight_{x}" for x in ("orig", "mask", "g", "u", "v")}  # by pruning or a norm


class Slot(NamedTuple):
    """Where a module keeps a tensor."""

    module: Any
    name: str
    place: Place

    @property
    def tensor(self) -> Tensor:
        return self.module.packed if self.bits else getattr(self.module, self.name)

    @property
    def is_table(self) -> bool:
        return self.name == "weight" and isinstance(self.module, TABLES)

    @property
    def is_computed(self) -> bool:
        """Whether it is a table's weight that is pruned or parametrized."""
        own = _torch.parameters(self.module), _torch.buffers(self.module)
        return not any(self.name in x for x in own)

    @property
    def bits(self) -> int | None:
        return self.module.bits if self.is_table and isinstance(self.module, PackedTable) else None

    @property
    def is_raw(self) -> bool:
        is_ours = self.is_table and isinstance(self.module, HashedState | PackedTable)
        return is_ours and self.module._has_raw_ids()

    @property
    def is_sharded(self) -> bool:
        return self.is_table and isinstance(self.module, Table) and self.module._is_shard

    def shape(self, tensor: Tensor) -> list[int]:
        """As `Entry` has it."""
        if not self.is_table:
            return list(tensor.shape)
        width = self.module.embedding_dim if self.bits else tensor.shape[1]
        if self.is_raw:
            return [width]
        return [self.module.num_embeddings if self.is_sharded else len(tensor), width]

    def settings(self, tensor: Tensor) -> dict[str, Any] | None:
        """As `Entry` has them."""
        if not self.is_table:
            return None
        if (padding := self.module.padding_idx) is not None:
            padding = int(padding) if self.is_raw else int(padding) % self.shape(tensor)[0]
        if not is_pooled(self.module):
            # An unpooled table's padding row is read like any other.
            return {"mode": None, "padding_idx": padding if self.is_raw else None}
        own = {"mode": self.module.mode, "padding_idx": padding}
        return own | {"include_last_offset": bool(self.module.include_last_offset)}

    def id_map(self) -> Map | None:
        return self.module._id_index.current() if self.is_raw else None


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """Each table's weight, and then every other parameter and buffer that a state dict has."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    names, slots, inner = Names(model), {}, set[nn.Module]()
    for path, module in names.modules.items():
        saver = type(module)._save_to_state_dict.__module__
        is_usual = saver.startswith(("torch.nn.", "fused_pool."))
        if not is_usual or type(module).get_extra_state is not nn.Module.get_extra_state:
            raise TypeError(f"{path or 'the model'!r} saves extra state; keep that in buffers")
        own = _torch.stored_tensors(module)
        if isinstance(module, TABLES):
            parts = {*module._entry_names()} - {"weight"} if isinstance(module, Indexed) else set()
            parts |= set() if "weight" in own else _COMPUTED_FROM
            own = {"weight": own.get("weight")} | {k: x for k, x in own.items() if k not in parts}
            if is_parametrized(module, "weight"):
                inner |= {*module.get_submodule("parametrizations.weight").modules()}
        for name, tensor in own.items() if module not in inner else ():
            key, place = names(f"{path}.{name}".lstrip("."))
            if tensor is not None and (is_dtensor(tensor) or tensor.layout is not torch.strided):
                raise TypeError(f"{key} is sparse, or spread by FSDP, and cannot be synchronised")
            slots[_torch.without_compile_prefix(key)] = Slot(module, name, place)
    return dict(sorted(slots.items(), key=lambda pair: not pair[1].is_table))


def gates_of(slots: Iterable[Slot]) -> list[Gate]:
    gates = (getattr(x.module, "_table_gate", None) for x in slots if x.is_table)
    return list(dict.fromkeys(gate for gate in gates if gate is not None))


def unread_row(slots: Iterable[Slot]) -> int | None:
    """The padding row of a tensor whose users are all bags that leave it out."""
    rows = set[int | None]()
    for slot in slots:
        is_bag = slot.is_table and is_pooled(slot.module) and not slot.is_raw
        row = slot.module.padding_idx if is_bag else None
        rows.add(None if row is None else row % slot.shape(slot.tensor)[0])
    return rows.pop() if len(rows) == 1 else None
