"""Launches that serve many tables at once, so that their number does not grow with the tables.

A job is a record of 64-bit words in the device's memory. A launch has a list of jobs, each with
its first tile, and every program looks its own job up there.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Variant, address, pointer


class Fields(tl.constexpr):
    """The place of each field of a named tuple within its job, for kernels to read it by name."""

    def __init__(self, record: Any, first: int = 0) -> None:
        super().__init__(record(*range(first, first + len(record._fields))))
        self.__dict__.update(self.value._asdict())


class Jobs:
    """Some jobs and their launches. The jobs go to the device in one copy, which does not wait."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._words = device, array("q")
        self.alive: list[Any] = []  # tensors that the jobs have the addresses of
        # For each stage and kernel: 0, and then each job's place and the tile after its last.
        self._launches: dict[tuple[int, Variant], list[int]] = {}

    def add(self, words: Iterable[int], numbers: Sequence[float] = ()) -> int:
        """Append a job of integers and then float64 numbers, and return its place."""
        place = len(self._words)
        self._words.extend(words)
        if numbers:
            self._words.frombytes(array("d", numbers).tobytes())
        return place

    def queue(self, variant: Variant, place: int, tiles: int, stage: int = 0) -> None:
        """Have a kernel do some tiles of a job, after all the work of earlier stages."""
        if tiles:
            listed = self._launches.setdefault((stage, variant), [0])
            listed += place, listed[-1] + tiles

    def run(self) -> None:
        if not self._launches:
            return
        launches = sorted(self._launches.items(), key=lambda item: item[0][0])
        places = [self.add(listed) for _, listed in launches]
        words = address(on_device := upload(self._words, self.device))
        for ((stage, variant), listed), place in zip(launches, places, strict=True):
            variant(self.device, listed[-1], words, place, len(listed) // 2, stage)
        del on_device


def upload(words: "array[int]", device: torch.device) -> Tensor:
    """A copy on the device. In a capture, torch keeps the pinned memory for the graph's replays."""
    on_host = torch.frombuffer(words, dtype=torch.int64)
    if device.type == "cpu":
        return on_host.clone()
    return on_host.pin_memory().to(device, non_blocking=True)


@triton.jit
def own_job(words: tl.tensor, listed: tl.tensor, count: tl.tensor) -> tl.tuple:
    """A pointer to this program's job, and the number of its tile within that job."""
    first, tile = pointer(words, tl.int64, 1), tl.program_id(0)
    at, span = listed.to(tl.int32), count.to(tl.int32)
    while span > 1:
        middle = at + span // 2 * 2
        at, span = tl.where(tl.load(first + middle) <= tile, middle, at), span - span // 2
    return first + tl.load(first + at + 1), tile - tl.load(first + at).to(tl.int32)


@triton.jit
def pointer_in(field: tl.tensor, TYPE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """The address that a job's field holds."""
    return pointer(tl.load(field), TYPE, LANES)
