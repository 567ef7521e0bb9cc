"""What a module does in a chain, as it is now: whether it is a channel norm, a row of other modules, or harmless.

Where `input` is a `Typical`, no tensor is needed. That is how `fuse` finds out what it will gain.
"""

from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..modules.calling import forward_of, is_observed, is_plain_tensor
from ..modules.channels import BatchNorm, SyncBatchNormThenChildren
from ..modules.groups import GroupNorm, InstanceNorm
from ..modules.layers import is_idle, originals
from .audit import Verdict, auditor_of, verdict_on
from .forms import ChannelForm, GroupForm, State
from .norm_steps import BatchNormStep, Callee, GroupNormStep, NormStep
from .overrides import RECIPE
from .strides import has_odd_strides
from .torch_norms import BATCH_NORM_FORWARDS, GROUP_NORM_FORWARDS, runs_as_instance_norm, runs_as_torch

SEQUENTIAL = originals({nn.Sequential.forward: nn.Sequential.__iter__})
# Layers that read their input and their own weights, and do nothing else.
_READERS = originals(
    {
        kind.forward: kind
        for kind in (
            *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Upsample),
            *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
        )
    }
)
_BATCH_NORM, _CONVERTED = BatchNorm.forward, SyncBatchNormThenChildren.forward
_GROUP_NORM, _INSTANCE_NORM = GroupNorm.forward, InstanceNorm.forward
_OWN_FORWARDS = frozenset({_BATCH_NORM, _CONVERTED, _GROUP_NORM, _INSTANCE_NORM})


class Typical(NamedTuple):
    """Stands for the input of a usual call in this mode."""

    training: bool


def _is_known(input: object) -> bool:
    return is_plain_tensor(input) or type(input) is Typical


def _verdict(module: nn.Module, function: FunctionType, input: object) -> tuple[Verdict, State]:
    if type(input) is Typical:
        return auditor_of(type(module), function).typical_verdict(module, training=input.training), {}
    return verdict_on(module, function, input)


def _get_children(module: nn.Module, names: Iterable[str]) -> list[Any]:
    return list(map(module.__dict__["_modules"].__getitem__, names))


def build_audited_step(module: nn.Module, verdict: Verdict, state: State, input: object) -> NormStep | None:
    form = verdict.norm
    if not isinstance(form, (ChannelForm, GroupForm)):
        return None
    if verdict.inspects_tensors and isinstance(input, Tensor) and not form.fits(input, state):
        return None
    children = _get_children(module, verdict.children)
    if isinstance(form, GroupForm):
        return GroupNormStep(module, form, state, children, form.num_groups is None)
    return BatchNormStep(module, form, state, children)


def norm_step_of(module: nn.Module, input: object) -> NormStep | None:
    """The module's step, if it is a channel norm on normops and nothing would notice that it is not called."""
    forward, recipe = forward_of(module), module.__dict__.get(RECIPE)
    if (recipe is None and forward not in _OWN_FORWARDS) or not _is_known(input) or is_observed(module):
        return None
    if forward is _GROUP_NORM or forward is _INSTANCE_NORM:
        return GroupNormStep(module, None, {}, [], forward is _INSTANCE_NORM, follows_torch=False)
    if forward in GROUP_NORM_FORWARDS:
        is_instance_norm = not isinstance(module, nn.GroupNorm)
        is_usual = runs_as_instance_norm(module) if is_instance_norm else runs_as_torch(module, F.group_norm)
        return GroupNormStep(module, None, {}, [], is_instance_norm) if is_usual else None
    if forward is _BATCH_NORM or (forward in BATCH_NORM_FORWARDS and runs_as_torch(module, F.batch_norm)):
        return None if has_odd_strides(input) else BatchNormStep(module, None, {}, [])
    if forward is _CONVERTED and isinstance(module, SyncBatchNormThenChildren):
        children = _get_children(module, module._applied_children)
        return None if has_odd_strides(input) else BatchNormStep(module, None, {}, children)
    if recipe is None or not (recipe.is_batch_norm or recipe.is_group_norm) or not isinstance(forward, FunctionType):
        return None
    return build_audited_step(module, *_verdict(module, forward, input), input)


def parts_of(module: object, input: object, may_audit: bool = True) -> Iterable[Callee] | None:
    """The submodules that a module applies in turn, if its call does nothing else. A DropPath that is off has none.

    An audit holds only for a tensor with the dtype and strides of `input`, which a caller may not be able to promise.
    """
    if not isinstance(module, nn.Module) or not _is_known(input):
        return None
    forward = forward_of(module)
    if not isinstance(forward, FunctionType) or forward in _READERS or is_observed(module):
        return None
    if forward in SEQUENTIAL:
        return module if isinstance(module, nn.Sequential) and type(module).__iter__ is SEQUENTIAL[forward] else None
    if not may_audit:
        return None
    verdict, _ = _verdict(module, forward, input)
    if verdict.refusal is not None or verdict.norm is not None:
        return None
    return _get_children(module, verdict.children)


def only_reads(module: object, input: object) -> bool:
    """Whether calling the module is sure to read its input and its own weights, and to do nothing else."""
    if not isinstance(module, nn.Module) or not _is_known(input):
        return False
    return (type(module) is _READERS.get(forward_of(module)) and not is_observed(module)) or is_idle(module)
