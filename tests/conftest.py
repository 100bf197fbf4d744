import gc
import os
import platform
import sys

import pytest
import torch
from devices import (
    DEVICE,
    GPU_BACKENDS,
    HAS_GPU,
    as_default,
    enlarge_tiles,
    shorten_loops,
    take_cpu_tensors,
)
from hypothesis import HealthCheck, settings

import fused_pool as fp
from fused_pool import _extension
from fused_pool._backends import BACKENDS, faults
from fused_pool._grad import pending
from fused_pool._weight import gain

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUSED_POOL_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Where MKL can exist it must: a missing wheel fails the tests, and does not skip them.
HAS_MKL = sys.platform == "linux" and platform.machine() == "x86_64"
NATIVE = [f"native-{isa}" for isa in _extension.supported_isas()]
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS]


def skip_direct_forward(patch):
    patch.setattr("fused_pool._pool.direct.pool", lambda *_, **__: None)


def _use(request):
    backend, _, isa = request.param.partition("-")
    before = _extension.active_isa()
    _extension.ops._use_isa(isa or before)
    is_gpu = backend in GPU_BACKENDS
    with pytest.MonkeyPatch.context() as patch, torch.sparse.check_sparse_tensor_invariants(is_gpu):
        if isa and request.fixturename in ("backend", "full_backend"):  # "default" goes direct
            skip_direct_forward(patch)
        if is_gpu:
            take_cpu_tensors(backend, patch)
        if backend == "triton" and not HAS_GPU:
            shorten_loops(patch)
            if request.node.get_closest_marker("large"):
                enlarge_tiles(patch)
        yield None if backend == "default" else backend
    _extension.ops._use_isa(before)


@pytest.fixture(params=["default", *NATIVE, "torch", *["mkl"] * HAS_MKL, *ON_GPU])
def backend(request):
    """None, which takes the routes that users take, and every back end and instruction set."""
    yield from _use(request)


@pytest.fixture(params=["default", *NATIVE, "torch", *ON_GPU])
def full_backend(request):
    """Those that take every mode and dtype."""
    yield from _use(request)


@pytest.fixture(params=[*NATIVE, "torch", *ON_GPU])
def default_backend(request, monkeypatch):
    """Each of those in the default's place, which is all that optimizers can use."""
    for name in _use(request):
        if name != "native":
            monkeypatch.setitem(BACKENDS, "native", BACKENDS[name])
            skip_direct_forward(monkeypatch)
        yield name
        monkeypatch.undo()


@pytest.fixture
def triton(request, monkeypatch):
    """That back end as the default for tensors on `devices.DEVICE`."""
    with as_default("triton"):
        if not HAS_GPU and request.node.get_closest_marker("large"):
            enlarge_tiles(monkeypatch)
        yield
    faults.captured.clear()  # the test's graphs are gone, and later tests count their waits


@pytest.fixture(params=NATIVE)
def isa(request):
    yield from _use(request)


@pytest.fixture(params=["listed", "running"])
def parts(request, monkeypatch):
    """Deferred gradients as small ones are kept, and as a running sum from their second part on."""
    if request.param == "running":
        monkeypatch.setattr(pending, "_SPARE_BYTES", 0)
        monkeypatch.setattr(pending, "_SPARE_SHARE", 0)
    return request.param


@pytest.fixture
def any_size(monkeypatch):
    """Tables of any size count as large, so that `fuse` takes them."""
    monkeypatch.setattr(gain, "_LARGE_ON_CPU", 1)
    monkeypatch.setattr(gain, "_LARGE_ON_GPU", 1)


@pytest.fixture(params=["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def device(request):
    """Where a fused model lies: on the CPU, or where Triton's kernels step it."""
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue("triton")
    return DEVICE


@pytest.fixture
def one_thread():
    torch.set_num_threads(1)  # on tiny tensors, torch's own threads only wait for each other


@pytest.fixture
def fresh_accelerate(monkeypatch):
    from accelerate.state import AcceleratorState  # only the peers' tests have it

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # which Trainer may set, and leave
    yield
    AcceleratorState._reset_state(True)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch's objects


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FUSED_POOL_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _isolated():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
    fp.empty_cache()
