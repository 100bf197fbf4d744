"""One call's collectives, each of which carries all its tables.

What travels lies rank after rank, and within a rank table after table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._core import ranks
from .._extension import ops

Counts = list[list[int]]  # by rank, and then by table


class Sizes(NamedTuple):
    """A message's requests, and the words that hold them."""

    tensor: Tensor  # both, as the native operators take them
    requests: Counts
    words: Counts


def _sizes(tensor: Tensor) -> Sizes:
    return Sizes(tensor, *tensor.permute(2, 0, 1).tolist())


class Exchange(NamedTuple):
    """What this rank asks of each rank, and is asked. A table of width 0 takes no part."""

    asking: Sizes
    asked: Sizes
    call: int  # tells this call from all others
    group: ranks.Group
    backward_group: ranks.Group

    def send(self, message: Tensor) -> Tensor:
        widths = [1] * len(self.asking.words[0])
        return _all_to_all(message, self.asking.words, self.asked.words, widths, self.group)

    def from_owners(self, replies: Tensor, widths: Sequence[int]) -> Tensor:
        return _all_to_all(replies, self.asked.requests, self.asking.requests, widths, self.group)

    def to_owners(self, grads: Tensor, widths: Sequence[int]) -> Tensor:
        """Raises if the ranks are not all in this call's backward pass."""
        if len(self.asked.words) > 1:
            call = torch.tensor([self.call], device=ranks.device_of(self.backward_group))
            if set(torch.cat(ranks.gather(call, self.backward_group)).tolist()) != {self.call}:
                raise RuntimeError(
                    "the ranks must run sharded tables' backward passes in one order"
                )
        sending, receiving = self.asking.requests, self.asked.requests
        return _all_to_all(grads, sending, receiving, widths, self.backward_group)


def agree(sizes: Tensor, call: int, error: Exception | None, group: ranks.Group) -> Exchange:
    """Tell each rank what to expect, or that this rank's input was bad."""
    world = len(sizes)
    first = torch.tensor([[[error is not None, call]]], device="cpu").expand(world, 1, 2)
    header = answer = torch.cat([first, sizes], 1)
    if world > 1:
        header = header.to(ranks.device_of(group))
        dist.all_to_all_single(answer := torch.empty_like(header), header, group=group)
    failures, calls = (answer := answer.cpu())[:, 0].T.tolist()
    if any(failures):
        ranks.raise_everywhere(error, group)
    if set(calls) != {call}:
        raise RuntimeError("the ranks must call the same module, in the same mode and grad mode")
    backward_group = ranks.twin(group) if world > 1 and _may_differ_in_order() else group
    return Exchange(_sizes(sizes), _sizes(answer[:, 1:]), call, group, backward_group)


def _may_differ_in_order() -> bool:
    """Whether DDP allows the ranks different graphs, and so starts its collectives at any time."""
    ddp = _torch.active_ddp() if torch.is_grad_enabled() else None
    return ddp is not None and (ddp.find_unused_parameters or ddp.static_graph)


def _all_to_all(
    flat: Tensor, sending: Counts, receiving: Counts, widths: Sequence[int], group: ranks.Group
) -> Tensor:
    if len(sending) == 1:
        return flat
    incoming, outgoing = (
        [sum(map(int.__mul__, own, widths)) for own in counts] for counts in (receiving, sending)
    )
    dist.all_to_all_single(result := _buffer(flat, sum(incoming)), flat, incoming, outgoing, group)
    return result


def _buffer(like: Tensor, size: int) -> Tensor:
    """Memory from the buffer cache: touching fresh pages would take longer than sending them."""
    return ops._cpu_empty([size], like.dtype) if like.is_cpu else like.new_empty(size)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(list(parts), out=_buffer(parts[0], sum(map(Tensor.numel, parts))))


def by_table(flat: Tensor, counts: Counts, widths: Sequence[int]) -> list[Tensor]:
    """A matrix for each table, with all the ranks' rows."""
    tables, totals = len(widths), list(map(sum, zip(*counts, strict=True)))
    if len(counts) > 1 < tables:
        parts = flat.split_with_sizes([n for own in counts for n in map(int.__mul__, own, widths)])
        flat = _joined([part for t in range(tables) for part in parts[t::tables]])
    own = flat.split_with_sizes(list(map(int.__mul__, totals, widths)))
    return list(map(Tensor.view, own, totals, widths))


def by_rank(matrices: dict[int, Tensor], counts: Counts) -> Tensor:
    """The reverse of `by_table`, for the tables of these numbers."""
    flat = [x.reshape(-1) for x in matrices.values()]
    if len(counts) > 1 < len(flat):
        sizes = ([own[t] * x.shape[1] for own in counts] for t, x in matrices.items())
        parts = map(Tensor.split_with_sizes, flat, sizes)
        flat = [part for own in zip(*parts, strict=True) for part in own]
    return _joined(flat)
