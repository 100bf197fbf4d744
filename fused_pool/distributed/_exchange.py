"""The collectives of one sharded call. Each of them carries all the call's tables.

A message is ordered by rank, and within a rank by table.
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
Flats = Sequence[Tensor]  # two buffers: the other ranks' data, and this rank's, which is not sent


class Layout(NamedTuple):
    """Where a message's requests lie, and so their replies. A table of width 0 takes no part."""

    sizes: Tensor  # `requests` and `words` as one tensor, for the kernels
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
    """A token for a call's backward pass, which is registered while its graph can still be run."""

    is_only = False  # no rank has another in this group, so backward need not check the order

    def is_over(self) -> bool:
        return self not in _turns


_turns = weakref.WeakKeyDictionary[Turn, ranks.Group]()


class Exchange(NamedTuple):
    """One call's all-to-all: what this rank requests of each rank, and they of it."""

    asking: Layout
    asked: Layout
    call: int  # tells this call from all others
    group: ranks.Group
    turn: Turn

    def send(self, message: Tensor) -> Tensor:
        outgoing, incoming = (list(map(sum, x.words)) for x in (self.asking, self.asked))
        return _all_to_all(message, outgoing, incoming, self.group)

    def from_owners(self, replies: Flats, widths: Sequence[int]) -> Flats:
        splits = self.asked.splits(widths), self.asking.splits(widths)
        return [_all_to_all(replies[0], *splits, self.group), replies[1]]

    def to_owners(self, grads: Flats, widths: Sequence[int]) -> Flats:
        """Send the replies' gradients back. Raises unless all ranks are in this call's backward."""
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


def agree(sizes: Tensor, call: int, error: Exception | None, group: ranks.Group) -> Exchange:
    """Exchange the message sizes. Raises on all ranks if any has an error, or another call."""
    world, group = len(sizes), group or dist.group.WORLD
    waiting = [turn for turn, own in _turns.items() if own is group]
    facts = torch.tensor([[[error is not None, call], [len(waiting), 0]]] * world, device="cpu")
    header = torch.cat([facts, sizes], 1)
    each = [header.numel() // world] * world
    answer = _all_to_all(header.view(-1).to(ranks.device_of(group)), each, each, group)
    answer = answer.cpu().view(header.shape)
    (failures, calls), (others, _) = answer[:, :2].permute(1, 2, 0).tolist()
    if any(failures):
        ranks.raise_everywhere(error, group)
    if set(calls) != {call}:
        raise RuntimeError(
            "the ranks must call the same module, in the same mode and grad mode, on one back end"
        )
    for turn in waiting:
        turn.is_only = False
    _turns[turn := Turn()], turn.is_only = group, not any(others)
    asking, asked = (_layout(x, dist.get_rank(group)) for x in (sizes, answer[:, 2:]))
    return Exchange(asking, asked, call, group, turn)


def _all_to_all(
    flat: Tensor, outgoing: list[int], incoming: list[int], group: ranks.Group
) -> Tensor:
    if len(outgoing) == 1:
        return flat
    result = _buffer(flat, sum(incoming))
    ranks.finish(dist.all_to_all_single(result, flat, incoming, outgoing, group, True), flat)
    return result


def _buffer(like: Tensor, size: int) -> Tensor:
    """Memory from the buffer cache: touching fresh pages would take longer than sending them."""
    return ops._cpu_empty([size], like.dtype) if like.is_cpu else like.new_empty(size)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts), out=_buffer(parts[0], sum(map(Tensor.numel, parts))))
