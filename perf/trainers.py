"""One training step, as each library is meant to be used."""

import functools
import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_pool as fp

from .workloads import Batch, Workload, fill

LR, EPS, WEIGHT_DECAY = 0.01, 1e-8, 0.01
_OUR_RULES: dict[str, Any] = {
    "sgd": fp.optim.SGD,
    "rowwise": functools.partial(fp.optim.RowwiseAdagrad, eps=EPS),
    "adam": functools.partial(fp.optim.Adam, eps=EPS),
    "adamw": functools.partial(fp.optim.AdamW, eps=EPS, weight_decay=WEIGHT_DECAY),
}


class Ordinary:
    """zero_grad, forward, backward, step."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, upstream: Tensor
    ) -> None:
        self.model, self.optimizer, self.upstream = model, optimizer, upstream

    def forward(self, batch: Any) -> Tensor:
        return self.model(*batch)

    def step(self, batch: Any) -> None:
        self.optimizer.zero_grad()
        self.forward(batch).backward(self.upstream)
        self.optimizer.step()

    def tables(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self.model.parameters()]


def upstream(workload: Workload) -> Tensor:
    shape = workload.bags, workload.tables * workload.dim
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(workload.dtype)


def _bag(kind: Any, workload: Workload, table: Tensor | None = None) -> Any:
    # On the meta device first, only to spare a slow initialisation that `fill` would overwrite.
    options = {"mode": "sum", "sparse": workload.sparse, "include_last_offset": True}
    bag = kind(workload.rows, workload.dim, device="meta", dtype=workload.dtype, **options)
    if table is None:
        fill(bag.to_empty(device="cpu").weight)
    else:
        bag.weight = nn.Parameter(table)
    return bag


def ours(
    workload: Workload, rule: str, defer: bool = False, tables: list[Tensor] | None = None
) -> Ordinary:
    bags = [
        _bag(fp.EmbeddingBag, workload, tables[i] if tables else None)
        for i in range(workload.tables)
    ]
    model = bags[0]
    if len(bags) > 1:
        model = fp.EmbeddingBagCollection({f"t{i}": bag for i, bag in enumerate(bags)})
    optimizer = _OUR_RULES[rule](model.parameters(), LR, defer=defer)
    return Ordinary(model, optimizer, upstream(workload))


def our_pair(workload: Workload, rule: str) -> tuple[Ordinary, Ordinary]:
    """Deferred and not, on the same storage. With the same parameters, both would be deferred."""
    plain = ours(workload, rule)
    return ours(workload, rule, defer=True, tables=plain.tables()), plain


def torchs(workload: Workload, rule: str, **options: Any) -> Ordinary:
    bag = _bag(nn.EmbeddingBag, workload)
    kinds: dict[str, Any] = {
        "sgd": torch.optim.SGD,
        "adam": torch.optim.SparseAdam if workload.sparse else torch.optim.Adam,
        "adamw": functools.partial(torch.optim.AdamW, weight_decay=WEIGHT_DECAY),
    }
    return Ordinary(bag, kinds[rule](bag.parameters(), LR, **options), upstream(workload))


class Fbgemm:
    """Updates inside backward. Its bounds check is off, and its width padded to a multiple of 4."""

    def __init__(self, workload: Workload, rule: str) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        logging.getLogger().setLevel(logging.WARNING)
        self.dim, padding = workload.dim, -workload.dim % 4
        spec = workload.rows, self.dim + padding, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
        self.model = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [spec] * workload.tables,
            optimizer={
                "sgd": tbe.OptimType.EXACT_SGD,
                "rowwise": tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
            }[rule],
            # Its mean square is taken over the padding too; this makes up for that.
            learning_rate=LR * (self.dim / (self.dim + padding)) ** (0.5 * (rule == "rowwise")),
            eps=EPS,
            stochastic_rounding=False,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
            device=torch.device("cpu"),
        )
        for table in self.tables():
            fill(table)
        self.upstream = F.pad(upstream(workload), (0, padding))

    def forward(self, batch: Batch) -> Tensor:
        return self.model(*batch)

    def step(self, batch: Batch) -> None:
        self.forward(batch).backward(self.upstream)

    def tables(self) -> list[Tensor]:
        return [table[:, : self.dim] for table in self.model.split_embedding_weights()]
