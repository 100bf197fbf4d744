"""Every private name of torch that the package uses.

Any release of torch may drop one, so none is needed to import. A name that only serves a shortcut
is looked for here, and its absence turns that shortcut off. The others raise when they are needed.

Outside this file, tables only override the three methods that `nn.Module` leaves to subclasses:
``_apply``, ``_save_to_state_dict`` and ``_load_from_state_dict``.
"""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.jit import is_tracing
from torch.nn.parallel import DistributedDataParallel

turned_off: dict[str, list[str]] = {}  # each shortcut that is off, and the names that it lacks


def _has(shortcut: str, *paths: str) -> bool:
    for path in paths:
        parent, _, name = path.rpartition(".")
        try:
            holder = pkgutil.resolve_name(parent)
        except (ImportError, AttributeError):
            holder = None
        # A class only declares the attributes of its instances.
        if not (hasattr(holder, name) or name in getattr(holder, "__annotations__", ())):
            turned_off.setdefault(shortcut, []).append(path.replace(":", "."))
    return shortcut not in turned_off


_SEES_TRANSFORMS = _has(
    "eager calls, which hashed tables need",
    "torch._C._are_functorch_transforms_active",
    "torch._C._len_torch_dispatch_stack",
    "torch.autograd.forward_ad._current_level",
)
_SEES_BATCHING = _has("eager backward passes", "torch._C._functorch.is_legacy_batchedtensor")
_SEES_PROFILER = _has(
    "direct calls and light steps", "torch.autograd.profiler._is_profiler_enabled"
)
_SEES_HOOKS = _has(
    "light steps",
    *(f"torch.optim.optimizer._global_optimizer_{x}_hooks" for x in ("pre", "post")),
    *(f"torch.optim.Optimizer._optimizer_step_{x}_hooks" for x in ("pre", "post")),
)
_HAS_LEVELS = _has(
    "light autograd nodes, which torch.func needs",
    "torch.autograd.function._SingleLevelFunction",
    "torch._C._functorch.unwrap_if_dead",
)
_HAS_BARE_OPERATORS = _has("bare operators", "torch:ops.aten.add.Tensor._op")
_HAS_LIGHT_DISABLE = _has("importing without the compiler", "torch._disable_dynamo")
_HAS_RAW_STREAMS = torch.version.cuda is not None and _has(
    "light GPU launches", "torch._C._cuda_getCurrentRawStream", "torch._C._cuda_getDevice"
)
SEES_ENGINE = _has("merging sparse gradients", "torch._C._will_engine_execute_node")
_has("direct calls and updates", "torch.Tensor.__dlpack_c_exchange_api__")  # csrc/ops/direct.cpp

_optimizers: Any = pkgutil.resolve_name("torch.optim.optimizer")

# Function.apply spends longer in Python than a small batch takes, and hides torch.func's levels.
Function: Any = (
    torch.autograd.function._SingleLevelFunction if _HAS_LEVELS else torch.autograd.Function
)
outside_transforms = _C._functorch.unwrap_if_dead if _HAS_LEVELS else lambda tensor: tensor
untraced: Callable[..., Any] = (
    torch._disable_dynamo if _HAS_LIGHT_DISABLE else torch.compiler.disable
)
current_device = _C._cuda_getDevice if _HAS_RAW_STREAMS else torch.cuda.current_device


def is_eager() -> bool:
    """Whether nothing compiles, traces or transforms the operations that run now."""
    return _SEES_TRANSFORMS and not (
        is_compiling()
        or forward_ad._current_level >= 0
        or _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or is_tracing()
    )


def is_batched(grad: Tensor) -> bool:
    """Whether the gradient stands for several, as under ``is_grads_batched``."""
    return not _SEES_BATCHING or _C._functorch.is_legacy_batchedtensor(grad)


def is_profiling() -> bool:
    return not _SEES_PROFILER or profiler._is_profiler_enabled


def has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return not _SEES_HOOKS or bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizers._global_optimizer_pre_hooks
        or _optimizers._global_optimizer_post_hooks
    )


def is_exporting() -> bool:
    """Whether torch.export is at work. Called and not traced: 2.11 would trace it as True."""
    return torch.compiler.is_exporting()


# What torch.compiler.assume_constant_result does, without importing the compiler.
vars(is_exporting)["_dynamo_marked_constant"] = True


def bare(operator: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper, which a small batch would notice."""
    return operator._op if _HAS_BARE_OPERATORS else operator


def current_stream(index: int) -> int:
    if _HAS_RAW_STREAMS:
        return _C._cuda_getCurrentRawStream(index)
    return torch.cuda.current_stream(index).cuda_stream


def backward_pass() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return _C._current_graph_task_id()


def will_run(node: Any) -> bool:
    """Whether the present backward pass reaches a node. Needs `SEES_ENGINE`."""
    return _C._will_engine_execute_node(node)


def below_autograd() -> Any:
    return _C._AutoDispatchBelowAutograd()


def forward_ad_enabled() -> Any:
    return forward_ad._set_fwd_grad_enabled(True)


def at_one_level() -> Any:
    """A context in which a `Function` may run under torch.func."""
    return torch._functorch.utils.enable_single_level_autograd_function()


@contextmanager
def outside_graph() -> Iterator[None]:
    """A context in which tensors are real even during an export, and so become its constants."""
    with torch.utils._python_dispatch._disable_current_modes(), _C.DisableTorchFunction():
        yield


def is_fake(tensor: Tensor) -> bool:
    return torch._guards.detect_fake_mode([tensor]) is not None


def version(tensor: Tensor) -> int:
    """The count of in-place changes, or -1 for an inference tensor, which keeps none."""
    return -1 if tensor.is_inference() else tensor._version


def coo_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values. The public methods need a flag that autograd drops from ``.grad``."""
    return sparse._indices(), sparse._values()


def submodules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_replicated_by_ddp(parameter: Tensor) -> bool:
    """Whether the forward pass of a DistributedDataParallel of several ranks has the parameter."""
    ddp = DistributedDataParallel._active_ddp_module
    is_spread = ddp is not None and ddp.process_group.size() > 1
    return is_spread and any(p is parameter for p in ddp._module_parameters)  # type: ignore[union-attr]
