"""One call's collectives, each of which carries all its tables.

What travels lies rank after rank, and within a rank table after table.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._core import ranks
from .._extension import ops

Counts = list[list[int]]  # by rank, and then by table
Flats = Sequence[Tensor]  # the other ranks' shares, and this rank's, which stays where it is


class Layout(NamedTuple):
    """Where a message's requests lie, and so their replies. A table of width 0 takes no part."""

    sizes: Tensor  # the last two, as the kernels take them
    rank: int
    requests: Counts
    words: Counts

    def splits(self, widths: Sequence[int]) -> list[int]:
        """The elements that each rank sends or receives, which for this one is none."""
        splits = [sum(map(int.__mul__, own, widths)) for own in self.requests]
        splits[self.rank] = 0
        return splits

    def pieces(self, flats: Flats, widths: Sequence[int]) -> list[tuple[Tensor, ...]]:
        """Each table's rows, flat, by rank."""
        by_rank = list(flats[0].split_with_sizes(self.splits(widths)))
        by_rank[self.rank] = flats[1]
        sizes = (list(map(int.__mul__, own, widths)) for own in self.requests)
        return list(zip(*map(Tensor.split_with_sizes, by_rank, sizes), strict=True))

    def by_table(self, flats: Flats, widths: Sequence[int]) -> list[Tensor]:
        """A matrix for each table, with all the ranks' rows."""
        parts, totals = self.pieces(flats, widths), map(sum, zip(*self.requests, strict=True))
        return list(map(Tensor.view, map(_joined, parts), totals, widths))

    def by_rank(self, matrices: dict[int, Tensor]) -> Flats:
        """The reverse of `by_table`, for the tables of these numbers."""
        flat = [x.reshape(-1) for x in matrices.values()]
        sizes = ([own[t] * x.shape[1] for own in self.requests] for t, x in matrices.items())
        parts = list(zip(*map(Tensor.split_with_sizes, flat, sizes), strict=True))
        own = parts.pop(self.rank)
        return [_joined([x for share in parts for x in share] or [flat[0][:0]]), _joined(own)]


def _layout(sizes: Tensor, rank: int) -> Layout:
    return Layout(sizes, rank, *sizes.permute(2, 0, 1).tolist())


class Turn:
    """A call's claim to a backward pass, which lasts as long as its graph can be run."""

    is_only = False  # no rank has had another on its group since this was made

    def is_over(self) -> bool:
        return self not in _turns


_turns = weakref.WeakKeyDictionary[Turn, ranks.Group]()


class Exchange(NamedTuple):
    """What this rank asks of each rank, and is asked."""

    asking: Layout
    asked: Layout
    call: int  # tells this call from all others
    group: ranks.Group
    turn: Turn

    def from_owners(self, replies: Flats, widths: Sequence[int]) -> Flats:
        splits = self.asked.splits(widths), self.asking.splits(widths)
        return [_all_to_all(replies[0], *splits, self.group), replies[1]]

    def to_owners(self, grads: Flats, widths: Sequence[int]) -> Flats:
        """Raises if the ranks are not all in this call's backward pass."""
        if not _torch.keeps_graph():
            _turns.pop(self.turn, None)
        if not (self.turn.is_only or len(self.asked.words) == 1):
            call = torch.tensor([self.call], device=ranks.device_of(self.group))
            if set(torch.cat(ranks.gather(call, self.group)).tolist()) != {self.call}:
                raise RuntimeError(
                    "the ranks must run sharded tables' backward passes in one order"
                )
        splits = self.asking.splits(widths), self.asked.splits(widths)
        return [_all_to_all(grads[0], *splits, self.group), grads[1]]


class _Room(NamedTuple):
    """The words that a group's next header has to spare, to and from each rank.

    Both ends work it out from the last call, so a module that is called again and again on batches
    of one size can send its requests along with their sizes.
    """

    token: int  # of the module's next call
    outgoing: list[int]
    incoming: list[int]


_rooms = weakref.WeakKeyDictionary[ranks.Group, _Room]()


def start(
    asks: tuple[Tensor, Tensor], token: int, call: int, error: Exception | None, group: ranks.Group
) -> tuple[Exchange, Tensor]:
    """Send a message and its sizes, or word of this rank's bad input. Returns what arrives."""
    (message, sizes), rank, group = asks, dist.get_rank(group), group or dist.group.WORLD
    world, asking = len(sizes), _layout(sizes, rank)
    room, sent = _rooms.get(group) or _Room(-1, *[[0] * world] * 2), list(map(sum, asking.words))
    fits = message.is_cpu and all(sent[r] <= room.outgoing[r] for r in range(world) if r != rank)
    waiting = [turn for turn, own in _turns.items() if own is group]
    facts = torch.tensor([[[error is not None, call], [len(waiting), fits]]], device="cpu")
    headers = torch.cat([facts.expand(world, 2, 2), sizes], 1).view(world, -1)
    shares = message.split_with_sizes(sent) if fits else [headers[0, :0]] * world
    answers, arrived = _with_headers(headers, shares, room, rank, group)

    (failures, calls), (others, fitted) = answers[:, :2].permute(1, 2, 0).tolist()
    if any(failures):
        ranks.raise_everywhere(error, group)
    if set(calls) != {call}:
        raise RuntimeError(
            "the ranks must call the same module, in the same mode and grad mode, on one back end"
        )
    got = list(map(sum, (asked := _layout(answers[:, 2:], rank)).words))
    spares = message.is_cpu and ranks.device_of(group).type == "cpu" and token == room.token
    _rooms[group] = _Room(
        token + 1, *([spares * (n + n // 16 + 16) for n in x] for x in (sent, got))
    )
    for turn in waiting:
        turn.is_only = False
    _turns[turn := Turn()], turn.is_only = group, not any(others)
    if all(fitted):
        message = _joined([x[:n] for x, n in zip(arrived, got, strict=True)])
    else:
        message = _all_to_all(message, sent, got, group)
    return Exchange(asking, asked, call, group, turn), message


def _with_headers(
    headers: Tensor, shares: Sequence[Tensor], room: _Room, rank: int, group: ranks.Group
) -> tuple[Tensor, list[Tensor]]:
    """Each rank's header for this one, and what it has put in the room after that."""
    world, size = headers.shape
    outgoing, incoming = ([(size + n) * (r != rank) for r, n in enumerate(x)] for x in room[1:])
    parts = [headers[0, :0]]
    for r in (r for r in range(world) if r != rank):
        parts += headers[r], shares[r], headers.new_zeros(room.outgoing[r] - len(shares[r]))
    flat = _all_to_all(_joined(parts).to(ranks.device_of(group)), outgoing, incoming, group).cpu()
    both = [(x[:size], x[size:]) for x in flat.split_with_sizes(incoming)]
    both[rank] = headers[rank], shares[rank]
    return torch.stack([x for x, _ in both]).view(world, -1, 2), [x for _, x in both]


def _all_to_all(
    flat: Tensor, outgoing: list[int], incoming: list[int], group: ranks.Group
) -> Tensor:
    if len(outgoing) == 1:
        return flat
    dist.all_to_all_single(result := _buffer(flat, sum(incoming)), flat, incoming, outgoing, group)
    return result


def _buffer(like: Tensor, size: int) -> Tensor:
    """Memory from the buffer cache: touching fresh pages would take longer than sending them."""
    return ops._cpu_empty([size], like.dtype) if like.is_cpu else like.new_empty(size)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts), out=_buffer(parts[0], sum(map(Tensor.numel, parts))))
