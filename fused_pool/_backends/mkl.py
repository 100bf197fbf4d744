"""The native back end with MKL's CSR product and axpy as its inner loops."""

import functools
import importlib.metadata
import platform
import sys

import torch
from torch import Tensor

from .._bags import Bags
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
    name = "mkl"
    use_mkl = True
    deterministic = False

    def unavailable(self) -> str | None:
        return _load()

    def refusal(self, table: Tensor, mode: str) -> str | None:
        if mode == "max":
            return "a matrix product cannot compute mode 'max'"
        if table.dtype not in (torch.float32, torch.float64):
            return f"it takes float32 and float64 tables, not {table.dtype}"
        return super().refusal(table, mode)

    def pool(
        self, table: Tensor, weights: Tensor | None, bags: Bags, mode: str, with_winners: bool
    ) -> tuple[Tensor, Tensor | None]:
        if table.stride(0) < table.shape[1]:  # MKL refuses rows that overlap
            table = table.contiguous()
        return super().pool(table, weights, bags, mode, with_winners)
