"""Plan BatchNorm on the CPU."""

from ...families.channels.declaration import ChannelOptions
from .. import native
from ..channels import ChannelBuffers, channel_view, launch_channels
from ..plan import Plan


def channel_forward(plan: Plan[ChannelBuffers], options: ChannelOptions) -> None:
    launch_channels(plan, native.HOST, "channel_forward", channel_view(plan, options), options)


def channel_backward(plan: Plan[ChannelBuffers], options: ChannelOptions) -> None:
    launch_channels(plan, native.HOST, "channel_backward", channel_view(plan, options), options)
