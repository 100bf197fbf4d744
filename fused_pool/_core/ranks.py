"""Small collectives, and the way that ranks fail together."""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch

Group = Any  # a process group, or None for the default one


def refuse_ddp(table: Tensor) -> None:
    if _torch.is_replicated_by_ddp(table):
        raise ValueError(
            "DistributedDataParallel would mix the rows of different ids. Wrap only the dense "
            "layers in it, and spread this table with fused_pool.distributed.shard"
        )


def device_of(group: Group) -> torch.device:
    """Where the group wants its tensors."""
    if dist.get_backend(group) == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def gather(tensor: Tensor, group: Group) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group)
    return parts


def gather_objects(value: Any, group: Group) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def raise_everywhere(error: Exception | None, group: Group) -> None:
    """Raise the lowest rank's error, if any has one. Every rank must call it."""
    kind = next((x for x in type(error).__mro__ if x.__module__ == "builtins"), RuntimeError)
    reports = gather_objects(None if error is None else (kind.__name__, str(error)), group)
    for rank, report in enumerate(reports):
        if report is not None:
            name = "ValueError" if report[0].startswith("Unicode") else report[0]
            raise getattr(builtins, name)(f"rank {rank}: {report[1]}") from error


@contextmanager
def together(group: Group) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. It must hold no collective."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    failures = torch.tensor([int(error is not None)], device=device_of(group))
    dist.all_reduce(failures, group=group)
    if failures:
        raise_everywhere(error, group)
