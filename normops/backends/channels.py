"""BatchNorm as the kernels see it: its buffers, their dense view, and the arguments of a native kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..families.channels.declaration import ChannelOptions
from ..families.layouts import dense
from .arguments import NO_SHAPE, LaunchShape, add_launch
from .buffers import Buffer
from .plan import Copy, Plan
from .views import make_dense, make_formatted

_CHANNEL_TENSORS = ("input", "residual", "d_output")
_VECTORS = ("weight", "bias", "running_mean", "running_var", "stats", "moments", "means", "mask")
# The options that the kernels learn of through the buffers or the view. Any other needs a field.
_CHANNEL_OPTIONS_IMPLIED = frozenset({"residual_dtype", "channels_last", "follows_input"})


@dataclass
class ChannelBuffers:
    """The inputs and outputs of BatchNorm's ops, and their scratch. One that a call lacks is None."""

    input: Buffer | None = None
    residual: Buffer | None = None
    weight: Buffer | None = None
    bias: Buffer | None = None
    running_mean: Buffer | None = None
    running_var: Buffer | None = None
    batches: Buffer | None = None
    moments: Buffer | None = None
    output: Buffer | None = None
    stats: Buffer | None = None
    mask: Buffer | None = None
    own_moments: Buffer | None = None
    d_output: Buffer | None = None
    means: Buffer | None = None
    d_input: Buffer | None = None
    d_residual: Buffer | None = None
    d_weight: Buffer | None = None
    d_bias: Buffer | None = None
    own_means: Buffer | None = None
    seen: Buffer | None = None  # a copy of `batches` from before this call
    partials: Buffer | None = None  # each program's part of a reduction

    @property
    def leading(self) -> Buffer:
        """The buffer that gives the call its shape, dtype and device: `d_output` if a backward kept no input."""
        leading = self.input or self.d_output
        assert leading is not None
        return leading

    def is_empty(self) -> bool:
        """Whether there is nothing to compute. A rank with no samples still merges the moments of the others."""
        return 0 in self.leading.shape and self.moments is None


class ChannelView(NamedTuple):
    """Dense [outer, channels, inner]. Channels-last is inner = 1."""

    outer: int
    channels: int
    inner: int


def mask_is_aligned(shape: Sequence[int], channels_last: bool) -> bool:
    """Whether each plane, or each row of channels where those are adjacent, starts on a byte of ReLU's mask."""
    plane = math.prod(shape[2:])
    return (shape[1] if channels_last or plane == 1 else plane) % 8 == 0


def channel_view(plan: Plan[ChannelBuffers], options: ChannelOptions) -> ChannelView:
    """Stage whatever is not dense in the memory format of the results."""
    make_dense(plan, _VECTORS)
    buffers, shape = plan.buffers, plan.buffers.leading.shape
    make_formatted(plan, _CHANNEL_TENSORS, options.channels_last)
    # A backward that kept no input uses none of its values, so any readable tensor will do.
    buffers.input = buffers.leading
    if buffers.batches is not None:
        if buffers.batches.dtype != torch.int64:
            plan.stage("batches", dtype=torch.int64)
        if options.momentum is None:  # every channel reads the count while one writes it, so they read a copy
            buffers.seen = plan.allocate(dense(buffers.batches.shape, torch.int64))
            plan.launches.append(Copy(buffers.seen, buffers.batches))
    plane = math.prod(shape[2:])
    return (
        ChannelView(shape[0] * plane, shape[1], 1) if options.channels_last else ChannelView(shape[0], shape[1], plane)
    )


def launch_channels(
    plan: Plan[ChannelBuffers],
    part: str,
    kernel: str,
    view: ChannelView,
    options: ChannelOptions,
    shape: LaunchShape = NO_SHAPE,
) -> None:
    """Add a launch of one of a library's BatchNorm kernels to the plan."""
    moments = plan.buffers.moments
    values = {
        **vars(plan.buffers),
        **view._asdict(),
        **{name: value for name, value in zip(options._fields, options) if name not in _CHANNEL_OPTIONS_IMPLIED},
        **shape._asdict(),
        "momentum": 0.0 if options.momentum is None else options.momentum,  # a cumulative average reads `seen`
        "ranks": 0 if moments is None else moments.shape[0],
    }
    add_launch(plan, part, "channel", kernel, values)
