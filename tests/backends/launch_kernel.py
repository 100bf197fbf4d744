"""Launches a compiled kernel twice, through Triton and directly, with the driver acted out."""

import contextlib
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fused_pool import _torch
from fused_pool._backends.triton import group

STREAM, FUNCTION, launches = 77, 88, []


class Driver:
    utils = SimpleNamespace(
        load_binary=lambda *_: (1, FUNCTION, 32, 0, 1024),
        get_device_properties=lambda _: {"max_shared_mem": 2**16},
        unload_module=lambda _: None,
    )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return STREAM

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        return lambda *arguments: launches.append(arguments)


triton.runtime.driver.set_active(Driver())
torch.cuda.device = lambda device: contextlib.nullcontext()
_torch.current_device, _torch.current_stream = lambda: 0, lambda index: STREAM
for _ in range(2):
    group._COUNT(torch.device("cuda:0"), 5, 2**40, 1, 16, 2**41)
theirs, ours = launches
assert ours[:5] == (5, 1, 1, STREAM, FUNCTION), ours
# Between these come the launch's metadata and two hooks, which None turns off.
assert (ours[:6], ours[9:]) == (theirs[:6], theirs[9:]), launches
print("alike")
