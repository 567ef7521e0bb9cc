"""How to run a channel norm together with the steps after it that its kernel takes over."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import functional
from .._compat import BatchNormBase, InstanceNormBase, any_autocast
from ..dispatch.channels import always_keeps_mask
from ..modules.calling import member
from ..modules.channels import batch_forward, ranks_of
from ..modules.groups import instance_forward
from ..modules.layers import NO_ACTIVATION, Activation
from .forms import ChannelForm, GroupForm, State
from .strides import counts_as_channels_last, in_torch_format, torch_keeps_format
from .torch_norms import is_cast_by_autocast
from .torch_state import copy_on_write

Callee = Callable[..., object]  # what edited code calls: a module, a function, or anything else


class Followers:
    """The steps after a norm that it has taken over so far."""

    residual: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: Activation = NO_ACTIVATION
    format_is_hidden = False  # whether the result goes only to a convolution that takes either format


def _learns(module: nn.Module) -> bool:
    return any(each is not None and each.requires_grad for each in module._parameters.values())


class BatchNormStep:
    """A module's BatchNorm, and the submodules that it applies afterwards. torch's own classes need no form."""

    name = "batch_norm"

    def __init__(self, module: nn.Module, form: ChannelForm | None, state: State, children: list[Callee]) -> None:
        self.module, self.form, self.state, self.children = module, form, state, children

    def prepared(self, input: Tensor) -> Tensor:
        if self.form is not None:
            return input if input.dtype == self.form.dtype else input.to(self.form.dtype)
        if isinstance(self.module, BatchNormBase):
            self.module._check_input_dim(input)
        return input

    def result_is_like(self, input: Tensor) -> bool:
        return True

    def may_spare_copy(self, input: Tensor) -> bool:
        return False

    def run(self, input: Tensor, followers: Followers) -> Tensor:
        """The caller may write to what the separate steps do not save for the backward, so the kernel gets clones."""
        form, residual, activation = self.form, followers.residual, followers.activation
        is_formula = form is not None and not form.keeps_input
        if (residual is not None or is_formula) and torch.is_grad_enabled():
            learns = _learns(self.module)
            in_graph, adds_to_graph = learns or input.requires_grad, residual is not None and residual.requires_grad
            recomputes = activation.name is not None and (in_graph or adds_to_graph)
            recomputes = recomputes and not always_keeps_mask(input, activation.name, frozen=is_formula and not learns)
            saves_input = recomputes or learns or (form is not None and form.training)
            if (is_formula and saves_input) or (adds_to_graph and not in_graph):
                input = copy_on_write(input)
            if recomputes and residual is not None:
                residual = copy_on_write(residual)
        if form is None:
            return batch_forward(self.module, input, residual, activation.name, activation.negative_slope)
        return form.run(self.module, self.state, input, residual, activation)


class GroupNormStep:
    """The same for a GroupNorm or an InstanceNorm. normops' own modules do not follow torch in their strides."""

    def __init__(
        self,
        module: nn.Module,
        form: GroupForm | None,
        state: State,
        children: list[Callee],
        is_instance_norm: bool,
        follows_torch: bool = True,
    ) -> None:
        self.module, self.form, self.state, self.children = module, form, state, children
        self.is_instance_norm, self.follows_torch = is_instance_norm, follows_torch

    @property
    def name(self) -> str:
        return "instance_norm" if self.is_instance_norm else "group_norm"

    def prepared(self, input: Tensor) -> Tensor:
        return input if self.form is None or input.dtype == self.form.input_dtype else input.to(self.form.input_dtype)

    def result_is_like(self, input: Tensor) -> bool:
        """Whether the result is sure to have the input's dtype and order in memory."""
        return (input.is_cpu or not any_autocast()) and torch_keeps_format(input, self.is_instance_norm)

    def may_spare_copy(self, input: Tensor) -> bool:
        """Whether torch would make channels-last input contiguous, which the right convolution makes needless."""
        if not self.follows_torch or torch_keeps_format(input, self.is_instance_norm):
            return False
        return counts_as_channels_last(input)

    def run(self, input: Tensor, followers: Followers) -> Tensor:
        module, form, given = self.module, self.form, input
        scale, shift, activation = followers.scale, followers.shift, followers.activation
        if self.follows_torch and not followers.format_is_hidden:
            input = in_torch_format(input, self.is_instance_norm)
        # The original saves a contiguous or float32 copy in these cases, and the caller may write to the input.
        needs_copy = followers.format_is_hidden or (form is not None and not form.keeps_input)
        needs_copy = needs_copy or (self.follows_torch and any_autocast() and is_cast_by_autocast(input))
        if scale is not None and shift is not None and torch.is_grad_enabled():
            # The separate steps keep neither of these for the backward, nor the input of a norm outside the graph.
            scale, shift = copy_on_write(scale), copy_on_write(shift)
            if (scale.requires_grad or shift.requires_grad) and not (input.requires_grad or _learns(module)):
                needs_copy = True
        if needs_copy and input is given and torch.is_grad_enabled():
            input = copy_on_write(input)
        if form is not None:
            return form.run(self.state, input, scale, shift, activation)
        if isinstance(module, InstanceNormBase):
            return instance_forward(module, input, activation.name, activation.negative_slope)
        assert isinstance(module, nn.GroupNorm)
        return functional.group_norm(
            input,
            module.num_groups,
            member(module, "weight"),
            member(module, "bias"),
            module.eps,
            scale=scale,
            shift=shift,
            activation=activation.name,
            negative_slope=activation.negative_slope,
        )


NormStep = BatchNormStep | GroupNormStep


def takes_scale_and_shift(step: NormStep) -> bool:
    return isinstance(step, GroupNormStep) and not step.is_instance_norm


def may_overtake(step: NormStep, waiting: NormStep) -> bool:
    """All ranks must make their collectives in one order, though a hook may keep one of them from fusing."""
    if step.module is waiting.module or (_is_collective(step.module) and _is_collective(waiting.module)):
        return False
    theirs = waiting.module._buffers.values()
    return not any(own is other for own in step.module._buffers.values() if own is not None for other in theirs)


def _is_collective(module: nn.Module) -> bool:
    return isinstance(module, nn.SyncBatchNorm) and module.training and ranks_of(module) is not None
