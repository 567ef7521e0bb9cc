"""Plan each op as one call of the kernels in csrc/cpu/, which split the work among torch's threads themselves."""

from .channels import channel_backward, channel_forward
from .groups import group_backward, group_forward
from .rows import row_backward, row_forward
from .support import FEATURES, device_types, unavailable

__all__ = [
    "FEATURES",
    "channel_backward",
    "channel_forward",
    "device_types",
    "group_backward",
    "group_forward",
    "row_backward",
    "row_forward",
    "unavailable",
]
