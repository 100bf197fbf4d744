"""The back ends, and the choice of one for each call."""

import torch
from torch import Tensor

from .._core.modes import SUM, Mode
from .base import Backend
from .cusparse import Cusparse
from .mkl import Mkl
from .native import Native
from .triton import Triton

BACKENDS: dict[str, Backend] = {x.name: x() for x in (Native, Mkl, Triton, Cusparse, Backend)}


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
        if is_allowed and not (backend.refusal(tensor, SUM) or backend.unavailable()):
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
    if reason := backend.unavailable():
        raise RuntimeError(f"backend {name!r} is unavailable: {reason}")
    backend.alert_if_nondeterministic()
    return backend
