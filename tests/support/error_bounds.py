"""Forward error analysis: float64 arithmetic that bounds, for each element, the error of the same steps in a kernel.

A step inherits the errors of its operands, and adds `STEP_ERROR` epsilons of the compute type times the size of its
result. A sum adds that multiple of the sum of its terms' sizes instead. So where terms cancel, as `x - mean` does in a
row with a large mean, the bound keeps their size, and elsewhere it follows the size of the element itself.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# A correctly rounded step errs by half an epsilon. A long sum errs by more, and so do a GPU's rsqrt and exp.
STEP_ERROR = 2
# The share of their bounds by which a result's elements may be too large, or too small, on average. It is not
# zero, because a rounded constant such as 1 / (1 - dropout_p) moves every element the same way.
BIAS_LIMIT = 1 / 8
EXACT = 0.0  # the error of an argument, which no step has touched


class Precision(NamedTuple):
    """The error that one step may add in a compute type."""

    relative: float
    underflow: float  # a result below the smallest normal number may become zero


SINGLE = Precision(STEP_ERROR * torch.finfo(torch.float32).eps, torch.finfo(torch.float32).tiny)
# In float64 the formula is no more precise than the kernel, and may err as much again.
DOUBLE = Precision(2 * STEP_ERROR * torch.finfo(torch.float64).eps, torch.finfo(torch.float64).tiny)


@dataclass
class Bounded:
    """A value in float64, and how far from it a kernel's value may be before it is rounded to the result's dtype."""

    value: Tensor
    error: Tensor | float  # EXACT, or a tensor of the value's shape
    precision: Precision

    @classmethod
    def exact(cls, tensor, input_dtype):
        """An argument of a norm, whose input's dtype decides the compute type."""
        return cls(tensor.detach().double(), EXACT, DOUBLE if input_dtype == torch.float64 else SINGLE)

    def _step(self, value, *inherited):
        """The result of one step. It inherits each (error, slope) of its operands as error * |slope|."""
        total = value.abs().mul_(self.precision.relative).add_(self.precision.underflow)
        for error, slope in inherited:
            if error is EXACT or slope is EXACT:
                continue
            if isinstance(slope, Tensor):
                total.addcmul_(error, slope.abs())
            else:
                total.add_(error, alpha=abs(slope))
        return Bounded(value, total, self.precision)

    def __add__(self, other):
        if isinstance(other, Bounded):
            return self._step(self.value + other.value, (self.error, 1), (other.error, 1))
        return self if other == 0 else self._step(self.value + other, (self.error, 1))

    def __sub__(self, other):
        return self._step(self.value - other.value, (self.error, 1), (other.error, 1))

    def __mul__(self, other):
        if isinstance(other, Bounded):
            inherited = (self.error, other.value), (other.error, self.value), (self.error, other.error)
            return self._step(self.value * other.value, *inherited)
        return self if other == 1 else self._step(self.value * other, (self.error, other))

    def apply(self, function, slope):
        """A function of each element. `slope` bounds the size of its derivative there."""
        return self._step(function(self.value), (self.error, slope))

    def rsqrt(self, least):
        """1 / sqrt(x), where a kernel's x is known to be at least `least`."""
        value = self.value.rsqrt()
        smallest, largest = (self.value + self.error).rsqrt(), (self.value - self.error).clamp(min=least).rsqrt()
        return self._step(value, (torch.maximum(largest - value, value - smallest), 1))

    def where(self, mask, other=None):
        """This value where `mask` holds, and elsewhere `other` or an exact zero."""
        value, error = (0, EXACT) if other is None else (other.value, other.error)
        error = EXACT if error is EXACT and self.error is EXACT else torch.where(mask, self.error, error)
        return Bounded(self.value.where(mask, value), error, self.precision)

    def round_to(self, dtype):
        """A rounding that the formula asks for, through float32. Next to a tie, a kernel may round either way."""
        first = torch.promote_types(dtype, torch.float32)
        low, value, high = ((self.value + side * self.error).to(first).to(dtype).double() for side in (-1, 0, 1))
        return Bounded(value, torch.maximum(high - value, value - low), self.precision)

    def sum_to(self, shape):
        """The sum over the dimensions along which a tensor of this shape broadcasts."""
        if self.value.shape == tuple(shape):
            return self
        error = self._step(self.value, (self.error, 1)).error
        total, padded = self.value, [1] * (self.value.dim() - len(shape)) + list(shape)
        for dim in reversed(range(total.dim())):  # torch sums one dimension in a tree, but several partly in series
            if total.size(dim) != padded[dim]:
                total = total.sum(dim, keepdim=True)
        return Bounded(total.reshape(shape), error.sum_to_size(shape), self.precision)

    def mean_to(self, shape):
        total, count = self.sum_to(shape), self.value.numel() // math.prod(shape)
        return total if count == 1 else Bounded(total.value / count, total.error / count, self.precision)

    def reshape(self, shape):
        error = EXACT if self.error is EXACT else self.error.reshape(shape)
        return Bounded(self.value.reshape(shape), error, self.precision)


def half_ulp(size, dtype):
    """Half the distance between the numbers of `dtype` around a float64 `size`: the most that one rounding moves it."""
    info, exponent_bits = torch.finfo(dtype), 0x7FF << 52
    power_of_two = size.clamp(min=info.tiny).view(torch.int64).bitwise_and_(exponent_bits).view(torch.float64)
    return power_of_two.mul_(info.eps / 2)


def share_of_bound(got, want):
    """Each element's error beyond one rounding to its dtype, over its bound. It is positive where `got` is larger."""
    error = got.to(torch.float64, copy=True).sub_(want.value)
    excess = error.abs().sub_(half_ulp(want.value.abs().add_(want.error), got.dtype)).clamp_(min=0)
    if excess.sum().isinf():  # an overflow is right if a value within the bound overflows too
        excess[got.isinf() & (got == (want.value + got.sign() * want.error).to(got.dtype))] = 0
    return excess.div_(want.error + torch.finfo(torch.float64).tiny).copysign_(error.mul_(want.value))


def faults(got, want, groups):
    """What is wrong with a result of a norm of `groups` rows or channels: an element beyond its bound, or a bias."""
    if not got.numel():
        return
    shares = share_of_bound(got, want)
    bias = shares.mean().item()
    largest = shares.abs_().max().item()
    if not largest <= 1:
        worst = shares.argmax().item()
        yield (
            f"element {worst} is {got.flatten()[worst].item()!r} and not {want.value.flatten()[worst].item()!r}, "
            f"which beyond one rounding is {largest:.3g} times its bound"
        )
    # The mean of a few errors may lean by chance. A row or channel counts as one, since it shares its statistics.
    if abs(bias) > BIAS_LIMIT + min(groups, got.numel()) ** -0.5:
        yield f"biased {'away from' if bias > 0 else 'towards'} zero, by {abs(bias):.3g} of the bound on average"
