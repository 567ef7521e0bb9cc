"""Which calls torch.compile hands to Inductor, when no back end is named.

Inductor fuses a norm with the casts, adds and activations around it. An op prevents that, so it is kept only where it
wins by more. docs/backends.md has the table.
"""

from torch import Tensor

from .._compat import holds_in_this_call, statically_true
from ..families.channels.declaration import ChannelOptions, ChannelTensors
from ..families.groups.declaration import GroupOptions, GroupTensors
from ..families.rows.declaration import RowOptions, RowTensors, is_modulated

# From this many elements, the CPU kernels gain more than an op's call and a lost fusion cost.
_CPU_BREAK_EVEN = 2**17
# They do so sooner where Inductor's code is slow.
_CPU_EARLY_BREAK_EVEN = 2**15  # for the group norms, and with quantize


def _large_on_cpu(x: Tensor, break_even: int = _CPU_BREAK_EVEN) -> bool:
    """A dynamic size counts as what it is in the call that is being compiled."""
    return x.device.type == "cpu" and holds_in_this_call(x.numel() >= break_even)


def _row_break_even(options: RowOptions) -> int:
    return _CPU_BREAK_EVEN if options.quantize_dtype is None else _CPU_EARLY_BREAK_EVEN


def takes_row_forward(tensors: RowTensors, options: RowOptions) -> bool:
    plain = options.sum_dtype is None and not is_modulated(tensors) and options.quantize_dtype is None
    return plain and not _large_on_cpu(tensors.input, _row_break_even(options))


def takes_rows(tensors: RowTensors, options: RowOptions, differentiated: bool) -> bool:
    """Both directions."""
    x = tensors.input
    if x.device.type == "cpu" and statically_true(x.numel() < _row_break_even(options)):
        return options.dropout_p == 0
    return takes_row_forward(tensors, options) and not (options.center and differentiated)


def takes_channels(tensors: ChannelTensors, options: ChannelOptions) -> bool:
    """Both directions. On its running statistics BatchNorm is elementwise, and Inductor fuses all of it."""
    return not options.training or (
        tensors.residual is None and options.activation is None and not _large_on_cpu(tensors.input)
    )


def takes_groups(tensors: GroupTensors, options: GroupOptions) -> bool:
    """Both directions."""
    if tensors.input.device.type == "cpu":
        return not _large_on_cpu(tensors.input, _CPU_EARLY_BREAK_EVEN)
    return options.activation is None and tensors.scale is None and tensors.shift is None


def may_relayout(x: Tensor, options: ChannelOptions) -> bool:
    """Inductor runs convolutions channels-last. An op that held to the traced format would cost a copy on each side."""
    return x.dim() == 4 and not options.channels_last
