"""Drop-ins for torch.nn's LayerNorm and RMSNorm, and their forms that add a residual first."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.types import Device

from ..families.rows.declaration import RowTensors
from ..families.rows.quantization import Quantization, Quantized
from ..functional.rows import add_layer_norm, add_rms_norm, call_rows, layer_norm, rms_norm
from .calling import forward_of, fx_leaf, is_fx_leaf, member, memory_order
from .row_settings import ALL_OPTIONS, KeepsRowSettings


class _RowNorm(KeepsRowSettings):
    """What the four modules share."""

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.weight_offset != 0:
            nn.init.constant_(self.weight, 1 - self.weight_offset)  # type: ignore[arg-type, operator]

    def _function_and_bias(self) -> tuple[Callable[..., object], Tensor | None]:
        """For a call that adds."""
        return (add_layer_norm, member(self, "bias")) if isinstance(self, nn.LayerNorm) else (add_rms_norm, None)

    def _norm_of_sum(self, x: Tensor, residual: Tensor, order: tuple[int, ...] | None) -> tuple[Tensor, Tensor] | None:
        """For `add_then_norm`. With `dim`, the result's memory format would follow that of the sum."""
        if forward_of(self) not in _PLAIN_FORWARDS or (self.dim is not None and (order or memory_order(x))):
            return None
        function, bias = self._function_and_bias()
        tensors = (x, residual, member(self, "weight"), bias, None, None, None, None, None, None)
        return call_rows(function, tensors, self._settings)


class LayerNorm(_RowNorm, nn.LayerNorm):
    """`torch.nn.LayerNorm` on `normops.layer_norm`, whose fixed options the constructor takes.

    The weight starts at `1 - weight_offset`.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        dim: int | None = None,
        round_to: torch.dtype | None = None,
        weight_offset: float = 0.0,
        gate_activation: str = "silu",
        out_dtype: torch.dtype | None = None,
        quantize: Quantization | None = None,
    ) -> None:
        self._set_options(locals())
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)  # type: ignore[arg-type]

    def forward(
        self, input: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        """`y = ((n * (weight_offset + weight) + bias) * (1 + scale) + shift) * gate_activation(gate)`.

        `n` is the input less its mean, over `sqrt(var + eps)`.

        Args:
            input: `[..., *normalized_shape]`, or with those sizes from `dim` on.
            scale, shift, gate: broadcast to its shape; each is optional.

        Returns:
            `y`, of the input's shape. With `quantize`, it is the pair `Quantized(data, scale)`.

        Example:
            >>> normops.LayerNorm(3)(torch.tensor([9.0, 10.0, 11.0])).detach()
            tensor([-1.2247,  0.0000,  1.2247])
        """
        if not torch.jit.is_scripting():
            if isinstance(input, Proxy) and is_fx_leaf(self, input):
                return fx_leaf(self, input, scale=scale, shift=shift, gate=gate)
            weight, bias = member(self, "weight"), member(self, "bias")
            tensors = (input, None, weight, bias, scale, shift, gate, None, None, None)
            return call_rows(layer_norm, tensors, self._settings)
        return self._scripted(RowTensors(input, None, self.weight, self.bias, scale, shift, gate))[0]


class RMSNorm(_RowNorm, nn.RMSNorm):
    """`torch.nn.RMSNorm` on `normops.rms_norm`, whose fixed options the constructor takes.

    The weight starts at `1 - weight_offset`.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        dim: int | None = None,
        round_to: torch.dtype | None = None,
        weight_offset: float = 0.0,
        gate_activation: str = "silu",
        out_dtype: torch.dtype | None = None,
        quantize: Quantization | None = None,
    ) -> None:
        self._set_options(locals())
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]

    def forward(
        self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        """`y = (n * (weight_offset + weight) * (1 + scale) + shift) * gate_activation(gate)`.

        `n` is `x / sqrt(mean(x ** 2) + eps)`.

        Args:
            x: `[..., *normalized_shape]`, or with those sizes from `dim` on.
            scale, shift, gate: broadcast to its shape; each is optional.

        Returns:
            `y`, of the shape of `x`. With `quantize`, it is the pair `Quantized(data, scale)`.

        Example:
            >>> normops.RMSNorm(2)(torch.tensor([3.0, 4.0])).detach()
            tensor([0.8485, 1.1314])
        """
        if not torch.jit.is_scripting():
            if isinstance(x, Proxy) and is_fx_leaf(self, x):
                return fx_leaf(self, x, scale=scale, shift=shift, gate=gate)
            tensors = (x, None, member(self, "weight"), None, scale, shift, gate, None, None, None)
            return call_rows(rms_norm, tensors, self._settings)
        return self._scripted(RowTensors(x, None, self.weight, None, scale, shift, gate))[0]


_PLAIN_FORWARDS = (LayerNorm.forward, RMSNorm.forward)


class AddNorm(_RowNorm):
    """A row module that adds first. `dropout_p` applies in training only."""

    _option_names = ALL_OPTIONS

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        gate: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`h = input_scale * dropout(x) + residual_scale * residual`, and `y`, the norm of `h`, in one pass.

        Args:
            x: `[..., *normalized_shape]`, or with those sizes from `dim` on.
            residual: of its shape, or None at the start of a stack.
            scale, shift, gate, input_scale: broadcast to its shape; each is optional.

        Returns:
            `(y, h)`, both of the shape of `x`. `h` is the residual of the next block. With `quantize`, `y` is a pair.

        Example:
            >>> y, h = normops.AddRMSNorm(2)(torch.tensor([1.0, 2.0]), torch.tensor([2.0, 2.0]))
            >>> y.detach(), h
            (tensor([0.8485, 1.1314]), tensor([3., 4.]))
        """
        if not torch.jit.is_scripting():
            if isinstance(x, Proxy) and is_fx_leaf(self, x):
                return fx_leaf(self, x, residual=residual, scale=scale, shift=shift, gate=gate, input_scale=input_scale)
            function, bias = self._function_and_bias()
            tensors = (x, residual, member(self, "weight"), bias, scale, shift, gate, None, input_scale, None)
            result = call_rows(function, tensors, self._settings if self.training else self._evaluation_settings)
            return (result, x) if isinstance(result, (Tensor, Quantized)) else result  # type: ignore[return-value]
        own_bias = self.bias if hasattr(self, "bias") else None
        given = RowTensors(x, residual, self.weight, own_bias, scale, shift, gate, None, input_scale)  # type: ignore[arg-type]
        return self._scripted(given)


class AddLayerNorm(AddNorm, LayerNorm):  # type: ignore[misc]
    """`normops.add_layer_norm` as a module: `forward(x, residual=None) -> (y, h)`, with `LayerNorm`'s state.

    The constructor takes `LayerNorm`'s arguments, and `dropout_p`, `residual_scale` and `residual_dtype`.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        dropout_p: float = 0.0,
        residual_scale: float = 1.0,
        residual_dtype: torch.dtype | None = None,
        dim: int | None = None,
        round_to: torch.dtype | None = None,
        weight_offset: float = 0.0,
        gate_activation: str = "silu",
        out_dtype: torch.dtype | None = None,
        quantize: Quantization | None = None,
    ) -> None:
        self._set_options(locals())
        super(LayerNorm, self).__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)  # type: ignore[arg-type]


class AddRMSNorm(AddNorm, RMSNorm):  # type: ignore[misc]
    """`normops.add_rms_norm` as a module: `forward(x, residual=None) -> (y, h)`, with `RMSNorm`'s state.

    The constructor takes `RMSNorm`'s arguments, and `dropout_p`, `residual_scale` and `residual_dtype`.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        dropout_p: float = 0.0,
        residual_scale: float = 1.0,
        residual_dtype: torch.dtype | None = None,
        dim: int | None = None,
        round_to: torch.dtype | None = None,
        weight_offset: float = 0.0,
        gate_activation: str = "silu",
        out_dtype: torch.dtype | None = None,
        quantize: Quantization | None = None,
    ) -> None:
        self._set_options(locals())
        super(RMSNorm, self).__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]
