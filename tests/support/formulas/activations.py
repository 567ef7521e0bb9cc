"""The activations and their derivatives."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from error_bounds import Bounded


class Activation(NamedTuple):
    forward: Callable[[Bounded], Bounded]
    backward: Callable[[Bounded, Bounded], Bounded]  # takes z and the gradient of forward(z)
    kinks: tuple[float, ...] = ()  # where the derivative jumps


def sigmoid(z):
    z = z.apply(torch.positive, slope=1)  # exp rounds its argument when it changes base
    return z.apply(torch.sigmoid, slope=z.value.sigmoid() * (-z.value).sigmoid())


def silu(z):
    return z * sigmoid(z)


def silu_backward(z, dy):
    s = sigmoid(z)
    return dy * s * (z * (s * -1 + 1) + 1)


def normal_density(z):
    exponent = z * z * -0.5
    return exponent.apply(torch.exp, slope=exponent.value.exp()) * (2 * math.pi) ** -0.5


def normal_cdf(z):
    u = z * 0.5**0.5
    return (u.apply(torch.erf, slope=2 / math.pi**0.5 * (-u.value.square()).exp()) + 1) * 0.5


def clamped(top):
    """ReLU, cut off at `top`. Well outside (0, top), its result inherits no error."""
    return Activation(
        lambda z: z.apply(lambda v: v.clamp(0, top), slope=((z.value > -z.error) & (z.value < top + z.error)).double()),
        lambda z, dy: dy.where((z.value > 0) & (z.value < top)),
        kinks=(0, top),
    )


def leaky(slope):
    def forward(z):
        steepest = torch.where(z.value > -z.error, max(1.0, abs(slope)), abs(slope))
        return z.apply(lambda v: F.leaky_relu(v, slope), slope=steepest)

    return Activation(forward, lambda z, dy: dy.where(z.value > 0, dy * slope), kinks=(0,))


def hardswish(z):
    return z * (clamped(6).forward(z + 3) * (1 / 6))


def hardswish_backward(z, dy):
    return dy.where(z.value >= 3, (dy * (z * (1 / 3) + 0.5)).where(z.value > -3))


def activation_named(name, negative_slope):
    return leaky(negative_slope) if name == "leaky_relu" else ACTIVATIONS[name]


ACTIVATIONS = {
    None: Activation(lambda z: z, lambda z, dy: dy),
    "relu": clamped(math.inf),
    "relu6": clamped(6),
    "leaky_relu": leaky(0.01),
    "hardswish": Activation(hardswish, hardswish_backward, kinks=(-3, 3)),
    "silu": Activation(silu, silu_backward),
    "gelu": Activation(lambda z: z * normal_cdf(z), lambda z, dy: dy * (normal_cdf(z) + z * normal_density(z))),
}
