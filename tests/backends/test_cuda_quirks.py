"""What CUDA, cuSPARSE and Triton do that the CPU does not, acted out without a GPU."""

import contextlib
import copy
import os

import pytest
import torch
import torch.nn.functional as F
from devices import take_cpu_tensors
from helpers import T, random_bags, run_python
from torch.testing import assert_close

import fused_pool as fp
from fused_pool import _torch
from fused_pool._backends import cusparse, faults
from fused_pool._pool.library import _rescale

# Triton's own code, as on a machine that has a GPU and its driver.
BESIDE_A_GPU = """
    import types, pytest, torch, triton, fused_pool as fp
    from triton.backends.nvidia import driver
    from fused_pool._backends import choose, default
    from fused_pool._core.modes import SUM
    from fused_pool.__main__ import _report

    torch.cuda.is_available, torch.cuda.get_device_capability = lambda: True, lambda *_: (9, 0)
    driver.CudaDriver.is_active, driver.library_dirs = staticmethod(lambda: True), list
    table = types.SimpleNamespace(is_cpu=False, is_cuda=True, device=torch.device("cuda:0"))
"""


def beside_a_gpu(code, folder, **variables):
    env = {k: x for k, x in os.environ.items() if k != "CC" and not k.startswith("TRITON_")}
    env |= {"TRITON_CACHE_DIR": str(folder), "PATH": str(folder), **variables}
    return run_python(code=BESIDE_A_GPU + code, env=env).stdout


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", [{}, {"CC": "/bin/false"}], ids=["missing", "failing"])
def test_without_a_compiler_the_default_is_cusparse(tmp_path, compiler):
    code = """
    assert default(table).name == "cusparse" and "triton" not in fp.available_backends()
    with pytest.raises(RuntimeError, match="'triton' is unavailable.*needs a C compiler"):
        choose("triton", table, SUM)
    _report()
    """
    report = beside_a_gpu(code, tmp_path, **compiler)
    assert "triton   unavailable: Triton could not build its driver, which needs a C" in report


@pytest.mark.gpu
@pytest.mark.parametrize(("version", "name"), [("3.6.0", "cusparse"), ("3.7.0", "triton")])
def test_a_cached_driver_is_enough_from_triton_3_7_on(tmp_path, version, name):
    code = f"""
    triton.__version__ = {version!r}
    triton.runtime.driver.set_active(object())
    print(default(table).name)
    """
    assert beside_a_gpu(code, tmp_path).strip() == name


@pytest.mark.gpu
@pytest.mark.parametrize("value", ["1", "true", "ON", "y", "Yes", "0", "2", "false", ""])
def test_the_interpreter_is_recognised_as_triton_does(monkeypatch, value):
    import triton

    from fused_pool._backends.triton import _is_interpreted

    monkeypatch.setenv("TRITON_INTERPRET", value)
    assert _is_interpreted.__wrapped__() == triton.knobs.runtime.interpret


@pytest.fixture
def renorm_of_cuda(monkeypatch):
    def renorm_(table, rows, *how, original=torch.embedding_renorm_):
        assert rows.numel(), "invalid configuration argument"
        original(table.as_strided((len(table), table.stride(0)), table.stride()), rows, *how)
        return table

    monkeypatch.setattr(torch, "embedding_renorm_", renorm_)


def test_max_norm_with_no_ids(renorm_of_cuda):
    _rescale(table := torch.ones(2, 2), T([], dtype=torch.long), 1, 2)
    assert table.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("view", [lambda x: x[:, :2], lambda x: x.T, lambda x: x[::2]])
def test_max_norm_rescales_only_the_rows_of_a_view(renorm_of_cuda, view):
    whole = torch.rand(6, 6) + 1
    expected = whole.clone()
    view(expected)[1] = F.normalize(view(whole)[1], dim=0)
    _rescale(view(whole), T([1, 1]), 1, 2)
    assert_close(whole, expected)


@pytest.mark.gpu
def test_no_product_of_cusparse_has_more_elements_than_it_can_count(monkeypatch):
    def product(a, b, original=torch.Tensor.__matmul__):
        sizes.extend([b.numel(), len(a) * b.shape[1]])
        return original(a, b)

    sizes, (ids, offsets) = [], random_bags([2] * 40, 25)
    take_cpu_tensors("cusparse", monkeypatch)
    monkeypatch.setattr(cusparse, "_MOST_ELEMENTS", 150)
    monkeypatch.setattr(torch.Tensor, "__matmul__", product)
    table, upstream = torch.randn(25, 7, requires_grad=True), torch.randn(40, 7)
    ours = fp.embedding_seq_pool(ids, table, offsets, backend="cusparse")
    theirs = F.embedding_bag(ids, table, offsets[:-1], mode="sum")
    assert_close(*((x, torch.autograd.grad(x, table, upstream)) for x in (ours, theirs)))
    assert 100 < max(sizes) <= 150


def test_cusparse_does_not_pass_on_torchs_warning_of_csr_tensors():
    code = """
        import torch, warnings, fused_pool as fp
        from fused_pool._backends import BACKENDS
        BACKENDS["cusparse"].refusal = BACKENDS["cusparse"].unavailable = lambda *_: None
        warnings.simplefilter("error")
        print(fp.embedding_seq_pool(torch.tensor([[0, 1]]), torch.ones(2, 1), backend="cusparse"))
    """
    assert run_python(code=code).stdout.strip() == "tensor([[2.]])"


def test_capture_is_asked_of_the_tables_device(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def switched(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", switched)
    monkeypatch.setattr(_torch, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] == 1)
    answers = [faults.is_capturing(torch.device(x)) for x in ("cpu", "cuda:0", "cuda:1")]
    assert answers == [False, False, True]


@pytest.mark.parametrize(
    ("rule", "options", "table", "steps", "is_refused"),
    [
        ("Adam", {}, {}, 2, True),
        ("AdamW", {}, {}, 0, True),
        ("Adagrad", {"lr_decay": 0.1}, {}, 2, True),
        ("SGD", {"momentum": 0.9}, {}, 0, True),
        ("SGD", {"momentum": 0}, {}, 2, True),
        ("SGD", {}, {"sparse": True}, 2, True),
        ("SGD", {}, {"dtype": torch.bfloat16}, 2, True),
        ("SGD", {}, {}, 0, False),
        ("SGD", {"momentum": 0.9}, {}, 2, False),
    ],
)
def test_a_step_is_captured_only_if_a_replay_is_right(
    monkeypatch, rule, options, table, steps, is_refused
):
    bag = fp.EmbeddingBag(4, 2, **table)
    optimizer = getattr(fp.optim, rule)(bag.parameters(), lr=0.1, **options)
    bag(T([[1]])).sum().backward()
    for _ in range(steps):
        optimizer.step()
    if options == {"momentum": 0}:  # so that the next step allocates its state
        optimizer.param_groups[0]["momentum"] = 0.9
    weight, state = copy.deepcopy((bag.weight, optimizer.state_dict()["state"]))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(faults, "is_capturing", lambda device: True)
    if is_refused:
        with pytest.raises(RuntimeError, match=f"{rule}.step.. cannot be captured"):
            optimizer.step()
        assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)
    else:
        optimizer.step()
    assert torch.equal(bag.weight, weight) == is_refused
