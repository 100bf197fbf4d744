"""Tells which back ends have computed something."""

from contextlib import contextmanager

import pytest

from fused_pool._backends import Backend
from fused_pool._extension import kernels


@contextmanager
def back_ends_used():
    """Yields the names, of the forward pass and of the backward pass."""
    forward, backward = set(), set()
    with pytest.MonkeyPatch.context() as patch:

        def watch(holder, name, used, mkl_at=None):
            original = getattr(holder, name)

            def call(*arguments):
                result = original(*arguments)
                is_mkl = mkl_at is not None and arguments[mkl_at]
                used.add("torch" if holder is Backend else "mkl" if is_mkl else "native")
                return result

            patch.setattr(holder, name, call)

        watch(Backend, "_pool_one", forward)
        watch(kernels, "pool", forward, mkl_at=2)
        watch(Backend, "_multiply_one", backward)
        watch(kernels, "accumulate", backward, mkl_at=1)
        for name in "reply", "combine":
            watch(kernels, name, forward)
        for name in "keep", "spread":
            watch(kernels, name, backward)
        yield forward, backward
