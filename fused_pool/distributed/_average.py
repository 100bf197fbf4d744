"""The mean of replicated tables' gradients."""

import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import default
from .._core import ranks
from .._core.bags import row_sparse, sum_dtype
from .._core.parts import Rows
from .._grad.rows import checked_gradient
from .._weight import record

_NONE, _DENSE = -1, -2  # in place of a number of rows


def _checked(parameter: Tensor) -> Tensor | Rows | None:
    if record.read(parameter).is_shard:
        raise ValueError("a sharded table's gradient is already the mean; leave it out")
    if record.read(parameter).is_hashed:
        raise ValueError(
            "a hashed table's replicas give one id different rows; use fused_pool.distributed.shard"
        )
    return None if parameter.grad is None else checked_gradient(parameter)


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
    spare = max(*map(sum, sizes), 8) - sum(map(len, parts))
    parts.append(torch.zeros(spare, dtype=torch.uint8, device=device))
    buffers = ranks.gather(torch.cat(parts), group)
    fields = [x[: sum(own)].split(own) for x, own in zip(buffers, sizes, strict=True)]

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
    stays missing only if no rank has one. One that is dense on any rank is all-reduced.

    Raises:
        ValueError: on every rank, with no gradient changed, for a hashed or sharded table, or if
            the ranks list different parameters. A malformed gradient raises everywhere too.

    >>> average_gradients(fp.EmbeddingBag(10, 4, sparse=True).parameters())  # after backward()
    """
    world, device = dist.get_world_size(group), ranks.device_of(group)
    with ranks.together(group):
        listed = list(dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters))
        grads = list(map(_checked, listed))
    kinds = repr([(p.shape, p.dtype) for p in listed]).encode()
    summary = torch.tensor([len(listed), zlib.crc32(kinds)], device=device)
    if any(not torch.equal(other, summary) for other in ranks.gather(summary, group)):
        raise ValueError(
            "the ranks must list parameters of the same shapes and dtypes, in one order"
        )
    if not listed:
        return
    own = [_NONE if g is None else len(g.values) if isinstance(g, Rows) else _DENSE for g in grads]
    counts = torch.stack(ranks.gather(torch.tensor(own, device=device), group), 1).tolist()

    sparse, results = [], {}
    for parameter, grad, numbers in zip(listed, grads, counts, strict=True):
        if _DENSE in numbers:
            dense = torch.zeros_like(parameter) if grad is None else parameter.grad
            assert dense is not None
            dense = dense.to_dense().to(parameter.grad_dtype or parameter.dtype)
            mean = (dense / world).contiguous().to(ranks.carrier([dense], group))
            dist.all_reduce(mean, group=group)
            results[parameter] = mean.to(dense.device)
        elif max(numbers) > _NONE:
            assert not isinstance(grad, Tensor)
            sparse.append((parameter, grad, [max(n, 0) for n in numbers]))
    means = _mean_rows(sparse, group) if sparse else []
    for (parameter, _, _), rows in zip(sparse, means, strict=True):
        values = rows.values.to(parameter.grad_dtype or parameter.dtype)
        results[parameter] = row_sparse(rows.indices, values, parameter.shape)
    for parameter, mean in results.items():
        parameter.grad = mean
