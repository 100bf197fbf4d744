"""The native functions. Each takes records, and reads their fields by name.

A string in place of the result says why the call was declined. Nothing has then changed.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, dtype

from ._backends.idle import Lag
from ._backends.rules import Drift, Update
from ._core.bags import Bags, Lookup
from ._core.parts import Gradient

_Pair = tuple[Tensor, Tensor]

def pool(
    lookups: Sequence[Lookup], with_argmax: bool, use_mkl: bool, keeps_axes: bool, /
) -> tuple[Tensor, tuple[Tensor | None, ...]] | str:
    """`Backend.pool`. With ``keeps_axes``, ``[..., L]`` ids give ``[..., dim]``."""

def dots(grad: Tensor, table: Tensor, bags: Bags, /) -> Tensor | str: ...
def check_bounds(bags: Bags, /) -> str | None: ...
def accumulate(gradients: Sequence[Gradient], use_mkl: bool, /) -> tuple[Any, ...] | str:
    """Each gradient as a dense tensor or, if it is sparse, as its indices and values."""

def keep(gradients: Sequence[Gradient], /) -> tuple[Gradient, ...] | str:
    """The same gradients, all of whose parts must be products, with copies of their tensors."""

def step(updates: Sequence[Update], /) -> str | None: ...
def advance(sums: Tensor | None, drift: Drift, oldest: int, dtype: dtype, /) -> _Pair | str | None:
    """The float64 sums of each age up to the oldest after one more step, and their `Lag.lines`.

    Before the first step the sums are None. It gives None if a series' error could exceed the
    dtype's epsilon of its value.
    """

def catch_up(lag: Lag, ids: Sequence[Tensor], first: int, end: int, /) -> str | None: ...

# The stages of a sharded call, whose records are in fused_pool/distributed.

def request(askings: Sequence[Any], ranks: int, /) -> tuple[Any, ...] | str: ...
def reply(message: Tensor, layout: Any, served: Sequence[Any], /) -> _Pair | str: ...
def collect(
    message: Tensor, layout: Any, learners: Sequence[Any], grads: Sequence[Tensor], /
) -> tuple[_Pair, ...] | str: ...
def combine(
    replies: Sequence[Tensor], layout: Any, widths: Sequence[int], uses: Sequence[Any], /
) -> Tensor | str: ...
def spread(
    grad: Tensor, layout: Any, widths: Sequence[int], uses: Sequence[Any], /
) -> _Pair | str: ...
