"""Random values that depend on a row's number in the whole table, and not on how it is sharded."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.layout import Place
from .._extension import accepted, kernels

_AT_ONCE = 1 << 18  # elements


def fill(
    shard: Tensor, place: Place, seed: int, shaping: Callable[[Tensor], Tensor] | None = None
) -> None:
    """Fill a rank's rows with standard normal values, or with what ``shaping`` makes of them."""
    width = shard.shape[1:].numel()
    dtype = torch.float64 if shaping else shard.dtype
    for start in range(0, len(shard) if width else 0, step := _AT_ONCE // (width + 1) + 1):
        own = torch.arange(len(block := shard[start : start + step]), device="cpu")
        values = torch.empty(len(own), width, dtype=dtype, device="cpu")
        accepted(kernels.draw_rows(values, own, (own + start) * place.world + place.rank, seed, 1))
        block.copy_((shaping(values) if shaping else values).view(block.shape))


def redraw(
    shard: Tensor,
    place: Place,
    is_normal: bool,
    a: float,
    b: float,
    generator: torch.Generator | None,
) -> None:
    """A shard's ``normal_(a, b)`` or ``uniform_(a, b)``. It draws one seed from the generator."""
    if b < (0 if is_normal else a):
        raise ValueError(f"{a} and {b} are no {'mean and deviation' if is_normal else 'range'}")
    device = generator.device if generator else "cpu"
    seed = int(torch.randint(2**62, (), generator=generator, device=device))
    if is_normal:
        fill(shard, place, seed, lambda x: x.mul_(b).add_(a))
    else:
        fill(shard, place, seed, lambda x: torch.special.ndtr(x).mul_(b - a).add_(a))
