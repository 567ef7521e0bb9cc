"""The records of GroupNorm, and of InstanceNorm, which has one channel to a group. The formula is

n = (input - mean) * rstd
y = activation((n * weight + bias) * (1 + scale) + shift)
"""

from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")  # a tensor, its layout, or whether it is wanted

RUN_TIME_NUMBERS = ("eps", "momentum", "negative_slope")
RUNNING = ("running_mean", "running_var")  # the tensors that a forward updates


class GroupTensors(NamedTuple):
    """The tensors of a call."""

    input: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None  # the ops take this and the shift as [batch, channels, 1, ...], with any strides
    shift: Tensor | None = None
    # InstanceNorm moves these towards the mean, over the batch, of each sample's mean and unbiased variance.
    running_mean: Tensor | None = None
    running_var: Tensor | None = None


class GroupSettings(NamedTuple):
    """The other arguments, as the caller gave them. The fast path's key is made from these."""

    instance: bool  # whether it is an InstanceNorm, which takes no num_groups
    num_groups: int
    eps: float
    momentum: float
    activation: str | None
    negative_slope: float


class GroupOptions(NamedTuple):
    """The settings with every default resolved, as the ops and the formula take them."""

    num_groups: int
    eps: float
    out_dtype: torch.dtype  # the input's, or float32 where torch's autocast gives that
    momentum: float = 0.0
    activation: str | None = None
    negative_slope: float = 0.01
    channels_last: bool = False  # the memory format of the results
    follows_input: bool = False  # an op takes that format from its input instead


class GroupOutputs(NamedTuple, Generic[T]):
    """What the forward gives."""

    output: T | None = None
    stats: T | None = None  # [2, batch, num_groups]: the mean and rstd


class GroupBackwardInputs(NamedTuple):
    """The gradient of the result, and what the forward saved. The backward works out the pre-activation again."""

    d_output: Tensor
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    stats: Tensor | None


class GroupGradients(NamedTuple, Generic[T]):
    """What the backward gives."""

    d_input: T | None = None
    d_weight: T | None = None
    d_bias: T | None = None
    d_scale: T | None = None
    d_shift: T | None = None


def modulation_shape(input: Tensor) -> tuple[int, ...]:
    """[batch, channels, 1, ...]: one value for each sample and channel."""
    return (*input.shape[:2], *[1] * (len(input.shape) - 2))
