"""What the host asks of a device: work, waits and graphs. Without a GPU, the CPU acts its part."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from devices import HAS_GPU
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fused_pool import _torch
from fused_pool._backends import faults

aten = torch.ops.aten
_NO_WORK = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
_NO_WORK |= {aten._unsafe_view, aten._pin_memory, aten.is_pinned, aten._local_scalar_dense}
# On CUDA these wait too, though no tag says so. The last is a blocking copy from the host.
_WAITING = {aten._coalesce, aten._to_sparse, aten.isin, aten.equal, aten.lift_fresh}
_READING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _tensors(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _waits(func, args):
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(x.dtype is torch.bool for x in _tensors(args[1]))
    return func.overloadpacket in _WAITING or not _READING.isdisjoint(func.tags)


class _Operators(TorchDispatchMode):
    def __init__(self, handle):
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(x is not torch.Tensor for x in types):
            return NotImplemented  # a deferred gradient's own operations come back here
        return self.handle(func, args, kwargs or {})


@contextmanager
def _intercepting(operator, launch, read):
    """Send torch's operators, our launches and `Tensor.tolist` to these, unknown to the package."""
    from fused_pool._backends.triton.launch import Variant

    def tolist(tensor, original=torch.Tensor.tolist):
        read(tensor)
        return original(tensor)

    with pytest.MonkeyPatch.context() as patch, _Operators(operator):
        patch.setattr(_torch, "_dispatch_modes", int)
        patch.setattr(Variant, "__call__", lambda *a, run=Variant.__call__: launch(run, a))
        patch.setattr(torch.Tensor, "tolist", tolist)
        yield patch


@contextmanager
def watching(optimizer=None):
    """Yields the names of the ``work`` that is queued within, and of the ``waits`` for it.

    ``largest`` is the most elements of a new tensor. Without a GPU every tensor stands for one on
    the device, but for the optimizer's counts.
    """
    seen, work, waits = SimpleNamespace(work=[], waits=[], largest=0), [], []

    def operator(func, args, kwargs):
        result = func(*args, **kwargs)
        if _waits(func, args):
            waits.append((str(func), _tensors(args)))
        if not (func.is_view or func._schema.is_mutable):
            seen.largest = max([seen.largest, *(x.numel() for x in _tensors(result))])
        if not (func.is_view or func.overloadpacket in _NO_WORK):
            work.append((str(func), _tensors(args, result)))
        return result

    def launch(run, arguments):
        work.append((arguments[0].function.__name__, None))
        run(*arguments)

    with _intercepting(operator, launch, lambda x: waits.append(("tolist", [x]))):
        if HAS_GPU:
            with _torchs_waits(seen.waits):
                yield seen
        else:
            yield seen
    states = optimizer.state.values() if optimizer and not optimizer.defaults["capturable"] else ()
    counts = {id(x["step"]) for x in states if "step" in x}

    def on_device(listed):
        def is_there(x):
            return x.is_cuda if HAS_GPU else id(x) not in counts

        return [name for name, own in listed if own is None or any(map(is_there, own))]

    seen.work += on_device(work)
    seen.waits += [] if HAS_GPU else on_device(waits)


@contextmanager
def _torchs_waits(waits):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{x.filename}:{x.lineno}" for x in caught if "a synchronizing" in str(x.message)]


def capture(call):
    """The result of ``call`` in a CUDA graph, and a function that replays the graph.

    The CPU's graph is as strict: it refuses a wait, changes nothing while it records, and replays
    operators and launches on the same addresses, without any of the package's Python.
    """
    if HAS_GPU:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return call(), graph.replay
    nodes = []

    def refuse(*_):
        raise AssertionError("operation not permitted when stream is capturing")

    def operator(func, args, kwargs):
        if _waits(func, args):
            refuse()
        if func._schema.is_mutable:
            nodes.append(lambda: func(*args, **kwargs))
            return args[0] if func._schema.returns else None
        result = func(*args, **kwargs)
        held = [x.detach() for x in _tensors(result)]  # which keeps the graph's memory its own

        def node():
            if not (func.is_view or func.overloadpacket in _NO_WORK):
                for old, new in zip(held, _tensors(func(*args, **kwargs)), strict=True):
                    old.copy_(new)

        nodes.append(node)
        return result

    def launch(run, arguments):
        nodes.append(lambda: run(*arguments))

    @torch.no_grad()
    def replay():
        for node in nodes:
            node()

    with _intercepting(operator, launch, refuse) as patch:
        patch.setattr(faults, "is_capturing", lambda device: True)
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        return call(), replay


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
