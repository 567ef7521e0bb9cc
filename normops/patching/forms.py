"""A form is the norm that a forward was shown to compute for one kind of call, and how to run it on normops."""

from dataclasses import dataclass, field
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional
from ..modules.calling import inverse
from ..modules.channels import ranks_of
from ..modules.layers import Activation

State = dict[str, Tensor]  # the tensors that a forward reads from its module, as they are now


class Keeps(IntEnum):
    """When a class's own code keeps its input for the backward, so that the caller cannot write to it afterwards."""

    NEVER = 0
    IF_DIFFERENTIATED = 1  # if the input needs a gradient
    ALWAYS = 2


@dataclass(frozen=True)
class RowForm:
    """A LayerNorm or an RMSNorm."""

    width: int | None  # None if the class takes any
    dim: int
    center: bool
    eps: float
    weight: str | None  # the names of the attributes
    bias: str | None
    weight_offset: float
    weight_first: bool  # it multiplies the input, and not the result
    round_to: torch.dtype | None
    out_dtype: torch.dtype
    order: tuple[int, ...] | None  # the result's dimensions from the outermost in memory; None if it is contiguous
    group: int | None  # an RMSNorm over groups of this many, with one weight across them, as in Mamba
    gate: str | None  # the activation of a second argument that multiplies the result
    gate_first: bool  # it multiplies the input instead
    keeps_input: Keeps
    is_one_kernel: bool = field(init=False)  # whether the kernel does all of it
    undo: tuple[int, ...] = field(init=False)  # the permutation that undoes `order`

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_one_kernel", not (self.group or self.gate or self.weight_first))
        object.__setattr__(self, "undo", tuple(inverse(self.order or ())))

    def describe(self) -> str:
        options = {
            f"dim={self.dim}": self.dim != -1,
            f"weight_offset={self.weight_offset:g}": self.weight_offset,
            "gate": self.gate,
            "groups": self.group,
        }
        listed = ", ".join(name for name, present in options.items() if present)
        return ("layer_norm" if self.center else "rms_norm") + (f" with {listed}" if listed else "")

    def fits(self, input: Tensor) -> bool:
        size = input.shape[self.dim]
        return size == self.width if self.width else size > 0

    def composed(self, state: State, input: Tensor, gate: Tensor | None) -> Tensor:
        """y, for a form that is more than `is_one_kernel`."""
        if self.weight_first:
            scaled = input.float() * self._scale(state)
            return functional.rms_norm(scaled, input.shape[-1], eps=self.eps, out_dtype=self.out_dtype)
        if gate is not None and self.gate_first:
            input, gate = input.float() * self._activated(gate), None
        if self.group:
            groups = input.unflatten(-1, (-1, self.group))
            y = functional.rms_norm(groups, self.group, eps=self.eps, out_dtype=self.round_to or torch.float32)
            y = y.flatten(-2) * self._scale(state) if self.weight else y.flatten(-2)
        elif gate is None or self.gate == "silu":
            return self.kernel(state, input, gate, self.out_dtype)
        else:
            y = self.kernel(state, input, None, torch.float32)
        return (y if gate is None else y * self._activated(gate)).to(self.out_dtype)

    def _scale(self, state: State) -> Tensor:
        weight = state[self.weight or ""].reshape(-1)
        return weight.float() + self.weight_offset if self.weight_offset else weight

    def _activated(self, gate: Tensor) -> Tensor:
        return F.silu(gate.float()) if self.gate == "silu" else gate.float().sigmoid()

    def _parameters(self, state: State) -> tuple[Tensor | None, Tensor | None]:
        weight, bias = state[self.weight] if self.weight else None, state[self.bias] if self.bias else None
        if weight is not None and weight.dim() != 1:
            weight = weight.reshape(-1)
        if bias is not None and bias.dim() != 1:
            bias = bias.reshape(-1)
        return weight, bias

    def kernel(self, state: State, input: Tensor, gate: Tensor | None, dtype: torch.dtype) -> Tensor:
        """y. The kernels write dense results, so they are given permuted views."""
        weight, bias = self._parameters(state)
        dim, width, order = self.dim, self.width or input.shape[self.dim], self.order
        if order:
            input, dim = input.permute(*order), order.index(dim % len(order))
            gate = None if gate is None else gate.permute(*order)
        round_to, offset, eps = self.round_to, self.weight_offset, self.eps
        # fmt: off
        if self.center:
            y = functional.layer_norm(input, width, weight, bias, eps,
                                      dim=dim, round_to=round_to, weight_offset=offset, gate=gate, out_dtype=dtype)
        else:
            y = functional.rms_norm(input, width, weight, eps,
                                    dim=dim, round_to=round_to, weight_offset=offset, gate=gate, out_dtype=dtype)
        # fmt: on
        y = y.contiguous() if dim == 1 else y  # only there do the kernels follow a channels-last input
        return y.permute(*self.undo) if order else y


@dataclass(frozen=True)
class ChannelForm:
    """A BatchNorm."""

    width: int | None
    running_mean: str | None  # the names of the attributes
    running_var: str | None
    weight: str | None
    bias: str | None
    eps: float
    dtype: torch.dtype  # of the result
    training: bool = False
    momentum: float | None = 0.0
    counter: str | None = None
    synchronised: bool = False
    keeps_input: bool = True  # whether the class's own code keeps its input for the backward

    def describe(self) -> str:
        if self.synchronised:
            return "batch_norm, synchronised"
        return "batch_norm" if self.keeps_input else "batch_norm, frozen"

    def fits(self, input: Tensor, state: State) -> bool:
        """A class that writes out the formula can differentiate its statistics, which `batch_norm` cannot."""
        if self.running_mean and self.running_var:
            if state[self.running_mean].requires_grad or state[self.running_var].requires_grad:
                return False
        return self.width is None or input.shape[1] == self.width

    def run(
        self, module: nn.Module, state: State, input: Tensor, residual: Tensor | None, activation: Activation
    ) -> Tensor:
        return functional.batch_norm(
            input,
            state[self.running_mean] if self.running_mean else None,
            state[self.running_var] if self.running_var else None,
            state[self.weight] if self.weight else None,
            state[self.bias] if self.bias else None,
            self.training,
            self.momentum,
            self.eps,
            residual=residual,
            activation=activation.name,
            negative_slope=activation.negative_slope,
            process_group=ranks_of(module) if self.synchronised and module.training else None,
            num_batches_tracked=state[self.counter] if self.counter else None,
        )


@dataclass(frozen=True)
class GroupForm:
    """A GroupNorm or an InstanceNorm."""

    width: int | None
    num_groups: int | None  # None for an InstanceNorm
    running_mean: str | None  # the names of the attributes
    running_var: str | None
    weight: str | None
    bias: str | None
    use_input_stats: bool
    momentum: float
    eps: float
    input_dtype: torch.dtype  # what to cast the input to, so that the result has all the bits of the class's
    dtype: torch.dtype  # of the result
    keeps_input: bool  # whether the class's own code keeps its input for the backward, and not a copy

    def describe(self) -> str:
        return "instance_norm" if self.num_groups is None else "group_norm"

    def fits(self, input: Tensor, state: State) -> bool:
        return self.width is None or input.shape[1] == self.width

    def run(
        self, state: State, input: Tensor, scale: Tensor | None, shift: Tensor | None, activation: Activation
    ) -> Tensor:
        """Only a GroupNorm takes a scale and a shift."""
        weight, bias = state[self.weight] if self.weight else None, state[self.bias] if self.bias else None
        name, slope = activation.name, activation.negative_slope
        # fmt: off
        if self.num_groups is None:
            mean = state[self.running_mean] if self.running_mean else None
            var = state[self.running_var] if self.running_var else None
            y = functional.instance_norm(input, mean, var, weight, bias, self.use_input_stats, self.momentum, self.eps,
                                         activation=name, negative_slope=slope)
        else:
            y = functional.group_norm(input, self.num_groups, weight, bias, self.eps,
                                      scale=scale, shift=shift, activation=name, negative_slope=slope)
        # fmt: on
        return y if y.dtype == self.dtype else y.to(self.dtype)


Form = RowForm | ChannelForm | GroupForm
