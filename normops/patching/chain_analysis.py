"""Determine which steps each channel norm's kernel fuses, in the model's current state and without a tensor.

None of the model's code runs. A name is resolved only to a value that is already stored, and a chain ends at a step or
a condition that cannot be resolved. The analysis describes a call that omits all optional arguments.
"""

import ast
import contextlib
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType

from torch import Tensor, nn

from ..modules.layers import as_activation, is_idle, options_of
from . import source
from .audit.interpreter import COMPARISONS
from .audit.objects import is_plain
from .chains import norms_with_unfused_operands
from .editing import EditedMethod, Link
from .norm_steps import BatchNormStep, GroupNormStep, NormStep, may_overtake, takes_scale_and_shift
from .steps import Typical, norm_step_of, only_reads, parts_of
from .strides import CONVOLUTIONS

_UNKNOWN = object()  # the result of code, such as a property
_LOCAL = object()  # a required argument or a local variable, which is assumed to be true and not None
_MISSING = object()


@dataclass
class _Gain:
    """A channel norm, and the steps that its kernel fuses."""

    step: NormStep
    fused: list[str] = field(default_factory=list)
    pending: bool = True
    activated: bool = False
    reaches_convolution: bool = False  # which may save it a copy, if the model is channels-last
    has_doubtful_operand: bool = False  # a residual, scale or shift that may not have a shape that the kernel accepts

    @property
    def may_spare_copy(self) -> bool:
        return isinstance(self.step, GroupNormStep) and self.step.follows_torch


@dataclass
class _Traversal:
    """Takes the steps of a chain as `chains` does."""

    input: Typical
    gains: list[_Gain] = field(default_factory=list)

    def then(self, callee: object, value: _Gain | None, waiting: _Gain | None = None) -> _Gain | None:
        if not isinstance(callee, nn.Module):
            if waiting:
                waiting.pending = False
            return self.then_with(callee, value, {})
        if as_activation(callee) or is_idle(callee, training=self.input.training):
            if value or not waiting:
                return self.then_with(callee, value, {})
        elif step := norm_step_of(callee, self.input):
            if waiting and not may_overtake(step, waiting.step):
                waiting.pending = False
            self.gains.append(gain := _Gain(step))
            return self.through(step.children, gain, waiting)
        elif (value or waiting or callee._modules) and (parts := parts_of(callee, self.input)) is not None:
            return self.through(parts, value, waiting)
        if value and value.pending and value.may_spare_copy and type(callee) in CONVOLUTIONS.values():
            value.reaches_convolution = True
        if waiting and not only_reads(callee, self.input):
            waiting.pending = False
        return None

    def then_with(self, callee: object, value: _Gain | None, options: Mapping[str, object] | None) -> _Gain | None:
        if value is None or not value.pending or options is None:
            return None
        if not value.activated and (activation := as_activation(callee, options)):
            value.fused.append(str(activation.name))
            value.activated = True
            return value if value.may_spare_copy else None
        return value if is_idle(callee, options, self.input.training) else None

    def through(self, callees: Iterable[object], value: _Gain | None, waiting: _Gain | None = None) -> _Gain | None:
        for callee in callees:
            value = self.then(callee, value, waiting)
        return value

    def follow(self, links: list[Link], resolve: Callable[[ast.expr], object]) -> None:
        value = None
        for link in links:
            conditions = [_get_truth(resolve(condition)) for condition in link.conditions]
            if False in conditions:
                continue
            if _UNKNOWN in conditions:
                value = None
                continue
            callee = None if link.callee is None else resolve(link.callee)
            if link.kind == "then" and link.call and (link.call.args[1:] or link.call.keywords):
                args = [resolve(each) for each in link.call.args[1:]]
                kwargs = {each.arg or "": resolve(each.value) for each in link.call.keywords}
                value = self.then_with(callee, value, options_of(callee, args, kwargs))
            elif link.kind in ("then", "method"):
                value = self.then(getattr(Tensor, str(callee)) if link.kind == "method" else callee, value)
            elif link.kind == "loop" and type(callee) in (nn.ModuleList, nn.Sequential):
                value = self.through(vars(callee)["_modules"].values(), value)
            elif link.kind == "beside":
                self.then(callee, None, value)
            elif value and value.pending and not value.fused and _accepts_operands(value.step, link.kind):
                value.fused += ["add"] if link.kind == "add" else ["scale", "shift"]
                # An attribute or a global is stored before the batch is known, so it is usually broadcast.
                is_stored = any(each is not _LOCAL and each is not None for each in map(resolve, link.operands))
                value.has_doubtful_operand = is_stored or value.step.module in norms_with_unfused_operands
            else:
                value = None


def _accepts_operands(step: NormStep, kind: str) -> bool:
    return isinstance(step, BatchNormStep) if kind == "add" else kind == "modulated" and takes_scale_and_shift(step)


@dataclass
class Gains:
    """The results of the analysis, by the id of each norm."""

    descriptions: dict[int, str] = field(default_factory=dict)  # such as "batch_norm + add + relu"
    step_counts: dict[int, int] = field(default_factory=dict)  # includes doubtful steps, and a convolution

    def add_modules(self, modules: Iterable[object]) -> set[int]:
        """Add the chain that calls `modules` in sequence. Return the norms that fuse more than they did before."""
        return self._add_chain(lambda traversal: traversal.through(modules, None))

    def add_method(self, method: EditedMethod, module: nn.Module) -> set[int]:
        """Add the chains of an edited method of `module`. Return the norms that fuse more than they did before."""
        resolve = functools.partial(_resolve, variables=_collect_variables(module, method.innermost))
        return {
            norm_id
            for links, conditions in method.chains
            if all(_get_truth(resolve(condition)) is True for condition in conditions)
            for norm_id in self._add_chain(functools.partial(_Traversal.follow, links=links, resolve=resolve))
        }

    def _add_chain(self, traverse: Callable[[_Traversal], object]) -> set[int]:
        in_training, in_evaluation = _Traversal(Typical(True)), _Traversal(Typical(False))
        traverse(in_training)
        traverse(in_evaluation)
        fused_in_training, improved_ids = {id(gain.step.module): gain.fused for gain in in_training.gains}, set()
        for gain in in_evaluation.gains:
            norm_id, step_count = id(gain.step.module), len(gain.fused) + gain.reaches_convolution
            if step_count > self.step_counts.get(norm_id, 0):
                self.step_counts[norm_id] = step_count
                improved_ids.add(norm_id)
            if len(gain.fused) > self.descriptions.get(norm_id, "").count("+") and not gain.has_doubtful_operand:
                suffix = "" if fused_in_training.get(norm_id) == gain.fused else ", in evaluation"
                self.descriptions[norm_id] = " + ".join([gain.step.name, *gain.fused]) + suffix
        return improved_ids


def _collect_variables(module: nn.Module, method: FunctionType) -> Mapping[str, object]:
    code, parameters = method.__code__, inspect.signature(method, follow_wrapped=False).parameters.values()
    cells = {name: source.contents(cell) for name, cell in source.cells_of(method).items()}
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    local_variables = dict.fromkeys([*code.co_varnames, *code.co_cellvars], _LOCAL)
    return ChainMap({code.co_varnames[0]: module}, defaults, local_variables, cells, method.__globals__)


def _resolve(node: ast.expr, variables: Mapping[str, object]) -> object:
    """Return the stored value that `node` names, or the result of a test of plain values."""
    resolve = functools.partial(_resolve, variables=variables)
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name, _UNKNOWN)
        case ast.Attribute(owner, name):
            return _UNKNOWN if (stored := _get_stored_attribute(resolve(owner), name)) is _MISSING else stored
        case ast.Subscript(owner, key) if type(container := resolve(owner)) in (nn.ModuleList, nn.Sequential):
            children, index = list(vars(container)["_modules"].values()), resolve(key)
            return children[index] if type(index) is int and index < len(children) else _UNKNOWN
        case ast.Subscript(owner, key) if type(container := resolve(owner)) is nn.ModuleDict:
            return container._modules.get(index, _UNKNOWN) if type(index := resolve(key)) is str else _UNKNOWN
        case ast.Call(ast.Name("hasattr"), [owner, ast.Constant(str(name))]):
            return _get_stored_attribute(resolve(owner), name) is not _MISSING
        case ast.UnaryOp(ast.Not(), operand) if (truth := _get_truth(resolve(operand))) is not _UNKNOWN:
            return not truth
        case ast.BoolOp(op, operands):
            truths, decisive = [_get_truth(resolve(each)) for each in operands], isinstance(op, ast.Or)
            return decisive if decisive in truths else _UNKNOWN if _UNKNOWN in truths else not decisive
        case ast.Compare(left, [op], [right]):
            first, second = resolve(left), resolve(right)
            if isinstance(op, (ast.Is, ast.IsNot)) and first is not _UNKNOWN and second is not _UNKNOWN:
                return (first is second) == isinstance(op, ast.Is)
            if is_plain((first, second)):
                with contextlib.suppress(TypeError):
                    return COMPARISONS[type(op)](first, second)
    return _UNKNOWN


def _get_stored_attribute(owner: object, name: str) -> object:
    if owner is _UNKNOWN or owner is _LOCAL:
        return owner
    value = inspect.getattr_static(owner, name, _MISSING)
    if value is _MISSING and isinstance(owner, nn.Module):
        return {**owner._modules, **owner._buffers, **owner._parameters}.get(name, _MISSING)
    is_descriptor = hasattr(type(value), "__get__") and value is inspect.getattr_static(type(owner), name, None)
    return _UNKNOWN if is_descriptor else value


def _get_truth(value: object) -> object:
    """Return `bool(value)`, or `_UNKNOWN` if that would call a method of the model's."""
    if is_plain(value) or type(value) in (nn.Sequential, nn.ModuleList):
        return bool(value)
    return (
        _UNKNOWN if value is _UNKNOWN or hasattr(type(value), "__bool__") or hasattr(type(value), "__len__") else True
    )
