"""The two public functions, and the path that they share with the module."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler

from . import _eager, _ops
from ._backends import check_name
from ._bags import HALF_DTYPES, MODES, NO_PADDING, Bags, Options
from ._eager import is_eager, record
from ._extension import direct_pool
from ._forms import Array, Ids, check_mode, check_table, drop_in_offsets, padding_row, read_bags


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

    Example:
        >>> weight = torch.tensor([[1.0], [10.0], [100.0]])
        >>> embedding_seq_pool(torch.tensor([0, 2, 1]), weight, torch.tensor([0, 2, 3])).tolist()
        [[101.0], [10.0]]
    """
    call = ids, weight, offsets, lengths, per_sample_weights, False, padding_idx
    if backend is None and (out := shortcut(*call, mode, sparse)) is not None:
        return out
    return _pool(*call, Options(mode, bool(sparse), False, backend))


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
    or without them ``[..., L]``, jagged or CSR. The result is ``[B, D]`` or ``[..., D]``. Modes and
    errors are those of `embedding_seq_pool`.
    """
    call = input, weight, offsets, None, per_sample_weights, not include_last_offset, padding_idx
    is_usual = backend is None and max_norm is None and not scale_grad_by_freq
    if is_usual and (out := shortcut(*call, mode, sparse)) is not None:
        return out
    options = Options(mode, bool(sparse), bool(scale_grad_by_freq), backend)
    return pool_like_torch(*call, options, None if max_norm is None else (max_norm, norm_type))


def _direct_padding(
    ids: Ids, table: Tensor, offsets: Any, weights: Any, padding_idx: int | None, mode: str
) -> int | None:
    """The padding row, or None if the extension may not be called directly."""
    if not (
        is_eager(table, ids, weights)
        and table.is_cpu
        and type(mode) is str
        and mode in MODES
        and ((axes := ids.dim()) == 1 or (axes == 2 and offsets is None))
        and not profiler._is_profiler_enabled
        and not table.is_neg()
        and (weights is None or not weights.is_neg())
    ):
        return None
    if padding_idx is None:
        return NO_PADDING
    is_row = type(padding_idx) is int and table.dim() == 2 and 0 <= padding_idx < table.shape[0]
    return padding_idx if is_row else None


def shortcut(
    ids: Ids,
    table: Tensor,
    offsets: Any,
    lengths: Any,
    weights: Any,
    open_end: bool,
    padding_idx: int | None,
    mode: str,
    sparse: bool,
) -> Tensor | None:
    """The result of an ordinary call on the CPU, or None if it must take the full path.

    Checks in Python take longer than a small batch does. The extension makes them all again, so
    it is tried first, and the full path then only runs to say what it refused.
    """
    if (padding_idx := _direct_padding(ids, table, offsets, weights, padding_idx, mode)) is None:
        return None
    learns = table.requires_grad and torch.is_grad_enabled()
    if learns and mode == "max":
        return None
    if weights is not None and weights.dtype in HALF_DTYPES and weights.is_contiguous():
        weights = weights.float()
    out = direct_pool(table, weights, ids, offsets, lengths, open_end, padding_idx, MODES[mode])
    if learns and out is not None:
        bags = Bags(ids, offsets, lengths, open_end, padding_idx)
        return record(table, (out, None, weights, bags, Options(mode, bool(sparse), False, None)))
    return out


def packed_shortcut(
    bag: Any, ids: Ids, offsets: Any, lengths: Any, weights: Any, open_end: bool
) -> Tensor | None:
    """`shortcut` for a quantised module."""
    table, mode, padding = bag._buffers["weight"], bag.mode, bag.padding_idx
    if (padding := _direct_padding(ids, table, offsets, weights, padding, mode)) is None:
        return None
    call = table, weights, ids, offsets, lengths, open_end, padding, MODES[mode]
    return direct_pool(*call, bag.bits, bag._like)


def pool_like_torch(
    ids: Ids,
    table: Tensor,
    offsets: Array | None,
    lengths: Array | None,
    weights: Array | None,
    open_end: bool,
    padding_idx: int | None,
    options: Options,
    renorm: tuple[float, float] | None,
) -> Tensor:
    offsets = drop_in_offsets(ids, offsets)
    return _pool(ids, table, offsets, lengths, weights, open_end, padding_idx, options, renorm)


def _pool(
    ids: Ids,
    table: Tensor,
    offsets: Array | None,
    lengths: Array | None,
    weights: Array | None,
    open_end: bool,
    padding_idx: int | None,
    options: Options,
    renorm: tuple[float, float] | None = None,
) -> Tensor:
    check_table(table)
    check_options(options)
    padding = padding_row(padding_idx, table.shape[0])
    bags, weights, shape = read_bags(
        ids, offsets, lengths, weights, open_end, padding, options.mode, table
    )
    if renorm is not None:
        check_renorm(*renorm)
        renormalise(table, *renorm, bags, options)
    if options.sparse and traces_backward(table):
        out = _untraced_pool(table, weights, bags, options)
    else:
        out = _eager.pool(table, weights, bags, options)
    return out if shape is None else out.view(shape)


def check_options(options: Options) -> None:
    check_mode(options.mode)
    check_name(options.backend)
    if options.by_frequency and options.mode == "max":
        raise ValueError("mode 'max' does not support scale_grad_by_freq")


def check_renorm(max_norm: float, norm_type: float) -> None:
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(f"max_norm = {max_norm} and norm_type = {norm_type} must be positive")


def renormalise(
    table: Tensor, max_norm: float, norm_type: float, bags: Bags, options: Options
) -> None:
    _ops.renorm_(table.detach(), float(max_norm), float(norm_type), *bags, *options)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(table)


def traces_backward(table: Tensor) -> bool:
    """Whether torch.compile would trace the table's gradient, which it cannot for a sparse one."""
    return (
        torch.compiler.is_dynamo_compiling()
        and not _eager.is_exporting()
        and table.requires_grad
        and torch.is_grad_enabled()
    )


# Unlike torch.compiler.disable, this does not import the compiler, and Triton with it.
_untraced_pool = torch._disable_dynamo(_eager.pool)
