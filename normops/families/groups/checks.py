"""What a valid GroupNorm or InstanceNorm is. The public functions and the ops both check here."""

import math

from torch import Tensor

from ..._compat import guard_or_false
from .. import checks
from ..activations import check_activation
from .declaration import GroupBackwardInputs, GroupOptions, GroupTensors, modulation_shape


def check_input(input: Tensor, num_groups: int | None) -> None:
    """What torch's functions ask of the input's shape. `num_groups` is None for InstanceNorm."""
    shape = list(input.shape)
    if num_groups is None:
        if guard_or_false(math.prod(shape[2:]) == 1):
            raise ValueError(f"Expected more than 1 spatial element when training, got input size {shape}")
        return
    _check_groups(input, num_groups)
    if guard_or_false(math.prod(shape) == num_groups):
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")


def _check_groups(input: Tensor, num_groups: int) -> None:
    if len(input.shape) < 2:
        raise RuntimeError(f"Expected at least 2 dimensions for input tensor but received {len(input.shape)}")
    if num_groups <= 0:
        raise RuntimeError(f"Expected num_groups to be greater than 0, got {num_groups}")
    if input.shape[1] % num_groups:
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, but got input of shape "
            f"{list(input.shape)} and num_groups={num_groups}"
        )


def _check_per_channel(name: str, tensor: Tensor | None, input: Tensor) -> None:
    if tensor is not None and tuple(tensor.shape) != (input.shape[1],):
        raise RuntimeError(
            f"Expected {name} to be a vector of size equal to the number of channels in input, but got {name} of "
            f"shape {list(tensor.shape)} and input of shape {list(input.shape)}"
        )
    checks.floating(name, tensor, input)
    checks.same_precision(name, tensor, input)


def check_modulation(name: str, tensor: Tensor | None, input: Tensor) -> None:
    if tensor is not None and not checks.can_broadcast(tensor.shape, modulation_shape(input)):
        raise RuntimeError(
            f"{name} must broadcast to {list(modulation_shape(input))}, one value for each sample and channel of the "
            f"input, but has shape {list(tensor.shape)}"
        )


def check_shared_tensors(tensors: GroupTensors | GroupBackwardInputs, options: GroupOptions) -> None:
    """The arguments that the forward and the backward both take."""
    input = tensors.input
    _check_groups(input, options.num_groups)
    check_activation(options.activation)
    checks.floating("input", input, input)
    _check_per_channel("weight", tensors.weight, input)
    _check_per_channel("bias", tensors.bias, input)
    for name, tensor in ("scale", tensors.scale), ("shift", tensors.shift):
        check_modulation(name, tensor, input)
        checks.floating(name, tensor, input)
        checks.same_precision(name, tensor, input)


def check_forward(tensors: GroupTensors, options: GroupOptions) -> None:
    check_shared_tensors(tensors, options)
    checks.both_or_neither(tensors.running_mean, tensors.running_var)
    _check_per_channel("running_mean", tensors.running_mean, tensors.input)
    _check_per_channel("running_var", tensors.running_var, tensors.input)
