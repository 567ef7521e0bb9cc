"""The activations that may follow a BatchNorm, a GroupNorm or an InstanceNorm, in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .formulas import in_format
from .layouts import cast

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish")


def check_activation(name: str | None) -> None:
    if name is not None and name not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)} or None, but is {name!r}")


def activate(z: Tensor, activation: str | None, negative_slope: float = 0.01) -> Tensor:
    """torch's own function."""
    if activation is None:
        return z
    if activation == "relu":
        return F.relu(z)
    if activation == "relu6":
        return F.relu6(z)
    if activation == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    if activation == "silu":
        return F.silu(z)
    if activation == "gelu":
        return F.gelu(z)
    if activation == "hardswish":
        return F.hardswish(z)
    raise ValueError(f"unknown activation {activation}")


def activated_result(
    z: Tensor, activation: str | None, negative_slope: float, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    """The last step of a formula: activation(z), rounded once to `dtype`, and dense in its memory format."""
    if activation == "relu":  # rounding commutes with it, so it may keep the rounded output for its backward
        z = cast(z, dtype)
    if activation == "gelu":  # on the CPU, torch's own has a coarser erf, which loses the small results of a negative z
        y = 0.5 * z * (1 + torch.erf(z * math.sqrt(0.5)))
    else:
        y = activate(z, activation, negative_slope)
    y = in_format(cast(y, dtype), channels_last)
    return y.clone() if torch.compiler.is_compiling() else y  # the caller may overwrite it; Inductor drops the copy
