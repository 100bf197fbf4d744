"""MKL's CSR product and axpy, loaded from its wheel on first use."""

import functools
import importlib.metadata
import platform
import sys

import torch
from torch import Tensor

from .._core.bags import Lookup, stored
from .._core.modes import Mode
from .._extension import ops
from .native import Native


@functools.cache
def _load() -> str | None:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "it needs x86-64 Linux"
    try:
        files = importlib.metadata.files("mkl") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name.startswith("libmkl_rt.so"):
            return ops._load_mkl(str(file.locate())) or None
    return "the mkl wheel is not installed: run `pip install mkl`, or install the [mkl] extra"


class Mkl(Native):
    """The MKL back end: our checks, grouping and threads around MKL's inner loops."""

    name = "mkl"
    use_mkl = True
    deterministic = False

    def unavailable(self) -> str | None:
        return _load()

    def refusal(self, table: Tensor, mode: Mode) -> str | None:
        if mode.is_max:
            return f"a matrix product cannot compute mode {mode.name!r}"
        if table.dtype not in (torch.float32, torch.float64):
            return f"it takes float32 and float64 tables, not {table.dtype}"
        return super().refusal(table, mode)

    def pool(self, lookup: Lookup, with_argmax: bool) -> tuple[Tensor, Tensor | None]:
        table = stored(lookup.table)
        if table.stride(0) < table.shape[1]:  # MKL refuses rows that overlap
            lookup = lookup._replace(table=table.contiguous())
        return super().pool(lookup, with_argmax)
