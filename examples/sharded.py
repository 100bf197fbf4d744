"""Trains a click model with sharded tables on made-up data, and resumes from its last checkpoint.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/sharded.py FOLDER
"""

import argparse
import gc
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # if DDP is the first to import it, it holds the group for good
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import fused_pool as fp

SAVE_EVERY = 40


class Clicks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = {  # on the meta device, so that no rank ever holds a whole table
            "history": fp.EmbeddingBag(200_000, 16, sparse=True, device="meta"),
            "user": fp.HashedEmbeddingBag(20_000, 16, init_std=0.1, device="meta"),
        }
        self.tables = fp.EmbeddingBagCollection(tables)
        self.dense = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        return self.dense(self.tables(features))[:, 0]


def made_up_batch(step: int) -> tuple[dict[str, Tensor], Tensor]:
    """It depends only on the step and the rank, so a resumed run sees the same data."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    ids = (200_000 ** torch.rand(512, 9, generator=generator)).long() - 1
    features = {"history": ids[:, 1:], "user": ids[:, :1] * 0x1234_5678_9ABC}
    return features, (ids[:, 0] % 3 == 0).float()


def train(folder: Path, steps: int) -> None:
    say = print if dist.get_rank() == 0 else lambda _: None
    torch.manual_seed(0)
    model = DistributedDataParallel(fp.distributed.shard_tables(Clicks()))
    optimizer = fp.optim.RowwiseAdagrad(model.parameters(), lr=0.1)
    done = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if done:
        fp.distributed.load(folder / str(done), model, optimizer)
        say(f"Resuming after step {done}")
    for step in range(done + 1, steps + 1):
        features, clicks = made_up_batch(step)
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(features), clicks)
        loss.backward()
        fp.optim.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 10 == 0:
            say(f"step {step}: loss {loss.item():.3f}")
        if step % SAVE_EVERY == 0 or step == steps:
            fp.distributed.save(folder / str(step), model, optimizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    # torchrun keeps its store across restarts, with the addresses of the dead ranks in it.
    store, rank, world = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    train(args.folder, args.steps)
    # Only if nothing else holds the group does this wait for gloo's threads. One that is still
    # freeing the last collective's tensors would abort or hang the exit.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
