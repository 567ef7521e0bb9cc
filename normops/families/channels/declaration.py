"""The records of BatchNorm, whose formula is `y = activation((input - mean) * rstd * weight + bias + residual)`."""

from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")  # a tensor, its layout, or whether it is wanted

RUN_TIME_NUMBERS = ("momentum", "eps", "negative_slope")
RUNNING = ("running_mean", "running_var", "batches")  # the tensors that training updates


class ChannelTensors(NamedTuple):
    """The tensors of a call."""

    input: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None  # num_batches_tracked
    moments: Tensor | None = None  # [ranks, 3, channels]: every rank's `own_moments`


class ChannelSettings(NamedTuple):
    """The other arguments, as the caller gave them. The fast path's key is made from these."""

    training: bool
    momentum: float | None
    eps: float
    activation: str | None
    negative_slope: float


class ChannelOptions(NamedTuple):
    """The settings with every default resolved, as the ops and the formula take them."""

    training: bool
    momentum: float | None  # None is the cumulative average
    eps: float
    activation: str | None = None
    residual_dtype: torch.dtype | None = None
    channels_last: bool = False  # the memory format of the results
    follows_input: bool = False  # an op takes that format from its input instead
    negative_slope: float = 0.01


class ChannelOutputs(NamedTuple, Generic[T]):
    """What the forward gives. A synchronised batch runs it twice: for `own_moments`, and then for the rest."""

    output: T | None = None
    stats: T | None = None  # [3, channels]: the mean, rstd and count
    mask: T | None = None  # a bit for each element, in memory order: whether ReLU lets its gradient through
    own_moments: T | None = None  # [3, channels]: this rank's count, mean and sum of centred squares


class ChannelBackwardInputs(NamedTuple):
    """The gradient of the result, and what the forward saved."""

    d_output: Tensor
    input: Tensor | None  # in evaluation, None if no gradient depends on it
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    stats: Tensor | None
    mask: Tensor | None
    means: Tensor | None = None  # the sum of every rank's `own_means`


class ChannelGradients(NamedTuple, Generic[T]):
    """What the backward gives. A synchronised batch runs it twice: for `own_means`, and then with `means`."""

    d_input: T | None = None
    d_residual: T | None = None
    d_weight: T | None = None
    d_bias: T | None = None
    # [2, channels]: this rank's sums of dy and of dy * xhat, over the count in `stats`. dy is the gradient before the
    # activation, and xhat the normalised input.
    own_means: T | None = None


def is_frozen(options: ChannelOptions, needs: ChannelGradients[bool]) -> bool:
    """Whether each channel has a constant gain, so that no gradient of the normalising step depends on the input."""
    return not options.training and not needs.d_weight
