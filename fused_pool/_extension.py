"""Loads the compiled operators and holds their process-wide settings."""

import os
import sys
from typing import Any, TypeVar

import torch

from . import _torch

if "t" in getattr(sys, "abiflags", ""):  # it would load an extension from another Python, and crash
    raise ImportError("fused_pool does not support free-threaded Python; use a standard one")

try:
    from . import _C
except ImportError as error:
    raise ImportError(
        f"fused_pool's compiled extension did not load under torch {torch.__version__} ({error}). "
        "It needs torch 2.11 or later. In a checkout, build it with `make` or `pip install -e .`."
    ) from error

kernels = _C
_T = TypeVar("_T")
_ERRORS = {"IndexError": IndexError, "ValueError": ValueError}  # as csrc/cpu/errors.h names them


def accepted(result: _T | str) -> _T:
    """The result of one of the `kernels`. Raises its reason if it has declined."""
    if isinstance(result, str):
        kind, _, message = result.partition(": ")
        raise _ERRORS[kind](message)
    return result


class _Operators:
    """Our native operators, by name, raising the same errors on every release of torch."""

    def __getattr__(self, name: str) -> Any:
        operator = _torch.bare(getattr(torch.ops.fused_pool, name).default)

        def call(*arguments: Any) -> Any:
            try:
                return operator(*arguments)
            except (RuntimeError, *_ERRORS.values()) as error:
                if (reason := str(error)).partition(": ")[0] not in _ERRORS:
                    raise
            return accepted(reason)

        vars(self)[name] = call
        return call


ops = _Operators()


def supported_isas() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    return ops._supported_isas().split()


def active_isa() -> str:
    return ops._active_isa()


def empty_cache() -> None:
    """Return the idle buffers that are kept for reuse to the system. Live tensors are untouched.

    >>> empty_cache()
    """
    ops._empty_cache()


def _apply_environment() -> None:
    if isa := os.environ.get("FUSED_POOL_ISA"):
        try:
            ops._use_isa(isa)
        except ValueError as error:
            raise ValueError(f"FUSED_POOL_ISA: {error}") from None
    if limit := os.environ.get("FUSED_POOL_CACHE_MB"):
        if not limit.isdecimal():
            raise ValueError(f"FUSED_POOL_CACHE_MB is {limit!r}; expected a whole number of MiB")
        ops._limit_cache(min(int(limit) << 20, 2**62))


_apply_environment()
