"""Small collectives, and the way that ranks fail together."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from . import errors

Group = Any  # a process group, or None for the default one
_POLLING = 0.005  # seconds


def is_dtensor(tensor: Any) -> bool:
    """Whether it is a DTensor, as FSDP's parameters are. Importing the class would be slow."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_in_ddp(weight: Tensor) -> bool:
    """Whether DDP may be replicating this weight. The only sign is that native code holds it."""
    has_ranks = weight.requires_grad and dist.is_available() and dist.is_initialized()
    return has_ranks and dist.get_world_size() > 1 and _torch.is_held_natively(weight)


def _backends(group: Group) -> dict[str, str]:
    """The group's back end for each type of device. Its own name may be just "undefined"."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def _current(kind: str, group: Group) -> torch.device:
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
    if bound is not None and bound.type == kind:
        return bound
    return torch.device(kind, torch.get_device_module(kind).current_device())


def device_of(group: Group) -> torch.device:
    """Where the group's small messages lie: on the host, if it can send from there."""
    kinds = _backends(group)
    return torch.device("cpu") if "cpu" in kinds else _current(next(iter(kinds)), group)


def carrier(tensors: Sequence[Tensor], group: Group) -> torch.device:
    """The device for one message of these tensors: their own, if the group can send from it."""
    first, *others = {x.device for x in tensors}
    return first if not others and first.type in _backends(group) else device_of(group)


def table_device(group: Group) -> torch.device:
    """Where new shards lie: on the accelerator, if the group has a back end just for that."""
    kinds = _backends(group)
    own = [kind for kind, backend in kinds.items() if backend != kinds.get("cpu")]
    return _current(own[0], group) if own else torch.device("cpu")


def finish(work: Any, tensor: Tensor) -> None:
    """Wait for a collective on this tensor. On the host it first polls, as MPI does.

    A thread that sleeps through a short exchange is often woken later than the exchange takes.
    """
    end = time.monotonic() + _POLLING if tensor.is_cpu else 0
    while time.monotonic() < end and not work.is_completed():
        os.sched_yield()
    work.wait()


def gather(tensor: Tensor, group: Group) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    finish(dist.all_gather(parts, tensor, group, async_op=True), tensor)
    return parts


def gather_ragged(flat: Tensor, sizes: Sequence[int], group: Group) -> list[Tensor]:
    """All-gather vectors of different lengths. Every rank must know all the ``sizes``."""
    padded = torch.cat([flat, flat.new_zeros(max(*sizes, 1) - len(flat))])
    return [x[:size] for x, size in zip(gather(padded, group), sizes, strict=True)]


def gather_objects(value: Any, group: Group) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def total(count: int, group: Group) -> int:
    summed = torch.tensor([count], device=device_of(group))
    finish(dist.all_reduce(summed, group=group, async_op=True), summed)
    return int(summed)


def deal(tensors: Sequence[Tensor], owners: Tensor, group: Group) -> Iterator[Tensor]:
    """Send row i of each tensor to rank ``owners[i]``. Yields what arrives, by rank."""
    device, order = device_of(group), owners.argsort(stable=True)
    sending = owners.bincount(minlength=dist.get_world_size(group)).to(device)
    dist.all_to_all_single(arriving := torch.empty_like(sending), sending, group=group)
    for x in tensors:
        own = x.new_empty((int(arriving.sum()), *x.shape[1:]), device=device)
        dist.all_to_all_single(own, x[order].to(device), arriving.tolist(), sending.tolist(), group)
        yield own.to(x.device)


def raise_everywhere(error: Exception | None, group: Group) -> None:
    """Raise the lowest rank's error, if any has one. Every rank must call it."""
    kind = next(x for x in type(error).__mro__ if x.__module__ in ("builtins", errors.__name__))
    kind = ValueError if issubclass(kind, UnicodeError) else kind
    reports = gather_objects(None if error is None else (kind, str(error)), group)
    for rank, report in enumerate(reports):
        if report is not None:
            raise report[0](f"rank {rank}: {report[1]}") from error


@contextmanager
def together(group: Group) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. It must hold no collective."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    if total(int(error is not None), group):
        raise_everywhere(error, group)
