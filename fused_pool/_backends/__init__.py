"""The back ends, and the choice of one for each call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.bags import Lookup, Options, stored
from .._core.modes import SUM, Mode
from .._core.parts import Product, Rows
from .base import Backend
from .cusparse import Cusparse
from .mkl import Mkl
from .native import Native
from .triton import Triton

BACKENDS: dict[str, Backend] = {x.name: x() for x in (Native, Mkl, Triton, Cusparse, Backend)}
NATIVE = (None, "native")  # the names under which a CPU call may go straight to our kernels


def available_backends() -> list[str]:
    """Return the names that ``backend=`` accepts here.

    ``python -m fused_pool`` also prints why each of the others is unavailable.

    >>> "native" in available_backends()
    True
    """
    return [name for name, backend in BACKENDS.items() if backend.unavailable() is None]


def check_name(name: str | None) -> None:
    if name is not None and not (isinstance(name, str) and name in BACKENDS):
        raise ValueError(f"backend is {name!r}; expected None or one of {', '.join(BACKENDS)}")


def default(tensor: Tensor) -> Backend:
    if tensor.is_cpu:
        return BACKENDS["native"]
    for backend in BACKENDS["triton"], BACKENDS["cusparse"]:
        is_allowed = backend.deterministic or not torch.are_deterministic_algorithms_enabled()
        if is_allowed and not (backend.refusal(tensor, SUM) or backend.load()):
            return backend
    return BACKENDS["torch"]


def choose(name: str | None, table: Tensor, mode: Mode) -> Backend:
    """The default for the table's device, or the named back end if it can serve the call."""
    if name is None:
        return default(table)
    check_name(name)
    backend = BACKENDS[name]
    if reason := backend.refusal(table, mode):
        raise ValueError(f"backend {name!r} cannot serve this call: {reason}")
    if reason := backend.load():
        raise RuntimeError(f"backend {name!r} is unavailable: {reason}")
    backend.alert_if_nondeterministic()
    return backend


def choose_many(options: Sequence[Options], table: Tensor) -> Backend:
    """The back end for the features of one call, whose tables share a device and a dtype."""
    if {x.backend for x in options} == {None}:
        return default(table)
    first, *others = {choose(x.backend, table, x.mode) for x in set(options)}
    return _Mixed() if others else first


class _Mixed(Backend):
    """Hands each feature of a call to the back end that it names."""

    def _pool_one(self, lookup: Lookup, with_argmax: bool) -> tuple[Tensor, Tensor | None]:
        backend = choose(lookup.options.backend, stored(lookup.table), lookup.options.mode)
        out, (argmax,) = backend.pool([lookup], with_argmax)
        return out, argmax

    def _multiply_one(self, product: Product) -> Rows:
        backend = choose(product.options.backend, product.grad, product.options.mode)
        return backend.multiply([product])[0]
