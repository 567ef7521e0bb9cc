"""What edited code calls at run time. Each function does exactly what the expression that it replaced does.

A channel norm's call is put off while it is followed only by steps that its kernel can take over, or that cannot notice
the delay. Each step is looked at afresh, so hooks, replaced submodules and changed settings all count.
"""

import math
import operator
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._compat import never_compiled_alone
from ..modules.calling import is_plain_tensor
from ..modules.layers import Activation, as_activation, is_idle, options_of
from .norm_steps import BatchNormStep, Callee, Followers, NormStep, may_overtake, takes_scale_and_shift
from .steps import norm_step_of, only_reads, parts_of
from .strides import hides_format

plus, plus_in_place = operator.add, operator.iadd
_ADDS = (plus, plus_in_place, torch.add)
_HALF_DTYPES = (torch.float16, torch.bfloat16)
# The norms whose kernel could not take the residual, scale or shift of some call. The report omits their chains.
norms_with_unfused_operands: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Pending(Followers):
    """The result of a norm that has not run yet. It lives in one local variable, and never leaves the function."""

    def __init__(self, step: NormStep, input: Tensor) -> None:
        self.step = step
        self.input: Tensor | None = step.prepared(input)  # None once the norm has run
        self.may_spare_copy = step.may_spare_copy(input)
        self.result: Tensor | None = None

    @never_compiled_alone
    def run_now(self) -> None:
        self.result = self.take()

    @never_compiled_alone
    def take(self) -> Tensor | None:
        """The result. Afterwards this holds no tensor, as the variable that holds this may live on."""
        input, self.input = self.input, None
        result = self.result if input is None else self.step.run(input, self)
        self.residual = self.scale = self.shift = self.result = None
        return result

    @never_compiled_alone
    def activated(self, activation: Activation) -> object:
        """The kernel can take over nothing more. But the norm waits on if the next step may decide its format."""
        self.activation = activation
        return self if self.may_spare_copy else self.take()

    def takes_activation(self) -> bool:
        return self.input is not None and self.activation.name is None


@never_compiled_alone
def finish(value: object) -> object:
    return value.take() if type(value) is Pending else value


@never_compiled_alone
def then(callee: Callee, value: object, waiting: Pending | None = None) -> object:
    """`callee(value)`. Another norm may be `waiting`, and runs before any step that could tell."""
    if type(value) is Pending:
        if value.input is not None:
            if value.activation.name is None and (activation := as_activation(callee)) is not None:
                return value.activated(activation)
            if is_idle(callee):
                return value
            if value.may_spare_copy and hides_format(callee):
                value.format_is_hidden = True
            elif (parts := parts_of(callee, value.input, value.step.result_is_like(value.input))) is not None:
                return through(parts, value, waiting)
        value = value.take()
    if isinstance(callee, nn.Module):
        if (step := norm_step_of(callee, value)) is not None and isinstance(value, Tensor):
            if waiting is not None and not may_overtake(step, waiting.step):
                waiting.run_now()
            return through(step.children, Pending(step, value), waiting)
        if (callee._modules or waiting is not None) and (parts := parts_of(callee, value)) is not None:
            return through(parts, value, waiting)
    if waiting is not None and not only_reads(callee, value):
        waiting.run_now()
    return callee(value)


@never_compiled_alone
def then_with(callee: Callee, value: object, /, *args: object, **kwargs: object) -> object:
    """`callee(value, *args, **kwargs)`."""
    if type(value) is Pending and value.input is not None and (options := options_of(callee, args, kwargs)) is not None:
        if value.takes_activation() and (activation := as_activation(callee, options)) is not None:
            return value.activated(activation)
        if is_idle(callee, options):
            return value
    return callee(finish(value), *args, **kwargs)


@never_compiled_alone
def through(callees: Iterable[Callee], value: object, waiting: Pending | None = None) -> object:
    for callee in callees:
        value = then(callee, value, waiting)
    return value


@never_compiled_alone
def loop(callees: Iterable[Callee], value: object) -> object:
    """`for callee in callees: value = callee(value)`. Any other iterator may run code between the steps."""
    if type(callees) in (nn.ModuleList, nn.Sequential, list, tuple):
        return through(callees, value)
    value = finish(value)
    for callee in callees:
        value = callee(value)
    return value


@never_compiled_alone
def method(name: str, value: object) -> object:
    """`value.name()`."""
    if type(value) is Pending and value.takes_activation():
        if (activation := as_activation(getattr(Tensor, name))) is not None:
            return value.activated(activation)
    return getattr(finish(value), name)()


@never_compiled_alone
def beside(waiting: object, callee: Callee, value: object) -> object:
    """`callee(value)`, as a step of the shortcut that will be added to `waiting`."""
    if type(waiting) is not Pending:
        return then(callee, value)
    try:
        return then(callee, value, waiting)
    except Exception:
        waiting.run_now()  # the running statistics had moved before the error
        raise


@never_compiled_alone
def add(how: Callable[[object, object], object], left: object, right: object) -> object:
    """`how(left, right)`, where one of the two may be pending."""
    value, other = (left, right) if type(left) is Pending else (right, left)
    if type(value) is Pending and value.input is not None and value.residual is None and how in _ADDS:
        input = value.input
        if type(value.step) is BatchNormStep and is_plain_tensor(other):
            is_alike = (other.shape, other.dtype, other.device) == (input.shape, input.dtype, input.device)
            # A sum is laid out as its first term is.
            if is_alike and (value is left or (other.stride() == input.stride() and _has_usual_format(input))):
                value.residual = other
                return value
        _record_unfused_operand(value)
    return how(finish(left), finish(right))


@never_compiled_alone
def modulated(value: object, left: object, right: object, shift: object) -> object:
    """`value * (left + right) + shift`, where one of the two is the number one."""
    if type(value) is Pending and value.input is not None and value.activation.name is None and value.scale is None:
        scale = left if isinstance(left, Tensor) else right
        if takes_scale_and_shift(value.step) and is_plain_tensor(scale) and is_plain_tensor(shift):
            if _is_per_channel(scale, value.input) and _is_per_channel(shift, value.input):
                value.scale, value.shift = scale, shift
                return value
        _record_unfused_operand(value)
    return plus(operator.mul(finish(value), plus(left, right)), shift)


@never_compiled_alone
def _record_unfused_operand(value: Pending) -> None:
    if not is_dynamo_compiling():
        norms_with_unfused_operands.add(value.step.module)


def _is_per_channel(factor: Tensor, input: Tensor) -> bool:
    """Whether it has a value for each sample and channel, and leaves the shape and the dtype of a product alone."""
    if factor.dim() != input.dim() or factor.dim() < 3 or factor.device != input.device:
        return False
    if factor.dtype != input.dtype and (input.dtype != torch.float32 or factor.dtype not in _HALF_DTYPES):
        return False
    samples, channels, *others = factor.shape
    return (samples == 1 or samples == input.shape[0]) and channels == input.shape[1] and math.prod(others) == 1


def _has_usual_format(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or (tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last))


class Inherited(NamedTuple):
    """A method of a base class, and its edited version."""

    stock: FunctionType
    edited: FunctionType
    innermost: FunctionType  # `stock` without its decorators
    code: CodeType  # what `innermost` had when it was edited


@never_compiled_alone
def inherited(bound: Callee, method: Inherited) -> Callee:
    """`bound`, which is `super().name`, or its edited version. torch.compile cannot look into a bound method."""
    if is_dynamo_compiling() or not isinstance(bound, MethodType):
        return bound
    is_current = bound.__func__ is method.stock and method.innermost.__code__ is method.code
    return MethodType(method.edited, bound.__self__) if is_current else bound


def sequential(self: nn.Sequential, input: object) -> object:
    """`nn.Sequential.forward`."""
    return finish(through(self, input) if type(self).__iter__ is nn.Sequential.__iter__ else loop(iter(self), input))
