"""Adds and removes a quantised table's raw ids, in time that follows their number.

Sorted ids would all have to move, so such a table's are only distinct, and still fill the rows from
0 up. Each function plans a change, and returns a write that is safe to repeat.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.id_map import IdMap
from .._core.seal import checksum
from .._extension import use_huge_pages
from .._weight.journal import write_rows
from .._weight.writable import writing
from .packed_table import PackedTable


def prepare_all(table: PackedTable, ids: Tensor, packed: Tensor) -> Callable[[], None]:
    """Replace every row. The buffers are new: an exported program may share the sorted ones."""
    capacity, device = len(table.weight), packed.device
    use_huge_pages(weight := packed.new_empty((capacity, packed.shape[1])))
    weight[: len(ids)], weight[len(ids) :] = packed, 0
    owners, size = F.pad(ids, (0, capacity - len(ids))), torch.tensor(len(ids), device=device)
    tensors = {"weight": weight, "ids": owners.to(device), "size": size}
    id_map, summary = IdMap.of(ids, capacity), (len(ids), checksum(owners), 0)

    def write() -> None:
        table._replace_state(tensors, True, summary, lambda: table._forget_map(is_sorted=False))
        table._keep_map(id_map)

    return write


def prepare_some(
    table: PackedTable, ids: Tensor, packed: Tensor, removed: Tensor
) -> Callable[[], None]:
    """Remove ids that it has, and write other ones. The last rows fill the gaps that are left."""
    weight, owners, count = (table._own_buffers()[x] for x in ("weight", "ids", "size"))
    id_map, device = table._map(owners), weight.device
    freed, rows, old = id_map.rows_of(removed), id_map.rows_of(ids), len(id_map)
    size = old - len(freed) + int((rows == id_map.capacity).sum())
    tail, growth = (torch.arange(x, max(old, size), device="cpu") for x in (size, old))
    idle, movers = id_map.owners(tail[~torch.isin(tail, torch.cat([freed, rows]))])
    packed = torch.cat([packed, weight[idle.to(device)]]) if len(idle) else packed
    ids, rows = torch.cat([ids, movers]), torch.cat([rows, idle])
    needs_row = rows >= size
    # The map gives the lowest free row first.
    rows[needs_row] = torch.cat([freed[freed < size].sort().values, growth])
    leaving, arriving = torch.cat([removed, id_map.owners(tail)[1]]), ids[needs_row]
    where, new_owners, is_map_intact = rows.to(device), ids.to(device), True

    def write_tensors() -> None:
        with writing(weight):
            for tensor, values in (weight, packed), (owners, new_owners):
                tensor[size:old] = 0
                tensor.index_copy_(0, where, values)
            count.fill_(size)

    def change() -> None:
        nonlocal is_map_intact
        table._forget_map(is_sorted=False)
        table._table_seal.open_cut()
        write_rows(weight, rows, write_tensors)
        table._table_seal.cut(size, 0)
        if is_map_intact:  # else this was cut short, and the next call makes a map from the ids
            is_map_intact = False
            id_map.remove(leaving)
            id_map.insert(arriving)
            table._keep_map(id_map)

    return lambda: table._table_gate.change(change, change)
