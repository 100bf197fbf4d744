"""One training step, as each library is meant to be used."""

import logging
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fused_pool as fp

from .workloads import Batch, Workload, fill

LR, EPS = 0.01, 1e-8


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


def upstream(workload: Workload, tables: int = 1) -> Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.randn(workload.bags, tables * workload.dim, generator=generator).to(workload.dtype)


def _bag(kind: Any, workload: Workload) -> Any:
    # On the meta device first, only to spare a slow initialisation that `fill` would overwrite.
    options = {"mode": "sum", "sparse": True, "include_last_offset": True, "dtype": workload.dtype}
    bag = kind(workload.rows, workload.dim, device="meta", **options).to_empty(device="cpu")
    fill(bag.weight)
    return bag


def _our_optimizer(model: nn.Module, rule: str) -> torch.optim.Optimizer:
    if rule == "sgd":
        return fp.optim.SGD(model.parameters(), LR)
    kind = fp.optim.RowwiseAdagrad if rule == "rowwise" else fp.optim.Adam
    return kind(model.parameters(), LR, eps=EPS)


def ours(workload: Workload, rule: str) -> Ordinary:
    bag = _bag(fp.EmbeddingBag, workload)
    return Ordinary(bag, _our_optimizer(bag, rule), upstream(workload))


def our_collection(workload: Workload, rule: str, tables: int) -> Ordinary:
    model = fp.EmbeddingBagCollection(
        {f"t{i}": _bag(fp.EmbeddingBag, workload) for i in range(tables)}
    )
    return Ordinary(model, _our_optimizer(model, rule), upstream(workload, tables))


def torchs(workload: Workload, rule: str) -> Ordinary:
    bag = _bag(nn.EmbeddingBag, workload)
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.SparseAdam}[rule]
    return Ordinary(bag, kind(bag.parameters(), LR), upstream(workload))


class Fbgemm:
    """Updates inside backward. Its bounds check is off, and its width padded to a multiple of 4."""

    def __init__(self, workload: Workload, rule: str, tables: int = 1) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        logging.getLogger().setLevel(logging.WARNING)
        self.dim, padding = workload.dim, -workload.dim % 4
        spec = workload.rows, self.dim + padding, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
        self.model = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [spec] * tables,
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
        self.upstream = F.pad(upstream(workload, tables), (0, padding))

    def forward(self, batch: Batch) -> Tensor:
        return self.model(*batch)

    def step(self, batch: Batch) -> None:
        self.forward(batch).backward(self.upstream)

    def tables(self) -> list[Tensor]:
        return [table[:, : self.dim] for table in self.model.split_embedding_weights()]
