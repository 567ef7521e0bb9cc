"""BatchNorm on a GPU is reduce, merge, apply. This decides which of the three a call needs, for both GPU back ends."""

from typing import Protocol

from ..families.channels.declaration import ChannelOptions
from .buffers import Buffer
from .channels import ChannelBuffers
from .plan import Plan


class Kernels(Protocol):
    def reduce(self, kernel: str, rows: int) -> Buffer:
        """Launch a reduction, and give its partial results: [programs, rows, columns]."""

    def merge(self, kernel: str, partials: Buffer) -> None: ...

    def apply(self, kernel: str) -> None: ...


def forward_in_steps(plan: Plan[ChannelBuffers], options: ChannelOptions, kernels: Kernels) -> None:
    buffers = plan.buffers
    if options.training:
        if buffers.output is not None:
            buffers.stats = buffers.stats or plan.scratch(3, buffers.leading.shape[1])
        kernels.merge("merge_moments", buffers.moments or kernels.reduce("channel_moments", 3))
    if buffers.output is not None:
        kernels.apply("channel_forward")


def backward_reduces(plan: Plan[ChannelBuffers], options: ChannelOptions) -> bool:
    buffers = plan.buffers
    return buffers.means is None and bool(
        buffers.d_weight or buffers.d_bias or buffers.own_means or (options.training and buffers.d_input)
    )


def backward_in_steps(plan: Plan[ChannelBuffers], options: ChannelOptions, kernels: Kernels) -> None:
    buffers = plan.buffers
    if backward_reduces(plan, options):
        buffers.means = buffers.own_means = buffers.own_means or plan.scratch(2, buffers.leading.shape[1])
        kernels.merge("merge_sums", kernels.reduce("channel_sums", 2))
    if buffers.d_input or buffers.d_residual:
        kernels.apply("channel_backward")
