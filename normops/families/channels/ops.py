"""BatchNorm's ops: what each takes and gives. They trust nothing, since anyone may call them."""

import dataclasses
import math

import torch
from torch import Tensor

from .. import checks
from ..family import Family, Op
from ..layouts import Layout, compute_dtype, dense, dense_like, formatted, is_channels_last
from .checks import check_forward, check_shared_tensors
from .declaration import (
    RUN_TIME_NUMBERS,
    RUNNING,
    ChannelBackwardInputs,
    ChannelGradients,
    ChannelOptions,
    ChannelOutputs,
    ChannelSettings,
    ChannelTensors,
)


def _mask(input: Tensor, options: ChannelOptions) -> Layout | None:
    return dense(((math.prod(input.shape) + 7) // 8,), torch.uint8) if options.activation == "relu" else None


def _describe_update(
    tensors: ChannelTensors, options: ChannelOptions, wanted: ChannelOutputs[bool]
) -> ChannelOutputs[Layout]:
    input, moments = tensors.input, tensors.moments
    check_forward(tensors, options, synchronised=moments is not None or bool(wanted.own_moments))
    checks.memory_format(input, options.channels_last)
    per_channel = dense((3, input.shape[1]), compute_dtype(input.dtype))
    if not options.training and (moments is not None or tensors.batches is not None or wanted.own_moments):
        raise ValueError("moments and batches belong to training")
    if wanted.own_moments:
        if moments is not None or tensors.running_mean is not None or tensors.batches is not None:
            raise ValueError("a call for own_moments takes no moments and no running statistics")
        return ChannelOutputs(own_moments=per_channel)
    if not wanted.output:
        raise ValueError("channel_forward gives either the output or own_moments")
    if moments is not None:
        checks.exactly("moments", moments, (*moments.shape[:1], *per_channel.shape), per_channel.dtype, input)
    return ChannelOutputs(
        output=formatted(input.shape, input.dtype, options.channels_last),
        stats=per_channel,
        mask=_mask(input, options) if wanted.mask else None,
    )


def _describe_forward(
    tensors: ChannelTensors, options: ChannelOptions, wanted: ChannelOutputs[bool]
) -> ChannelOutputs[Layout]:
    if options.training and (tensors.running_mean is not None or tensors.batches is not None):
        raise ValueError("training with running statistics is channel_forward_update")
    return _describe_update(tensors, options, wanted)


def _input_or_gradient(tensors: ChannelBackwardInputs) -> Tensor:
    """The tensor that gives a backward its shape, dtype and device."""
    return tensors.d_output if tensors.input is None else tensors.input


def _describe_backward(
    tensors: ChannelBackwardInputs, options: ChannelOptions, wanted: ChannelGradients[bool]
) -> ChannelGradients[Layout]:
    recomputes_activation = options.activation is not None and tensors.mask is None
    if tensors.input is None and (options.training or wanted.d_weight or wanted.own_means or recomputes_activation):
        raise ValueError("input is needed in training, for d_weight or own_means, and for an unmasked activation")
    input = _input_or_gradient(tensors)
    check_shared_tensors(input, tensors, options)
    checks.memory_format(input, options.channels_last)
    channels, dtype = input.shape[1], compute_dtype(input.dtype)
    checks.exactly("d_output", tensors.d_output, input.shape, input.dtype, input)
    checks.exactly("stats", tensors.stats, (3, channels), dtype, input)
    if tensors.mask is not None:
        if (mask := _mask(input, options)) is None:
            raise ValueError(f"a mask goes with ReLU, but the activation is {options.activation}")
        checks.exactly("mask", tensors.mask, mask.shape, mask.dtype, input)
    d_input, d_residual = formatted(input.shape, input.dtype, options.channels_last), None
    if options.residual_dtype is not None:
        checks.floating_dtype("residual", options.residual_dtype)
        checks.mixes_with_input("residual", options.residual_dtype, input)
        d_residual = formatted(input.shape, options.residual_dtype, options.channels_last)
    if tensors.means is not None:
        checks.exactly("means", tensors.means, (2, channels), dtype, input)
        return ChannelGradients(d_input=d_input, d_residual=d_residual)
    return ChannelGradients(
        d_input=d_input,
        d_residual=d_residual,
        d_weight=dense_like(tensors.weight),
        d_bias=dense_like(tensors.bias),
        own_means=dense((2, channels), dtype),
    )


def _follow_layout(tensors: ChannelTensors | ChannelBackwardInputs, options: ChannelOptions) -> ChannelOptions:
    if not options.follows_input:
        return options
    input = tensors.input if isinstance(tensors, ChannelTensors) else _input_or_gradient(tensors)
    return options._replace(channels_last=is_channels_last(input))


CHANNEL_FORWARD: Op[ChannelTensors, ChannelOptions, ChannelOutputs[bool], ChannelOutputs[Tensor]] = Op(
    name="channel_forward",
    inputs=ChannelTensors,
    options=ChannelOptions,
    outputs=ChannelOutputs,
    describe=_describe_forward,
    planner="channel_forward",
    run_time_numbers=RUN_TIME_NUMBERS,
    follow_layout=_follow_layout,
)

# A schema says once and for all which tensors an op writes to, so moving the running statistics takes a second op.
CHANNEL_FORWARD_UPDATE = dataclasses.replace(
    CHANNEL_FORWARD, name="channel_forward_update", describe=_describe_update, updates=RUNNING
)

CHANNEL_BACKWARD: Op[ChannelBackwardInputs, ChannelOptions, ChannelGradients[bool], ChannelGradients[Tensor]] = Op(
    name="channel_backward",
    inputs=ChannelBackwardInputs,
    options=ChannelOptions,
    outputs=ChannelGradients,
    describe=_describe_backward,
    planner="channel_backward",
    run_time_numbers=RUN_TIME_NUMBERS,
    required="d_output",
    follow_layout=_follow_layout,
)

CHANNELS = Family(
    "ChannelNormBackward",
    ChannelTensors,
    ChannelSettings,
    results=("output",),
    backward=CHANNEL_BACKWARD,
    updated=RUNNING,
)
