"""The index of a quantised table, whose ids no forward call changes.

Its buffers are ``ids`` and ``size``: row i belongs to ``ids[i]``, for i below ``size``. The ids are
sorted, so that an exported graph can search them. A subscriber edits them in time proportional to
the edit, which leaves them distinct but unsorted.
"""

from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.changes import Steps, setting
from .._core.pages import use_huge_pages
from .._weight.journal import marking
from .._weight.writable import writable
from . import stored
from .base import Index
from .map import EDIT, Map, build


class FrozenIndex(Index):
    """A quantised table's index. A table without raw ids uses only its lock."""

    _pick: Any = itemgetter("ids", "size")
    is_sorted = True

    def __init__(self, table: nn.Module, loads: Tensor) -> None:
        super().__init__(table)
        # Processes that share the rows share this count of loads, which is odd during one.
        self.loads, self._loads_seen = loads, 0

    def is_unmoved(self) -> bool:
        return self.loads.item() == self._loads_seen

    def _prepare_refresh(self) -> Steps:
        if (loads := int(self.loads)) & 1:
            raise RuntimeError(
                "another process is loading other ids into this table's shared memory. Call again "
                "when it has finished, or give each process its own copy"
            )
        new = map_of(self.buffers, self.is_sorted)
        return self._keeping(new, self.buffers) + setting(self, _loads_seen=loads)

    def _keeping(self, new: Map, buffers: Mapping[str, Tensor]) -> Steps:
        own = {name: buffers[name] for name in ("ids", "size")}
        return self._caching(
            new, {k: writable(x) if x.is_inference() else x for k, x in own.items()}
        )

    def loading(self, writes: Steps) -> Steps:
        """The steps of a load that has been checked, around those that write the buffers."""
        count, after = writable(self.loads).fill_, (int(self.loads) | 1) + 1
        steps: Steps = [partial(count, after - 1), *writes, partial(count, after)]
        return steps + setting(self, is_sorted=True)

    def replacing(self, ids: Tensor, packed: Tensor) -> Steps:
        """The steps that replace every row. An exported program may share the old buffers."""
        capacity, device = len(self.buffers["weight"]), packed.device
        use_huge_pages(weight := packed.new_empty((capacity, packed.shape[1])))
        weight[: len(ids)], weight[len(ids) :] = packed, 0
        own = {"ids": F.pad(ids, (0, capacity - len(ids))), "size": ids.new_tensor(len(ids))}
        steps = self._keeping(map_of(own, False), {k: x.to(device) for k, x in own.items()})
        facts = setting(self, is_sorted=False, _loads_seen=int(self.loads))
        return [partial(self.buffers.update, weight=weight), *steps, *facts]

    def editing(self, removed: Tensor, ids: Tensor, packed: Tensor, size: int) -> Steps:
        """The steps that remove some ids and write others, after which there are ``size``."""
        own, weight = self.current(), self.buffers["weight"]
        # The last rows move into the gaps, since the map gives the lowest free row first.
        last = torch.arange(size, max(size, old := own.size()), device="cpu")
        idle = last[~torch.isin(last, own.rows_of(torch.cat([removed, ids])))]
        if len(idle):
            ids, packed = torch.cat([ids, own.ids[idle]]), torch.cat([packed, weight[idle]])
        generation, gone = self.next_generation(), torch.cat([removed, own.ids[last]])
        plan = own.plan(generation, EDIT, ids, None, 1, gone)
        rows, writes = plan.found.rows.to(weight.device, torch.int64), Steps()
        for name, values in {"weight": packed, "ids": ids.to(weight.device)}.items():
            tensor = writable(self.buffers[name])
            writes += [tensor[size:old].zero_, partial(tensor.index_copy_, 0, rows, values)]
        writes += [partial(self.buffers["size"].fill_, size), *marking(weight, rows)]
        steps = own.applying(plan, generation, writes) + self._keeping(own, self.buffers)
        return steps + setting(self, is_sorted=False)


def check_sorted(ids: Tensor, size: int) -> None:
    if not (0 <= size <= len(ids) and (ids[1:] > ids[:-1])[: max(size - 1, 0)].all()):
        raise ValueError("its ids are not sorted and distinct")


def map_of(buffers: Mapping[str, Tensor], is_sorted: bool) -> Map:
    ids, size = buffers["ids"].cpu(), int(buffers["size"])
    if is_sorted:
        check_sorted(ids, size)
    return build(stored.state_of(ids[:size], len(ids)), 0)
