"""Which record of buffers goes with each family's ops."""

from collections.abc import Callable

from ..families.channels.declaration import ChannelOptions
from ..families.family import AnyOp, Record
from ..families.groups.declaration import GroupOptions
from ..families.rows.declaration import RowOptions
from .buffers import FamilyBuffers
from .channels import ChannelBuffers
from .groups import GroupBuffers
from .rows import RowBuffers

_BY_OPTIONS: dict[type, Callable[..., FamilyBuffers]] = {
    RowOptions: RowBuffers,
    ChannelOptions: ChannelBuffers,
    GroupOptions: GroupBuffers,
}


def buffers_for(op: AnyOp, inputs: Record) -> FamilyBuffers:
    """The op's record of inputs, which holds buffers, among all those of its family."""
    return _BY_OPTIONS[op.options](**dict(zip(inputs._fields, inputs)))
