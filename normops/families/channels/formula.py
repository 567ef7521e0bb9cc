"""BatchNorm in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import guard_or_false
from ..activations import activate, activated_result
from ..collectives import Group, differentiable_gather
from ..formulas import inverse_root, moments, move_towards, per_channel
from ..layouts import cast, compute_dtype
from .declaration import ChannelOptions, ChannelTensors


def add_and_activate(z: Tensor, residual: Tensor | None, options: ChannelOptions) -> Tensor:
    return activate(z if residual is None else z + residual, options.activation, options.negative_slope)


def apply_channels(tensors: ChannelTensors, mean: Tensor, rstd: Tensor, options: ChannelOptions) -> Tensor:
    """activation((input - mean) * rstd * weight + bias + residual)."""
    x, weight, bias = tensors.input, tensors.weight, tensors.bias
    z = (cast(x, mean.dtype) - per_channel(mean, x)) * per_channel(rstd, x)
    if weight is not None:
        z = z * per_channel(weight, x)
    if bias is not None:
        z = z + per_channel(bias, x)
    if tensors.residual is not None:
        z = z + tensors.residual
    return activated_result(z, options.activation, options.negative_slope, x.dtype, options.channels_last)


def batch_moments(x: Tensor, group: Group | None) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, mean and biased variance, over all the ranks of `group` if there is one."""
    dims = [0, *range(2, x.dim())]
    count = x.new_full((x.size(1),), x.numel() // x.size(1))
    if guard_or_false(x.numel() == 0):
        mean = var = x.sum(dims)
    else:
        one_pass = x.dtype != torch.float64  # on the CPU, var_mean's serial update has no wider type to hide its drift
        mean, var = (moment.reshape(-1) for moment in moments(x, dims, one_pass))
        if not guard_or_false(x.numel() > 0):  # the size depends on data, and the moments of no values are NaN
            mean, var = torch.where(count > 0, mean, 0), torch.where(count > 0, var, 0)
    if group is None:
        return count, mean, var
    counts, means, variances = differentiable_gather(torch.stack([count, mean, var]), group).unbind(1)
    count = counts.detach().sum(0)
    share = counts.detach() / count.clamp(min=1)
    rough = (share * means.detach()).sum(0)
    mean = rough + (share * (means - rough)).sum(0)
    return count, mean, (share * variances + share * (means - mean) * (means - mean)).sum(0)


def batch_norm(tensors: ChannelTensors, options: ChannelOptions, group: Group | None) -> Tensor:
    """The whole formula, with the update of the running statistics."""
    if not options.training:
        assert tensors.running_mean is not None and tensors.running_var is not None
        mean, var = (
            cast(x.reshape(-1), compute_dtype(tensors.input.dtype)) for x in (tensors.running_mean, tensors.running_var)
        )
        rstd = inverse_root(var + options.eps)
        if torch.is_grad_enabled():
            # A training step may move the buffers before the backward. torch.compile would redo a clone from them then.
            mean, rstd = torch.stack([mean, rstd]).unbind()
        return apply_channels(tensors, mean, rstd, options)
    dtype = tensors.input.dtype
    tensors = tensors._replace(
        input=cast(tensors.input, compute_dtype(dtype))
    )  # one cast, so that the gradient is rounded once
    count, mean, var = batch_moments(tensors.input, group)
    if tensors.batches is not None:
        tensors.batches.add_(1)
    if tensors.running_mean is not None and tensors.running_var is not None:
        momentum = (
            1 / cast(tensors.batches, mean.dtype)
            if options.momentum is None and tensors.batches is not None
            else options.momentum or 0.0
        )
        step = cast(count > 0, mean.dtype) * momentum
        move_towards(tensors.running_mean, mean, step)
        move_towards(tensors.running_var, var * count / (count - 1).clamp(min=1), step)
    return cast(apply_channels(tensors, mean, inverse_root(var + options.eps), options), dtype)


def stock_batch_norm(tensors: ChannelTensors, options: ChannelOptions) -> Tensor:
    """torch's own operator, then the add and the activation."""
    x, mean, var, batches, momentum = (
        tensors.input,
        tensors.running_mean,
        tensors.running_var,
        tensors.batches,
        options.momentum,
    )
    if momentum is None:
        momentum = 1 / (float(batches) + 1) if options.training and batches is not None else 0.0
    z = F.batch_norm(x, mean, var, tensors.weight, tensors.bias, options.training, momentum, options.eps)
    if options.training and batches is not None:
        batches.add_(1)
    return cast(add_and_activate(z, tensors.residual, options), z.dtype)
