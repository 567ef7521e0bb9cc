"""Plan GroupNorm and InstanceNorm on the CPU."""

from ...families.groups.declaration import GroupOptions
from ...families.layouts import format_order
from .. import native
from ..groups import GroupBuffers, group_view, launch_groups
from ..plan import Plan
from ..views import present


def _launch(plan: Plan[GroupBuffers], kernel: str, options: GroupOptions) -> None:
    """The kernels' full-size tensors share one dtype. The CPU's autocast never asks for two, so that is staged."""
    input = plan.buffers.input
    if options.out_dtype != input.dtype:
        for name in present(plan, ("input", "d_input")):
            plan.stage(name, format_order(len(input.shape), options.channels_last), options.out_dtype)
    launch_groups(plan, native.HOST, kernel, group_view(plan, options), options)


def group_forward(plan: Plan[GroupBuffers], options: GroupOptions) -> None:
    _launch(plan, "group_forward", options)


def group_backward(plan: Plan[GroupBuffers], options: GroupOptions) -> None:
    _launch(plan, "group_backward", options)
