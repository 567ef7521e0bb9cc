"""The Triton back end, as backends/choice.py asks for it: what it supports, where it runs, and its planners."""

from .channel_plans import channel_backward, channel_forward
from .group_plans import group_backward, group_forward
from .row_plans import row_backward, row_forward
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
