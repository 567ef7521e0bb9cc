"""Fused LayerNorm, RMSNorm, BatchNorm, GroupNorm and InstanceNorm for PyTorch."""

from .backends.choice import use_backend
from .families.rows.quantization import Quantization, Quantized
from .functional import add_layer_norm, add_rms_norm, batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from .modules import (
    AddLayerNorm,
    AddRMSNorm,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    PostNorm,
    PreNorm,
    RMSNorm,
    SyncBatchNorm,
)
from .patching import fuse, patch, unpatch
from .profiling import profile
from .runtime.recomputing import recompute

__version__ = "0.3.0"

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
    "Quantization",
    "Quantized",
    "RMSNorm",
    "SyncBatchNorm",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "fuse",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "patch",
    "profile",
    "recompute",
    "rms_norm",
    "unpatch",
    "use_backend",
]
