"""The owner's side of a sharded call: it commits incoming ids, replies, and sums the gradients."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends import NATIVE, choose
from .._core import ranks
from .._core.bags import NO_PADDING, Bags, Lookup, Options, sum_dtype
from .._core.batch import Batch
from .._core.modes import SUM, UNPOOLED
from .._core.parts import Product
from .._extension import accepted, kernels
from .._tables import driver
from .._tables.protocol import Trainable
from .._weight.shard_tensor import local
from ._exchange import Exchange, Flats

_OPTIONS = Options(UNPOOLED, sparse=True)


class Served(NamedTuple):
    """What replying needs to know of one shard."""

    weight: Tensor
    unknown: int  # the row number of a raw id that has none, or NO_PADDING
    idle: int  # the row number that gets no gradient, or NO_PADDING
    sparse: bool
    backend: str | None


class _Inbox:
    """The requests that this rank has received from all the ranks, as one message."""

    def __init__(self, message: Tensor, exchange: Exchange) -> None:
        self.message, self._layout = message, exchange.asked
        self._parts: list[Tensor] = []

    def _shares(self, t: int) -> list[tuple[Tensor, Tensor]]:
        """For table ``t``, each rank's bag lengths or repeat counts, if any, and its ids."""
        *_, requests, words = self._layout
        if not self._parts:
            sizes = zip(requests, words, strict=True)
            pairs = (
                (n, w - n) if w > n else (0, n) for own in sizes for n, w in zip(*own, strict=True)
            )
            self._parts += self.message.split_with_sizes([n for pair in pairs for n in pair])
        step = 2 * len(words[0])
        return list(zip(self._parts[2 * t :: step], self._parts[2 * t + 1 :: step], strict=True))

    def ids(self, t: int, most_repeats: int = 1) -> Tensor:
        """The ids of table ``t``'s single-row requests, followed by their repeats."""
        repeats, ids = zip(*self._shares(t), strict=True)
        joined = torch.cat(ids)
        if most_repeats == 1:
            return joined
        more = joined.repeat_interleave(torch.cat(repeats).clamp(max=most_repeats) - 1)
        return torch.cat([joined, more])

    def requests(self, t: int, padding: int) -> list[Bags]:
        """Each rank's requests as bags. Raw ids must have been replaced by row numbers."""
        return [
            Bags(ids, None, lengths, False, padding) if len(lengths) else _singly(ids, padding)
            for lengths, ids in self._shares(t)
        ]

    def replace_ids(self, t: int, rows: Tensor) -> Tensor:
        """Overwrite table ``t``'s raw ids with the leading ``rows``, and return those."""
        start = 0
        for repeats, ids in self._shares(t):
            repeats.fill_(1)  # which from here on are the requests' lengths
            ids.copy_(rows[start : (start := start + len(ids))])
        return rows[:start]


def _singly(ids: Tensor, padding: int = NO_PADDING) -> Bags:
    return Bags(ids[:, None], None, None, False, padding)


def are_native(tables: Iterable[Trainable]) -> bool:
    """Whether one native call serves all the tables. Otherwise its own back end serves each."""
    return all(x._table_backend in NATIVE for x in tables) and next(iter(tables)).weight.is_cpu


class Replies(NamedTuple):
    """What has come back for this rank's requests, and what it has served itself."""

    flats: Flats  # in the sum dtype, so that their gradient is rounded only once
    known: dict[int, Tensor]  # for each table of raw ids, which of its requests have a row
    widths: list[int]
    shards: list[Served]
    inbox: _Inbox
    exchange: Exchange
    is_native: bool

    def learners(self) -> list[int]:
        learns = torch.is_grad_enabled()
        return [t for t, x in enumerate(self.shards) if learns and x.weight.requires_grad]

    def way_back(self) -> "WayBack":
        widths = [0] * len(self.widths)
        for t in self.learners():
            widths[t] = self.widths[t]
        return WayBack(self.exchange, self.inbox, self.shards, widths)


class WayBack(NamedTuple):
    """What a call's backward pass needs at the owners. A table that does not learn has width 0."""

    exchange: Exchange
    inbox: _Inbox
    shards: list[Served]
    widths: list[int]

    def parts(self, flats: Flats) -> list[tuple[Product, ...]]:
        """Each trained shard's gradient, one part for each rank, from its replies' gradients."""
        pieces, gradients = self.exchange.asked.pieces(flats, self.widths), []
        for t, width in enumerate(self.widths):
            if width:
                weight, _, idle, sparse, backend = self.shards[t]
                rest = None, None, Options(SUM, sparse, False, backend), weight.shape[0]
                each = zip(pieces[t], self.inbox.requests(t, idle), strict=True)
                gradients.append(tuple(Product(x.view(-1, width), own, *rest) for x, own in each))
        return gradients


def serve(tables: list[Trainable], message: Tensor, exchange: Exchange) -> Replies:
    """Exchange requests for replies."""
    inbox = _Inbox(exchange.send(message), exchange)
    served, known = _commit(tables, inbox, exchange.group)
    if known:
        widths = [int(t in known) for t in range(len(tables))]
        flags = exchange.from_owners(exchange.asked.by_rank(known), widths)
        arrived = exchange.asking.by_table(flags, widths)
        known = {t: arrived[t][:, 0] for t in known}
    widths, is_native = [x.weight.shape[1] for x in served], are_native(tables)
    with torch.no_grad():
        flats = exchange.from_owners(_reply(served, inbox, exchange, is_native), widths)
    flats = [x.to(sum_dtype(x.dtype)) for x in flats]
    return Replies(flats, known, widths, served, inbox, exchange, is_native)


def _commit(
    tables: list[Trainable], inbox: _Inbox, group: ranks.Group
) -> tuple[list[Served], dict[int, Tensor]]:
    """Have each shard check and commit the ids that it has received, as one batch."""
    batches, served, known = {}, [], {}
    for t, table in enumerate(tables):
        if table._shortcut_options() is None:
            bags = _singly(inbox.ids(t, table._repeats_counted()))
            weight = local(table.weight) if table._has_raw_ids() else table.weight
            batches[table] = Batch([Lookup(weight, None, bags, Options(SUM))])
    if any(table._has_raw_ids() for table in batches):  # the senders have checked row numbers
        with ranks.together(group):
            for table, batch in batches.items():
                table._check_batch(batch)
    for t, table in enumerate(tables):
        unknown = NO_PADDING
        if table in batches:
            commit = partial(table._commit_batch, batches[table])
            bags = driver.through_gates([table], commit)[0].bags
            if table._has_raw_ids():
                rows, unknown = inbox.replace_ids(t, bags.ids[:, 0]), bags.padding
                known[t] = (rows != unknown).to(torch.uint8)[:, None]
        padding = None if table._is_pooled else table._padding_row()
        idle = unknown if padding is None else padding
        served.append(Served(table.weight, unknown, idle, table.sparse, table._table_backend))
    return served, known


def _reply(served: list[Served], inbox: _Inbox, exchange: Exchange, is_native: bool) -> Flats:
    if is_native:
        return accepted(kernels.reply(inbox.message, exchange.asked, served))
    replies = {}
    for t, (weight, padding, _, _, backend) in enumerate(served):
        lookup = Lookup(local(weight), None, _singly(inbox.ids(t), padding), _OPTIONS)
        replies[t] = choose(backend, local(weight), SUM).pool([lookup], False)[0]
    return exchange.asked.by_rank(replies)
