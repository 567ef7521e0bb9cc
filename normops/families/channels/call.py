"""The autograd rules of BatchNorm, with the collectives of a synchronised batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import collectives
from ..collectives import Group
from ..derivatives import needs_formula, pull_back
from ..family import AnyOp, Family, Repetition
from ..layouts import formatted
from . import formula
from .declaration import (
    ChannelBackwardInputs,
    ChannelGradients,
    ChannelOptions,
    ChannelOutputs,
    ChannelTensors,
    is_frozen,
)
from .ops import CHANNEL_BACKWARD, CHANNEL_FORWARD, CHANNEL_FORWARD_UPDATE, CHANNELS
from .repetition import repetition


class ChannelCall(NamedTuple):
    """A `family.Call` of BatchNorm."""

    options: ChannelOptions
    backend: str
    needs: ChannelGradients[bool]
    updates: bool  # whether there are running statistics to move
    masked: bool  # whether ReLU's derivative is kept as one bit for each element
    group: Group | None = None

    def family(self) -> Family:
        return CHANNELS

    def seed_name(self) -> None:
        return None

    def forward_op(self) -> tuple[AnyOp, ChannelOutputs[bool]]:
        op = CHANNEL_FORWARD_UPDATE if self.updates else CHANNEL_FORWARD
        return op, ChannelOutputs(output=True, stats=any(self.needs), mask=self.masked)

    def with_moments(self, tensors: ChannelTensors) -> ChannelTensors:
        """What the forward of a synchronised batch starts from: the tensors, with every rank's moments."""
        if self.group is None:
            return tensors
        only_input = ChannelTensors(tensors.input.detach())
        own = CHANNEL_FORWARD(only_input, self.options, self.backend, ChannelOutputs(own_moments=True))
        assert own.own_moments is not None
        return tensors._replace(moments=collectives.gather(own.own_moments, self.group))

    def forward(self, tensors: ChannelTensors) -> ChannelOutputs[Tensor]:
        op, wanted = self.forward_op()
        return op(tensors, self.options, self.backend, wanted)

    def differentiable(self) -> list[bool]:
        return [True]

    def saved(self, tensors: ChannelTensors, outputs: ChannelOutputs[Tensor]) -> ChannelBackwardInputs:
        """Of the input and the residual, only those that the backward reads."""
        recomputes_activation = self.options.activation is not None and not self.masked
        return ChannelBackwardInputs(
            d_output=None,  # type: ignore[arg-type]
            input=tensors.input if recomputes_activation or not is_frozen(self.options, self.needs) else None,
            residual=tensors.residual if recomputes_activation else None,
            weight=tensors.weight,
            bias=tensors.bias,
            stats=outputs.stats,
            mask=outputs.mask,
        )

    def repetition(self, tensors: ChannelTensors, output: Tensor) -> Repetition | None:
        return repetition(self.saved(tensors, ChannelOutputs()), self.options, self.backend)

    def backward_wanted(
        self, inputs: ChannelBackwardInputs, needs: ChannelGradients[bool]
    ) -> ChannelGradients[bool] | None:
        return None if inputs.d_output is None else needs

    def share_gradients(
        self, outputs: ChannelGradients[Tensor], needs: ChannelGradients[bool]
    ) -> ChannelGradients[Tensor]:
        return outputs

    def backward(self, inputs: ChannelBackwardInputs, needs: ChannelGradients[bool]) -> ChannelGradients[Tensor]:
        if inputs.d_output is None:
            return ChannelGradients()
        if needs_formula([inputs.d_output]):
            return self._backward_by_formula(inputs, needs)
        options, backend = self.options, self.backend
        if self.group is None or not needs.d_input:
            return CHANNEL_BACKWARD(inputs, options, backend, needs)
        sums = ChannelGradients(d_weight=needs.d_weight, d_bias=needs.d_bias, own_means=True)
        own = CHANNEL_BACKWARD(inputs, options, backend, sums)
        assert own.own_means is not None
        inputs = inputs._replace(means=collectives.total(own.own_means, self.group))
        rest = CHANNEL_BACKWARD(inputs, options, backend, ChannelGradients(d_input=True, d_residual=needs.d_residual))
        return rest._replace(d_weight=own.d_weight, d_bias=own.d_bias)

    def _backward_by_formula(
        self, inputs: ChannelBackwardInputs, needs: ChannelGradients[bool]
    ) -> ChannelGradients[Tensor]:
        options, grad, input, stats = self.options, inputs.d_output, inputs.input, inputs.stats
        assert stats is not None
        if input is None:  # the formula is linear in it, so its derivatives are the same at zero
            input = stats.new_zeros((), dtype=grad.dtype).expand(grad.shape).requires_grad_()
        if inputs.mask is not None:
            bits = inputs.mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=input.device) & 1
            layout = formatted(input.shape, input.dtype, options.channels_last)
            grad = torch.where(bits.as_strided(layout.shape, layout.strides).bool(), grad, 0)
            options = options._replace(activation=None)

        def function(input: Tensor, **others: Tensor | None) -> Tensor:
            if options.training:
                return formula.batch_norm(ChannelTensors(input, **others), options, self.group)
            mean, rstd, _count = stats.unbind()
            return formula.apply_channels(ChannelTensors(input, **others), mean, rstd, options)

        tensors = {"input": input, "residual": inputs.residual, "weight": inputs.weight, "bias": inputs.bias}
        gradients = pull_back(function, tensors, [name for name in tensors if getattr(needs, f"d_{name}")], grad)
        if needs.d_residual and inputs.residual is None:  # it was not saved, since the gradient passes straight to it
            gradients["d_residual"] = grad.to(options.residual_dtype)
        return ChannelGradients(**gradients)
