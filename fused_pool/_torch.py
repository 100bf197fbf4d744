"""The private names of torch that the package uses.

Any release of torch may drop one, so none is needed to import. A missing name that only serves a
shortcut turns that shortcut off, and the others raise when they are called. Outside this file,
tables override the three private methods that `nn.Module` leaves to subclasses, and the deferred
gradient knows torch's foreach functions by their names.
"""

import contextlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

_F = TypeVar("_F", bound=Callable[..., Any])
_DDP = nn.parallel.DistributedDataParallel

PLAIN_TYPES: list[type] = [Tensor, nn.Parameter]  # of tensors whose memory has their values
hooks_for_others = set[int]()  # our global step hooks that our own optimizers can do without

turned_off: dict[str, list[str]] = {}  # each shortcut that is off, and the names that it lacks


def _find(path: str, shortcut: str | None = None, otherwise: Any = None) -> Any:
    """Look up ``torch.<path>``, with a fallback for a release that lacks it.

    If the name only serves a ``shortcut``, that is noted as off, and the fallback is ``otherwise``.
    Else the fallback is a function that raises when it is called.
    """

    def missing(*_: Any) -> None:
        raise NotImplementedError(f"this needs torch.{path}, which torch {torch.__version__} lacks")

    try:
        return pkgutil.resolve_name(f"torch.{path}")
    except (ImportError, AttributeError):
        if shortcut is not None:
            turned_off.setdefault(shortcut, []).append(f"torch.{path.replace(':', '.')}")
        return missing if shortcut is None else otherwise


_EAGER, _STEPS, _NODES = "eager calls, which hashed tables need", "light steps", "light nodes"
_is_transforming = _find("_C._are_functorch_transforms_active", _EAGER)
_dispatch_modes = _find("_C._len_torch_dispatch_stack", _EAGER)
_is_tracing = _find("_C._is_tracing", "a light check for torch.jit", torch.jit.is_tracing)
_find("autograd.forward_ad._current_level", _EAGER)
_SEES_TRANSFORMS = _EAGER not in turned_off
_SEES_PROFILER = _find("autograd.profiler._is_profiler_enabled", "direct calls") is not None
_PRE_HOOKS = _find("optim.optimizer._global_optimizer_pre_hooks", _STEPS, True)
_POST_HOOKS = _find("optim.optimizer._global_optimizer_post_hooks", _STEPS, True)
_HAS_BARE_OPERATORS = _find("ops:aten.add.Tensor._op", "bare operators") is not None

# Function.apply spends longer in Python than a small batch takes, and hides torch.func's levels.
_Function = _find("autograd.function._SingleLevelFunction", _NODES, torch.autograd.Function)
outside_transforms = _find("_C._functorch.unwrap_if_dead", _NODES, lambda tensor: tensor)
# Whether a gradient stands for several, as under is_grads_batched.
is_batched = _find("_C._functorch.is_legacy_batchedtensor", "eager backward passes", lambda _: True)
untraced = _find("_disable_dynamo", "importing without the compiler", torch.compiler.disable)
make_wrapper = _find("Tensor._make_wrapper_subclass", "deferred gradients")
_GUARDS = "errors for the use of a deferred gradient's memory"
forbid_data = _find("_C._set_throw_on_mutable_data_ptr", _GUARDS, lambda _: None)
_key_set = _find("_C.DispatchKeySet", _GUARDS, lambda _: None)
_parse_key = _find("_C._parse_dispatch_key", _GUARDS, lambda _: None)
# A dispatch key below Python's that has no kernels, so that only a subclass can serve its tensor.
NO_KERNELS = (_key := _parse_key("CustomRNGKeyId")) and _key_set(_key)
FIRST_USE_KEY = "DeferredInit"  # above autograd's, and torch itself gives it to no tensor
ON_FIRST_USE = (_key := _parse_key(FIRST_USE_KEY)) and _key_set(_key)
_LAUNCHES = "light GPU launches" if torch.version.cuda else None
current_device = _find("_C._cuda_getDevice", _LAUNCHES, torch.cuda.current_device)
current_stream = _find(
    "_C._cuda_getCurrentRawStream", _LAUNCHES, lambda i: torch.cuda.current_stream(i).cuda_stream
)

# For use in `finally`. An interrupt can land inside torch's contexts, and leave the mode off.
set_grad_mode = _find("_C._set_grad_enabled", "light changes of grad mode", torch.set_grad_enabled)

_REPEATS = "repeating a batch under checkpointing"
_allows_tangents = _find("_C._is_fwd_grad_enabled", _REPEATS, lambda: False)
_saving_hooks = _find("_C._autograd._top_saved_tensors_default_hooks", _REPEATS, lambda _: True)
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph", _REPEATS, lambda: True)

has_kernel = _find(
    "_C._dispatch_has_kernel_for_dispatch_key",
    "torch's clipping of sparse gradients",
    lambda *_: True,
)
_ALONE = "what needs a tensor to itself: idle rows, light publishing, sparse deferral beside DDP"
_storage_users = _find("_C._storage_Use_Count", _ALONE, lambda _: sys.maxsize)
_users = _find("Tensor._use_count", _ALONE, lambda _: sys.maxsize)
_lazy_clone = _find("_lazy_clone")
_compile_context = _find("_guards.CompileContext.try_get", "idle rows when compiled", lambda: None)

count_change = _find(
    "_C._increment_version",
    "changes that no interrupt parts",
    torch.autograd.graph.increment_version,
)
no_torch_function = _find("_C._disabled_torch_function_impl")
# Names of attributes.
VERSION, PARAMETERS, BUFFERS, MODULES = "_version", "_parameters", "_buffers", "_modules"
_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack")
backward_pass = _find("_C._current_graph_task_id")  # the id of this thread's pass, or -1
below_autograd = _find("_C._AutoDispatchBelowAutograd")
set_forward_ad = _find("autograd.forward_ad._set_fwd_grad_enabled")
at_one_level = _find("_functorch.utils.enable_single_level_autograd_function")  # of torch.func
without_modes = _find("utils._python_dispatch._disable_current_modes")
without_functions = _find("_C.DisableTorchFunction")
without_subclasses = _find("_C.DisableTorchFunctionSubclass")
with_subclasses = _find("_C._EnableTorchFunction")
after_backward = _find("autograd.variable:Variable._execution_engine.queue_callback")
running_node = _find("_C._current_autograd_node")
will_run = _find("_C._will_engine_execute_node")  # it raises for a leaf under `autograd.grad`
make_subclass = _find("Tensor._make_subclass")
without_dispatch = _find("_C._DisableTorchDispatch")
arguments_of = attrgetter("_schema.arguments")  # of an operator
foreach_norm = _find("_foreach_norm")
foreach_mul_ = _find("_foreach_mul_")
map_only = _find("utils._pytree.tree_map_only")
leaves = _find("utils._pytree.tree_leaves")
without_keys = _find("_C._ExcludeDispatchKeyGuard")
_keys_of = _find("_C._dispatch_keys")
TENSOR_FACTS = [x for x in ("_version", "_backward_hooks") if hasattr(Tensor, x)]
is_view = _find("Tensor._is_view")
sparse_values = _find("Tensor._values")
unscale = _find("_amp_foreach_non_finite_check_and_unscale_")
DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"  # an attribute of the model
WRAPPER_PREFIXES = "_orig_mod.", "_checkpoint_wrapped_module."  # which torch's wrappers add
fake_mode = _find("_guards.detect_fake_mode")
FakeTensor = _find("_subclasses.FakeTensor")
tensor_hooks = attrgetter("_backward_hooks")
has_full_backward_hooks = attrgetter("_is_full_backward_hook")  # of a module


class Function(_Function):  # type: ignore[misc, valid-type]
    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return (ctx._autograd_function_id,)


def before_node_hooks(function: Any, notice: Callable[[Any], None]) -> None:
    """Have ``notice`` called with each node of a Function that is given a hook on its results."""
    if (nodes := getattr(function, "_backward_cls", None)) is None:
        return
    register = nodes.register_hook

    def register_hook(node: Any, hook: Any) -> Any:
        notice(node)
        return register(node, hook)

    nodes.register_hook = register_hook


def is_eager(unprofiled: bool = False) -> bool:
    """Whether nothing compiles, traces or transforms the operations that run now."""
    if is_compiling() or not _SEES_TRANSFORMS or forward_ad._current_level >= 0:
        return False
    if unprofiled and (not _SEES_PROFILER or profiler._is_profiler_enabled):
        return False
    return not (_is_transforming() or _dispatch_modes() or _is_tracing())


def is_observed() -> bool:
    """Whether dispatch modes are active that only observe, as FlopCounterMode does."""
    if not (_SEES_TRANSFORMS and _dispatch_modes()):
        return False
    return not any(mode.is_infra_mode() for mode in _modes())


def may_be_recomputed() -> bool:
    """Whether this may be checkpointed: in a Function's forward, or with hooks on saved tensors."""
    return _saving_hooks(True) is not None or is_in_recorded_function()


def is_within_more() -> bool:
    """Whether this may be inside a backward pass, DDP's forward or activation checkpointing."""
    if backward_pass() != -1 or _saving_hooks(True) is not None or _DDP._active_ddp_module:
        return True
    return not (_allows_tangents() or torch.is_inference_mode_enabled())


def is_in_recorded_function() -> bool:
    """Whether this is in the forward of a Function that will have a backward pass.

    A reentrant checkpoint is one. torch has turned gradients off there, and keeps their earlier
    mode nowhere but in the Function's context, which has edges only if they were on.
    """
    if _allows_tangents() or torch.is_inference_mode_enabled():
        return False
    frames = (x for x, _ in traceback.walk_stack(inspect.currentframe()))
    values = (v for x in frames if x.f_code.co_name == "forward" for v in x.f_locals.values())
    contexts = [x for x in values if issubclass(type(x), torch.autograd.function.FunctionCtx)]
    return not contexts or any(x.next_functions for x in contexts)


def is_profiling() -> bool:
    return not _SEES_PROFILER or profiler._is_profiler_enabled


def profiled(name: str) -> Any:
    """A context that the profiler shows under this name, if it is running."""
    is_shown = _SEES_PROFILER and profiler._is_profiler_enabled
    return profiler.record_function(name) if is_shown else contextlib.nullcontext()


def is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the compiler, the profiler or a hook may need to see a step."""
    # Spelt out, since dynamo skips a frame that has no tensor and does not name torch.
    if torch.compiler.is_compiling() or _POST_HOOKS:
        return True
    if not _SEES_PROFILER or profiler._is_profiler_enabled:
        return True
    if _PRE_HOOKS and (_PRE_HOOKS is True or not hooks_for_others.issuperset(_PRE_HOOKS)):
        return True
    pre = getattr(optimizer, "_optimizer_step_pre_hooks", True)
    return bool(pre or getattr(optimizer, "_optimizer_step_post_hooks", True))


def is_compiler_running() -> bool:
    """Whether this is real code that torch.compile has called, as it does to inspect a tensor."""
    return _compile_context() is not None and not torch.compiler.is_exporting()


def is_asked_for_export() -> bool:
    """Whether `torch.export` is running, or `torch.jit.script` called this function's caller."""
    module = sys._getframe(2).f_globals.get("__name__")
    return module == "torch.jit._recursive" or torch.compiler.is_exporting()


def called_while_tracing(function: _F) -> _F:
    """What `torch.compiler.assume_constant_result` does, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@called_while_tracing
def is_exporting() -> bool:
    """Whether torch.export is running. Traced directly, 2.11 would always answer True."""
    return torch.compiler.is_exporting()


@called_while_tracing
def may_break_graph() -> bool:
    """Whether torch.compile allows a graph break where it is tracing."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        is_nested = tracer.output.current_tracer.parent is not None  # as in a branch of torch.cond
        is_whole = tracer.one_graph or tracer.error_on_graph_break
        return not (is_whole or is_nested or _is_transforming())
    except (AttributeError, KeyError):
        return False


def untraced_because(reason: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.compiler.disable` gives with a reason, without importing the compiler."""
    wrapper = untraced(function)
    vars(wrapper).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    return wrapper


_FRAMES = "skipping frames under torch.compile"
_set_strategy = _find("_C._dynamo.eval_frame.set_code_exec_strategy", _FRAMES)
_Strategy = _find("_C._dynamo.eval_frame._FrameExecStrategy", _FRAMES)
_SKIP = _find("_C._dynamo.eval_frame._FrameAction.SKIP", _FRAMES)


def only_inline(function: Any) -> None:
    """Let torch.compile trace a function as part of its caller, but never compile it by itself."""
    if _FRAMES not in turned_off:
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))


def has_keys(tensor: Tensor, keys: Any) -> bool:
    return bool((_keys_of(tensor) & keys) == keys)


def first_post_hook(optimizer: Any, hook: Callable[..., None]) -> Any:
    """Add a hook that runs after each step, before those that the optimizer has already."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    return handle


def bare(operator: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper, which a small batch would notice."""
    return operator._op if _HAS_BARE_OPERATORS else operator


def reshape_own(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape a tensor that nothing else refers to, so that autograd does not see a view."""
    if isinstance(shape[-1], Tensor):  # torch.jit.trace's sizes, which torch.ops would freeze
        return tensor.view(shape)
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def version(tensor: Tensor) -> int:
    """The count of in-place changes, or -1 for an inference tensor, which keeps none."""
    return -1 if tensor.is_inference() else tensor._version


def has_aliases(tensor: Tensor, known: int = 0) -> bool:
    """Whether more than ``known`` other tensors share this tensor's memory.

    The tensor itself and its Python storage object are the first two users.
    """
    return _storage_users(tensor.untyped_storage()._cdata) > 2 + known


def is_held_natively(tensor: Tensor) -> bool:
    """Whether native code holds a tensor, as a script module, DLPack or a live graph may."""
    if not tensor.requires_grad:
        return _users(tensor) > 1
    _node = accumulator(tensor)
    return is_held(tensor)


def accumulator(leaf: Tensor) -> Any:
    """Something that keeps alive the node that accumulates a leaf's gradient.

    Hold it around `Function.apply`, which takes the leaf's lock with the GIL held. Another
    thread's operator needs the GIL under that lock if it makes the node, or on 2.16 if Python has
    the node itself.
    """
    unhidden = without_keys(ON_FIRST_USE) if ON_FIRST_USE else contextlib.nullcontext()
    with without_functions(), torch.inference_mode(False), unhidden:
        return leaf.view_as(leaf).grad_fn


def is_private(tensor: Tensor) -> bool:
    """Whether torch allocated a tensor's memory, and has shared it with no other process."""
    storage = tensor.untyped_storage()
    if not tensor.is_cpu:
        sent = list(torch.multiprocessing.reductions.shared_cache.values())
        return storage.resizable() and all(x.cdata != storage._cdata for x in sent)
    if storage.is_shared() or storage.resizable():
        return not storage.is_shared()
    # torch.load and numpy() leave torch's own memory fixed in size too. Only that can be shared
    # by copy-on-write, which data_ptr() ends again without a copy.
    try:
        _lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return bool(tensor.data_ptr())


def is_held(parameter: Tensor) -> bool:
    """Whether native code holds a parameter during backward, as DDP's reducer does.

    Its Python object is one user, and the node that accumulates its gradient is another.
    """
    return _users(parameter) > 2


def coo_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values. The public methods need a flag that autograd drops from ``.grad``."""
    return sparse._indices(), sparse._values()


def submodules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def stored_tensors(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, and those of its buffers that are in its state dict."""
    own = (*module._parameters.items(), *module._buffers.items())
    return {k: x for k, x in own if x is not None and k not in module._non_persistent_buffers_set}


def without_compile_prefix(key: str) -> str:
    """A key of a state dict, as it is without torch.compile's wrappers."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


class Hooks(NamedTuple):
    """A module's hooks by key, and the keys of those with each option."""

    before: dict[int, Any]
    after: dict[int, Any]
    before_backward: dict[int, Any]
    after_backward: dict[int, Any]
    before_with_keywords: dict[int, bool]
    after_with_keywords: dict[int, bool]
    always: dict[int, bool]


def hooks(m: nn.Module) -> Hooks:
    backward = m._backward_pre_hooks, m._backward_hooks
    keywords = m._forward_pre_hooks_with_kwargs, m._forward_hooks_with_kwargs
    always = m._forward_hooks_always_called
    return Hooks(m._forward_pre_hooks, m._forward_hooks, *backward, *keywords, always)


def is_bare(module: nn.Module) -> bool:
    """Whether a call runs its class's forward and no more."""
    own = vars(module)  # which is quicker than a module's attributes
    if own["_forward_pre_hooks"] or own["_forward_hooks"] or "forward" in own:
        return False
    return not (own["_backward_pre_hooks"] or own["_backward_hooks"])


def has_state_hooks(module: nn.Module) -> bool:
    saving = module._state_dict_pre_hooks or module._state_dict_hooks
    return bool(saving or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def with_last_load_hook(owner: Any, hook: Any, load: Callable[[], None]) -> None:
    """Load a module or an optimizer with one more pre-hook, which no interrupt leaves behind."""
    is_module = isinstance(owner, nn.Module)
    hooks = (
        owner._load_state_dict_pre_hooks
        if is_module
        else owner._optimizer_load_state_dict_pre_hooks
    )
    try:
        hooks[-1] = hook
        load()
        del hooks[-1]
    except BaseException:
        hooks.pop(-1, None)
        raise


def after_accumulation(parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Add a post-accumulate-grad hook that fires even after `swap_tensors`."""
    handle = parameter.register_post_accumulate_grad_hook(hook)
    rejoin_hooks(parameter)
    return handle


def rejoin_hooks(parameter: Tensor) -> list[dict[int, Any]]:
    """Register a parameter's dicts of gradient hooks again, and return those that it has.

    After `swap_tensors`, the hooks in those dicts no longer fire.
    """
    found = []
    for name in "_backward_hooks", "_post_accumulate_grad_hooks":
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)
            found.append(hooks)
    return found


def set_turn(node: Any, number: int) -> None:
    """Set a node's sequence number. Of the ready nodes, autograd runs the highest first."""
    node._set_sequence_nr(number)


def backward_inputs(given: Any) -> Any:
    """The ``inputs`` of the `torch.autograd.backward` that called a subclass, as a sequence.

    2.11 passes on what it was given, even an iterator that it has used up.
    """
    if not isinstance(given, Iterator):
        return [given] if isinstance(given, Tensor) else given
    code, frames = torch.autograd.backward.__code__, traceback.walk_stack(inspect.currentframe())
    return next(frame for frame, _ in frames if frame.f_code is code).f_locals["inputs_tuple"]


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward pass is running, if any."""
    return _DDP._active_ddp_module


def averaged_by(ddp: Any) -> set[int]:
    """The id() of each parameter that a DistributedDataParallel, if any, takes for a replica."""
    has_peers = ddp is not None and ddp.process_group.size() > 1
    return set(map(id, ddp._module_parameters)) if has_peers else set()


def is_joining(ddp: Any) -> bool:
    """Whether a DistributedDataParallel is within `join`, where ranks may run out of batches."""
    return ddp._join_config.enable
