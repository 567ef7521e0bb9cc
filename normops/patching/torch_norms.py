"""The forwards that stand in for those of torch's own norms, which need no audit."""

import functools
from collections.abc import Callable, KeysView
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import functional
from .._compat import BatchNormBase, InstanceNormBase, any_autocast
from ..modules.calling import member
from ..modules.channels import batch_forward
from ..modules.groups import instance_forward
from ..modules.layers import originals
from .report import Unproved
from .strides import has_odd_strides, in_torch_format
from .torch_state import copy_on_write

_FUNCTIONS = originals(dict.fromkeys([F.layer_norm, F.rms_norm, F.batch_norm, F.group_norm, F.instance_norm]))
_STRIDED = torch.strided
_LAYER_NORM, _RMS_NORM = nn.LayerNorm.forward, nn.RMSNorm.forward
_BATCH_NORM, _SYNC_BATCH_NORM = BatchNormBase.forward, nn.SyncBatchNorm.forward
_GROUP_NORM, _INSTANCE_NORM = nn.GroupNorm.forward, InstanceNormBase.forward
# The methods by which torch's InstanceNorm reaches its function.
_APPLY, _UNBATCHED = InstanceNormBase._apply_instance_norm, InstanceNormBase._handle_no_batch_input
_INSTANCE_METHODS = originals({_APPLY: "_apply_instance_norm", _UNBATCHED: "_handle_no_batch_input"})
# If a class defines one of these, `member` does not find what the module's own forward would.
_LOOKUPS = frozenset("weight bias running_mean running_var num_batches_tracked __getattr__ __getattribute__".split())


@functools.cache
def _list_defined_names(cls: type) -> list[KeysView[str]]:
    """Return a live view of the dictionary of each base."""
    return [vars(base).keys() for base in cls.__mro__ if base not in (nn.Module, object)]


def runs_as_torch(module: nn.Module, function: object) -> bool:
    """Whether the forward's function from torch.nn.functional, and the way that it finds its weights, are torch's."""
    if function not in _FUNCTIONS:
        return False
    if is_dynamo_compiling():
        return True  # `member` looks up attributes as Python does there
    for names in _list_defined_names(type(module)):  # type: ignore[arg-type]
        if not names.isdisjoint(_LOOKUPS):
            return False
    return True


def runs_as_instance_norm(module: nn.Module) -> bool:
    kind, own = type(module), module.__dict__
    if "_apply_instance_norm" in own or "_handle_no_batch_input" in own or not issubclass(kind, InstanceNormBase):
        return False
    is_usual = kind._apply_instance_norm in _INSTANCE_METHODS and kind._handle_no_batch_input in _INSTANCE_METHODS
    return is_usual and runs_as_torch(module, F.instance_norm)


def check(module: nn.Module) -> None:
    """Refuse a module whose every call would go to torch's forward."""
    function = getattr(F, STAND_INS[type(module).forward].function)
    if not runs_as_torch(module, function):
        raise Unproved("its weights are found in a way of its own, or torch's function for it has been replaced")
    if function is F.instance_norm and not runs_as_instance_norm(module):
        raise Unproved("it applies instance_norm in a way of its own")


def is_cast_by_autocast(input: object) -> bool:
    """Return True if torch's norm may save a float32 copy of `input` for the backward, where a kernel saves `input`."""
    return type(input) is Tensor and input.dtype is not torch.float32 and input.is_cuda and torch.is_grad_enabled()


def _layer_norm(self: nn.LayerNorm, input: Tensor) -> Tensor:
    if not runs_as_torch(self, F.layer_norm):
        return _LAYER_NORM(self, input)
    if any_autocast() and is_cast_by_autocast(input):
        input = copy_on_write(input)
    return functional.layer_norm(input, self.normalized_shape, member(self, "weight"), member(self, "bias"), self.eps)


def _rms_norm(self: nn.RMSNorm, x: Tensor) -> Tensor:
    if not runs_as_torch(self, F.rms_norm) or _may_be_channels_last(x):
        return _RMS_NORM(self, x)
    weight = member(self, "weight")
    if torch.is_grad_enabled() and type(x) is Tensor and not _rms_norm_saves_input(x, weight):
        x = copy_on_write(x)
    return functional.rms_norm(x, self.normalized_shape, weight, self.eps)


def _rms_norm_saves_input(x: Tensor, weight: Tensor | None) -> bool:
    """On CUDA torch has a fused operator. Elsewhere it composes operators on a float32 copy of 16-bit input."""
    if x.is_cuda and not any_autocast() and (weight is None or weight.dtype is x.dtype):
        return x.is_contiguous()
    return x.dtype is torch.float32 and x.requires_grad


def _may_be_channels_last(x: object) -> bool:
    """torch's RMSNorm keeps that format, though it normalises the last dimension."""
    return (
        type(x) is Tensor and x.dim() > 3 and not x.is_nested and not x.is_contiguous() and x.stride(1) < x.stride(-1)
    )


def _batch_norm(self: BatchNormBase, input: Tensor) -> Tensor:
    if not runs_as_torch(self, F.batch_norm) or has_odd_strides(input):
        return _BATCH_NORM(self, input)
    self._check_input_dim(input)
    return batch_forward(self, input, None, None)


def _sync_batch_norm(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    if not runs_as_torch(self, F.batch_norm):  # with any strides: all ranks must make the same collectives
        return _SYNC_BATCH_NORM(self, input)
    self._check_input_dim(input)
    if type(input) is Tensor and not input.is_contiguous() and torch.is_grad_enabled():
        input = copy_on_write(input)  # torch saves a contiguous copy
    return batch_forward(self, input, None, None)


def _has_strides(x: object) -> bool:
    """Not so a torch.fx proxy, or a nested or sparse tensor."""
    return isinstance(x, Tensor) and x.layout is _STRIDED and not x.is_nested


def _group_norm(self: nn.GroupNorm, input: Tensor) -> Tensor:
    if not runs_as_torch(self, F.group_norm) or not _has_strides(input):
        return _GROUP_NORM(self, input)
    weight, bias = member(self, "weight"), member(self, "bias")
    if any_autocast() and is_cast_by_autocast(input):
        input = copy_on_write(input)
    return functional.group_norm(in_torch_format(input, False), self.num_groups, weight, bias, self.eps)


def _instance_norm(self: InstanceNormBase, input: Tensor) -> Tensor:
    if not runs_as_instance_norm(self) or not _has_strides(input):
        return _INSTANCE_NORM(self, input)
    return instance_forward(self, in_torch_format(input, True), None, 0.01)


class StandIn(NamedTuple):
    forward: Callable[..., Tensor]
    function: str  # the one in torch.nn.functional that torch's forward calls
    detail: str  # its line in the report
    needs_kernels: bool = True  # as for `Replacement`


STAND_INS = originals(  # by torch's forward
    {
        _LAYER_NORM: StandIn(_layer_norm, "layer_norm", "layer_norm", needs_kernels=False),
        _RMS_NORM: StandIn(_rms_norm, "rms_norm", "rms_norm"),
        _BATCH_NORM: StandIn(_batch_norm, "batch_norm", "batch_norm", needs_kernels=False),
        _SYNC_BATCH_NORM: StandIn(_sync_batch_norm, "batch_norm", "batch_norm, synchronised"),
        _GROUP_NORM: StandIn(_group_norm, "group_norm", "group_norm", needs_kernels=False),
        _INSTANCE_NORM: StandIn(_instance_norm, "instance_norm", "instance_norm"),
    }
)
BATCH_NORM_FORWARDS = frozenset(STAND_INS.keys() & {_BATCH_NORM, _SYNC_BATCH_NORM})
GROUP_NORM_FORWARDS = frozenset(STAND_INS.keys() & {_GROUP_NORM, _INSTANCE_NORM})
