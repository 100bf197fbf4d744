"""Runs the GPU back ends under tests that are written for CPU tensors.

With a GPU, each call's tensors are copied to it and back. Without one, cuSPARSE's code runs on the
CPU and Triton's in its interpreter, with every address that it reads or writes checked.
"""

import os
import pkgutil
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from fused_pool._backends import BACKENDS, default

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
GPU_BACKENDS = ["triton", "cusparse"]
_KERNELS = "fused_pool._backends.triton"
_prepared = set()

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


def _span(tensor):
    ends = [(n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return sum(ends) + 1 if tensor.numel() else 0


def _to_gpu(tensor):
    """With the same strides, and the same misalignment."""
    skip = tensor.data_ptr() % 16 // tensor.element_size()
    memory = torch.empty(skip + _span(tensor), dtype=tensor.dtype, device=DEVICE)[skip:]
    memory.copy_(tensor.detach().as_strided(memory.shape, (1,)))
    return memory.as_strided(tensor.shape, tensor.stride())


class OnGpu:
    def __init__(self, backend):
        self.backend = backend

    def refusal(self, table, mode):
        return None

    def __getattr__(self, name):
        method = getattr(self.backend, name)
        if not callable(method):
            return method

        def call(*arguments):
            moved = tree_map_only(torch.Tensor, _to_gpu, arguments)
            result = method(*moved)
            if name.startswith("update") and result is not False:
                for old, new in zip(tree_leaves(arguments), tree_leaves(moved), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        return call


def _kernel_modules():
    names = pkgutil.iter_modules(import_module(_KERNELS).__path__)
    return [import_module(f"{_KERNELS}.{x.name}") for x in names]


def _check_addresses(patch):
    from triton.runtime import interpreter

    from fused_pool._backends.triton import launch

    def call_within_kernel(function, *arguments, **keywords):
        # The interpreter's own version patches all of triton.language again, every time.
        if function not in _prepared:
            _prepared.add(function)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*arguments, **keywords)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call_within_kernel)
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    spans, address = {}, launch.address  # the bytes of each tensor that is still alive

    def noted(tensor):
        if tensor is not None and (start := address(tensor)):
            # With its storage, since another thread's new tensor may take a dead one's bytes.
            end = start + _span(tensor) * tensor.element_size()
            spans[start, end, StorageWeakRef(tensor.untyped_storage())] = None
        return address(tensor)

    def is_inside(used):
        for start, end, storage in reversed(spans.copy()):
            if storage.expired():
                spans.pop((start, end, storage), None)
            elif not (used := used[(used < start) | (used >= end)]).size:
                return True
        return False

    def checked(access, mask_at):
        def call(pointers, *arguments):
            # Triton 3.9's interpreter spreads a scalar condition as integers, and then refuses it.
            mask = arguments[mask_at]
            mask.data = mask.data.astype(bool)
            used = pointers.data[mask.data]
            assert not used.size or is_inside(used), "a kernel went out of bounds"
            return access(pointers, *arguments)

        return call

    for module in _kernel_modules():
        if hasattr(module, "address"):
            patch.setattr(module, "address", noted)
    patch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
    patch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))


def enlarge_tiles(patch):
    """For large inputs: the interpreter's time goes by the tile, whatever the tile's size."""
    factors = {"BAGS": 8, "BLOCK": 16, "THREADS": 32}
    for module in _kernel_modules():
        for variant in getattr(module, "VARIANTS", ()):
            for name in factors.keys() & variant.settings.keys():
                patch.setitem(variant.settings, name, factors[name] * variant.settings[name])


def shorten_loops(patch):
    """For long bags: the interpreter takes milliseconds for each id in a row that a thread adds."""
    from fused_pool._backends.triton import pool

    patch.setattr(pool, "_PIECE", type(pool._PIECE)(24))
    patch.setattr(pool, "_SMALL", 96)
    for variant in pool.VARIANTS:
        patch.setitem(variant.settings, "THREADS", 16 * variant.settings["THREADS"])


def take_cpu_tensors(name, patch):
    if HAS_GPU:
        patch.setitem(BACKENDS, name, OnGpu(BACKENDS[name]))
    elif name == "triton":
        _check_addresses(patch)
    else:
        patch.setattr(BACKENDS[name], "refusal", lambda table, mode: None)
        patch.setattr(BACKENDS[name], "unavailable", lambda: None)


@contextmanager
def as_default(name):
    """Make modules, collections and optimizers on DEVICE use the named back end."""
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            take_cpu_tensors(name, patch)
            patch.setitem(BACKENDS, "native", BACKENDS[name])
            if name != "triton":
                patch.setattr("fused_pool._pool.direct.pool", lambda *_, **__: None)
        elif name == "cusparse":
            patch.setattr(BACKENDS["triton"], "unavailable", lambda: "hidden")
        assert default(torch.ones(1, device=DEVICE)).name == name
        yield
