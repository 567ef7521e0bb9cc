"""The nn.Module drop-ins, with torch's state_dicts, and the two residual blocks."""

from .blocks import PostNorm, PreNorm
from .channels import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from .groups import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from .rows import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm

__all__ = [
    "AddLayerNorm",
    "AddRMSNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "PostNorm",
    "PreNorm",
    "RMSNorm",
    "SyncBatchNorm",
]
