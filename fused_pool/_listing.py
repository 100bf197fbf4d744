"""For the stages that replace a batch's ids: takes them out of their bags, and puts others in."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ._bags import NO_PADDING, Bags
from ._checks import check_count


def _within_length(bags: Bags) -> Tensor | None:
    if bags.lengths is None or bags.ids.dim() == 1:
        return None
    return torch.arange(bags.ids.shape[1], device=bags.ids.device) < bags.lengths[:, None]


def listed_ids(batches: Sequence[Bags]) -> Tensor:
    """The ids that lie in any bag, in one int64 list on the host. The bounds must be checked."""
    masks = map(_within_length, batches)
    parts = [
        x.ids.reshape(-1) if m is None else x.ids[m] for x, m in zip(batches, masks, strict=True)
    ]
    check_count(sum(map(Tensor.numel, parts)), "ids in one call")
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).cpu().long()


def with_ids(batches: Sequence[Bags], new: Tensor, rows: int, has_gaps: bool) -> Iterator[Bags]:
    """``new`` matches `listed_ids`. With ``has_gaps`` it may hold ``rows``, to leave an id out."""
    for bags in batches:
        mask, own = _within_length(bags), new
        if len(batches) > 1:
            count = bags.ids.numel() if mask is None else int(mask.sum())
            own, new = new[:count], new[count:]
        if mask is not None:
            own = own.new_full(mask.shape, rows).masked_scatter_(mask, own)
        elif bags.ids.dim() > 1:
            own = own.view_as(bags.ids)
        yield Bags(own, *bags[1:4], rows if has_gaps or mask is not None else NO_PADDING)


def with_sorted_ids(bags: Bags, known: Tensor, size: Any, padding: int | None) -> Bags:
    """Each id's place among the first ``size`` sorted ones, in operations that can be exported."""
    ids, rows = bags.ids.long(), known.shape[0]
    place = torch.zeros_like(ids)
    for bit in reversed(range((rows - 1).bit_length())):  # bisection, which ONNX does not have
        further = place + 2**bit
        is_after = (further < size) & (known[further.clamp(max=rows - 1)] <= ids)
        place = torch.where(is_after, further, place)
    is_known = (place < size) & (known[place] == ids)
    is_known = is_known if padding is None else is_known & (ids != padding)
    return bags._replace(ids=torch.where(is_known, place, rows), padding=rows)
