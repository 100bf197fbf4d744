"""A trainer and a server in two processes, which exchange changed rows through a folder."""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import fused_pool as fp


def build() -> nn.Sequential:
    return nn.Sequential(fp.HashedEmbeddingBag(200_000, 32, init_std=0.01), nn.Linear(32, 1))


def made_up_batch() -> tuple[Tensor, Tensor]:
    """Users' raw ids, of whom a few come often, and whether each clicked."""
    users = (10**6 ** torch.rand(1024, 1)).long()
    return users * 0x1234_5678_9AB, (users % 3 == 0).float()


def train(folder: Path, updates: int) -> None:
    model = build()
    optimizer = fp.optim.RowwiseAdagrad(model.parameters(), lr=0.3, defer=True)
    publisher = fp.sync.Publisher(model, bits=8)
    for number in range(updates):
        for _ in range(5 if number else 200):
            ids, clicks = made_up_batch()
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(ids), clicks).backward()
            optimizer.step()
        model[0].expire(older_than=200)  # type: ignore[operator]
        save_file(publisher.changes(), draft := folder / "draft")
        draft.rename(folder / f"{number}.safetensors")  # so that no reader finds half a file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=6)
    updates = parser.parse_args().updates
    served = fp.quantize(build().eval())
    subscriber = fp.sync.Subscriber(served)
    with tempfile.TemporaryDirectory() as name:
        trainer = multiprocessing.get_context("spawn").Process(
            target=train, args=(Path(name), updates)
        )
        trainer.start()
        for number in range(updates):
            path = Path(name, f"{number}.safetensors")
            while trainer.is_alive() and not path.exists():
                time.sleep(0.01)  # a real server's other threads go on answering
            subscriber.apply(load_file(path))
            ids, clicks = made_up_batch()
            right = ((served(ids) > 0) == clicks).float().mean()
            print(f"update {number}: {path.stat().st_size // 1000} kB, {right:.0%} right")
        trainer.join()


if __name__ == "__main__":
    main()
