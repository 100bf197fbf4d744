"""Takes a batch's ids out of their bags, and puts row numbers back, for tables that remap ids."""

from typing import Any

import torch
from torch import Tensor

from .bags import NO_PADDING, Bags, Lookup, Matrix
from .checks import check_count


class Batch:
    """All that one call asks of one table: a lookup for each of its features."""

    def __init__(self, lookups: list[Lookup]) -> None:
        self.lookups = lookups
        self.prepared: Any = None  # what the table's check has left for its commit
        self._ids: Tensor | None = None

    def ids(self) -> Tensor:
        """The ids in any bag, as one int64 list on the host. The bounds must be checked."""
        if self._ids is None:
            parts = []
            for _, _, bags, _ in self.lookups:
                parts.append(bags.ids.flatten() if (x := bags.listed()) is None else bags.ids[x])
            check_count(sum(map(Tensor.numel, parts)), "ids in one call")
            self._ids = (parts[0] if len(parts) == 1 else torch.cat(parts)).cpu().long()
        return self._ids

    def with_rows(self, table: Matrix, rows: Tensor, has_gaps: bool) -> list[Lookup]:
        """The same lookups on ``table``, with each of `ids` replaced by its entry in ``rows``.

        With ``has_gaps``, an entry may be the table's number of rows, which leaves that id out.
        """
        results, gap = [], table.shape[0]
        rows = rows if table.is_cpu else rows.to(table.device)
        for _, weights, bags, options in self.lookups:
            listed, own = bags.listed(), rows
            if len(self.lookups) > 1:
                count = bags.ids.numel() if listed is None else int(listed.sum())
                own, rows = rows[:count], rows[count:]
            if listed is not None:
                own = own.new_full(listed.shape, gap).masked_scatter_(listed, own)
            elif bags.ids.dim() > 1:
                own = own.view_as(bags.ids)
            padding = gap if has_gaps or listed is not None else NO_PADDING
            results.append(Lookup(table, weights, Bags(own, *bags[1:4], padding), options))
        return results


def with_sorted_ids(bags: Bags, known: Tensor, size: Any, padding: int | None) -> Bags:
    """Replace each id by its place among the first ``size`` sorted ``known`` ids, exportably."""
    ids, rows = bags.ids.long(), int(known.shape[0])
    place = torch.zeros_like(ids)
    for bit in reversed(range((rows - 1).bit_length())):  # bisection, which ONNX does not have
        further = place + 2**bit
        is_after = (further < size) & (known[further.clamp(max=rows - 1)] <= ids)
        place = torch.where(is_after, further, place)
    is_known = (place < size) & (known[place] == ids)
    is_known = is_known if padding is None else is_known & (ids != padding)
    return bags._replace(ids=torch.where(is_known, place, rows), padding=rows)
