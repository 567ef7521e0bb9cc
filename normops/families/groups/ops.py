"""The ops of GroupNorm and InstanceNorm: what each takes and gives. They trust nothing, since anyone may call them."""

import dataclasses
import math

from torch import Tensor

from .. import checks
from ..family import Family, Op
from ..layouts import Layout, compute_dtype, dense, dense_like, formatted, is_channels_last, is_contiguous, is_dense
from .checks import check_forward, check_shared_tensors
from .declaration import (
    RUN_TIME_NUMBERS,
    RUNNING,
    GroupBackwardInputs,
    GroupGradients,
    GroupOptions,
    GroupOutputs,
    GroupSettings,
    GroupTensors,
    modulation_shape,
)


def _check_layouts(tensors: GroupTensors | GroupBackwardInputs, options: GroupOptions) -> None:
    """What the ops ask beyond the public functions, which see to it."""
    input = tensors.input
    checks.memory_format(input, options.channels_last)
    if options.out_dtype not in (input.dtype, compute_dtype(input.dtype)):
        raise ValueError(f"input of {input.dtype} cannot give a result of {options.out_dtype}")
    for name, tensor in ("scale", tensors.scale), ("shift", tensors.shift):
        checks.same_shape(name, tensor, modulation_shape(input), "[batch, channels, 1, ...]")


def _stats(input: Tensor, options: GroupOptions) -> Layout:
    return dense((2, input.shape[0], options.num_groups), compute_dtype(input.dtype))


def _describe_update(tensors: GroupTensors, options: GroupOptions, wanted: GroupOutputs[bool]) -> GroupOutputs[Layout]:
    input = tensors.input
    check_forward(tensors, options)
    _check_layouts(tensors, options)
    if tensors.running_mean is not None and (options.num_groups != input.shape[1] or math.prod(input.shape[2:]) == 1):
        raise ValueError("running statistics need one channel to a group, and more than one value in it")
    if not wanted.output:
        raise ValueError("group_forward always gives the output")
    return GroupOutputs(formatted(input.shape, options.out_dtype, options.channels_last), _stats(input, options))


def _describe_forward(tensors: GroupTensors, options: GroupOptions, wanted: GroupOutputs[bool]) -> GroupOutputs[Layout]:
    if tensors.running_mean is not None:
        raise ValueError("a call with running statistics is group_forward_update")
    return _describe_update(tensors, options, wanted)


def _describe_backward(
    tensors: GroupBackwardInputs, options: GroupOptions, wanted: GroupGradients[bool]
) -> GroupGradients[Layout]:
    input = tensors.input
    check_shared_tensors(tensors, options)
    _check_layouts(tensors, options)
    stats = _stats(input, options)
    checks.exactly("d_output", tensors.d_output, input.shape, options.out_dtype, input)
    checks.exactly("stats", tensors.stats, stats.shape, stats.dtype, input)
    return GroupGradients(
        d_input=formatted(input.shape, input.dtype, options.channels_last),
        d_weight=dense_like(tensors.weight),
        d_bias=dense_like(tensors.bias),
        d_scale=dense_like(tensors.scale),
        d_shift=dense_like(tensors.shift),
    )


def _follow_layout(tensors: GroupTensors | GroupBackwardInputs, options: GroupOptions) -> GroupOptions:
    return options._replace(channels_last=has_adjacent_channels(tensors.input)) if options.follows_input else options


def has_adjacent_channels(input: Tensor) -> bool:
    """Whether the input is channels-last. For this family a transposed [batch, length, channels] is so too."""
    if input.dim() == 3:
        return is_dense(input, (0, 2, 1)) and not is_contiguous(input)
    return is_channels_last(input)


GROUP_FORWARD: Op[GroupTensors, GroupOptions, GroupOutputs[bool], GroupOutputs[Tensor]] = Op(
    name="group_forward",
    inputs=GroupTensors,
    options=GroupOptions,
    outputs=GroupOutputs,
    describe=_describe_forward,
    planner="group_forward",
    run_time_numbers=RUN_TIME_NUMBERS,
    follow_layout=_follow_layout,
)

# A schema says once and for all which tensors an op writes to, so moving the running statistics takes a second op.
GROUP_FORWARD_UPDATE = dataclasses.replace(
    GROUP_FORWARD, name="group_forward_update", describe=_describe_update, updates=RUNNING
)

GROUP_BACKWARD: Op[GroupBackwardInputs, GroupOptions, GroupGradients[bool], GroupGradients[Tensor]] = Op(
    name="group_backward",
    inputs=GroupBackwardInputs,
    options=GroupOptions,
    outputs=GroupGradients,
    describe=_describe_backward,
    planner="group_backward",
    run_time_numbers=RUN_TIME_NUMBERS,
    follow_layout=_follow_layout,
)

GROUPS = Family(
    "GroupNormBackward", GroupTensors, GroupSettings, results=("output",), backward=GROUP_BACKWARD, updated=RUNNING
)
