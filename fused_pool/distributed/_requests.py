"""What this rank's batch asks of the rows' owners: distinct rows, or each bag's partial sums.

`csrc/cpu/requests.h` describes both, and chooses between them for each table.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.bags import NO_PADDING, Bags, Lookup, Options, sum_dtype
from .._core.batch import Batch
from .._core.modes import SUM
from .._extension import accepted, kernels
from .._tables.protocol import Trainable
from ._combine import Use
from ._replies import Replies, are_native


class Asking(NamedTuple):
    """What this rank's batch needs of one table."""

    features: list[Bags]  # on the host
    rows: int  # on all the ranks; -1 for raw ids
    row_bytes: int
    left_out: int | None
    counts_repeats: bool
    may_sum: bool


class Requests(NamedTuple):
    """All the tables' requests in one message, and how each feature is pooled from the replies."""

    message: Tensor
    sizes: Tensor  # [ranks, tables, 2]: the requests, and their words in the message
    sums: Sequence[bool]  # whether each table asks for partial sums
    entries: Sequence[Tensor]  # for each feature one tensor, or three for partial sums


def _left_out(table: Trainable, lookup: Lookup) -> int | None:
    """The padding id, which is never requested. An unpooled table does request its padding row."""
    if table._has_raw_ids():
        return table.padding_idx
    return lookup.bags.padding if table._is_pooled and lookup.bags.padding != NO_PADDING else None


def _may_sum(table: Trainable, lookups: list[Lookup]) -> bool:
    """Whether owners may send partial sums, which are unweighted and in the table's dtype."""
    rows, _, _, options = lookups[0]
    if not (table._is_pooled and rows.dtype is sum_dtype(rows.dtype)):
        return False
    is_unweighted = all(x.weights is None for x in lookups)
    return is_unweighted and not options.mode.is_max and table._shortcut_options() is not None


def request(batches: dict[Any, Batch], ranks: int) -> Requests:
    """Raises, without naming the culprit, if an id or an offset is bad."""
    is_native = are_native(batches)  # other back ends reply with single rows
    askings = []
    for table, batch in batches.items():
        (rows, dim), dtype = (first := batch.lookups[0]).table.shape, first.table.dtype
        asking = Asking(
            [_on_host(x.bags) for x in batch.lookups],
            -1 if table._has_raw_ids() else rows,
            dim * dtype.itemsize,
            _left_out(table, first),
            table._repeats_counted() > 1,
            is_native and _may_sum(table, batch.lookups),
        )
        askings.append(asking)
    return Requests(*accepted(kernels.request(askings, ranks)))


def _on_host(bags: Bags) -> Bags:
    fields: Any = (x.cpu() if isinstance(x, Tensor) else x for x in bags)
    return bags if bags.ids.is_cpu else Bags(*fields)


def uses_of(requests: Requests, batches: dict[Any, Batch], replies: Replies) -> Iterator[list[Use]]:
    """How each table's features are pooled from its replies."""
    entries, flat = iter(requests.entries), replies.flats[0]
    counts = map(sum, zip(*replies.exchange.asking.requests, strict=True))
    for t, ((table, batch), count) in enumerate(zip(batches.items(), counts, strict=True)):
        if requests.sums[t]:
            yield [_of_sums(t, x, flat.dtype, *islice(entries, 3)) for x in batch.lookups]
            continue
        places = [
            x if flat.is_cpu else x.to(flat.device) for x in islice(entries, len(batch.lookups))
        ]
        has_gaps = _left_out(table, batch.lookups[0]) is not None
        if t in replies.known and not (known := replies.known[t]).all():
            has_gaps, is_known = True, torch.cat([known, known.new_zeros(1)]).bool()
            places = [x.where(is_known[x], count) for x in places]
        padding = count if has_gaps else NO_PADDING
        yield [
            Use(t, weights, Bags(own, *bags[1:4], padding), Options(how.mode, True, *how[2:]))
            for own, (_, weights, bags, how) in zip(places, batch.lookups, strict=True)
        ]


def _of_sums(table: int, lookup: Lookup, dtype: torch.dtype, *entries: Tensor) -> Use:
    (places, offsets, lengths), scale = entries, lookup.options.mode.denominator
    weights = None if scale is None else scale.inverse_root(lengths.to(dtype))
    return Use(table, weights, Bags(places, offsets, None, False, NO_PADDING), Options(SUM, True))
