"""Run a norm forward and backward, and hold each element of each result to the float64 formula.

formulas/ has the formulas, and error_bounds.py the distance from them that is allowed.
"""

from formulas.activations import ACTIVATIONS

from .channels import channel_tensors, check_channels
from .comparing import FLOATS, randn, run, same
from .groups import check_groups, group_tensors
from .rows import check_rows, row_tensors

__all__ = [
    "ACTIVATIONS",
    "FLOATS",
    "channel_tensors",
    "check_channels",
    "check_groups",
    "check_rows",
    "group_tensors",
    "randn",
    "row_tensors",
    "run",
    "same",
]
