"""A long run of one table with given gradients, in float64 torch, float32 torch and fused.

Run by itself, it prints the figures of docs/idle-rows.md.
"""

import functools
import math

import pytest
import torch
from torch import nn, optim

import fused_pool as fp
from fused_pool._fuse import idle
from fused_pool._weight import gain

STEPS = 10_000
IDLE = 0, 1, 2, 5, 10, 30, 100, 300, 1_000, 3_000, STEPS  # the steps between a row's gradients
SIZES = 10.0 ** torch.arange(-10, 4, dtype=torch.float64)  # of the gradients, by column
SAMPLES = 64  # rows for each idle time, of which half start at zero
OLDEST = 1_000, 16_384  # as for a million rows, and as for the largest tables
RULES = {
    "AdamW": lambda own: optim.AdamW(own),
    "Adam": lambda own: optim.Adam(own),
    "AMSGrad": lambda own: optim.AdamW(own, amsgrad=True),
    "SGD": lambda own: optim.SGD(own, momentum=0.9, weight_decay=0.01, nesterov=True),
    "RMSprop": lambda own: optim.RMSprop(own, momentum=0.9, centered=True),
}


def schedule(group, step):
    """A warm-up and a cosine decay of the rate, with betas that cycle."""
    group["lr"] = 1e-3 * min((step + 1) / 300, 0.51 + 0.5 * math.cos(math.pi * step / STEPS))
    first = 0.9 + 0.05 * math.sin(step / 150)
    if "betas" in group:
        group["betas"] = first, 0.995 + 0.004 * math.cos(step / 400)
    else:
        group["momentum"] = first


def _ends(make, dtype, fuses):
    generator = torch.Generator().manual_seed(0)
    start = 0.1 * torch.randn(len(IDLE), SAMPLES, len(SIZES), generator=generator)
    start[:, ::2] = 0
    table = nn.Embedding.from_pretrained(start.flatten(0, 1).to(dtype, copy=True), freeze=False)
    optimizer, periods = make(table.parameters()), torch.tensor(IDLE).repeat_interleave(SAMPLES) + 1
    fusion = fuses and fp.fuse(table, optimizer)
    phases = torch.arange(len(periods)) % 4 % periods
    for step in range(STEPS + 4):
        schedule(optimizer.param_groups[0], step)
        ids = (step % periods == phases).nonzero()[:, 0]
        upstream = (torch.randn(len(ids), len(SIZES), generator=generator) * SIZES).float()
        optimizer.zero_grad()
        table(ids).backward(upstream.to(dtype))
        optimizer.step()
    way, states = str(fusion), optimizer.state[table.weight]
    tensors = {"weight": table.weight, **{k: x for k, x in states.items() if k != "step"}}
    return {k: x.detach().double().view(start.shape) for k, x in tensors.items()}, way


def error_ratios(name, oldest):
    """Our root-mean-square errors against float64 over float32 torch's, and how we stepped.

    The weight has one for each idle time, start and size of gradient, and a state one for each idle
    time. Errors that only denormal numbers make are left out, since we flush those.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gain, "_LARGE_ON_CPU", 1)
        patch.setattr(idle, "oldest_age", lambda table: oldest)
        ours, way = _ends(RULES[name], torch.float32, True)
    exact, torchs = _references(name)

    def error(x, key):
        if key == "weight":
            return (x[key] - exact[key]).unflatten(1, (-1, 2)).square().mean(1).sqrt()
        size = exact[key].abs().amax(1, keepdim=True).clamp(min=1e-30)
        return ((x[key] - exact[key]) / size).square().mean((1, 2)).sqrt()

    return {key: error(ours, key) / error(torchs, key).clamp(min=_floor(key)) for key in exact}, way


def _floor(key):
    return 0 if key == "weight" else torch.finfo().tiny / 1e-30


@functools.lru_cache(1)
def _references(name):
    return [_ends(RULES[name], dtype, False)[0] for dtype in (torch.float64, torch.float32)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in RULES:
        each = [error_ratios(name, oldest)[0] for oldest in OLDEST]
        weights = torch.stack([x.pop("weight") for x in each])
        states = torch.stack([x for own in each for x in own.values()])
        print(f"{name}: {weights.median():.2f}, {weights.max():.2f}, {states.max():.2f}")
