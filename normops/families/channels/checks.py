"""What a valid BatchNorm is. The public function and the ops both check here."""

import math

from torch import Tensor

from ..._compat import guard_or_false
from .. import checks
from ..activations import check_activation
from .declaration import ChannelBackwardInputs, ChannelOptions, ChannelTensors


def _check_per_channel(name: str, tensor: Tensor | None, input: Tensor) -> None:
    if tensor is not None and math.prod(tensor.shape) != input.shape[1]:
        raise RuntimeError(f"{name} should contain {input.shape[1]} elements not {math.prod(tensor.shape)}")
    checks.floating(name, tensor, input)
    checks.same_precision(name, tensor, input)


def check_counter(batches: Tensor) -> None:
    if math.prod(batches.shape) != 1:
        raise RuntimeError(f"num_batches_tracked must be one number, but has shape {list(batches.shape)}")


def check_cumulative_average(tensors: ChannelTensors, options: ChannelOptions) -> None:
    if tensors.batches is None and options.momentum is None and options.training and tensors.running_mean is not None:
        raise TypeError("momentum=None is a cumulative average, which needs num_batches_tracked")


def check_shared_tensors(
    input: Tensor, tensors: ChannelTensors | ChannelBackwardInputs, options: ChannelOptions
) -> None:
    """The arguments that the forward and the backward both take."""
    if len(input.shape) < 2:
        raise ValueError(f"expected at least 2D input (got {len(input.shape)}D input)")
    check_activation(options.activation)
    checks.floating("input", input, input)
    checks.residual(tensors.residual, input)
    checks.same_precision("residual", tensors.residual, input)
    _check_per_channel("weight", tensors.weight, input)
    _check_per_channel("bias", tensors.bias, input)


def check_forward(tensors: ChannelTensors, options: ChannelOptions, synchronised: bool) -> None:
    input, training, eps = tensors.input, options.training, options.eps
    check_shared_tensors(input, tensors, options)
    if training and not synchronised and guard_or_false(input.shape[0] * math.prod(input.shape[2:]) == 1):
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {list(input.shape)}")
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps must be {'positive during training' if training else 'non-negative'}, got {eps}")
    for name, tensor in ("running_mean", tensors.running_mean), ("running_var", tensors.running_var):
        if tensor is None and not training:
            raise RuntimeError(f"{name} must be defined in evaluation mode")
        _check_per_channel(name, tensor, input)
    checks.both_or_neither(tensors.running_mean, tensors.running_var)
    if tensors.batches is not None:
        checks.same_device("num_batches_tracked", tensors.batches, input)
        check_counter(tensors.batches)
    check_cumulative_average(tensors, options)
