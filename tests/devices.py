"""Runs the GPU back ends under tests that are written for CPU tensors.

With a GPU, each call's tensors are copied to it and back. Without one, cuSPARSE's code runs on the
CPU and Triton's in its interpreter, with every address that it reads or writes checked.
"""

import os
import warnings
from collections import defaultdict, deque
from contextlib import contextmanager
from dataclasses import replace
from threading import get_ident

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fused_pool as fp
from fused_pool._backends import BACKENDS, default

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
GPU_BACKENDS = ["triton", "cusparse"]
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
    spans, address = defaultdict(lambda: deque(maxlen=100)), launch.address  # by thread

    def noted(tensor):
        if tensor is not None:
            spans[get_ident()].appendleft((address(tensor), _span(tensor) * tensor.element_size()))
        return address(tensor)

    def checked(access, mask_at):
        def call(pointers, *arguments):
            used = pointers.data[arguments[mask_at].data.astype(bool)]
            if used.size:
                low, high = int(used.min()), int(used.max())
                is_inside = (
                    start <= low and high < start + size for start, size in spans[get_ident()]
                )
                assert any(is_inside), "a kernel went out of bounds"
            return access(pointers, *arguments)

        return call

    patch.setattr(launch, "address", noted)
    patch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
    patch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))


def enlarge_tiles(patch):
    """For large inputs: the interpreter's time goes by the tile, whatever the tile's size."""
    from fused_pool._backends.triton import accumulate, bags, pool, update

    factors = {"AHEAD": 8, "BAGS": 8, "BLOCK": 16, "GROUPS": 64, "ROWS": 32}
    for variant in (x for module in (accumulate, bags, pool, update) for x in module.VARIANTS):
        for name in factors.keys() & variant.settings.keys():
            patch.setitem(variant.settings, name, factors[name] * variant.settings[name])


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
            patch.setattr("fused_pool._pool.direct.pool", lambda *_, **__: None)
        elif name == "cusparse":
            patch.setattr(BACKENDS["triton"], "unavailable", lambda: "hidden")
        assert default(torch.ones(1, device=DEVICE)).name == name
        yield


@contextmanager
def counting_waits(on_host=list):
    """Yields a list that gets an item whenever the host waits for the device, or would.

    Without a GPU every tensor stands for one on the device, but for those that ``on_host`` lists.
    """
    waits = []
    if HAS_GPU:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [x for x in caught if "called a synchronizing" in str(x.message)]
        return

    def noting(method):
        return lambda tensor, *a, **k: read.append(tensor) or method(tensor, *a, **k)

    read = []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("tolist", "item", "__bool__", "__int__", "__index__", "nonzero", "unique"):
            patch.setattr(torch.Tensor, name, noting(getattr(torch.Tensor, name)))
        yield waits
    waits += [x for x in read if not any(x is y for y in on_host())]


def capture(call):
    """The result of ``call`` in a CUDA graph, and a function that computes it again."""
    if HAS_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return call(), graph.replay

    def pretend():
        with pytest.MonkeyPatch.context() as patch:
            for module in ("faults", "triton.pool"):
                patch.setattr(f"fused_pool._backends.{module}.is_capturing", lambda device: True)
            return call()

    out = pretend()
    return out, lambda: out.copy_(fp.deferred_checks()(pretend)())


@contextmanager
def busy_side_stream():
    """Work in here runs late, so a kernel in any other stream would overtake it."""
    if not HAS_GPU:
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        yield
    torch.cuda.synchronize()
