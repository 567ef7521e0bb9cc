"""What the audit knows of a tensor: not its values, but its formula, dimensions, dtype and order in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..forms import Keeps
from ..report import Unproved
from .algebra import Axis, Formula
from .effects import Effect

Dim = tuple[Axis, ...]  # the axes that one dimension runs over, outermost first; none if its size is one
Keys = tuple[str | int, ...]  # the position or the keyword of the input, and of a second argument


class Call(NamedTuple):
    """All that audited code can find out about its arguments."""

    dtype: torch.dtype
    rank: int
    contiguous: bool
    order: tuple[int, ...] | None  # the input's dimensions from the outermost in memory; None for the usual order
    device: str
    autocast: bool | None  # whether it is on for this device; None if it is off for all
    keys: Keys = (0,)
    gate_dtype: torch.dtype | None = None  # if the second argument is a tensor with the input's shape and order


@dataclass(frozen=True)
class Size:
    """The size of a dimension that may have any size. It can only be handed on to a reshape."""

    dim: Dim


class CutIntoGroups(Exception):
    """The code cuts the normalised dimension into groups of this size, so the audit starts again with two axes."""

    def __init__(self, size: int) -> None:
        self.size = size


@dataclass
class Run:
    """One path through a forward, and what happens on it besides the result."""

    call: Call
    channels: Dim  # the dimension that is taken to be the normalised one
    roundings: list[tuple[Formula, torch.dtype]] = field(default_factory=list)  # the values that have 16 bits
    saved: list[tuple["Symbol", Keeps]] = field(default_factory=list)  # the values that autograd keeps, and when
    effects: list[Effect] = field(default_factory=list)  # in order
    synchronised: bool = False
    reorders: bool = False  # whether it asks for a contiguous tensor
    may_copy_input: bool = False  # whether a tensor that is treated as a view of the input may be a copy
    inspects_tensors: bool = False  # whether it does more with a tensor than read its rank or pass it to `batch_norm`
    calls_new_module: bool = False  # global hooks would see that call


@dataclass(eq=False)
class Symbol:
    run: Run
    formula: Formula
    dims: tuple[Dim, ...]
    dtype: torch.dtype
    order: tuple[Axis, ...]  # from the outermost in memory
    origin: str | None = None  # the argument or attribute whose memory it is
    aliased: bool = False

    def __post_init__(self) -> None:
        if self.dtype.itemsize == 2:
            self.run.roundings.append((self.formula, self.dtype))

    @property
    def shape(self) -> tuple[int | Size, ...]:
        return tuple(size_of(dim) for dim in self.dims)

    def position(self, dim: int, extra: int = 0) -> int:
        return range(len(self.dims) + extra)[dim]

    def computed(self, formula: Formula, dtype: torch.dtype | None = None) -> "Symbol":
        """An elementwise result."""
        return Symbol(self.run, formula, self.dims, dtype or self.dtype, self.order)

    def viewed(self, dims: Sequence[Dim]) -> "Symbol":
        self.aliased = True
        return replace(self, dims=tuple(dims))


def axes_of(dims: Sequence[Dim]) -> tuple[Axis, ...]:
    return tuple(axis for dim in dims for axis in dim)


def size_of(dim: Dim) -> int | Size:
    return Size(dim) if any(axis.size is None for axis in dim) else math.prod(axis.size or 0 for axis in dim)


def broadcast(left: Symbol, right: Symbol, formula: Formula) -> Symbol:
    """The result of an elementwise operator on two tensors."""
    rank = max(len(left.dims), len(right.dims))
    pairs = list(zip(*(((),) * (rank - len(side.dims)) + side.dims for side in (left, right))))
    dims = tuple(a or b for a, b in pairs)
    if any(a and b and a != b for a, b in pairs) or len(set(axes_of(dims))) < len(axes_of(dims)):
        raise Unproved("it combines tensors whose dimensions need not agree")
    # torch orders two dimensions in memory as the first operand that has both does.
    order = left.order if len(left.order) == len(axes_of(dims)) else right.order
    if len(order) < len(axes_of(dims)):
        order = axes_of(dims)
        if tuple(axis for axis in order if axis in right.order) != right.order or left.run.call.order:
            raise Unproved("the strides of its result are not known")
    if tuple(axis for axis in order if axis in left.order) != left.order:
        raise Unproved("the strides of its result are not known")
    return Symbol(left.run, formula, dims, torch.promote_types(left.dtype, right.dtype), order)


def reshaped(tensor: Symbol, sizes: Sequence[int | Size]) -> Symbol:
    """A reshape that only regroups the axes, whatever their sizes are."""
    axes = list(axes_of(tensor.dims))
    free = sizes.index(-1) if -1 in sizes else len(sizes)
    front = [_take(axes, size, 0) for size in sizes[:free]]
    back = [_take(axes, size, -1) for size in reversed(sizes[free + 1 :])]
    if axes and free == len(sizes):
        raise Unproved("it reshapes in a way that depends on the sizes")
    dims = [*front, *([tuple(axes)] if free < len(sizes) else []), *reversed(back)]
    merges = any(len(dim) > 1 and dim not in tensor.dims and dim != tensor.run.channels for dim in dims)
    if merges and tensor.order != axes_of(dims):
        raise Unproved("the strides of its result are not known")
    tensor.run.may_copy_input |= merges and not tensor.run.call.contiguous
    return tensor.viewed(dims)


def _take(axes: list[Axis], size: int | Size, end: int) -> Dim:
    """Remove from one end of `axes` those that make up a dimension of this size."""
    taken: Dim = ()
    while size_of(taken) != size:
        if not axes:
            raise Unproved("it reshapes in a way that depends on the sizes")
        axis = axes.pop(end)
        if not taken and isinstance(size, int) and axis.size and 1 < size < axis.size and axis.size % size == 0:
            raise CutIntoGroups(size if end else axis.size // size)
        taken = (axis, *taken) if end else (*taken, axis)
    return taken
