"""Copies of a model that share its weights' memory, so that running or changing one leaves the model as it was.

`copy.deepcopy` will not do. It doubles the weights, refuses a lock or a tensor with a history, and leaves a closure
such as torch.compile's pointing at the original.
"""

import contextlib
import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, jit, nn
from torch.overrides import TorchFunctionMode

from .._compat import OperatorCall
from ..runtime.copy_on_write import _share_storage


def _like(original: Tensor, data: Tensor) -> Tensor:
    """`data` as a leaf with the class and the attributes of `original`, and none of its gradient or hooks."""
    twin = data if type(data) is type(original) else data.as_subclass(type(original))
    vars(twin).update(vars(original) | vars(twin))
    return twin.requires_grad_() if original.requires_grad else twin


def _cloned(tensor: Tensor) -> Tensor:
    """A copy with the same strides. Of a slice of a large tensor, only the span that the slice covers is copied."""
    data = tensor.data
    if type(data) is not Tensor or data.layout != torch.strided or data.is_nested or data.is_contiguous():
        return _like(tensor, data.clone())
    span = 1 + sum((size - 1) * stride for size, stride in zip(data.shape, data.stride()))
    return _like(tensor, data.as_strided([span], [1]).clone().as_strided(data.shape, data.stride()))


class _Copier(TorchFunctionMode):
    """A deep copy that shares whatever cannot be copied. As a mode, it sees the tensors that `deepcopy` comes to."""

    def __init__(self, memo: dict[int, Any], copy_tensor: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.memo, self.copy_tensor = memo, copy_tensor
        self.model_parts = set(memo)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.copy(args[0]) if function is Tensor.__deepcopy__ else function(*args, **(kwargs or {}))

    def copy(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self.memo:
            self.memo[id(value)] = self._new(value)
            self.memo.setdefault(id(self.memo), []).append(value)  # as deepcopy does, so that no id is used again
        return self.memo[id(value)]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return self.copy_tensor(value)
        if kind in (dict, OrderedDict):
            filled: dict[object, object] = kind()
            self.memo[id(value)] = filled
            filled.update((self.copy(key), self.copy(item)) for key, item in value.items())
            return filled
        if kind is list:
            items = self.memo[id(value)] = list[object]()
            items.extend(map(self.copy, value))
            return items
        if kind is tuple:
            return tuple(map(self.copy, value))
        if kind is MethodType:
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if kind is FunctionType:
            return self._function(value) if self._closes_over_model(value, set()) else value
        known = len(self.memo)
        try:
            with self:
                return copy.deepcopy(value, self.memo)
        except Exception:
            for half_made in list(self.memo)[known:]:
                del self.memo[half_made]
            return value

    def _closes_over_model(self, value: object, seen: set[int]) -> bool:
        if id(value) in self.model_parts or id(value) in seen:
            return id(value) in self.model_parts
        seen.add(id(value))
        inner: list[object] = []
        if isinstance(value, MethodType):
            inner = [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            inner = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, FunctionType):
            inner = list(map(_contents, value.__closure__ or ()))
        return any(self._closes_over_model(each, seen) for each in inner)

    def _function(self, function: FunctionType) -> FunctionType:
        """The function with the copy's parts in its closure, in place of the model's. Other variables are shared."""
        closure = function.__closure__ or ()
        cells = [CellType() if self._closes_over_model(_contents(cell), set()) else cell for cell in closure]
        twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        self.memo[id(function)] = twin
        for cell, original in zip(cells, closure):
            if cell is not original:
                cell.cell_contents = self.copy(original.cell_contents)
        return twin


def _contents(cell: CellType) -> object:
    with contextlib.suppress(ValueError):  # its variable has no value yet
        return cell.cell_contents
    return None


def _scripted_copy(module: nn.Module) -> nn.Module:
    """A TorchScript module's state is in C++, so its weights are copied too. Autograd must not join the two."""
    with torch.no_grad():
        twin = copy.deepcopy(module)
    for original, parameter in zip(module.parameters(), twin.parameters()):
        parameter.requires_grad_(original.requires_grad)
    return twin


class Replicator:
    """Makes replicas of one model. They have buffers of their own, and copy-on-write clones of its other tensors.

    A write to a clone, by any route and at any step, gives the replica its own memory and never reaches the model.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._originals = {id(tensor): name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
        self._clones: list[Tensor] = []  # of all replicas
        self._copies: dict[torch.UntypedStorage, Tensor] = {}  # of storages that do not support copy-on-write

    def _share(self, tensor: Tensor, clones: dict[torch.UntypedStorage, torch.UntypedStorage]) -> Tensor:
        """Tensors that are views of one storage stay so. `clones` maps the model's storages to the replica's."""
        if nn.parameter.is_lazy(tensor):
            lazy: Any = type(tensor)
            return lazy(tensor.requires_grad, tensor.device, tensor.dtype)
        data = tensor.data
        if type(data) is not Tensor or data.layout != torch.strided or data.is_nested or data.is_quantized:
            return _cloned(tensor)
        if data.is_meta or not (storage := data.untyped_storage()).nbytes():  # offloaded
            return _like(tensor, data)
        if storage not in clones:
            if (clone := _share_storage(self._copies.get(storage, data))) is None:  # the replicas share one real copy
                self._copies[storage] = data.new_empty(0).set_(storage.clone())
                clone = _share_storage(self._copies[storage])
            clones[storage] = (self._copies.pop(storage) if clone is None else clone).untyped_storage()
        data.set_(clones[storage], data.storage_offset(), data.shape, data.stride())
        self._clones.append(_like(tensor, data))
        return self._clones[-1]

    def release(self) -> None:
        """Free the replicas' memory. While a clone exists, a write to the model would move its weights."""
        self._copies.clear()
        storages = weakref.WeakSet(clone.untyped_storage() for clone in self._clones)
        for clone in self._clones:
            clone.data = clone.new_empty(0)
        for storage in storages:  # a hook or a traceback still holds a view
            storage.data_ptr()  # a mutable pointer ends the sharing

    def replica(self) -> "Replica":
        memo: dict[int, Any] = {}
        clones: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        share = functools.partial(self._share, clones=clones)
        for module in self.model.modules():
            if isinstance(module, jit.ScriptModule) and id(module) not in memo:
                memo |= {id(inner): twin for inner, twin in zip(module.modules(), _scripted_copy(module).modules())}
        modules = [module for module in self.model.modules() if id(module) not in memo]
        memo |= {id(module): object.__new__(type(module)) for module in modules}
        memo |= {id(parameter): share(parameter) for parameter in self.model.parameters()}
        for buffer in self.model.buffers():
            memo[id(buffer)] = share(buffer) if nn.parameter.is_lazy(buffer) else _cloned(buffer)
        parts, copier = dict(memo), _Copier(memo, share)
        for module in modules:
            vars(memo[id(module)]).update({name: copier.copy(value) for name, value in vars(module).items()})
        clones.clear()  # the copier is in a reference cycle
        return Replica(memo[id(self.model)], parts)

    def guard(self, call: OperatorCall) -> None:
        for tensor in _tensor_arguments(call):
            if id(tensor) in self._originals:
                raise RuntimeError(
                    f"normops.profile runs a copy of the model, but the copy reached the original's "
                    f"{self._originals[id(tensor)]}: a hook or a forward must be finding it through a global variable"
                )


def _tensor_arguments(call: OperatorCall) -> Iterator[Tensor]:
    for value in call.arguments.values():
        for each in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(each, Tensor):
                yield each


class Replica:
    def __init__(self, model: nn.Module, parts: dict[int, Any]) -> None:
        self.model = model
        self._parts = parts  # by the id of each of the original's modules, parameters and buffers, the replica's own

    def own_copy(self, arguments: Any) -> Any:
        """Arguments that the replica may change, as it does a key-value cache or the input of an in-place layer."""
        return _Copier(dict(self._parts), _cloned).copy(arguments)
