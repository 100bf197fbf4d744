"""Averages the gradients of replicated tables over the ranks."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import default
from .._core import ranks
from .._core.bags import row_sparse, sum_dtype
from .._core.parts import Gradient, Rows, unpadded
from .._grad.decay import Decay
from .._grad.deferred import stand_in, unmultiplied
from .._grad.pending import Pending
from .._grad.rows import checked_gradient
from .._weight import record
from .._weight.guard import guard
from .._weight.shard_tensor import shard_of

_NONE, _DENSE = -1, -2  # in place of a number of rows


class _Kind(NamedTuple):
    """What a rank tells the others of one gradient."""

    rows: int = _NONE  # how many the gradient lists
    is_deferred: bool = False
    is_dense: bool = False  # it is deferred, and its other rows are zeros to an optimizer
    has_decay: bool = False
    decay: float = 0  # the factor of its L2 term


def is_fused(parameter: Tensor) -> bool:
    return bool((claim := record.read(parameter).claim()) and claim.is_fused)


def _checked(parameter: Tensor) -> tuple[_Kind, Rows | None]:
    if shard_of(parameter):
        raise ValueError("a sharded table's gradient is already the mean; leave it out")
    if record.read(parameter).is_hashed:
        raise ValueError(
            "a hashed table's replicas give one id different rows; use fused_pool.distributed.shard"
        )
    if parameter.grad is None:
        return _Kind(), None
    if (pending := unmultiplied(parameter.grad)) and pending.value.shape == parameter.shape:
        decay, is_dense = pending.decay, not pending.is_sparse()
        if (not decay or decay.weight.is_current_in(parameter)) and (listed := pending.listed()):
            rows, factor = unpadded(listed, len(parameter)), float(decay.factor) if decay else 0
            return _Kind(len(rows.values), True, is_dense, bool(decay), factor), rows
    grad = checked_gradient(parameter)
    return (_Kind(len(grad.values)), grad) if isinstance(grad, Rows) else (_Kind(_DENSE), None)


def _gradient(parameter: Tensor, rows: Rows, kinds: list[_Kind]) -> Tensor:
    """The new ``.grad``, from the mean of the rows. It is deferred if any rank's was."""
    shape, dtype = parameter.shape, parameter.grad_dtype or parameter.dtype
    if not any(x.is_deferred for x in kinds):
        return row_sparse(rows.indices, rows.values.to(dtype), shape)
    mean, decay = Gradient((rows,), shape, dtype, not any(x.is_dense for x in kinds)), None  # type: ignore[arg-type]
    if any(x.has_decay for x in kinds):
        factor = rows.values.new_tensor(sum(x.decay for x in kinds) / len(kinds))
        decay = Decay(factor, guard(parameter).snapshot())
    pending = Pending(mean, own := record.hold(parameter), decay)
    own.is_looked_up = True  # perhaps only by another rank, but all must take the same steps
    pending.replace(rows)  # which are sorted already
    return stand_in(pending)


def _padded_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes, padded to a multiple of 8 so that whatever follows is aligned."""
    data = tensor.new_empty(0) if tensor.numel() == 0 else tensor.contiguous().view(-1)
    data = data.view(torch.uint8)
    return torch.cat([data, data.new_zeros(4)]) if len(data) % 8 else data


def _row_bytes(parameter: Tensor) -> int:
    return parameter.shape[1:].numel() * sum_dtype(parameter.dtype).itemsize


def _mean_rows(
    sparse: list[tuple[Tensor, Rows | None, list[int]]], group: ranks.Group
) -> list[Rows]:
    """The mean of each sparse gradient. An item is a parameter, its rows, and each rank's count."""
    world = dist.get_world_size(group)
    sizes = [
        [size for p, _, n in sparse for size in (8 * n[rank], -(-n[rank] * _row_bytes(p) // 8) * 8)]
        for rank in range(world)
    ]
    device = ranks.carrier([p for p, _, _ in sparse], group)
    parts = [_padded_bytes(x).to(device) for _, rows, _ in sparse for x in rows or ()]
    own = torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *parts])
    buffers = ranks.gather_ragged(own, list(map(sum, sizes)), group)
    fields = [x.split(own) for x, own in zip(buffers, sizes, strict=True)]

    means = []
    for i, (parameter, _, counts) in enumerate(sparse):
        indices = torch.cat([own[2 * i] for own in fields]).to(parameter.device).view(torch.int64)
        width = _row_bytes(parameter)
        data = [own[2 * i + 1][: n * width] for own, n in zip(fields, counts, strict=True)]
        values = torch.cat(data).to(parameter.device).view(sum_dtype(parameter.dtype))
        values = values.view(len(indices), *parameter.shape[1:])
        # Every rank adds the same rows in the same order.
        indices, values = default(values).coalesce(indices[None], values, len(parameter))
        means.append(Rows(indices, values.div_(world)))
    return means


@torch.no_grad()
def average_gradients(parameters: Tensor | Iterable[Tensor], group: ranks.Group = None) -> None:
    """Replace each gradient by its mean over the ranks, sending only the rows that were touched.

    Every rank gets the same bits, as sorted, distinct rows. A missing gradient counts as zero, and
    stays missing only if no rank has one. A deferred one stays deferred, and one that is dense on
    any rank is all-reduced. For a fused table, the step that follows is a collective too.

    Raises:
        ValueError: on every rank, with no gradient changed, for a hashed or sharded table, or if
            the ranks list different parameters. A malformed gradient raises everywhere too.

    >>> average_gradients(fp.EmbeddingBag(10, 4, sparse=True).parameters())  # after backward()
    """
    world, device = dist.get_world_size(group), ranks.device_of(group)
    with ranks.together(group):
        listed = list(dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters))
        checked = list(map(_checked, listed))
    shapes = repr([(p.shape, p.dtype) for p in listed]).encode()
    summary = torch.tensor([len(listed), zlib.crc32(shapes)], device=device)
    if any(not torch.equal(other, summary) for other in ranks.gather(summary, group)):
        raise ValueError(
            "the ranks must list parameters of the same shapes and dtypes, in one order"
        )
    if not listed:
        return
    own = torch.tensor([kind for kind, _ in checked], dtype=torch.float64, device=device)
    told = torch.stack(ranks.gather(own, group), 1).tolist()
    kinds = {p: [_Kind(*x) for x in each] for p, each in zip(listed, told, strict=True)}

    sparse, results = [], {}
    for parameter, (_, rows) in zip(listed, checked, strict=True):
        if _DENSE in (counts := [int(x.rows) for x in kinds[parameter]]):
            dense = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dense = dense.to_dense().to(parameter.grad_dtype or parameter.dtype)
            mean = (dense / world).contiguous().to(ranks.carrier([dense], group))
            dist.all_reduce(mean, group=group)
            results[parameter] = mean.to(dense.device)
        elif max(counts) > _NONE:
            sparse.append((parameter, rows, [max(n, 0) for n in counts]))
    means = _mean_rows(sparse, group) if sparse else []
    for (parameter, _, _), rows in zip(sparse, means, strict=True):
        results[parameter] = _gradient(parameter, rows, kinds[parameter])
    for parameter, mean in results.items():
        parameter.grad = mean
    for parameter in filter(is_fused, listed):
        record.read(parameter).averaged_over = group or dist.group.WORLD
