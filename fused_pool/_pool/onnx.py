"""The ONNX route: tensor operations that ONNX has, with no loop and no size that depends on values.

ONNX cannot raise, so bad input is turned into a row past the table, which a runtime should refuse.
onnxruntime's CUDA provider reads zeros there, so the result is made NaN as well.
"""

import torch
from torch import Tensor

from .._core.bags import Lookup, sum_dtype
from .._core.entries import locate
from .._core.modes import UNPOOLED


def pool(lookup: Lookup) -> Tensor:
    table, weights, bags, (mode, *_) = lookup.as_product()
    (rows, dim), dtype, (bag, faults) = table.shape, sum_dtype(table.dtype), locate(bags)
    ids = bags.ids.long().flatten()
    used = (ids != bags.padding) | (ids < 0)
    if (listed := bags.listed()) is not None:
        used = used & listed.flatten()
    ids = torch.where((faults > 0) | (used & (ids < 0)), rows, torch.where(used, ids, 0))
    bag, used, values = bag[:, None], used[:, None], table.index_select(0, ids).to(dtype)

    def sums(x: Tensor) -> Tensor:
        zeros = x.new_zeros((bags.size(), x.shape[1]))
        return zeros.scatter_add(0, bag.expand(-1, x.shape[1]), torch.where(used, x, 0))

    factors = used.double() if weights is None else weights.flatten()[:, None].double()
    if mode is UNPOOLED:
        out = torch.where(used, values, 0)
    elif mode.is_max:
        out = values.new_full((bags.size(), dim), -torch.inf)
        out = out.scatter_reduce(0, bag.expand(-1, dim), values.where(used, -torch.inf), "amax")
        out = torch.where(sums(factors) == 0, 0, out) + sums(values.where(values.isnan(), 0))
    else:
        out = sums(values if weights is None else values * factors.to(dtype))
    if mode.denominator is not None:
        out = mode.denominator.divide(out, sums(mode.denominator.term(factors))[:, 0])
    return torch.where(faults + (ids >= rows).sum() > 0, torch.nan, out).to(table.dtype)
