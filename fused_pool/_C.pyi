"""The native functions. Each takes records, and reads their fields by name.

A string in place of the result says why the call was declined. Nothing has then changed.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, dtype

from ._backends.idle import Lag
from ._backends.rules import Drift, Update
from ._core.bags import Bags, Lookup
from ._core.packed import Packed
from ._core.parts import Gradient
from ._index.map import Map

_Pair = tuple[Tensor, Tensor]

def pool(
    lookups: Sequence[Lookup], with_argmax: bool, use_mkl: bool, keeps_axes: bool, /
) -> tuple[Tensor, tuple[Tensor | None, ...]] | str:
    """`Backend.pool`. With ``keeps_axes``, ``[..., L]`` ids give ``[..., dim]``."""

def dots(grad: Tensor, table: Tensor, bags: Bags, /) -> Tensor | str: ...
def scores(queries: Tensor, table: Packed, /) -> Tensor | str:
    """``queries @ table.T`` in float32."""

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

# A map of raw ids. A clock is a generation, less that at which the map was born.

_Found = tuple[Tensor, int, int, int]

def map_build(over: Map, clock: int, /) -> Any:
    """The handle for the record's tensors. It is the record's own, if that has the same ids."""

def map_counts(own: Map, /) -> tuple[int, int]:
    """The ids that have a row, and those that have lost one."""

def map_is_current(own: Map, /) -> bool | str: ...
def map_find(own: Map, ids: Tensor, padding: int | None, /) -> _Found | str: ...
def map_plan(
    own: Map, ids: Tensor, padding: int | None, kind: int, threshold: int, gone: Any, clock: int, /
) -> tuple[_Found, int, Any] | str: ...
def map_claim(own: Map, number: int, /) -> str | None:
    """`RuntimeError` if the plan is out of date. One that moves ids must be claimed first."""

def map_apply(own: Map, number: int, rows: Tensor, clock: int, /) -> str | None: ...
def map_older_than(own: Map, batches: int, /) -> Tensor | str: ...
def map_births(own: Map, rows: Tensor, /) -> Tensor | str: ...
def map_departures(own: Map, /) -> Tensor: ...
def ids_checksum(ids: Tensor, recency: Tensor, /) -> int | str: ...
def add_candidates(candidates: Tensor, pairs: Tensor, /) -> str | None: ...
def draw_rows(table: Tensor, rows: Tensor, ids: Tensor, seed: int, std: float, /) -> str | None: ...

# The stages of a sharded call, whose records are in fused_pool/distributed.

def request(askings: Sequence[Any], ranks: int, /) -> tuple[Any, ...] | str: ...
def reply(message: Tensor, layout: Any, served: Sequence[Any], /) -> _Pair | str: ...
def combine(
    replies: Sequence[Tensor], layout: Any, widths: Sequence[int], uses: Sequence[Any], /
) -> Tensor | str: ...
def spread(
    grad: Tensor, layout: Any, widths: Sequence[int], uses: Sequence[Any], /
) -> _Pair | str: ...
