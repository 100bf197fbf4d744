"""Trains a model beside its twin on torch's tables, and compares the two."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tqdm import trange

Run = tuple[Any, torch.optim.Optimizer]  # a model that has `loss`, and its optimizer


def train(ours: Run, twin: Run, steps: int, batches: Callable[[int], Sequence[Any]]) -> None:
    """``batches`` gives a step's arguments of `loss`, for each model."""
    torch.sparse.check_sparse_tensor_invariants.disable()  # else torch's Adagrad warns about it
    losses, seconds = np.zeros((2, steps, 2))
    for step in trange(steps, desc="Training both"):
        for i, ((model, optimizer), batch) in enumerate(
            zip((ours, twin), batches(step), strict=True)
        ):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = model.loss(*batch)
            loss.backward()
            optimizer.step()
            seconds[step, i], losses[step, i] = time.perf_counter() - start, loss.item()

    show("", "fused_pool", "torch", first=True)
    for step in np.unique(np.linspace(0, steps - 1, 10).round().astype(int)):
        show(f"loss at step {step + 1}", *losses[step])
    medians = [statistics.median(column) for column in seconds.T]
    show("a whole step", *(f"{x * 1000:.1f} ms" for x in medians))
    show("speed-up", f"{medians[1] / medians[0]:.1f}×")
    show("largest gap in loss", f"{abs(np.diff(losses)).max():.1e}")


def show(title: str, *cells: float | str, first: bool = False) -> None:
    texts = (x if isinstance(x, str) else f"{x:.4f}" for x in cells)
    print("\n" * first + f"{title:28}" + "".join(f"{text:>12}" for text in texts))
