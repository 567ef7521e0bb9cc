"""GroupNorm as the kernels see it: its buffers, their dense view, and the arguments of a native kernel."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..families.groups.declaration import GroupOptions
from .arguments import add_launch
from .buffers import Buffer, Matrix
from .plan import Plan
from .views import make_dense, make_formatted, present

_VECTORS = ("weight", "bias", "running_mean", "running_var", "stats")
_MODULATION = ("scale", "shift", "d_scale", "d_shift")
# The options that the kernels learn of through the buffers or the view. Any other needs a field.
_OPTIONS_IMPLIED = frozenset({"num_groups", "out_dtype", "channels_last", "follows_input"})


@dataclass
class GroupBuffers:
    """The inputs and outputs of the group ops, and their scratch. One that a call lacks is None."""

    input: Buffer
    weight: Buffer | None = None
    bias: Buffer | None = None
    scale: Buffer | None = None
    shift: Buffer | None = None
    running_mean: Buffer | None = None
    running_var: Buffer | None = None
    output: Buffer | None = None
    stats: Buffer | None = None
    d_output: Buffer | None = None
    d_input: Buffer | None = None
    d_weight: Buffer | None = None
    d_bias: Buffer | None = None
    d_scale: Buffer | None = None
    d_shift: Buffer | None = None
    partials: Buffer | None = None  # each program's part of a reduction

    @property
    def leading(self) -> Buffer:
        return self.input

    def is_empty(self) -> bool:
        return 0 in self.input.shape


class GroupView(NamedTuple):
    """Dense [batch, channels, plane] or, channels-last, [batch, plane, channels]."""

    batch: int
    channels: int
    groups: int
    plane: int
    channels_last: bool
    modulation: dict[str, Matrix]  # those of the scale, the shift and their gradients that the call has


def group_view(plan: Plan[GroupBuffers], options: GroupOptions) -> GroupView:
    """Stage whatever is not dense in the memory format of the results.

    A scale or a shift is a [batch, channels] matrix with adjacent columns, as each half of a projection's output is.
    """
    make_dense(plan, _VECTORS)
    make_formatted(plan, ("input", "d_output"), options.channels_last)
    batch, channels, *spatial = plan.buffers.input.shape
    modulation = {}
    for name in present(plan, _MODULATION):
        if channels > 1 and getattr(plan.buffers, name).strides[1] != 1:
            plan.stage(name)
        buffer = getattr(plan.buffers, name)
        modulation[name] = Matrix(buffer, outer=0, row=buffer.strides[0], col=1)
    return GroupView(batch, channels, options.num_groups, math.prod(spatial), options.channels_last, modulation)


def launch_groups(plan: Plan[GroupBuffers], part: str, kernel: str, view: GroupView, options: GroupOptions) -> None:
    """Add a launch of one of a library's group kernels to the plan."""
    values = {
        **vars(plan.buffers),
        **{name: value for name, value in zip(view._fields, view) if name != "modulation"},
        **view.modulation,
        **{name: value for name, value in zip(options._fields, options) if name not in _OPTIONS_IMPLIED},
    }
    add_launch(plan, part, "group", kernel, values)
