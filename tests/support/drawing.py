"""Inputs in awkward layouts, and random ones for the property-based tests.

Every random tensor that a kernel touches lies in a field of NaN. A read out of bounds poisons a result, and a write out
of bounds shows in the field.
"""

import contextlib
import math
from unittest import mock

import torch
from hypothesis import strategies as st

from normops.backends import native

MARGIN = 64
NARROW = [torch.float32, torch.bfloat16, torch.float16]


class Fields:
    """Makes tensors inside guard bands, and checks the bands afterwards."""

    def __init__(self):
        self.made = []

    def empty(self, shape, strides, dtype, device, offset=0):
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        field = torch.full(
            (2 * MARGIN + offset + span,), math.nan if dtype.is_floating_point else 77, dtype=dtype, device=device
        )
        self.made.append((field, field.clone(), (shape, strides, MARGIN + offset)))
        return field.new_empty(0).set_(field.untyped_storage(), MARGIN + offset, shape, strides)

    @contextlib.contextmanager
    def guarding(self):
        """The Python path allocates the plans' outputs and scratch in fields too."""
        with (
            mock.patch.object(torch, "empty_strided", self.empty),
            mock.patch.object(native, "lower", lambda plan: None),
        ):
            yield

    def check(self):
        for field, original, view in self.made:
            after, original = (x.view(torch.uint8) if x.itemsize == 1 else x for x in (field.clone(), original))
            for tensor in after, original:
                tensor.as_strided(*view).zero_()
            torch.testing.assert_close(after, original, rtol=0, atol=0, equal_nan=True, msg="written out of bounds")


class Draws:
    def __init__(self, data, device):
        self.draw, self.device, self.fields = data.draw, device, Fields()
        torch.manual_seed(self.draw(st.integers(0, 2**16)))
        self.dtype = self.pick(*NARROW, torch.float64)

    def pick(self, *values):
        return self.draw(st.sampled_from(values))

    def maybe(self, odds=2):
        return self.draw(st.integers(1, odds)) == odds

    def any_dtype(self):
        return self.pick(*NARROW) if self.dtype != torch.float64 and self.maybe(4) else self.dtype

    def laid_out(self, values, channels_last=False):
        order = list(range(values.dim()))
        if self.maybe(5):
            order = self.draw(st.permutations(order))
        elif channels_last:
            order = [0, *order[2:], 1]
        strides, step, gap = [0] * values.dim(), 1, self.pick(*[None] * 6, *order)
        for dim in reversed(order):
            strides[dim] = step = step * (2 if dim == gap else 1)
            step *= values.size(dim)
        return self.fields.empty(values.shape, strides, values.dtype, self.device, self.pick(0, 0, 0, 1, 4)).copy_(
            values
        )

    def tensor(self, shape, dtype, ranged=False, channels_last=False, grad=True):
        values = torch.randn(shape, dtype=torch.float64)
        if ranged:
            values = (values + self.pick(0, 0, 3, -100)) * self.pick(1, 1, 1e-3, 30)
        return self.laid_out(values.to(dtype), channels_last).requires_grad_(grad and not self.maybe(4))


def sizes(most):
    return st.integers(1, 9) | st.integers(1, most) | st.integers(1, most // 8).map(lambda n: 8 * n)


def awkward(x, how):
    """The same values, laid out in another way."""
    if how == "transposed":
        order = list(reversed(range(x.dim())))
        return x.permute(order).contiguous().permute(order)
    if how == "expanded":
        return x[:1].expand_as(x)
    step = 2 if how == "sliced" else 1
    return x.new_zeros(step * x.numel() + 1)[1::step].view(x.shape).copy_(x)
