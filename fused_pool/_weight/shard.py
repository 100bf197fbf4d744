"""Which of a sharded table's rows a tensor has, and the reductions over all the ranks' shards."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import ranks
from .._core.layout import Place


class Shard(NamedTuple):
    """Describes one rank's shard of one table."""

    place: Place
    rows: int | None  # of the whole table; None for a sparse gradient's values, or a flat view
    process: int  # the rank in the default group
    group: ranks.Group = None
    weight: int = 0  # the id() of the table's weight

    def is_all_of(self, x: Tensor) -> bool:
        """Whether a tensor is dense, and has one row for each row of this shard."""
        has_rows = self.rows is not None and x.layout is torch.strided
        return has_rows and x.shape[:1] == (self.place.rows_of(self.rows or 0),)

    def gathered(self, value: Tensor) -> Tensor:
        """All-gather one number from each rank."""
        if self.place.world == 1:
            return value.reshape(1)
        if (dist.get_rank(self.group), dist.get_world_size(self.group)) != self.place:
            raise self.misplaced()
        message = value.reshape(1).to(ranks.carrier([value], self.group))
        return torch.cat(ranks.gather(message, self.group)).to(value.device)

    def norm(self, own: Tensor, order: float) -> Tensor:
        """The whole table's norm, from that of this rank's rows."""
        return torch.linalg.vector_norm(self.gathered(own), order).view(own.shape)

    def misplaced(self) -> ValueError:
        return ValueError(
            f"this tensor has the rows of a sharded table that belong to rank {self.place.rank} of "
            f"{self.place.world}, and cannot stand for others. Move state between ranks with "
            "fused_pool.distributed.save and load"
        )


def refusal(what: str) -> ValueError:
    """The error for a use that would mistake a shard for the table. It lists the likely causes."""
    return ValueError(
        f"{what} is refused for a sharded table's weight, gradient or optimizer state, which holds "
        "only this rank's rows. Norms and arithmetic within rows work, and to_local() gives a "
        "plain tensor.\n"
        "- In DistributedDataParallel or a trainer, call fused_pool.distributed.shard_tables last, "
        "on the very module that is wrapped.\n"
        "- Give fully_shard the tables as ignored_params, and keep them out of "
        "ZeroRedundancyOptimizer.\n"
        "- For an L2 term, use the optimizer's weight_decay.\n"
        "- A table that is tied to another layer, or whose weight the model reads, must stay whole."
    )


def agree_on_overflow(shards: Iterable[Shard], found: Tensor) -> None:
    """Tell `GradScaler` on every rank of an overflow that it has found on any."""
    for shard in {x.group: x for x in shards}.values():
        found.copy_(shard.gathered(found).max())
