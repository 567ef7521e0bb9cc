"""The autograd rules of LayerNorm and RMSNorm."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..derivatives import needs_formula, pull_back
from ..family import AnyOp, Family, Repetition
from ..formulas import in_format
from ..layouts import compute_dtype
from . import formula
from .declaration import RowBackwardInputs, RowGradients, RowOptions, RowOutputs, RowQuantizedOutputs, RowTensors
from .ops import ROW_BACKWARD, ROW_FORWARD, ROW_QUANTIZE, ROWS
from .repetition import repetition

_AFTER_THE_ADD = ("weight", "bias", "scale", "shift", "gate")


def _reaches_the_add(needs: RowGradients[bool]) -> bool:
    return bool(needs.d_input or needs.d_residual or needs.d_input_scale)


class RowCall(NamedTuple):
    """A `family.Call` of a row norm."""

    options: RowOptions
    backend: str
    needs: RowGradients[bool]
    inline: bool = False  # the forward is the formula, which Inductor can fuse with its neighbours

    def family(self) -> Family:
        return ROWS

    def seed_name(self) -> str | None:
        return "seed" if self.options.dropout_p > 0 else None

    def forward_op(self) -> tuple[AnyOp, RowOutputs[bool]]:
        options, saves = self.options, any(self.needs)
        adds = options.sum_dtype is not None
        return ROW_FORWARD, RowOutputs(output=True, sum=adds, mean=saves and options.center, rstd=saves)

    def forward(self, tensors: RowTensors) -> RowOutputs[Tensor]:
        options = self.options
        if not self.inline:
            op, wanted = self.forward_op()
            return op(tensors, options, self.backend, wanted)
        normed, mean, rstd = formula.normalise(tensors.input, options)
        y = formula.affine(normed, tensors.weight, tensors.bias, options).to(options.out_dtype)
        # Inductor drops the copy. Dynamo in torch 2.11 loses the gradient of a result that a no-op cast passed on.
        output = in_format(y, options.channels_last).clone()
        return RowOutputs(output=output, mean=None if mean is None else mean.flatten(), rstd=rstd.flatten())

    def differentiable(self) -> list[bool]:
        return [True] if self.options.sum_dtype is None else [True, _reaches_the_add(self.needs)]

    def saved(self, tensors: RowTensors, outputs: RowOutputs[Tensor]) -> RowBackwardInputs:
        return RowBackwardInputs(
            d_output=None,
            d_sum=None,
            input=tensors.input if outputs.sum is None else outputs.sum,
            weight=tensors.weight,
            bias=tensors.bias,
            scale=tensors.scale,
            shift=tensors.shift,
            gate=tensors.gate,
            seed=tensors.seed,
            mean=outputs.mean,
            rstd=outputs.rstd,
            input_scale=tensors.input_scale,
            unscaled=tensors.input if self.needs.d_input_scale else None,
        )

    def repetition(self, tensors: RowTensors, output: Tensor) -> Repetition | None:
        return repetition(tensors, output, self.options, self.backend)

    def _terms_share_a_gradient(self, inputs: RowBackwardInputs, needs: RowGradients[bool]) -> bool:
        """As with torch's add, the input and the residual of a plain sum get one and the same tensor."""
        options = self.options
        plain = options.dropout_p == 0 and options.residual_scale == 1 and options.input_dtype == options.residual_dtype
        return plain and inputs.input_scale is None and bool(needs.d_input and needs.d_residual)

    def backward_wanted(self, inputs: RowBackwardInputs, needs: RowGradients[bool]) -> RowGradients[bool] | None:
        if inputs.d_output is None:
            return None
        return needs._replace(d_residual=False) if self._terms_share_a_gradient(inputs, needs) else needs

    def share_gradients(self, outputs: RowGradients[Tensor], needs: RowGradients[bool]) -> RowGradients[Tensor]:
        shared = needs.d_residual and outputs.d_residual is None
        return outputs._replace(d_residual=outputs.d_input) if shared else outputs

    def backward(self, inputs: RowBackwardInputs, needs: RowGradients[bool]) -> RowGradients[Tensor]:
        wanted = self.backward_wanted(inputs, needs)
        if wanted is None or needs_formula([inputs.d_output, inputs.d_sum]):
            return self._backward_by_formula(inputs, needs)
        return self.share_gradients(ROW_BACKWARD(inputs, self.options, self.backend, wanted), needs)

    def _backward_by_formula(self, inputs: RowBackwardInputs, needs: RowGradients[bool]) -> RowGradients[Tensor]:
        options, h = self.options, inputs.input

        def function(h: Tensor, **others: Tensor | None) -> Tensor:
            return formula.norm_of_sum(h, RowTensors(h, **others), options, False)

        found: dict[str, Tensor] = {}
        if inputs.d_output is not None:
            needed = [name for name in _AFTER_THE_ADD if getattr(needs, f"d_{name}")]
            needed += ["h"] if _reaches_the_add(needs) else []
            tensors = {"h": h, **{name: getattr(inputs, name) for name in _AFTER_THE_ADD}}
            found = pull_back(function, tensors, needed, inputs.d_output)
        d_h = found.get("d_h")
        gradients = {name: gradient for name, gradient in found.items() if name != "d_h"}
        if inputs.d_sum is not None:
            d_h = inputs.d_sum if d_h is None else d_h + inputs.d_sum
        if d_h is not None and (needs.d_input or needs.d_input_scale):
            gradients |= self._through_first_term(d_h, inputs, needs)
        if d_h is not None and needs.d_residual:
            scale = options.residual_scale
            d_residual = d_h if scale == 1 else d_h.to(compute_dtype(h.dtype)) * scale
            gradients["d_residual"] = d_residual.to(options.residual_dtype)
        return RowGradients(**gradients)

    def _through_first_term(
        self, d_h: Tensor, inputs: RowBackwardInputs, needs: RowGradients[bool]
    ) -> dict[str, Tensor]:
        """The gradients that pass through `input_scale * dropout(input)`."""
        options, input_scale, gradients = self.options, inputs.input_scale, {}
        grad = d_h if options.dropout_p == 0 else d_h * self._dropout_factors(inputs.input, inputs.seed)
        if input_scale is not None:
            grad = grad.to(compute_dtype(grad.dtype))
            if needs.d_input_scale and inputs.unscaled is not None:
                terms = grad * inputs.unscaled
                gradients["d_input_scale"] = terms.sum_to_size(input_scale.shape).to(input_scale.dtype)
            grad = grad * input_scale
        if needs.d_input:
            gradients["d_input"] = grad.to(options.input_dtype)
        return gradients

    def _dropout_factors(self, h: Tensor, seed: Tensor | None) -> Tensor:
        """The forward's mask, scaled: its add step, on ones."""
        dtype = compute_dtype(h.dtype)
        options = self.options._replace(
            input_dtype=dtype, out_dtype=dtype, residual_dtype=None, sum_dtype=dtype, weight_offset=0.0
        )
        ones = RowTensors(torch.ones(h.shape, dtype=dtype, device=h.device), seed=seed)
        factors = ROW_FORWARD(ones, options, self.backend, RowOutputs(output=True, sum=True)).sum
        assert factors is not None
        return factors


class QuantizingCall(NamedTuple):
    """A `family.Call` of a row norm that quantises y. Its results are the data, their scale and h, with no gradient."""

    options: RowOptions
    backend: str
    static: bool  # the caller has the scale, so the second result is empty

    def family(self) -> Family:
        return ROWS

    def seed_name(self) -> str | None:
        return "seed" if self.options.dropout_p > 0 else None

    def forward_op(self) -> tuple[AnyOp, RowQuantizedOutputs[bool]]:
        adds = self.options.sum_dtype is not None
        return ROW_QUANTIZE, RowQuantizedOutputs(quantized=True, quantized_scale=not self.static, sum=adds)

    def differentiable(self) -> list[bool]:
        return [False] * (2 if self.options.sum_dtype is None else 3)

    def saved(self, tensors: RowTensors, outputs: RowQuantizedOutputs[Tensor]) -> RowBackwardInputs:
        return RowBackwardInputs._make([None] * len(RowBackwardInputs._fields))
