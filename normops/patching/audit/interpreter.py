"""Follow the one path that a call takes through a forward, without running it.

The interpreter knows a small part of Python, and refuses the rest. It can store only to local names, and branch only on
plain values. It notes everything that it reads from outside the call, so that a later change is noticed.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import traceable_assert
from .. import source
from ..report import Unproved
from ..torch_state import MISSING
from . import operators
from .effects import Child, Counter
from .objects import SEQUENCES, Applied, Instance, Method, Parent, Surroundings, Variable, is_plain
from .operators import OPERATORS, Operator
from .tensors import Run, Size, Symbol

_MOST_STEPS = 5000
_ON_PLAIN_VALUES: dict[type, Callable[[object, object], object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_ON_TENSORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
COMPARISONS: dict[type, Callable[..., bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, container: item in container,
    ast.NotIn: lambda item, container: item not in container,
}
_PURE_BUILTINS: tuple[Operator, ...] = (abs, all, any, bool, float, int, max, min, range, str)
_PURE_FUNCTIONS: tuple[Operator, ...] = (*_PURE_BUILTINS, math.sqrt, math.prod, torch.finfo)
_BUILTIN_TYPES = (bool, int, float, str, tuple, list, Tensor)
_TEXT = object()  # a formatted message, which may be handed on but not looked at


@dataclass(frozen=True)
class Frame:
    function: FunctionType
    locals: dict[str, object]
    first_argument: object


class Returned(NamedTuple):
    value: object


class Interpreter:
    def __init__(self, run: Run, surroundings: Surroundings) -> None:
        self.run, self.surroundings, self.steps = run, surroundings, 0

    # Calls.

    def call(self, callee: object, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if isinstance(callee, Method):
            return self.call(callee.function, [callee.receiver, *args], kwargs)
        if isinstance(callee, Child):
            if len(args) != 1 or kwargs or not isinstance(args[0], (Symbol, Applied)):
                raise Unproved("it does more with its submodules than apply them in turn")
            return self.surroundings.apply(callee, args[0])
        if isinstance(callee, Instance) and callee.is_new:
            self.run.calls_new_module = True
            return self.call(self.attribute(callee, "forward"), args, kwargs)
        if isinstance(callee, functools.partial):  # only `attribute` makes these
            return callee(*args, **kwargs)
        if isinstance(callee, type) and issubclass(callee, nn.Module) and not args and not kwargs:
            return self.surroundings.stateless_instance(callee)
        if isinstance(callee, (FunctionType, BuiltinFunctionType, type)):
            if known := operators.functions().get(callee):
                return self.operate(known, callee.__name__, *args, **kwargs)
            if (result := self.call_known_function(callee, args, kwargs)) is not MISSING:
                return result
        if callee is nn.SyncBatchNorm.forward and isinstance(callee, FunctionType):
            self.surroundings.note_function(callee)
            self.run.synchronised, callee = True, nn.BatchNorm1d.forward
        if not isinstance(callee, FunctionType) or (_is_torch(callee) and "." not in callee.__qualname__):
            raise Unproved(f"it calls {getattr(callee, '__name__', 'an object')}, which is not known to be safe")
        return self.call_source(callee, args, kwargs)

    def operate(self, function: Operator, name: str, *args: object, **kwargs: object) -> object:
        if any(isinstance(value, Applied) for value in (*args, *kwargs.values())):
            raise Unproved("it does more with its submodules than apply them in turn")
        self.run.inspects_tensors |= function not in (operators.batch_norm, operators.rank)
        if kwargs.get("inplace") is False:
            del kwargs["inplace"]
        kwargs = {{"axis": "dim", "keepdims": "keepdim"}.get(key, key): value for key, value in kwargs.items()}
        try:
            return function(*args, **kwargs)
        except (TypeError, AttributeError):
            raise Unproved(f"it calls {name} with arguments that are not known to be safe") from None

    def call_known_function(self, callee: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The built-ins, and torch's questions about how it is being run. MISSING for any other function."""
        first = args[0] if args else None
        if callee in (torch.jit.is_scripting, torch.jit.is_tracing):
            return False
        if (callee.__module__, callee.__name__) == ("torchvision.utils", "_log_api_usage_once"):
            return None  # torch's usage log, which StochasticDepth writes to
        if callee is traceable_assert:
            self.require(first)
            return None
        if callee is contextlib.nullcontext or callee is torch.is_autocast_enabled or callee is torch.autocast:
            if self.run.call.autocast is not None or (callee is torch.autocast and kwargs.get("enabled") is not False):
                raise Unproved("it changes what autocast does")
            return False if callee is torch.is_autocast_enabled else contextlib.nullcontext
        if kwargs:
            return MISSING
        if callee in (len, tuple, list) and isinstance(first, (tuple, list, range)):
            return callee(first)
        if callee is float and isinstance(first, Counter):
            return self.read_counter(first)
        module = self.surroundings.module
        match args:
            case [owner, str(name)] if callee is hasattr and owner is module:
                return self.member(module, name) is not MISSING
            case [owner, str(name), *default] if callee is getattr and owner is module:
                return default[0] if (value := self.member(module, name)) is MISSING else value
            case [value, given] if callee is isinstance and (is_plain(value) or isinstance(value, (Symbol, type))):
                kinds = given if isinstance(given, tuple) else (given,)
                if len(known := tuple(kind for kind in _BUILTIN_TYPES if kind in kinds)) == len(kinds):
                    return Tensor in known if isinstance(value, Symbol) else isinstance(value, known)
        return callee(*args) if callee in _PURE_FUNCTIONS and is_plain(tuple(args)) else MISSING

    def call_source(self, function: FunctionType, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        self.surroundings.note_function(function)
        tree, signature = source.syntax_tree(function), inspect.signature(_bare(function))
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            raise Unproved("its forward needs other arguments than an input and a gate") from None
        for name, parameter in signature.parameters.items():
            if name not in bound.arguments and parameter.default is not parameter.empty:
                self.surroundings.admit(name, parameter.default)
        bound.apply_defaults()
        result = self.execute(tree.body, Frame(function, dict(bound.arguments), args[0] if args else None))
        return None if result is None else result.value

    def read_counter(self, counter: Counter) -> Counter:
        return counter._replace(incremented=Counter(counter.name) in self.run.effects)

    def count_batch(self, counter: Counter, step: object) -> Counter:
        if step != 1 or counter != Counter(counter.name):
            raise Unproved("it writes to its input, to its state or to a view")
        self.run.effects.append(counter)
        return counter

    # Names and attributes.

    def name(self, name: str, frame: Frame) -> object:
        code = frame.function.__code__
        if name in frame.locals or name in code.co_varnames or name in code.co_cellvars:
            return frame.locals[name]
        if name in code.co_freevars:
            return self.surroundings.read(Variable(source.cells_of(frame.function)[name]), "contents")
        if name in frame.function.__globals__:
            return self.surroundings.read(_namespace(frame.function), name)
        return getattr(builtins, name)

    def member(self, owner: Instance | Parent, name: str) -> object:
        """An attribute of a module, or MISSING."""
        value = self.surroundings.member(owner, name)
        return self.call(value, [], {}) if isinstance(value, Method) and value.is_property else value

    def attribute(self, owner: object, name: str) -> object:
        if isinstance(owner, (Instance, Parent)):
            if (value := self.member(owner, name)) is not MISSING:
                return value
        elif isinstance(owner, Symbol):
            facts = {"dtype": owner.dtype, "shape": owner.shape, "ndim": len(owner.dims), "device": operators.DEVICE}
            if name in facts:
                self.run.inspects_tensors |= name != "ndim"
                return facts[name]
            if name in OPERATORS:
                return functools.partial(self.operate, OPERATORS[name], name, owner)
            if name.removesuffix("_") in ("add", "sub", "mul", "div", "pow", "sqrt", "rsqrt"):
                return functools.partial(self.operate, operators.in_place, name, OPERATORS[name[:-1]], owner)
        elif isinstance(owner, Counter) and name in ("add_", "item"):
            return functools.partial(self.count_batch if name == "add_" else self.read_counter, owner)
        elif owner is operators.DEVICE and name == "type":
            return self.run.call.device
        elif isinstance(owner, torch.finfo):
            return getattr(owner, name)
        elif isinstance(owner, (ModuleType, type)):
            return self.surroundings.read(owner, name)
        raise Unproved(f"it uses .{name}, which is not known to be safe")

    # Statements.

    def execute(self, statements: Sequence[ast.stmt], frame: Frame) -> Returned | None:
        for statement in statements:
            if (result := self.statement(statement, frame)) is not None:
                return result
        return None

    def statement(self, node: ast.stmt, frame: Frame) -> Returned | None:
        match node:
            case ast.Return(value):
                return Returned(None if value is None else self.evaluate(value, frame))
            case ast.If(test, body, orelse):
                return self.execute(body if self.truth(self.evaluate(test, frame)) else orelse, frame)
            case ast.Try(body, orelse=orelse, finalbody=[]) if not self.may_see_tensors(frame):
                return self.execute([*body, *orelse], frame)  # what the interpreter accepts raises nothing
            case ast.With([ast.withitem(manager, None)], body):
                if self.evaluate(manager, frame) is not contextlib.nullcontext:
                    raise Unproved("it has a with block")
                return self.execute(body, frame)
            case ast.Assign(targets, value):
                result = self.evaluate(value, frame)
                for target in targets:
                    self.assign(target, result, frame)
            case ast.AnnAssign(target, _, value) if value:
                self.assign(target, self.evaluate(value, frame), frame)
            case ast.AugAssign(ast.Name(name), op, value):
                left, right = self.name(name, frame), self.evaluate(value, frame)
                if isinstance(left, Symbol):
                    operators.in_place(functools.partial(self.arithmetic, op), left, right)
                elif isinstance(left, list):
                    raise Unproved("it changes a list")
                else:
                    frame.locals[name] = self.arithmetic(op, left, right)
            case ast.AugAssign():
                raise Unproved("it stores a value")
            case ast.Assert(test):
                self.require(self.evaluate(test, frame))
            case ast.Expr(value):
                self.evaluate(value, frame)
            case ast.Import([ast.alias("torch", None)]):
                frame.locals["torch"] = torch
            case ast.Raise():
                raise Unproved("it raises an error")
            case ast.Pass():
                pass
            case _:
                raise Unproved(f"it has a statement of the kind {type(node).__name__}")
        return None

    def may_see_tensors(self, frame: Frame) -> bool:
        return not is_plain(tuple(frame.locals.values()))

    def assign(self, target: ast.expr, value: object, frame: Frame) -> None:
        if isinstance(target, ast.Name):
            frame.locals[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)):
            items = list(self.items(value))
            for at, each in enumerate(target.elts):
                if isinstance(each, ast.Starred) and (end := len(items) - len(target.elts) + at + 1) >= at:
                    items[at:end] = [items[at:end]]
            for each, item in zip(target.elts, items, strict=True):
                self.assign(each.value if isinstance(each, ast.Starred) else each, item, frame)
        else:
            raise Unproved("it stores a value")

    def require(self, condition: object) -> None:
        if not self.truth(condition):
            raise Unproved("it raises an error")

    # Expressions.

    def evaluate(self, node: ast.expr, frame: Frame) -> object:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise Unproved("its forward is too long for a norm")
        evaluate = functools.partial(self.evaluate, frame=frame)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.name(name, frame)
            case ast.Attribute(owner, name):
                return self.attribute(evaluate(owner), name)
            case ast.Call(function, args, keywords):
                callee, values, named = evaluate(function), list(self.unpacked(args, frame)), dict[str, object]()
                for keyword in keywords:
                    given = evaluate(keyword.value)
                    named |= {keyword.arg: given} if keyword.arg else self.keywords(given)
                if callee is super:
                    return self.parent(values or [self.name("__class__", frame), frame.first_argument])
                return self.call(callee, values, named)
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(node, ast.Tuple) else list)(self.unpacked(items, frame))
            case ast.Dict([], []):
                return {}
            case ast.BinOp(left, op, right):
                return self.arithmetic(op, evaluate(left), evaluate(right))
            case ast.UnaryOp(ast.Not(), operand):
                return not self.truth(evaluate(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return self.arithmetic(ast.Mult(), evaluate(operand), -1)
            case ast.BoolOp(op, operands):
                for operand in operands[:-1]:
                    if self.truth(result := evaluate(operand)) == isinstance(op, ast.Or):
                        return result
                return evaluate(operands[-1])
            case ast.IfExp(test, body, orelse):
                return evaluate(body if self.truth(evaluate(test)) else orelse)
            case ast.Compare(left, ops, others):
                sides = [evaluate(each) for each in (left, *others)]
                return all(self.compare(*step) for step in zip(sides, ops, sides[1:]))
            case ast.Subscript(owner, key):
                return self.subscript(evaluate(owner), evaluate(key))
            case ast.Slice(lower, upper, step):
                return slice(*(bound and evaluate(bound) for bound in (lower, upper, step)))
            case ast.JoinedStr(pieces):
                for piece in pieces:
                    evaluate(piece.value if isinstance(piece, ast.FormattedValue) else piece)
                return _TEXT
            case ast.GeneratorExp(item, [loop]) | ast.ListComp(item, [loop]) if not loop.ifs:
                inner, results = replace(frame, locals=dict(frame.locals)), []
                for each in self.items(evaluate(loop.iter)):
                    self.assign(loop.target, each, inner)
                    results.append(self.evaluate(item, inner))
                if is_plain(results):
                    return results
        raise Unproved(f"it has an expression of the kind {type(node).__name__}")

    def unpacked(self, nodes: Sequence[ast.expr], frame: Frame) -> Iterator[object]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                yield from self.items(self.evaluate(node.value, frame))
            else:
                yield self.evaluate(node, frame)

    def parent(self, arguments: Sequence[object]) -> Parent:
        match arguments:
            case [type() as after, Instance() as instance]:
                return Parent(after, instance)
        raise Unproved("it calls super on something that is not a module")

    def keywords(self, value: object) -> dict[str, object]:
        if not isinstance(value, dict):
            raise Unproved("it unpacks something that is not a dictionary")
        return value

    def items(self, value: object) -> Sequence[object]:
        if not isinstance(value, Sequence) or type(value) not in (*SEQUENCES, range):
            raise Unproved("it unpacks something that is not a tuple")
        return value

    def truth(self, value: object) -> bool:
        if not is_plain(value):
            raise Unproved("it branches on a size, a tensor or another object")
        return bool(value)

    def compare(self, left: object, op: ast.cmpop, right: object) -> bool:
        if isinstance(op, (ast.Is, ast.IsNot)):
            singleton = any(value is None or isinstance(value, (bool, torch.dtype)) for value in (left, right))
            if singleton and not isinstance(left, Applied) and not isinstance(right, Applied):
                return (left is right) == isinstance(op, ast.Is)
        elif is_plain((left, right)):
            return COMPARISONS[type(op)](left, right)
        elif isinstance(op, (ast.Eq, ast.NotEq)) and _is_sizes(left) and left == right:
            return isinstance(op, ast.Eq)
        raise Unproved("it branches on a size, a tensor or another object")

    def arithmetic(self, op: ast.operator, left: object, right: object) -> object:
        plain, name = _ON_PLAIN_VALUES.get(type(op)), _ON_TENSORS.get(type(op))
        if name and (isinstance(left, Symbol) or isinstance(right, Symbol)):
            return self.operate(OPERATORS[name], name, left, right)
        if plain and (is_plain((left, right)) or (name == "add" and type(left) is type(right) in (tuple, list))):
            return plain(left, right)
        if name == "mul" and isinstance(left, Size) and isinstance(right, Size):
            return Size(left.dim + right.dim)
        if name == "div" and isinstance(right, Counter) and left == 1 and not right.inverted:
            return right._replace(inverted=True)
        raise Unproved("it computes with a size, or with something else that is not a number")

    def subscript(self, owner: object, key: object) -> object:
        if isinstance(owner, Symbol):
            return self.operate(operators.index, "__getitem__", owner, key)
        if isinstance(owner, Instance) and isinstance(key, str):
            return self.call(self.attribute(owner, "__getitem__"), [key], {})
        if not isinstance(key, (int, slice)):
            raise Unproved("it takes an item by something that is not a number")
        return self.items(owner)[key]


def _is_sizes(value: object) -> bool:
    return all(isinstance(size, (int, Size)) for size in (value if type(value) is tuple else [value]))


def _is_torch(function: FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] == "torch"


def _bare(function: FunctionType) -> FunctionType:
    """The function without a signature that a decorator has given it."""
    bare = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    return bare


def _namespace(function: FunctionType) -> object:
    """An object whose attributes are the function's globals."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return (
        module if getattr(module, "__dict__", None) is function.__globals__ else Surroundings.view(function.__globals__)
    )
