"""What a forward does besides computing its result: it counts a batch, calls one of torch's norms, or a submodule."""

from dataclasses import dataclass
from typing import NamedTuple


class Counter(NamedTuple):
    """A BatchNorm's count of batches, as a tensor or as a number."""

    name: str
    incremented: bool = False  # whether it was read as a number after this batch was counted
    inverted: bool = False


class BatchNormCall(NamedTuple):
    """The arguments of `F.batch_norm`, with the name of the attribute in place of each tensor."""

    running_mean: str | None
    running_var: str | None
    weight: str | None
    bias: str | None
    training: bool
    momentum: float | Counter
    eps: float


class GroupNormCall(NamedTuple):
    """The same for `F.group_norm`, or for `F.instance_norm`, which has no number of groups."""

    num_groups: int | None
    weight: str | None
    bias: str | None
    eps: float
    running_mean: str | None = None
    running_var: str | None = None
    use_input_stats: bool = True
    momentum: float = 0.0


@dataclass(frozen=True)
class Child:
    """A submodule of the audited module."""

    name: str


Effect = Counter | BatchNormCall | GroupNormCall | Child
