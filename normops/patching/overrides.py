"""Override methods on a module instance. The module keeps its class, parameters and hooks, and no class is modified.

An override is a method that is bound to a `WeakOwner`, so it creates no reference cycle. At each call it checks that
the class still has the method that it replaces, and otherwise calls the class's current method.
"""

import contextlib
import copyreg
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, fx, is_grad_enabled, jit, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from .._compat import (
    current_saved_tensor_hooks,
    has_function_mode,
    is_exporting,
    never_compiled_alone,
    replay_in_checkpoint,
)
from ..backends.choice import REFERENCE, choose, requested, runs_on_torch, without_kernels
from .report import Unproved

RECIPE = "_normops_recipe"  # the attribute that marks a module as patched or fused
_OVERRIDES = "_normops_overrides"  # by method name
_INSTALLED_FORWARD = "_normops_forward"  # lets `has_hooks` distinguish the override from another library's forward
_MAX_SEARCH_DEPTH = 5
_override_functions: set[FunctionType] = set()


class Replacement(NamedTuple):
    original: FunctionType
    function: Callable[..., object]
    innermost: FunctionType  # `original` without its decorators
    needs_kernels: bool = True  # if False, `function` is as quick as `original` on a device that has no kernels


class Recipe(Protocol):
    """Specifies the methods to override. It is pickled with the module, and the overrides are rebuilt from it."""

    @property
    def family(self) -> str:
        """The family of kernels that the replacements call: "row", "channel" or "group"."""

    def build_replacements(self, cls: type) -> Mapping[str, Replacement]: ...

    def compiles_as_original(self, module: nn.Module) -> bool:
        """Return True if Inductor generates the same code either way, so that Dynamo's guards would be pure cost."""


class WeakOwner:
    """The `self` of an override. It is copied and pickled as the module that it refers to."""

    def __init__(self, module: nn.Module) -> None:
        self.reference = weakref.ref(module)

    def __reduce__(self) -> tuple[object, ...]:
        return get_module, (get_module(self),)


def get_module(owner: WeakOwner | nn.Module) -> nn.Module:
    """Libraries such as accelerate rebind a method's function to the module itself, so `owner` may be either."""
    module = owner.reference() if isinstance(owner, WeakOwner) else owner
    if module is None:
        raise ReferenceError("a method of a patched module was called after the module was deleted: keep the module")
    return module


class _Override:
    def __init__(self, replacement: Replacement, recipe: Recipe) -> None:
        self.original, self.function, self.innermost, self.needs_kernels = replacement
        self.recipe, self.family = recipe, recipe.family
        # Reloading a file replaces these two in place.
        self.code, self.defaults = self.innermost.__code__, self.innermost.__defaults__


@never_compiled_alone
def _call_override(owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, object]) -> object:
    """This runs at every call of a patched module, so the usual case calls as few Python functions as possible."""
    module: Any = owner.reference() if type(owner) is WeakOwner else owner
    attributes = (get_module(owner) if module is None else module).__dict__
    override = attributes[_OVERRIDES].get(name) if _OVERRIDES in attributes else None
    function = getattr(type(module), name)
    if override is None or function is not override.original:
        if not (is_dynamo_compiling() and isinstance(function, FunctionType)):
            return _bind_class_method(module, name)(*args, **kwargs)
    elif is_dynamo_compiling():
        use_original = override.recipe.compiles_as_original(module) or is_exporting() or has_function_mode()
        if not use_original and override.innermost.__code__ is override.code:
            function = override.function
    elif not (without_kernels and override.needs_kernels and args and runs_on_torch(override.family, args[0])):
        # Eager export runs under a function mode of torch's own.
        use_original = has_torch_function_unary(None) and (has_function_mode() or is_exporting())
        if is_grad_enabled() and current_saved_tensor_hooks():
            use_original = replay_in_checkpoint(id(module), use_original or _lacks_backend(args))
        innermost = override.innermost
        if not use_original and innermost.__code__ is override.code and innermost.__defaults__ is override.defaults:
            function = override.function
    return function(module, args[0]) if len(args) == 1 and not kwargs else function(module, *args, **kwargs)


def _lacks_backend(args: tuple[object, ...]) -> bool:
    """`runs_on_torch` is False for a device's first call, whose recomputation must save the same tensors."""
    input = args[0] if args else None
    return type(input) is Tensor and requested.name is None and choose(None, input.device) == REFERENCE


def _bind_class_method(module: nn.Module, name: str) -> Any:
    """Return `module.name`, ignoring the instance's attributes."""
    attribute = inspect.getattr_static(type(module), name)
    return attribute.__get__(module, type(module)) if hasattr(attribute, "__get__") else attribute


@functools.cache
def _build_function(name: str, original: FunctionType) -> FunctionType:
    """Return the function of the instance's method. Dynamo 2.11 accepts only constants and functions in its closure."""
    call = _call_override

    @never_compiled_alone
    def method(owner: object, /, *args: object, **kwargs: object) -> object:
        return call(owner, name, args, kwargs)

    # TorchScript compiles the source of `__wrapped__`, and resolves its names in the globals of this function.
    function = FunctionType(method.__code__, inspect.unwrap(original).__globals__, closure=method.__closure__)
    functools.update_wrapper(function, original)
    function.__name__ = name  # pickle stores a method as `getattr(module, __name__)`
    _override_functions.add(function)
    return function


def _is_override(value: object, name: object) -> bool:
    if type(value) is not MethodType or type(value.__func__) is not FunctionType:
        return False
    return value.__func__ in _override_functions and value.__name__ == name


def check_overridable(module: nn.Module) -> None:
    if isinstance(module, jit.ScriptModule):
        raise Unproved("it is compiled by TorchScript")
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        raise Unproved("it is lazy: run the model once first")
    if isinstance(module, fx.GraphModule):
        raise Unproved("torch.fx manages its class")
    if "forward" in vars(module) and not any(_find_stored_methods(module, "forward")):
        raise Unproved("its forward was replaced on the instance")


def runs_override(module: nn.Module, name: str, allow_wrappers: bool = False) -> bool:
    """Return True if `module.name` is an override whose class method is unchanged, or optionally a wrapper of one."""
    override, method = vars(module).get(_OVERRIDES, {}).get(name), vars(module).get(name)
    if not (
        override and override.original is getattr(type(module), name) and override.innermost.__code__ is override.code
    ):
        return False
    is_wrapped = allow_wrappers and method is not None
    return _is_override(method, name) or (
        is_wrapped and any(_is_override(each.method, name) for each in _find_stored_methods(module, name))
    )


def install(module: nn.Module, recipe: Recipe) -> None:
    replacements = recipe.build_replacements(type(module))
    uninstall(module)
    owner, attributes = WeakOwner(module), vars(module)
    for name, replacement in replacements.items():
        method = MethodType(_build_function(name, replacement.original), owner)
        for stored in list(_find_stored_methods(module, name)):
            stored.container[stored.key] = method
        attributes.setdefault(name, method)
        if name == "forward":
            attributes[_INSTALLED_FORWARD] = method
    attributes[RECIPE] = recipe
    attributes[_OVERRIDES] = {name: _Override(replacement, recipe) for name, replacement in replacements.items()}
    attributes.update({name: MethodType(function, owner) for name, function in _COPY_METHODS.items()})


def uninstall(module: nn.Module) -> None:
    """An override that another library's wrapper still holds calls the class's method from now on."""
    for name in _list_installed_names(vars(module)):
        del vars(module)[name]


def _list_installed_names(attributes: Mapping[str, object]) -> list[str]:
    reserved = (RECIPE, _OVERRIDES, _INSTALLED_FORWARD, *_COPY_METHODS)
    return [name for name, value in attributes.items() if name in reserved or _is_override(value, name)]


class _StoredMethod(NamedTuple):
    method: MethodType
    container: Any  # a dictionary or a list
    key: str | int


def _find_stored_methods(module: nn.Module, name: str) -> Iterator[_StoredMethod]:
    """Find `module.name` in the module's attributes and hook objects, where accelerate and diffusers store it."""
    containers: list[Any] = [vars(module)]
    for _ in range(_MAX_SEARCH_DEPTH if "forward" in vars(module) else 1):
        nested: list[object] = []
        for container in containers:
            for key, value in container.items() if isinstance(container, dict) else enumerate(container):
                if type(value) is MethodType and key != _INSTALLED_FORWARD:
                    owner = value.__self__.reference() if type(value.__self__) is WeakOwner else value.__self__
                    if owner is module and (_is_override(value, name) or value.__func__ is getattr(type(module), name)):
                        yield _StoredMethod(value, container, key)
                elif type(value) is dict or type(value) is list:
                    nested.append(value)
                elif not isinstance(value, (nn.Module, Tensor, type)) and "hook" in type(value).__name__.lower():
                    nested.append(getattr(value, "__dict__", {}))
        containers = nested


# A copy of the module's `__dict__` would hold overrides that are bound to the source module. pickle, `copy` and
# DataParallel look up the following two methods on the instance, and these give the copy overrides of its own.


def create_module(cls: type[nn.Module], recipe: Recipe) -> nn.Module:
    """Return an uninitialised module with overrides. Pickled models refer to this function by name."""
    module = object.__new__(cls)
    with contextlib.suppress(Unproved):  # the class has changed since the module was pickled, so its own methods run
        install(module, recipe)
    return module


def __reduce_ex__(owner: WeakOwner | nn.Module, protocol: int) -> object:
    module = get_module(owner)
    reduced: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    if len(reduced) < 3 or not isinstance(state := reduced[2], dict):
        return reduced
    installed = _list_installed_names(state)
    state = {name: value for name, value in state.items() if name not in installed}
    if reduced[0] is copyreg.__newobj__:  # type: ignore[attr-defined]
        return create_module, (type(module), vars(module)[RECIPE]), state, *reduced[3:]
    return *reduced[:2], state, *reduced[3:]  # the class has its own constructor for copies, which are not patched


def _replicate_for_data_parallel(owner: WeakOwner | nn.Module) -> nn.Module:
    module = get_module(owner)
    replica = _bind_class_method(module, "_replicate_for_data_parallel")()
    install(replica, vars(module)[RECIPE])
    return replica


_COPY_METHODS = {function.__name__: function for function in (__reduce_ex__, _replicate_for_data_parallel)}
