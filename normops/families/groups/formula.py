"""GroupNorm and InstanceNorm in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import guard_or_false, statically_true, untraced
from ..activations import activate, activated_result
from ..formulas import in_format, inverse_root, modulate_channels, moments, move_towards, per_channel
from ..layouts import cast, compute_dtype
from .declaration import GroupOptions, GroupTensors


def by_group(x: Tensor, options: GroupOptions) -> Tensor:
    """A view of x as [batch, num_groups, channels in a group, ...]."""
    return x.unflatten(1, (options.num_groups, x.size(1) // options.num_groups))


def group_moments(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each group of each sample."""
    if not torch.compiler.is_compiling():  # torch sums adjacent values in a tree, but strided ones partly in series
        groups = groups.contiguous()
    return moments(groups, list(range(2, groups.dim())), one_pass=False)


def _for_each_channel(statistic: Tensor, groups: Tensor) -> Tensor:
    """A statistic of each group, repeated for the group's channels."""
    return statistic.expand(*groups.shape[:3], *statistic.shape[3:]).flatten(1, 2)


def move_running_stats(tensors: GroupTensors, mean: Tensor, var: Tensor, options: GroupOptions) -> None:
    """InstanceNorm's running statistics move towards the batch's mean of those of its samples."""
    if tensors.running_mean is not None and tensors.running_var is not None:
        sample_count, count = tensors.input.size(0), math.prod(tensors.input.shape[2:])
        for running, values in (tensors.running_mean, mean), (tensors.running_var, var * (count / (count - 1))):
            value = values.flatten(1).mean(0)
            if not guard_or_false(sample_count > 0):  # the size depends on data, and the mean of no samples is NaN
                value = torch.where(value.new_full((), sample_count) > 0, value, running)
            move_towards(running, value, options.momentum)


def after_normalising(n: Tensor, tensors: GroupTensors, options: GroupOptions) -> Tensor:
    """activation((n * weight + bias) * (1 + scale) + shift)."""
    if tensors.weight is not None:
        n = n * per_channel(tensors.weight, n)
    if tensors.bias is not None:
        n = n + per_channel(tensors.bias, n)
    z = modulate_channels(n, tensors.scale, tensors.shift)
    return activated_result(z, options.activation, options.negative_slope, options.out_dtype, options.channels_last)


def group_norm(tensors: GroupTensors, options: GroupOptions) -> Tensor:
    """The whole formula, with the update of the running statistics."""
    x = cast(tensors.input, compute_dtype(tensors.input.dtype))
    if guard_or_false(x.numel() == 0):
        return after_normalising(x.clone(), tensors, options)
    groups = by_group(x, options)
    mean, var = group_moments(groups)
    move_running_stats(tensors, mean, var, options)
    n = (x - _for_each_channel(mean, groups)) * _for_each_channel(inverse_root(var + options.eps), groups)
    return after_normalising(n, tensors, options)


def with_contiguous_gradient(n: Tensor) -> Tensor:
    """The result of torch's instance_norm, whose backward is wrong for one sample with a channels-last gradient.

    That is so on the CPU, from torch 2.11 to 2.14. The backward of a flat view hands it a contiguous one.
    """
    if type(n) is Tensor and n.requires_grad and untraced(lambda: statically_true(n.size(0) == 1)):
        return n.flatten().view(n.shape)
    return n


def stock_group_norm(tensors: GroupTensors, options: GroupOptions, instance: bool) -> Tensor:
    """torch's own operator, then the modulation and the activation."""
    x, weight, bias = tensors.input, tensors.weight, tensors.bias
    if instance:
        n = F.instance_norm(
            x, tensors.running_mean, tensors.running_var, weight, bias, True, options.momentum, options.eps
        )
        n = with_contiguous_gradient(n)
    else:
        n = F.group_norm(x, options.num_groups, weight, bias, options.eps)
    z = cast(modulate_channels(n, tensors.scale, tensors.shift), n.dtype)
    y = activate(z, options.activation, options.negative_slope)
    return in_format(y, True) if options.channels_last else y
