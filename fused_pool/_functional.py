"""The public functions."""

from typing import Any

from torch import Tensor
from torch.fx import Proxy

from ._backends import check_name
from ._core.arrays import Array
from ._core.bags import Options
from ._core.forms import (
    Call,
    Ids,
    check_renorm,
    drop_in_offsets,
    read_call,
    read_options,
    shaped,
    unpooled_options,
)
from ._pool import direct, route


def embedding_seq_pool(
    ids: Ids,
    weight: Tensor,
    offsets: Array | None = None,
    *,
    lengths: Array | None = None,
    mode: str = "sum",
    padding_idx: int | None = None,
    per_sample_weights: Array | None = None,
    sparse: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Look up each id's row of ``weight`` (``[rows, D]``) and pool each bag into one vector.

    ============================  =================  ===========================  ============
    ids                           with               meaning                      result
    ============================  =================  ===========================  ============
    ``[N]``                       ``offsets [B+1]``  CSR row pointers, 0 to N     ``[B, D]``
    ``[N]``                       ``lengths [B]``    consecutive bags             ``[B, D]``
    ``[..., L]``                  neither            one bag per last axis        ``[..., D]``
    ``[B, L]``                    ``lengths [B]``    padded rows                  ``[B, D]``
    ``[N, K]`` or ``[N, K, 1]``   ``offsets [B+1]``  K slots, pooled apart        ``[B, K*D]``
    jagged nested tensor          neither            its components               ``[B, D]``
    lists, or a list column       neither            its lists; a null is empty   ``[B, D]``
    SciPy or torch CSR            neither            its rows; values as weights  ``[B, D]``
    ============================  =================  ===========================  ============

    Args:
        mode: with per-id weights w, ``"sum"`` is Σ w·x, ``"mean"`` is Σ w·x / Σ w, ``"sqrtn"`` is
            Σ w·x / √(Σ w²), and ``"max"`` is the elementwise maximum, which takes no weights.
            An empty bag or a zero divisor gives zeros.
        padding_idx: a row whose ids are left out of every sum. Negative counts from the end.
        per_sample_weights: floats shaped like ``ids``.
        sparse: give ``weight`` a COO gradient of sorted, distinct rows.
        backend: one of `available_backends`, or None for the device's default.

    Raises:
        IndexError: an id is outside the table.
        ValueError: a shape, offset, length, device or option is wrong.
        TypeError: a type or dtype is wrong.

    >>> weight = torch.tensor([[1.0], [10.0], [100.0]])
    >>> embedding_seq_pool(torch.tensor([0, 2, 1]), weight, torch.tensor([0, 2, 3])).tolist()
    [[101.0], [10.0]]
    """
    options, weights = read_options(mode, sparse, False, backend), per_sample_weights
    out = direct.pool([(weight, ids, offsets, lengths, weights, False, padding_idx, options)])
    if out is not None:
        return out
    if tracer := _fx_tracer(ids, weight, offsets, lengths, weights):
        how = {"lengths": lengths, "mode": mode, "padding_idx": padding_idx, "sparse": sparse}
        how |= {"per_sample_weights": weights, "backend": backend}
        return tracer.create_proxy("call_function", embedding_seq_pool, (ids, weight, offsets), how)
    return _pool(Call(ids, offsets, lengths, weights, False), weight, options, padding_idx)


def embedding_bag(
    input: Ids,
    weight: Tensor,
    offsets: Array | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """A drop-in for `torch.nn.functional.embedding_bag`, with its arguments and defaults.

    ``input`` is ``[N]`` with ``offsets`` (``[B]``, or ``[B+1]`` with ``include_last_offset``),
    or without them ``[..., L]``, jagged, lists or CSR. The result is ``[B, D]`` or ``[..., D]``.
    Modes and errors are those of `embedding_seq_pool`.

    >>> embedding_bag(torch.tensor([[0, 1]]), torch.tensor([[1.0], [3.0]])).tolist()
    [[2.0]]
    """
    weights, open_end = per_sample_weights, not include_last_offset
    options = read_options(mode, sparse, scale_grad_by_freq, backend)
    if max_norm is None and not scale_grad_by_freq:
        out = direct.pool([(weight, input, offsets, None, weights, open_end, padding_idx, options)])
        if out is not None:
            return out
    if tracer := _fx_tracer(input, weight, offsets, weights):
        given = input, weight, offsets, max_norm, norm_type, scale_grad_by_freq, mode, sparse
        rest = weights, include_last_offset, padding_idx
        return tracer.create_proxy(
            "call_function", embedding_bag, given + rest, {"backend": backend}
        )
    call = Call(input, drop_in_offsets(input, offsets), None, weights, open_end)
    renorm = None if max_norm is None else (max_norm, norm_type)
    return _pool(call, weight, options, padding_idx, renorm)


def embedding(
    input: Ids,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    backend: str | None = None,
) -> Tensor:
    """A drop-in for `torch.nn.functional.embedding`, with its arguments and defaults.

    ``input`` has ids in any shape, and the result is ``[*input.shape, D]``. The padding id gives
    its stored row, which gets no gradient. Errors are those of `embedding_seq_pool`.

    >>> embedding(torch.tensor([[1, 0]]), torch.tensor([[1.0], [3.0]])).tolist()
    [[[3.0], [1.0]]]
    """
    options = unpooled_options(sparse, scale_grad_by_freq, backend)
    if max_norm is None:
        out = direct.pool([(weight, input, None, None, None, False, padding_idx, options)])
        if out is not None:
            return out
    if tracer := _fx_tracer(input, weight):
        given = input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return tracer.create_proxy("call_function", embedding, given, {"backend": backend})
    renorm = None if max_norm is None else (max_norm, norm_type)
    return _pool(Call(input, None, None, None, False), weight, options, padding_idx, renorm)


def _fx_tracer(*arguments: Any) -> Any:
    """The tracer, if `torch.fx.symbolic_trace` is making the call."""
    for argument in arguments:
        if isinstance(argument, Proxy):
            return argument.tracer
    return None


def _pool(call: Call, table: Tensor, options: Options, padding: Any, renorm: Any = None) -> Tensor:
    check_name(options.backend)
    lookup = read_call(call, table, options, padding)
    if renorm is not None:
        check_renorm(*renorm)
        route.renormalise(lookup, *renorm)
    return shaped(route.pool(lookup), lookup, call.ids)
