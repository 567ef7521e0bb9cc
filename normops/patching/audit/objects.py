"""The module as the audit sees it, and the record of what the audit has read from classes, globals and closures."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ..report import Unproved
from ..torch_state import MISSING
from .algebra import Formula
from .effects import Child, Counter
from .tensors import Run, Symbol

SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.memory_format})
SEQUENCES = (tuple, list, torch.Size)
_LOOKUP_METHODS = ("__getattr__", "__getattribute__")


def is_plain(value: object) -> bool:
    """Whether a value is data with no behaviour of its own."""
    if isinstance(value, (tuple, list)):
        return type(value) in SEQUENCES and all(map(is_plain, value))
    return type(value) in SCALARS or type(value) is range


class TensorType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


class Setting(NamedTuple):
    """An attribute of a module. The value of a tensor is its TensorType, and a submodule has none."""

    kind: object
    value: object


class Fact(NamedTuple):
    """The audit holds while `getattr(owner, name) is value`."""

    owner: object
    name: str
    value: object


class NeedsAttribute(Exception):
    """The code reads an attribute that the audit was not told about."""

    def __init__(self, name: str) -> None:
        self.name = name


@dataclass(frozen=True, eq=False)
class Instance:
    """The audited module, a table such as one of activations, or a module that the forward has built."""

    kind: type
    settings: Mapping[str, Setting] = field(default_factory=dict)  # of the audited module
    table: dict[str, object] | None = None
    is_new: bool = False


@dataclass(frozen=True)
class Parent:
    """`super()`."""

    after: type
    instance: Instance


@dataclass(frozen=True)
class Method:
    function: object
    receiver: Instance
    is_property: bool = False


@dataclass(frozen=True)
class Applied:
    """A tensor after submodules were applied to it in turn. Nothing is known of it, so it can only be handed on."""

    input: Symbol
    children: tuple[str, ...]


class _Namespace:
    """A dictionary's items as attributes."""


class Variable:
    """A closure's variable as an attribute. torch.compile can read a cell only as the variable of some function."""

    def __init__(self, cell: CellType) -> None:
        self.get = FunctionType((lambda: cell).__code__, globals(), closure=(cell,))

    @property
    def contents(self) -> object:
        return self.get()


@dataclass
class Surroundings:
    run: Run
    module: Instance
    facts: dict[tuple[int, str], Fact] = field(default_factory=dict)
    absent: dict[type, set[str]] = field(default_factory=dict)  # the names that each class must go on not defining
    attributes: set[str] = field(default_factory=set)  # those of the module that have been read
    applied: Applied | None = None  # the result of the last submodule that was called

    @staticmethod
    def view(dictionary: dict[str, object]) -> _Namespace:
        namespace = _Namespace()
        namespace.__dict__ = dictionary
        return namespace

    def read(self, owner: object, name: str) -> object:
        """A global, a cell's contents, or an attribute of a Python module or a class."""
        value = owner.contents if isinstance(owner, Variable) else inspect.getattr_static(owner, name, MISSING)
        if value is MISSING:
            raise Unproved(f"it reads {name}, which is missing or is made on demand")
        value = value.__func__ if isinstance(value, staticmethod) else value
        admitted = self.admit(name, value)
        self.facts[id(owner), name] = Fact(owner, name, value)
        return admitted

    def admit(self, name: str, value: object) -> object:
        """Let in only what cannot change unnoticed. A table's items are noted as they are read."""
        if type(value) is torch.Size:
            return value
        if type(value) is tuple:
            return tuple(self.admit(name, item) for item in value)
        if isinstance(value, np.number):
            return value.item()
        if type(value) in SCALARS or isinstance(value, (ModuleType, type, FunctionType, BuiltinFunctionType)):
            return value
        if isinstance(value, dict):
            return Instance(type(value), table=value)
        raise Unproved(f"it reads {name}, which is not a plain value")

    def note_function(self, function: FunctionType) -> None:
        """Reloading a module can replace a function's code in place."""
        for name in "__code__", *(["__defaults__"] if function.__defaults__ else []):
            self.facts[id(function), name] = Fact(function, name, getattr(function, name))

    def member(self, owner: Instance | Parent, name: str) -> object:
        """An attribute, found as Python finds it. MISSING if there is none."""
        instance = owner.instance if isinstance(owner, Parent) else owner
        classes = list(instance.kind.__mro__)
        if isinstance(owner, Parent):
            return self._class_member(instance, classes[classes.index(owner.after) + 1 :], name)
        if instance is not self.module:
            return self._class_member(instance, classes, name)
        for method in _LOOKUP_METHODS:
            if self._definer(classes, method) not in (nn.Module, object):
                raise Unproved(f"its class has a {method} of its own")
        if name not in instance.settings:
            raise NeedsAttribute(name)
        self.attributes.add(name)
        inherited, setting = self._class_member(instance, classes, name), instance.settings[name]
        if setting.kind is MISSING or (isinstance(inherited, Method) and inherited.is_property):
            return inherited
        if inherited is not MISSING and setting.kind in (torch.Tensor, nn.Module):
            raise Unproved(f"both it and its class have an attribute {name}")
        return self._setting(name, setting)

    def _definer(self, classes: list[type], name: str) -> type | None:
        for kind in classes:
            if name in vars(kind):
                return kind
            if kind not in (nn.Module, object):
                self.absent.setdefault(kind, set()).add(name)
        return None

    def _class_member(self, instance: Instance, classes: list[type], name: str) -> object:
        if (kind := self._definer(classes, name)) is None:
            return MISSING
        value = vars(kind)[name]
        if kind is dict and name == "__getitem__" and instance.table is not None:
            return functools.partial(self.read, self.view(instance.table))
        if isinstance(value, property):
            self.facts[id(kind), name] = Fact(kind, name, value)
            return Method(value.fget, instance, is_property=True)
        admitted = self.read(kind, name)
        return Method(value, instance) if isinstance(value, FunctionType) else admitted

    def _setting(self, name: str, setting: Setting) -> object:
        if setting.kind is nn.Module:
            return Child(name)
        if not isinstance(setting.value, TensorType):
            admitted = self.admit(name, setting.value)
            return list(admitted) if setting.kind is list and isinstance(admitted, tuple) else admitted
        dtype, shape = setting.value.dtype, setting.value.shape
        if dtype == torch.int64 and not shape:
            return Counter(name)
        channels = self.run.channels
        dims = tuple(() if size == 1 else channels for size in shape)
        symbol = Symbol(self.run, Formula.atom("attribute", name, channels), dims, dtype, channels, origin=name)
        if dims.count(channels) != 1 or symbol.shape != tuple(shape):
            raise Unproved(f"its {name} is not one vector")
        if dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise Unproved(f"its {name} is {dtype}")
        return symbol

    def apply(self, child: Child, value: Symbol | Applied) -> Applied:
        """Each submodule must take the result of the one before."""
        if self.applied is None and isinstance(value, Symbol):
            value.aliased = True
            self.run.effects.append(child)
            self.applied = Applied(value, (child.name,))
        elif self.applied is not None and value is self.applied:
            self.applied = Applied(self.applied.input, (*self.applied.children, child.name))
        else:
            raise Unproved("it does more with its submodules than apply them in turn")
        return self.applied

    def stateless_instance(self, kind: type[nn.Module]) -> Instance:
        """A module that the forward builds in order to call it, as transformers does with activations."""
        builders = {self._definer(list(kind.__mro__), name) for name in ("__new__", "__init__", "__call__")}
        if not builders <= {nn.Module, object}:
            raise Unproved(f"it builds a {kind.__name__}")
        return Instance(kind, is_new=True)
