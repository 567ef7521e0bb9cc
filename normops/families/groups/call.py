"""The autograd rules of GroupNorm and InstanceNorm."""

from typing import NamedTuple

from torch import Tensor

from ..derivatives import needs_formula, pull_back
from ..family import AnyOp, Family, Repetition
from . import formula
from .declaration import GroupBackwardInputs, GroupGradients, GroupOptions, GroupOutputs, GroupTensors
from .ops import GROUP_BACKWARD, GROUP_FORWARD, GROUP_FORWARD_UPDATE, GROUPS


class GroupCall(NamedTuple):
    """A `family.Call` of GroupNorm or InstanceNorm."""

    options: GroupOptions
    backend: str
    needs: GroupGradients[bool]
    updates: bool  # whether there are running statistics to move

    def family(self) -> Family:
        return GROUPS

    def seed_name(self) -> None:
        return None

    def forward_op(self) -> tuple[AnyOp, GroupOutputs[bool]]:
        return GROUP_FORWARD_UPDATE if self.updates else GROUP_FORWARD, GroupOutputs(output=True, stats=any(self.needs))

    def forward(self, tensors: GroupTensors) -> GroupOutputs[Tensor]:
        op, wanted = self.forward_op()
        return op(tensors, self.options, self.backend, wanted)

    def differentiable(self) -> list[bool]:
        return [True]

    def saved(self, tensors: GroupTensors, outputs: GroupOutputs[Tensor]) -> GroupBackwardInputs:
        return GroupBackwardInputs(
            d_output=None,  # type: ignore[arg-type]
            input=tensors.input,
            weight=tensors.weight,
            bias=tensors.bias,
            scale=tensors.scale,
            shift=tensors.shift,
            stats=outputs.stats,
        )

    def repetition(self, tensors: GroupTensors, output: Tensor) -> Repetition:
        return Repetition(("input", "weight", "bias", "scale", "shift"), self._output_again)

    def _output_again(self, saved: GroupBackwardInputs) -> Tensor:
        tensors = GroupTensors(saved.input, saved.weight, saved.bias, saved.scale, saved.shift)
        output = GROUP_FORWARD(tensors, self.options, self.backend, self.forward_op()[1]).output
        assert output is not None
        return output

    def backward_wanted(self, inputs: GroupBackwardInputs, needs: GroupGradients[bool]) -> GroupGradients[bool] | None:
        return None if inputs.d_output is None else needs

    def share_gradients(self, outputs: GroupGradients[Tensor], needs: GroupGradients[bool]) -> GroupGradients[Tensor]:
        return outputs

    def backward(self, inputs: GroupBackwardInputs, needs: GroupGradients[bool]) -> GroupGradients[Tensor]:
        if inputs.d_output is None:
            return GroupGradients()
        if not needs_formula([inputs.d_output]):
            return GROUP_BACKWARD(inputs, self.options, self.backend, needs)

        def function(input: Tensor, **others: Tensor | None) -> Tensor:
            return formula.group_norm(GroupTensors(input, **others), self.options)

        tensors = {name.removeprefix("d_"): getattr(inputs, name.removeprefix("d_")) for name in needs._fields}
        needed = [name for name in tensors if getattr(needs, f"d_{name}")]
        return GroupGradients(**pull_back(function, tensors, needed, inputs.d_output))
