"""The joint norm of gradients that may lie on several ranks, without overflow."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._backends.base import widest_float
from .._core import ranks
from .._core.bags import HALF_DTYPES
from .._grad import norm
from .._weight.shard_tensor import shard_of

Shards = dict[ranks.Group, list[Tensor]]  # the sharded tables' parameters, by their group


def joint_norm(values: dict[Tensor, Tensor], shards: Shards, order: float) -> tuple[Tensor, float]:
    """The norm of all the values as one vector, as a tensor and a scale to multiply it by.

    The scale is 1 unless the values' powers leave their dtype's range. Then it is the largest
    magnitude among them.
    """
    total = _joint(values, shards, order)
    if math.isinf(order) or total.is_meta:
        return total, 1.0
    kind = torch.finfo(total.dtype)
    if (kind.tiny / kind.eps) ** (1 / order) < float(total) < math.inf:
        return total, 1.0
    if not 0 < (unit := float(_joint(values, shards, math.inf))) < math.inf:
        return total, 1.0
    return _joint(values, shards, order, unit).to(total.dtype), unit


def unread_norm(
    values: dict[Tensor, Tensor], shards: Shards, order: float
) -> tuple[Tensor, Tensor]:
    """The joint norm without a host sync, and again in float64, where no square overflows."""
    exact = _joint(values, shards, order, 1)
    is_double = any(x.real.dtype is torch.float64 for x in values.values())
    return exact if is_double else exact.float(), exact


def _norm(values: Tensor, order: float, unit: float | None) -> Tensor:
    if unit is not None:
        values = values.abs().to(widest_float(values.device)) / unit
    return norm.of_values(values, order, torch.float32 if values.dtype in HALF_DTYPES else None)


def _piece(dtensor: Any) -> tuple[tuple[ranks.Group, ...], Tensor]:
    """The process groups over which a DTensor is sharded, and this rank's local shard."""
    if any(how.is_partial() for how in dtensor.placements):
        return (), dtensor.full_tensor()
    axes = zip(dtensor.device_mesh.get_all_groups(), dtensor.placements, strict=True)
    return tuple(group for group, how in axes if not how.is_replicate()), dtensor.to_local()


def _joint(
    values: dict[Tensor, Tensor], shards: Shards, order: float, unit: float | None = None
) -> Tensor:
    norms, by_parameter, by_groups = [], {}, dict[Any, list[Tensor]]()
    together: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for parameter, x in values.items():
        if ranks.is_dtensor(x):
            groups, piece = _piece(x)
            by_groups.setdefault(groups, []).append(_norm(piece, order, unit))
        elif shard_of(parameter):
            by_parameter[parameter] = _norm(x, order, unit)
        elif unit == 1 and x.is_floating_point():
            together.setdefault((x.device, x.dtype), []).append(x)
        else:
            norms.append(_norm(x, order, unit))
    for (device, _), alike in together.items():
        norms += _torch.foreach_norm(alike, order, widest_float(device))
    for groups, alike in by_groups.items():
        local = torch.stack(alike)
        for group in groups:
            local = torch.cat(ranks.gather(local, group))
        norms.append(torch.linalg.vector_norm(local, order))
    for group, own in shards.items():
        dtype = functools.reduce(torch.promote_types, (p.dtype for p in own), torch.float32)
        zero = own[0].new_zeros((), dtype=dtype)
        local = torch.stack([by_parameter.get(p, zero).to(zero) for p in dict.fromkeys(own)])
        norms += torch.cat(ranks.gather(local.to(ranks.carrier([local], group)), group)).unbind()
    return torch.linalg.vector_norm(torch.stack([n.to(norms[0].device) for n in norms]), order)
