"""Remembers sharded calls within DDP, which activation checkpointing may repeat during backward.

A repeat's collectives would interleave with DDP's, so it reuses the first call's replies.
"""

import itertools
from collections import deque
from typing import NamedTuple

import torch

from .. import _torch
from .._grad.attach import Edge
from ._combine import Late
from ._replies import Replies
from ._requests import Requests

_MOST_CALLS = 1024  # which bounds those that backward never reaches
_numbers = itertools.count()


class Made(NamedTuple):
    """A call that has been made, with all that its repeat needs."""

    requests: Requests
    replies: Replies
    late: Late


class Recent:
    """One module's calls, which are kept until the first new one after a backward pass."""

    def __init__(self) -> None:
        self._calls, self._has_repeated = deque[Made](maxlen=_MOST_CALLS), False

    def add(self, requests: Requests, replies: Replies) -> Made:
        if self._has_repeated or (self._calls and self._calls[-1].replies.exchange.turn.is_over()):
            self._calls.clear()
        self._has_repeated = False
        edges = [Edge(x.weight, x.sparse) for x in replies.shards]
        call = Made(requests, replies, Late(next(_numbers), edges))
        if _torch.may_be_recomputed():
            self._calls.append(call)
        return call

    def repeated(self, requests: Requests) -> Made | None:
        """In a backward pass, the earlier call with these requests. Equal calls take turns."""
        if _torch.backward_pass() == -1 or not self._calls:
            return None
        for number, call in reversed(list(enumerate(self._calls))):
            if all(map(torch.equal, call.requests[:2], requests[:2])):
                del self._calls[number]
                self._calls.appendleft(call)
                self._has_repeated = True
                return call
        raise RuntimeError(
            "checkpointing repeats a sharded table's call within DistributedDataParallel, but with "
            f"other ids, after a later batch, or among more than {_MOST_CALLS} calls; call the "
            "table outside the checkpoint"
        )
