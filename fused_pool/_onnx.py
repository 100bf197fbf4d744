"""Pooling in tensor operations that ONNX has, with no loop and no size that depends on values.

ONNX cannot raise, so bad input is turned into a row past the table, which runtimes refuse.
"""

import torch
from torch import Tensor

from ._backends.tensor_ops import divided
from ._bags import SCALED_MODES, Bags, sum_dtype
from ._packed import Packed, unpack


def is_exporting() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def _bag_of_each(bags: Bags) -> tuple[Tensor, Tensor, Tensor]:
    """Each position's bag, whether it lies in it, and the number of faults in the bounds."""
    ids, offsets, lengths = bags.ids.long(), bags.offsets, bags.lengths
    places, everywhere = torch.arange(ids.shape[-1]), torch.ones_like(ids, dtype=torch.bool)
    if offsets is None and ids.dim() > 1:
        bag = torch.arange(bags.size())[:, None].expand(-1, ids.shape[-1])
        if lengths is None:
            return bag, everywhere, ids.new_zeros(())
        return bag, places < lengths[:, None], ((lengths < 0) | (lengths > ids.shape[1])).sum()
    total = ids.new_full((1,), ids.shape[0])
    offsets = bags.closed_offsets()
    faults = torch.cat([offsets[:1] != 0, offsets[-1:] != total, offsets[1:] < offsets[:-1]]).sum()
    # A line's bag is the number of bags that have ended by then.
    ends = offsets[1:].clamp(min=0).minimum(total)
    marks = ids.new_zeros(ids.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends))
    bag = marks.cumsum(0)[:-1]
    return bag if ids.dim() == 1 else bag[:, None] * ids.shape[1] + places, everywhere, faults


def pool(table: Tensor | Packed, weights: Tensor | None, bags: Bags, mode: str) -> Tensor:
    (rows, dim), dtype = table.shape, sum_dtype(table.dtype)
    with torch.device(table.device):
        bag, listed, faults = _bag_of_each(bags)
    ids = bags.ids.long().flatten()
    used = listed.flatten() & ((ids != bags.padding) | (ids < 0))
    ids = torch.where((faults > 0) | (used & (ids < 0)), rows, torch.where(used, ids, 0))
    values = unpack(table, ids) if isinstance(table, Packed) else table.index_select(0, ids)
    bag, used, values = bag.flatten()[:, None], used[:, None], values.to(dtype)

    def sums(x: Tensor) -> Tensor:
        zeros = x.new_zeros((bags.size(), x.shape[1]))
        return zeros.scatter_add(0, bag.expand(-1, x.shape[1]), torch.where(used, x, 0))

    mass = used.double() if weights is None else weights.flatten()[:, None].double()
    if mode == "max":
        out = values.new_full((bags.size(), dim), -torch.inf)
        out = out.scatter_reduce(0, bag.expand(-1, dim), values.where(used, -torch.inf), "amax")
        out = torch.where(sums(mass) == 0, 0, out) + sums(values.where(values.isnan(), 0))
    else:
        out = sums(values if weights is None else values * mass.to(dtype))
    if mode in SCALED_MODES:
        out = divided(out, sums(mass if mode == "mean" else mass * mass)[:, 0], mode)
    return out.to(table.dtype)
