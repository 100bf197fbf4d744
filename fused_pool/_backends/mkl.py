"""MKL's CSR product and axpy, loaded from its wheel on first use."""

import ctypes
import functools
import importlib.metadata
import os
import platform
import sys

import torch
from torch import Tensor

from .._core.modes import Mode
from .._extension import ops
from .native import Native

_IS_SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"
_TBB = "libtbb.so.12"


@functools.cache
def _library() -> str | None:
    """The path of the wheel's library. Finding it loads nothing."""
    try:
        files = importlib.metadata.files("mkl") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    paths = (file.locate() for file in files if file.name.startswith("libmkl_rt.so"))
    return next(filter(os.path.exists, map(str, paths)), None)


def _load(path: str) -> str:
    """Why MKL did not load, or an empty string."""
    if os.environ.get("MKL_THREADING_LAYER", "").upper() == "TBB":
        # MKL does not look for it beside itself, where pip puts it, and would end the process.
        beside = os.path.join(os.path.dirname(path), _TBB)
        try:
            ctypes.CDLL(beside if os.path.exists(beside) else _TBB)
        except OSError as error:
            return f"MKL_THREADING_LAYER asks for TBB, which did not load ({error})"
    return ops._load_mkl(path)


class Mkl(Native):
    """The MKL back end: our checks, grouping and threads around MKL's inner loops."""

    name = "mkl"
    use_mkl = True
    deterministic = False
    takes_quantised = False
    _failure: str | None = None  # of loading: None before it, and "" if it went well

    def unavailable(self) -> str | None:
        if not _IS_SUPPORTED:
            return "it needs x86-64 Linux"
        if _library() is None:
            return (
                "the mkl wheel is not installed: run `pip install mkl`, or install the [mkl] extra"
            )
        return self._failure or None

    def load(self) -> str | None:
        if self._failure is None and _IS_SUPPORTED and (path := _library()):
            self._failure = _load(path)
        return self.unavailable()

    def refusal(self, table: Tensor, mode: Mode) -> str | None:
        if mode.is_max:
            return f"a matrix product cannot compute mode {mode.name!r}"
        if table.dtype not in (torch.float32, torch.float64):
            kind = "quantised ones" if table.dtype is torch.uint8 else table.dtype
            return f"it takes float32 and float64 tables, not {kind}"
        return super().refusal(table, mode)
