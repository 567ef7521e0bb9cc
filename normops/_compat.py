"""The private names of torch and Triton that normops uses.

Each is looked up once, by `_find_private`, and has a fallback that gives the same results more slowly. test_compat.py
tests what each name means, and removes each in turn. Only code for past releases, which no longer change, uses a
private name directly.
This module imports neither Triton nor torch._dynamo, which takes seconds. That is why some public forms are not used.
"""

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.overrides import has_torch_function_unary

Function = TypeVar("Function", bound=Callable[..., object])
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Scalar = TypeVar("Scalar", bound=float)

_TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


@functools.cache
def _find_private(path: str, fallback: Any = None) -> Any:
    """Return the object at `path`, given as "module:attribute". If it is missing, warn once and return `fallback`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        print(f"normops: {path} was not found, so a slower fallback is used", file=sys.stderr)
        return fallback


# torch.compile.

_set_code_strategy = _find_private("torch:_C._dynamo.eval_frame.set_code_exec_strategy")
_FrameStrategy = _find_private("torch:_C._dynamo.eval_frame._FrameExecStrategy")
_SKIP_FRAME = _find_private("torch:_C._dynamo.eval_frame._FrameAction.SKIP")
_COMPILE_FRAME = _find_private("torch:_C._dynamo.eval_frame._FrameAction.DEFAULT")
_CAN_SKIP_FRAMES = None not in (_set_code_strategy, _FrameStrategy, _SKIP_FRAME, _COMPILE_FRAME)
_FakeTensor = _find_private("torch._subclasses:FakeTensor", fallback=())


def evaluated_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`: Dynamo runs the function, and traces on with its result.

    A Dynamo that ignores the attribute traces the function, or breaks the graph around it.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled_alone(function: Function) -> Function:
    """torch.compile may trace through the function, but starts no graph at it.

    It limits the graphs that start at one function, and every patched class would share that limit.
    """
    if _CAN_SKIP_FRAMES:
        _set_code_strategy(function.__code__, _FrameStrategy(_SKIP_FRAME, _COMPILE_FRAME))
    return function


def never_compiled(function: Function) -> Function:
    """torch.compile starts no graph at the function, nor at any that it calls."""
    if not _CAN_SKIP_FRAMES:
        return torch.compiler.disable(function)
    _set_code_strategy(function.__code__, _FrameStrategy(_SKIP_FRAME, _SKIP_FRAME))
    return function


def keep_in_graph(function: Callable[..., object]) -> None:
    """Make Dynamo record calls of the function, whose arguments must decide what it does: AOTAutograd caches them."""
    torch.compiler.allow_in_graph(function)
    if (cacheable := _find_private("torch._inductor.config:unsafe_marked_cacheable_functions")) is not None:
        cacheable[f"{function.__module__}.{function.__name__}"] = ""


@contextlib.contextmanager
def marked_as_compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true if AOTAutograd or Dynamo is running this. Before 2.14 it is not."""
    if _TORCH_VERSION >= (2, 14) or torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is None:
        yield
        return
    torch.compiler._is_compiling_flag = True  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = False  # type: ignore[attr-defined]


def statically_true(condition: bool | torch.SymBool | Tensor) -> bool:
    """Whether a condition on sizes holds, without making torch.compile specialise on it."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(condition)  # type: ignore[arg-type]
    return condition is True


def guard_or_false(condition: bool) -> bool:
    """Return a condition on sizes, or False if it depends on data, which the compiler cannot guard on."""
    if not torch.jit.is_scripting():
        if torch.compiler.is_compiling():
            return _guard_or_false(condition)
    return bool(condition)


def _guard_or_false(condition: bool) -> bool:  # apart, since TorchScript cannot parse an import
    from torch.fx.experimental import symbolic_shapes

    return symbolic_shapes.guard_or_false(condition)


def holds_in_this_call(condition: bool | torch.SymBool) -> bool:
    """Whether a condition holds for the sizes that torch.compile was called with. It makes no guard.

    Where Dynamo is tracing this, or a size depends on data, it is `statically_true`.
    """
    if not torch.compiler.is_dynamo_compiling():
        if (hint := getattr(getattr(condition, "node", None), "hint", None)) is not None:
            return bool(hint)
    return statically_true(condition)


def guarded_constant(value: Scalar) -> Scalar:
    """The value of a number that torch.compile has made a symbol. The graph recompiles when it changes."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)  # type: ignore[return-value]


def is_fake(tensor: Tensor) -> bool:
    """Whether this is one of the tensors with no data that the compiler traces with."""
    return isinstance(tensor, _FakeTensor)


def before_old_inductor_lowers(graph_pass: Callable[[fx.Graph], None]) -> None:
    """Before torch 2.16, run a pass on each graph that Inductor lowers. It does nothing until Inductor is imported."""
    if _TORCH_VERSION < (2, 16) and (module := sys.modules.get("torch._inductor.graph")) is not None:
        _extend_last_pass(module, graph_pass)


@functools.cache
def _extend_last_pass(module: ModuleType, graph_pass: Callable[[fx.Graph], None]) -> None:
    last_pass = module.mark_nodes_dislike_padding

    @functools.wraps(last_pass)
    def run_both_passes(graph: fx.Graph, *arguments: object, **keywords: object) -> None:
        last_pass(graph, *arguments, **keywords)
        graph_pass(graph)

    vars(module)["mark_nodes_dislike_padding"] = run_both_passes


# Tracers, transforms, modes and autocast.


def _is_any_autocast_enabled() -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(accelerator.type if accelerator else "cuda")


# Falsy unless torch.jit.trace is recording; quicker than is_tracing().
tracing_state = _find_private("torch:_C._get_tracing_state", fallback=torch.jit.is_tracing)
_set_tracing_state = _find_private("torch:_C._set_tracing_state")
any_autocast = _find_private("torch:_C._is_any_autocast_enabled", fallback=_is_any_autocast_enabled)
traceable_assert = _find_private("torch:_assert", fallback=object())  # for comparison by identity only
# These two fallbacks send every call, or every backward, to torch's operators.
_are_transforms_active = _find_private("torch:_C._are_functorch_transforms_active", fallback=lambda: True)
# Whether a gradient comes from `torch.autograd.grad(..., is_grads_batched=True)`.
is_batched_gradient = _find_private("torch:_C._functorch.is_legacy_batchedtensor", fallback=lambda grad: True)
_get_function_modes = _find_private("torch.overrides:_get_current_function_mode_stack")


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` that may redefine torch's functions is active.

    torch's own modes, such as those of `torch.set_default_device` and of its tracers, redefine no norm.
    """
    # With no tensor argument, this is True only under a mode. Dynamo 2.11 traces it as False even there.
    if not has_torch_function_unary(None) and not torch.compiler.is_dynamo_compiling():
        return False
    if _get_function_modes is None:
        return True
    return any(not type(mode).__module__.startswith("torch.") for mode in _get_function_modes())


def is_exporting() -> bool:
    """Whether torch.export or torch.jit.trace is recording the call."""
    return (torch.compiler.is_exporting() and _confirm_exporting()) or torch.jit.is_tracing()


@evaluated_while_compiling
def _confirm_exporting() -> bool:
    """Dynamo 2.11 traces `is_exporting()` as True under torch.compile too. Evaluating it returns the actual value."""
    return torch.compiler.is_exporting()


def untraced(function: Callable[Arguments, Result], *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
    """Call a function that only inspects tensors. torch.jit.trace would give it sizes as tensors, and warn of each."""
    if not torch.jit.is_tracing() or _set_tracing_state is None or tracing_state is torch.jit.is_tracing:
        return function(*arguments, **keywords)
    state = tracing_state()
    _set_tracing_state(None)
    try:
        return function(*arguments, **keywords)
    finally:
        _set_tracing_state(state)


def is_transformed(tensors: Iterable[Tensor | None]) -> bool:
    """Whether vmap, another torch.func transform or forward-mode AD is at work on these tensors."""
    if _are_transforms_active():
        return True
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


@functools.cache
def has_autocast_rule(operator: str, device_type: str) -> bool:
    """Whether autocast changes the dtype in which an ATen operator, such as "layer_norm", runs on such a device."""
    name, _, overload_name = operator.partition(".")
    overload = getattr(getattr(torch.ops.aten, name), overload_name or "default")
    key = getattr(torch.DispatchKey, f"Autocast{device_type.upper()}", None)
    return key is not None and overload.has_kernel_for_dispatch_key(key)


# Autograd's graph and its saved tensors.

_get_top_hooks = _find_private("torch:_C._autograd._top_saved_tensors_default_hooks")
_get_hooks_error = _find_private("torch:_C._autograd._saved_tensors_hooks_get_disabled_error_message")
_get_graph_task_id = _find_private("torch:_C._current_graph_task_id")
_queue_callback = _find_private("torch.autograd:Variable._execution_engine.queue_callback")
_VERSION = _find_private("torch:Tensor._version")
_BASE = _find_private("torch:Tensor._base")
# If False, the functions of this section must not be called, apart from the first three.
CAN_INSPECT_AUTOGRAD = None not in (
    _get_top_hooks,
    _get_hooks_error,
    _get_graph_task_id,
    _queue_callback,
    _VERSION,
    _BASE,
)


class SavedTensorHooks(NamedTuple):
    pack: Callable[[Tensor], object]
    unpack: Callable[[object], Tensor]


def current_saved_tensor_hooks() -> SavedTensorHooks | None:
    """Those of this thread's innermost `saved_tensors_hooks`."""
    hooks = _get_top_hooks(False) if CAN_INSPECT_AUTOGRAD else None
    return None if hooks is None else SavedTensorHooks(*hooks)


def replay_in_checkpoint(key: int, is_observed: bool) -> bool:
    """Return `is_observed`, or during the recomputation of a non-reentrant checkpoint its value in the forward.

    Both passes must save the same tensors, but a hook or a mode may be active in only one of them. `key` identifies
    the call site. If the checkpoint's frame cannot be found, the result is True in both passes.
    """
    hooks = _get_top_hooks(False) if CAN_INSPECT_AUTOGRAD else None
    if hooks is None or getattr(pack := hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return is_observed
    hook = inspect.unwrap(pack)
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or ()))
    if "frame" in cells:
        vars(cells["frame"].cell_contents).setdefault("_normops_log", {}).setdefault(key, []).append(is_observed)
        return is_observed
    if "target_frame_ref" not in cells:
        return True
    log = getattr(cells["target_frame_ref"].cell_contents(), "_normops_log", {})
    return next(vars(pack).setdefault("_normops_iterators", {}).setdefault(key, iter(log.get(key, ()))), True)


def is_in_checkpoint() -> bool:
    """Whether the innermost saved-tensor hooks are those of a non-reentrant checkpoint, in either of its passes."""
    hooks = current_saved_tensor_hooks()
    return hooks is not None and getattr(hooks.pack, "__module__", None) == "torch.utils.checkpoint"


def takes_saved_tensor_hooks() -> bool:
    """False where setting them is an error, as it is under `torch.func.grad`."""
    return _get_hooks_error() is None


def hide_from_selective_checkpoint(pack: Callable[[Tensor], object]) -> "functools.partial[object]":
    """Wrap a pack hook that is about to be set, so that selective checkpointing sees only the hooks outside it.

    From torch 2.16, that raises under a user's hooks unless it is told how to treat them. Other releases ignore this.
    """
    wrapper = functools.partial(pack)
    vars(wrapper).update(_checkpoint_internal=True, _user_hooks=current_saved_tensor_hooks())
    return wrapper


def is_in_backward() -> bool:
    return _get_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the backward that is running has finished."""
    _queue_callback(callback)


def version_of(tensor: Tensor) -> int:
    """How often the tensor, or any view of its base, has been changed in place."""
    return tensor._version


def version_probe(tensor: Tensor) -> Tensor:
    """An empty tensor that always has the same version as this one."""
    probe = tensor.detach()
    probe.data = probe.new_empty(0)
    return probe


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_torchs_own(node: Node) -> bool:
    """False for the node of an `autograd.Function` that another library defines."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return True
    return getattr(node, "_forward_cls", object).__module__.startswith("torch.")


def copied_from(tensor: Tensor) -> Node | None:
    """If this is an unchanged cast or clone of some node's first result, on the same device, that node."""
    node = tensor.grad_fn
    if node is None or node.name() not in ("ToCopyBackward0", "CloneBackward0") or tensor._version:
        return None
    source, index = node.next_functions[0]
    metadata = getattr(source, "_input_metadata", None)
    return source if metadata and index == 0 and metadata[0].device == tensor.device else None


# Tensors and their subclasses.

# A tensor's address, for reading: `data_ptr` would copy a copy-on-write storage.
get_const_data_ptr: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)
if get_const_data_ptr is Tensor.data_ptr and (_get_storage_address := _find_private("torch:_C._data_address")):

    def get_const_data_ptr(tensor: Tensor) -> int:
        return _get_storage_address(tensor) + tensor.storage_offset() * tensor.itemsize


_select_batch_norm = _find_private("torch:_C._select_batch_norm_backend")
_NATIVE_BATCH_NORM = _find_private("torch:_C._BatchNormBackend.Native")
# For runtime/copy_on_write.py, which makes no lazy clone if either is None.
lazy_clone = _find_private("torch:_lazy_clone")
is_copy_on_write = _find_private("torch:_C._is_cow_tensor")


def disables_torch_function(kind: type[Tensor]) -> bool:
    """Whether a subclass opts out of `__torch_function__`, as nn.Parameter does."""
    return kind.__torch_function__ is nn.Parameter.__torch_function__


def uses_native_batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, eps: float
) -> bool | None:
    """Whether torch's BatchNorm would run its own kernels and not cuDNN's. None if torch cannot be asked."""
    if weight is None or bias is None:
        return True
    if _select_batch_norm is None or _NATIVE_BATCH_NORM is None or torch.compiler.is_dynamo_compiling():
        return None
    # The running statistics of a valid call do not affect the choice, but cannot be None here.
    return _select_batch_norm(input, weight, bias, weight, weight, training, eps) == _NATIVE_BATCH_NORM


def ragged_dim(jagged: Tensor) -> int:
    """The dimension along which the parts of a jagged nested tensor differ in length."""
    if (dim := getattr(jagged, "_ragged_idx", None)) is not None:
        return dim
    from torch.fx.experimental.symbolic_shapes import is_nested_int

    return [is_nested_int(size) for size in jagged.shape].index(True)


# Modules.

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
    from torch.nn.modules.batchnorm import _NormBase as RunningNormBase
    from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNormBase
else:
    BatchNormBase = nn.BatchNorm1d.__base__  # of BatchNorm1d, 2d and 3d, SyncBatchNorm and their lazy forms
    InstanceNormBase = nn.InstanceNorm1d.__base__
    RunningNormBase = BatchNormBase.__base__  # of both

_USUAL_CALL = nn.Module.__call__
_USUAL_STEPS = _find_private("torch.nn:Module._call_impl")
_CAN_INSPECT_CALL = _USUAL_STEPS is not None and not _find_private("torch.nn:Module._compiled_call_impl", fallback=True)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# A table that is missing counts as one that holds a hook.
_global_forward, _global_forward_pre, _global_backward, _global_backward_pre = (
    _find_private(f"torch.nn.modules.module:_global{name}", fallback=True) for name in _HOOK_TABLES
)
_CAN_INSPECT_HOOKS = set(_HOOK_TABLES) <= set(vars(nn.Module()))


def has_global_hooks() -> bool:
    return bool(_global_forward or _global_forward_pre or _global_backward or _global_backward_pre)


def has_hooks(module: nn.Module) -> bool:
    """Whether it has hooks of its own, or a forward that another library has set on the instance."""
    if not _CAN_INSPECT_HOOKS:
        return True
    own = module.__dict__  # quicker than attributes, since nn.Module has a __getattr__
    hooked = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return True if hooked else "forward" in own and own["forward"] is not own.get("_normops_forward")


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's forward."""
    kind, own = type(module), module.__dict__
    if (
        not (_CAN_INSPECT_CALL and _CAN_INSPECT_HOOKS)
        or kind.__call__ is not _USUAL_CALL
        or kind._call_impl is not _USUAL_STEPS
    ):
        return True
    # `has_hooks` and `has_global_hooks`, inlined: this runs for each step of a fused chain.
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _global_forward
        or _global_forward_pre
        or _global_backward
        or _global_backward_pre
        or ("forward" in own and own["forward"] is not own.get("_normops_forward"))
        or module._compiled_call_impl is not None
    )


# Watching operators.


class OperatorCall(NamedTuple):
    name: str  # such as "aten::add_"
    arguments: dict[str, object]  # by name; one that was left to its default may be missing
    written: list[str]  # the arguments that its schema says it writes to


_DispatchMode = _find_private("torch.utils._python_dispatch:TorchDispatchMode", fallback=object)


class _OperatorWatcher(_DispatchMode):  # type: ignore[misc, valid-type]
    supports_higher_order_operators = True

    def __init__(self, watch: Callable[[OperatorCall], None]) -> None:
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        if (schema := getattr(func, "_schema", None)) is not None:  # a higher-order operator has none
            declared = schema.arguments
            arguments = dict(zip((argument.name for argument in declared), args)) | (kwargs or {})
            written = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]
            self.watch(OperatorCall(schema.name, arguments, written))
        return func(*args, **(kwargs or {}))


def watching_operators(watch: Callable[[OperatorCall], None]) -> contextlib.AbstractContextManager[object]:
    """In this block, `watch` sees each call of an operator just before it runs, in a backward too."""
    if _DispatchMode is object or not hasattr(torch.ops.aten.add.Tensor, "_schema"):
        raise RuntimeError(f"operators cannot be observed on torch {torch.__version__}: upgrade normops")
    return _OperatorWatcher(watch)


# Triton.


@contextlib.contextmanager
def interpreter_patching_once() -> Iterator[None]:
    """Triton's interpreter patches `triton.language` anew for each call of a device function: most of its time.

    Within this block, which must span one launch, it does so once for each module of kernels.
    """
    from triton.runtime import interpreter

    if (patch_language := getattr(interpreter, "_patch_lang", None)) is None:
        yield
        return
    patched: dict[str, object] = {}

    def patch_once(function: Callable[..., object]) -> object:
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    interpreter._patch_lang = patch_once
    try:
        yield
    finally:
        interpreter._patch_lang = patch_language
