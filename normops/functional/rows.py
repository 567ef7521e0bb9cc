"""LayerNorm and RMSNorm, alone and after a residual add."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from ..backends.choice import requested, without_kernels
from ..dispatch.rows import run_rows
from ..families.rows.checks import check_quantization
from ..families.rows.declaration import RowSettings, RowTensors
from ..families.rows.ops import ROWS
from ..families.rows.quantization import Quantization, Quantized
from ..runtime import replay as fast_path
from ..runtime.arguments import fx_node
from ..runtime.compiling import as_one_node, register_dispatcher
from .fallback import try_layer_norm, try_rms_norm, try_row_norm

_NUMBERS = ROWS.number_positions
_QUANTIZE = RowSettings._fields.index("quantize")
_STATIC_SCALE = RowTensors._fields.index("static_scale")
_ONLY_Y = (Tensor, Quantized)  # what a call with no add step gives
_Flat = tuple[Any, ...]  # the fields of a record, which costs too much to make for a small call

_Arguments = ParamSpec("_Arguments")
_Plain = TypeVar("_Plain", covariant=True)
_IfQuantized = TypeVar("_IfQuantized", covariant=True)


class _RowFunction(Protocol[_Arguments, _Plain, _IfQuantized]):
    """Tells a type checker that the result depends on `quantize`."""

    @overload
    def __call__(self, *arguments: Any, quantize: Quantization, **keywords: Any) -> _IfQuantized: ...

    @overload
    def __call__(self, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Plain: ...


def _gives_y(function: Callable[_Arguments, object]) -> _RowFunction[_Arguments, Tensor, Quantized]:
    return function  # type: ignore[return-value]


def _gives_y_and_h(
    function: Callable[_Arguments, object],
) -> _RowFunction[_Arguments, tuple[Tensor, Tensor], tuple[Quantized, Tensor]]:
    return function  # type: ignore[return-value]


def call_rows(function: Callable[..., object], flat_tensors: _Flat, flat_settings: _Flat) -> Any:
    """y, or (y, h) if the call has an add step. Under torch.fx, the node that stands for the call of `function`.

    The public functions try the fast path themselves first, since calling this costs a twentieth of a small norm.
    """
    if flat_settings[_QUANTIZE] is not None:
        return _call_quantizing(function, flat_tensors, flat_settings)
    if not is_dynamo_compiling():
        if without_kernels and (results := try_row_norm(flat_tensors, flat_settings)) is not None:
            return results
        if (results := fast_path.replay(flat_tensors, flat_settings, _NUMBERS, requested.name)) is not None:
            return results
        if isinstance(flat_tensors[0], Proxy):
            return _fx_node(function, flat_tensors, flat_settings)
    elif (results := as_one_node("rows", flat_tensors, flat_settings)) is not None:
        return results
    return _dispatch(flat_tensors, flat_settings)


def _dispatch(flat_tensors: _Flat, flat_settings: _Flat) -> Any:
    return run_rows(RowTensors(*flat_tensors), RowSettings(*flat_settings))


register_dispatcher("rows", _dispatch)


def _fx_node(function: Callable[..., object], flat_tensors: _Flat, flat_settings: _Flat) -> Proxy:
    tensors, settings = RowTensors(*flat_tensors), RowSettings(*flat_settings)
    return fx_node(function, tensors.input, tensors._asdict() | settings._asdict())  # type: ignore[arg-type]


def _call_quantizing(function: Callable[..., object], flat_tensors: _Flat, flat_settings: _Flat) -> Any:
    """`call_rows` with `quantize`. A static scale moves from the settings to the tensors, and y becomes a pair."""
    input, quantize, eager = flat_tensors[0], flat_settings[_QUANTIZE], not is_dynamo_compiling()
    if eager and isinstance(input, Proxy):
        return _fx_node(function, flat_tensors, flat_settings)
    if type(quantize) is not Quantization:
        check_quantization(quantize)
    if (static_scale := quantize.scale) is not None:
        if not isinstance(static_scale, Tensor) or quantize.block is not None:
            check_quantization(quantize)
            static_scale = torch.full((), static_scale, dtype=torch.float32, device=getattr(input, "device", None))
        flat_tensors = flat_tensors[:_STATIC_SCALE] + (static_scale,) + flat_tensors[_STATIC_SCALE + 1 :]
        flat_settings = flat_settings[:_QUANTIZE] + (Quantization(quantize.dtype),) + flat_settings[_QUANTIZE + 1 :]
    if eager:
        results: Any = fast_path.replay(flat_tensors, flat_settings, _NUMBERS, requested.name)
    else:
        results = as_one_node("rows", flat_tensors, flat_settings)
    results = results or _dispatch(flat_tensors, flat_settings)
    y = Quantized(results[0], results[1] if static_scale is None else static_scale)
    return y if len(results) == 2 else (y, results[2])


@_gives_y
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
    round_to: torch.dtype | None = None,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    quantize: Quantization | None = None,
) -> Tensor | Quantized:
    """Layer normalisation, computed in float32 (float64 for float64 input)::

        n = (input - mean(input)) / sqrt(var(input) + eps)
        y = ((n * (weight_offset + weight) + bias) * (1 + scale) + shift) * gate_activation(gate)

    Args:
        input: `[..., *normalized_shape]`, with any strides.
        normalized_shape: the sizes of the dimensions to normalise over.
        weight, bias: of `normalized_shape`; each is optional.
        eps: added to the variance.
        dim: where the normalised dimensions start, if they are not the last ones. 1 is channels-first.
        round_to: a dtype that `n` is rounded to before the weight, as Llama and T5 do.
        weight_offset: added to the weight, as Gemma does.
        scale, shift, gate: broadcast to the input's shape; each is optional.
        gate_activation: "silu" or "sigmoid".
        out_dtype: of the result. By default the input's, or what torch's autocast gives.
        quantize: a `Quantization`, for float8 or int8 output in inference.

    Returns:
        `y`, of the input's shape. With `quantize`, it is the pair `Quantized(data, scale)`.

    Example:
        >>> normops.layer_norm(torch.tensor([[9.0, 10.0, 11.0]]), 3)
        tensor([[-1.2247,  0.0000,  1.2247]])
    """
    may_replay = quantize is None and not is_dynamo_compiling()
    if may_replay and without_kernels and dim is round_to is scale is shift is gate is out_dtype is None:
        if weight_offset == 0.0 and gate_activation == "silu":
            if (result := try_layer_norm(input, normalized_shape, weight, bias, eps)) is not None:
                return result
    tensors = (input, None, weight, bias, scale, shift, gate, None, None, None)
    settings = (
        True,
        normalized_shape,
        eps,
        dim,
        round_to,
        weight_offset,
        out_dtype,
        0.0,
        1.0,
        None,
        gate_activation,
        quantize,
    )
    if may_replay and (y := fast_path.replay(tensors, settings, _NUMBERS, requested.name)) is not None:
        return y  # type: ignore[return-value]
    return call_rows(layer_norm, tensors, settings)


@_gives_y
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int | None = None,
    round_to: torch.dtype | None = None,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    quantize: Quantization | None = None,
) -> Tensor | Quantized:
    """Root-mean-square normalisation, computed in float32 (float64 for float64 input)::

        n = input / sqrt(mean(input ** 2) + eps)
        y = (n * (weight_offset + weight) * (1 + scale) + shift) * gate_activation(gate)

    Args:
        input: `[..., *normalized_shape]`, with any strides.
        normalized_shape: the sizes of the dimensions to normalise over.
        weight: of `normalized_shape`, or None.
        eps: added to the mean square. None is the machine epsilon of the type that the norm is computed in.
        dim, round_to, weight_offset, scale, shift, gate, gate_activation, out_dtype, quantize:
            as for `layer_norm`.

    Returns:
        `y`, of the input's shape. With `quantize`, it is the pair `Quantized(data, scale)`.

    Example:
        >>> normops.rms_norm(torch.tensor([[3.0, 4.0]]), 2)
        tensor([[0.8485, 1.1314]])
    """
    may_replay = quantize is None and not is_dynamo_compiling()
    if may_replay and without_kernels and dim is round_to is scale is shift is gate is out_dtype is None:
        if weight_offset == 0.0 and gate_activation == "silu":
            if (result := try_rms_norm(input, normalized_shape, weight, eps)) is not None:
                return result
    tensors = (input, None, weight, None, scale, shift, gate, None, None, None)
    settings = (
        False,
        normalized_shape,
        eps,
        dim,
        round_to,
        weight_offset,
        out_dtype,
        0.0,
        1.0,
        None,
        gate_activation,
        quantize,
    )
    if may_replay and (y := fast_path.replay(tensors, settings, _NUMBERS, requested.name)) is not None:
        return y  # type: ignore[return-value]
    return call_rows(rms_norm, tensors, settings)


@_gives_y_and_h
def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_scale: Tensor | None = None,
    dropout_p: float = 0.0,
    residual_scale: float = 1.0,
    residual_dtype: torch.dtype | None = None,
    dim: int | None = None,
    round_to: torch.dtype | None = None,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    quantize: Quantization | None = None,
) -> tuple[Tensor | Quantized, Tensor]:
    """A residual add and a layer normalisation in one pass::

        h = input_scale * dropout(input) + residual_scale * residual
        y = layer_norm(h)

    Args:
        input: `[..., *normalized_shape]`, with any strides.
        residual: of the input's shape, or None at the start of a stack.
        input_scale: broadcasts to the input's shape. `[width]` is LayerScale, and `[batch, 1, width]` is the gate
            of a diffusion transformer's residual.
        dropout_p: always applies; pass 0 in evaluation.
        residual_scale: multiplies the residual, as in DeepNorm.
        residual_dtype: of `h`, which is rounded to it once. By default the promoted dtype of its two terms.
        normalized_shape, weight, bias, eps, dim, round_to, weight_offset, scale, shift, gate, gate_activation,
            out_dtype, quantize: as for `layer_norm`.

    Returns:
        `(y, h)`, both of the input's shape. `h` is the residual of the next block.

    Example:
        >>> normops.add_layer_norm(torch.tensor([1.0, 2.0, 3.0]), torch.full([3], 8.0), 3)
        (tensor([-1.2247,  0.0000,  1.2247]), tensor([ 9., 10., 11.]))
    """
    tensors = (input, residual, weight, bias, scale, shift, gate, None, input_scale, None)
    settings = (
        True,
        normalized_shape,
        eps,
        dim,
        round_to,
        weight_offset,
        out_dtype,
        dropout_p,
        residual_scale,
        residual_dtype,
        gate_activation,
        quantize,
    )
    result: Any = None
    if quantize is None and not is_dynamo_compiling() and not without_kernels:
        result = fast_path.replay(tensors, settings, _NUMBERS, requested.name)
    if result is None:
        result = call_rows(add_layer_norm, tensors, settings)
    return (result, input) if isinstance(result, _ONLY_Y) else result


@_gives_y_and_h
def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    input_scale: Tensor | None = None,
    dropout_p: float = 0.0,
    residual_scale: float = 1.0,
    residual_dtype: torch.dtype | None = None,
    dim: int | None = None,
    round_to: torch.dtype | None = None,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    quantize: Quantization | None = None,
) -> tuple[Tensor | Quantized, Tensor]:
    """A residual add and a root-mean-square normalisation in one pass::

        h = input_scale * dropout(input) + residual_scale * residual
        y = rms_norm(h)

    Args:
        input, residual, input_scale, dropout_p, residual_scale, residual_dtype: as for `add_layer_norm`.
        normalized_shape, weight, eps, dim, round_to, weight_offset, scale, shift, gate, gate_activation, out_dtype,
            quantize: as for `rms_norm`.

    Returns:
        `(y, h)`, both of the input's shape. `h` is the residual of the next block.

    Example:
        >>> normops.add_rms_norm(torch.tensor([1.0, 2.0]), torch.tensor([2.0, 2.0]), 2)
        (tensor([0.8485, 1.1314]), tensor([3., 4.]))
    """
    tensors = (input, residual, weight, None, scale, shift, gate, None, input_scale, None)
    settings = (
        False,
        normalized_shape,
        eps,
        dim,
        round_to,
        weight_offset,
        out_dtype,
        dropout_p,
        residual_scale,
        residual_dtype,
        gate_activation,
        quantize,
    )
    result: Any = None
    if quantize is None and not is_dynamo_compiling() and not without_kernels:
        result = fast_path.replay(tensors, settings, _NUMBERS, requested.name)
    if result is None:
        result = call_rows(add_rms_norm, tensors, settings)
    return (result, input) if isinstance(result, _ONLY_Y) else result
