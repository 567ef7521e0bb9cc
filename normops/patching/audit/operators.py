"""The operators that audited code may apply to a tensor. Each is a function here, named as torch names it.

None looks at a tensor's values, so a clamp, a comparison, a slice, a random draw or `detach` is simply not listed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F

from ...modules.layers import is_original
from ..forms import Keeps
from ..report import Unproved
from ..torch_state import autocasts_to_float32
from .algebra import Atom, Axis, Formula
from .effects import BatchNormCall, Counter, GroupNormCall
from .tensors import Size, Symbol, axes_of, broadcast, reshaped, size_of

Operand = Symbol | float
Dims = int | Sequence[int]
Operator = Callable[..., object]
Function = TypeVar("Function", bound=Operator)
Item = TypeVar("Item", bound=int | Size)
OPERATORS: dict[str, Operator] = {}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DEVICE = object()  # the input's device, which is the only one that audited code can name


def _operator(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def _formula(value: Operand) -> Formula:
    if isinstance(value, Symbol):
        return value.formula
    if not isinstance(value, (int, float)):
        raise Unproved("it computes with a size, or with something else that is not a number")
    return Formula.constant(value)


def _elementwise(left: Operand, right: Operand, formula: Formula) -> Symbol:
    if isinstance(left, Symbol) and isinstance(right, Symbol):
        return broadcast(left, right, formula)
    tensor = left if isinstance(left, Symbol) else right
    if not isinstance(tensor, Symbol):
        raise TypeError("neither operand is a tensor")
    return tensor.computed(formula)


def _autocast(name: str, input: Symbol) -> Symbol:
    call = input.run.call
    return to(input, torch.float32) if call.autocast and autocasts_to_float32(name, call.device) else input


def _saved(input: Symbol, when: Keeps = Keeps.IF_DIFFERENTIATED) -> Symbol:
    input.run.saved.append((input, when))
    return input


def _listed(values: tuple[Item | Sequence[Item], ...]) -> list[Item]:
    """`view(2, 3)` and `view((2, 3))` are the same."""
    if len(values) == 1 and isinstance(values[0], Sequence):
        return list(values[0])
    if len(items := [each for each in values if not isinstance(each, Sequence)]) < len(values):
        raise TypeError("a tuple among numbers")
    return items


# Arithmetic.


@_operator("add")
def add(input: Operand, other: Operand) -> Symbol:
    return _elementwise(input, other, _formula(input) + _formula(other))


@_operator("sub")
def sub(input: Operand, other: Operand) -> Symbol:
    return _elementwise(input, other, _formula(input) - _formula(other))


@_operator("mul")
def mul(input: Operand, other: Operand) -> Symbol:
    if not (product := _formula(input) * _formula(other)).terms:
        raise Unproved("it multiplies by zero")
    for kept, differentiated in (input, other), (other, input):
        if isinstance(kept, Symbol) and any(atom.kind != "attribute" for atom in _varying(differentiated)):
            _saved(kept)
    return _elementwise(input, other, product)


def _varying(value: Operand) -> list[Atom]:
    """The atoms that vary from sample to sample, and so come from the input."""
    return [atom for atom in _formula(value).atoms() if any(axis.size is None for axis in atom.axes)]


@_operator("div", "true_divide")
def div(input: Operand, other: Operand) -> Symbol:
    if not isinstance(other, Symbol):
        return mul(input, 1 / other)
    if not isinstance(input, Symbol):
        return mul(reciprocal(other), input)
    return mul(input, other.computed(other.formula**-1))


@_operator("neg")
def neg(input: Symbol) -> Symbol:
    return mul(input, -1)


def _power(name: str, input: Symbol, exponent: float) -> Symbol:
    input = _saved(_autocast(name, input))
    return input.computed(input.formula**exponent)


@_operator("pow")
def power(input: Symbol, exponent: float) -> Symbol:
    return _power("pow", input, exponent)


@_operator("square")
def square(input: Symbol) -> Symbol:
    return power(input, 2)


@_operator("sqrt")
def sqrt(input: Symbol) -> Symbol:
    return _power("sqrt", input, 0.5)


@_operator("rsqrt")
def rsqrt(input: Symbol) -> Symbol:
    return _power("rsqrt", input, -0.5)


@_operator("reciprocal")
def reciprocal(input: Symbol) -> Symbol:
    return _power("reciprocal", input, -1)


@_operator("silu")
def silu(input: Symbol) -> Symbol:
    return input.computed(input.formula.through("silu"))


@_operator("sigmoid")
def sigmoid(input: Symbol) -> Symbol:
    return input.computed(input.formula.through("sigmoid"))


def in_place(operator: Operator, input: Symbol, *args: object) -> Symbol:
    if input.origin or input.aliased:
        raise Unproved("it writes to its input, to its state or to a view")
    result = operator(input, *args)
    if not isinstance(result, Symbol) or result.dims != input.dims:
        raise Unproved("it combines tensors whose dimensions need not agree")
    input.formula = input.computed(result.formula).formula
    return input


# Reductions.


def _reduced_axes(input: Symbol, dim: Dims) -> frozenset[Axis]:
    return frozenset(axes_of([input.dims[each] for each in _listed((dim,))]))


def _count(input: Symbol, dim: Dims) -> int:
    if isinstance(count := size_of(tuple(_reduced_axes(input, dim))), Size):
        raise Unproved("it sums over a dimension whose size it does not fix")
    return count


@_operator("mean")
def mean(input: Symbol, dim: Dims, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Symbol:
    if not (axes := _reduced_axes(input, dim)) or not (keepdim or input.formula.axes() - axes):
        raise Unproved("it does not reduce rows")
    positions = [input.position(each) for each in _listed((dim,))]
    dims = [() if at in positions else each for at, each in enumerate(input.dims) if keepdim or at not in positions]
    return Symbol(input.run, input.formula.mean(axes), tuple(dims), to(input, dtype).dtype, axes_of(dims))


@_operator("sum")
def total(input: Symbol, dim: Dims, keepdim: bool = False) -> Symbol:
    return mul(mean(_autocast("sum", input), dim, keepdim), _count(input, dim))


@_operator("var")
def var(input: Symbol, dim: Dims, unbiased: bool = True, keepdim: bool = False, *, correction: object = None) -> Symbol:
    if unbiased if correction is None else correction:
        raise Unproved("it takes the unbiased variance, which no LayerNorm does")
    centred = sub(_saved(input), mean(input, dim, True))
    return mean(mul(centred, centred), dim, keepdim)


@_operator("var_mean")
def var_mean(
    input: Symbol, dim: Dims, unbiased: bool = True, keepdim: bool = False, **options: object
) -> tuple[Symbol, Symbol]:
    return var(input, dim, unbiased, keepdim, **options), mean(input, dim, keepdim)


@_operator("norm")
def norm(input: Symbol, p: float | str = 2, dim: Dims | None = None, keepdim: bool = False) -> Symbol:
    if p != 2 or dim is None:
        raise Unproved("it takes a norm that is not the length of a row")
    input = _autocast("norm", input)
    squares = mul(mean(mul(input, input), dim, keepdim), _count(input, dim))
    return squares.computed(squares.formula**0.5)


# Casts and views.


@_operator("to", "type", "type_as")
def to(input: Symbol, dtype: object = None, *others: object, device: object = None) -> Symbol:
    targets = [dtype, *others, device]
    dtypes = [each.dtype if isinstance(each, Symbol) else each for each in targets if each not in (None, DEVICE)]
    if not dtypes or dtypes == [input.dtype]:
        return input
    if len(dtypes) > 1 or not isinstance(dtypes[0], torch.dtype) or dtypes[0] not in _FLOATS:
        raise Unproved(f"it casts to {dtypes[-1]}")
    return input.computed(input.formula, dtypes[0])


@_operator("float")
def to_float32(input: Symbol) -> Symbol:
    return to(input, torch.float32)


@_operator("contiguous")
def contiguous(input: Symbol) -> Symbol:
    input.run.reorders = True
    input.run.may_copy_input |= not input.run.call.contiguous or input.order != axes_of(input.dims)
    result = input.viewed(input.dims)
    result.order = axes_of(input.dims)
    return result


@_operator("view", "reshape")
def reshape(input: Symbol, *sizes: int | Size | Sequence[int | Size]) -> Symbol:
    return reshaped(input, _listed(sizes))


@_operator("view_as", "reshape_as")
def reshape_as(input: Symbol, other: Symbol) -> Symbol:
    return reshaped(input, other.shape)


@_operator("flatten")
def flatten(input: Symbol, start_dim: int = 0, end_dim: int = -1) -> Symbol:
    start, end = input.position(start_dim), input.position(end_dim) + 1
    return reshaped(input, [*input.shape[:start], size_of(axes_of(input.dims[start:end])), *input.shape[end:]])


@_operator("unflatten")
def unflatten(input: Symbol, dim: int, sizes: Sequence[int | Size]) -> Symbol:
    at = input.position(dim)
    return reshaped(input, [*input.shape[:at], *sizes, *input.shape[at + 1 :]])


@_operator("unsqueeze")
def unsqueeze(input: Symbol, dim: int) -> Symbol:
    at = input.position(dim, extra=1)
    return input.viewed([*input.dims[:at], (), *input.dims[at:]])


@_operator("permute")
def permute(input: Symbol, *dims: Dims) -> Symbol:
    positions = [input.position(dim) for dim in _listed(dims)]
    if sorted(positions) != list(range(len(input.dims))):
        raise Unproved("it takes input of another rank")
    return input.viewed([input.dims[at] for at in positions])


@_operator("transpose", "swapaxes")
def transpose(input: Symbol, dim0: int, dim1: int) -> Symbol:
    dims = list(input.dims)
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return input.viewed(dims)


@_operator("movedim", "moveaxis")
def movedim(input: Symbol, source: int, destination: int) -> Symbol:
    dims = list(input.dims)
    dims.insert(input.position(destination), dims.pop(source))
    return input.viewed(dims)


def index(input: Symbol, key: object) -> Symbol:
    """Indexing that only adds dimensions, as in `weight[:, None, None]`."""
    items = list(key) if isinstance(key, tuple) else [key]
    if any(item not in (None, ..., slice(None)) for item in items):
        raise Unproved("it takes a part of a tensor")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (len(input.dims) - items.count(slice(None)))
    dims = list(input.dims)
    return input.viewed([() if item is None else dims.pop(0) for item in items])


@_operator("dim", "ndimension")
def rank(input: Symbol) -> int:
    return len(input.dims)


@_operator("is_contiguous")
def is_contiguous(input: Symbol, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    if input.origin != "argument input" or input.aliased or memory_format != torch.contiguous_format:
        raise Unproved("it branches on strides that are not known")
    return input.run.call.contiguous


@_operator("size")
def size(input: Symbol, dim: int | None = None) -> int | Size | tuple[int | Size, ...]:
    return input.shape if dim is None else input.shape[dim]


# torch's own norms.


def _row_norm(name: str, input: Symbol, shape: Sequence[int], parameters: list[Symbol | None], eps: float) -> Symbol:
    weight, bias = (each and _autocast(name, each) for each in parameters)
    input, call = (
        _saved(_autocast(name, input), Keeps.ALWAYS if name == "layer_norm" else Keeps.IF_DIFFERENTIATED),
        input.run.call,
    )
    if tuple(shape) != input.shape[-1:] or any(each and each.shape != tuple(shape) for each in (weight, bias)):
        raise Unproved("it does not normalise over one dimension")
    dtypes = {each.dtype for each in (weight, bias) if each}
    if dtypes - {input.dtype} and (name, call.device, dtypes) != ("layer_norm", "cpu", {torch.float32}):
        raise Unproved("it mixes dtypes in a way that torch may refuse")
    formula = normalised(input.formula, frozenset(input.dims[-1]), name == "layer_norm", eps)
    formula = formula * _formula(weight or 1) + _formula(bias or 0)
    return Symbol(input.run, formula, input.dims, input.dtype, axes_of(input.dims))


def normalised(input: Formula, axes: frozenset[Axis], center: bool, eps: float) -> Formula:
    centred = input - input.mean(axes) if center else input
    return centred * ((centred * centred).mean(axes) + Formula.constant(eps)) ** -0.5


@_operator("layer_norm")
def layer_norm(
    input: Symbol,
    normalized_shape: Sequence[int],
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    eps: float = 1e-5,
) -> Symbol:
    return _row_norm("layer_norm", input, normalized_shape, [weight, bias], eps)


@_operator("rms_norm")
def rms_norm(
    input: Symbol, normalized_shape: Sequence[int], weight: Symbol | None = None, eps: float | None = None
) -> Symbol:
    if len(input.dims) > 3 and input.order[-1] in input.dims[1]:  # whether torch keeps channels-last depends on sizes
        raise Unproved("the strides of its result are not known")
    input.run.may_copy_input |= input.dtype != torch.float32 or not input.run.call.contiguous
    return _row_norm("rms_norm", input, normalized_shape, [weight, None], 2.0**-23 if eps is None else eps)


def batch_norm(
    input: Symbol,
    running_mean: Symbol | None,
    running_var: Symbol | None,
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    training: bool = False,
    momentum: float | Counter = 0.1,
    eps: float = 1e-5,
) -> Symbol:
    state = [running_mean, running_var, weight, bias]
    given = [each for each in state if each]
    if input.dims[1] != input.run.channels or not all(each.origin and each.dims == (input.dims[1],) for each in given):
        raise Unproved("it hands batch_norm something other than its own state")
    if {each.dtype for each in given} not in (set(), {input.dtype}, {torch.float32}):
        raise Unproved("it mixes dtypes in a way that torch may refuse")
    running_mean_name, running_var_name, weight_name, bias_name = (each.origin if each else None for each in state)
    call = BatchNormCall(running_mean_name, running_var_name, weight_name, bias_name, training, momentum, eps)
    input.run.effects.append(call)
    return _saved(input, Keeps.ALWAYS).computed(
        Formula.atom("batch_norm", (input.formula, input.dims, call), input.formula.axes())
    )


def group_norm(
    input: Symbol, num_groups: int, weight: Symbol | None = None, bias: Symbol | None = None, eps: float = 1e-5
) -> Symbol:
    if type(num_groups) is not int:
        raise Unproved("its number of groups depends on its input")
    input = _autocast("group_norm", input)
    weight, bias = (each and _autocast("group_norm", each) for each in (weight, bias))
    dtypes = {each.dtype for each in (weight, bias) if each}
    if dtypes - {input.dtype} and (input.run.call.device, dtypes) != ("cpu", {torch.float32}):
        raise Unproved("it mixes dtypes in a way that torch may refuse")
    return _group_norm(input, GroupNormCall(num_groups, _vector(weight, input), _vector(bias, input), eps))


def instance_norm(
    input: Symbol,
    running_mean: Symbol | None = None,
    running_var: Symbol | None = None,
    weight: Symbol | None = None,
    bias: Symbol | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Symbol:
    dtypes = {each.dtype for each in (running_mean, running_var, weight, bias) if each}
    if dtypes not in (set(), {input.dtype}, {torch.float32}):
        raise Unproved("it mixes dtypes in a way that torch may refuse")
    if any(each and not each.origin for each in (running_mean, running_var)):
        raise Unproved("it hands its norm something other than its own state")
    call = GroupNormCall(
        num_groups=None,
        weight=_vector(weight, input),
        bias=_vector(bias, input),
        eps=eps,
        running_mean=_vector(running_mean, input),
        running_var=_vector(running_var, input),
        use_input_stats=use_input_stats,
        momentum=momentum,
    )
    return _group_norm(input, call)


def _vector(value: Symbol | None, input: Symbol) -> str | None:
    """The name of the attribute that this is, or is a cast of."""
    if value is None:
        return None
    for atom in value.formula.atoms():
        is_attribute = value.formula == Formula.atom("attribute", atom.operand, input.run.channels)
        if is_attribute and value.dims == (input.run.channels,):
            return str(atom.operand)
    raise Unproved("it hands its norm something other than its own state")


def _group_norm(input: Symbol, call: GroupNormCall) -> Symbol:
    """The result has the input's order here, though torch's may be contiguous. `matching` allows for that."""
    if input.dims[1:2] != (input.run.channels,):
        raise Unproved("it does not normalise the channels")
    if not all(type(each) in (bool, int, float) for each in (call.eps, call.momentum, call.use_input_stats)):
        raise Unproved("it computes with a size, or with something else that is not a number")
    input.run.effects.append(call)
    formula = Formula.atom("group_norm", (input.formula, input.dims, input.order, call), input.formula.axes())
    return _saved(input, Keeps.ALWAYS).computed(formula)


@functools.cache
def functions() -> dict[object, Operator]:
    """The operators by the function that calls them, such as `torch.rsqrt`."""
    found = [(vars(space).get(name), operator) for space in (torch, F) for name, operator in OPERATORS.items()]
    found += [(F.batch_norm, batch_norm), (F.group_norm, group_norm), (F.instance_norm, instance_norm)]
    return {function: operator for function, operator in found if is_original(function)}
