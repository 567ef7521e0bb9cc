"""What a valid row norm is. The public functions, the modules' constructors and the ops all check here."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import checks
from ..layouts import FLOATS
from .declaration import GATE_ACTIVATIONS, PER_SAMPLE, RowBackwardInputs, RowOptions, RowSettings, RowTensors
from .quantization import RANGES, Quantization


def float_dtypes(settings: RowSettings | RowOptions) -> dict[str, torch.dtype]:
    """The settings that name a floating type, and are given."""
    names = [name for name in settings._fields if name.endswith(("_dtype", "_to")) and name != "quantize_dtype"]
    return {name: getattr(settings, name) for name in names if getattr(settings, name) is not None}


def check_settings(settings: RowSettings | RowOptions, has_weight: bool) -> None:
    """The options that can be judged with no tensor at hand, as a module's constructor must."""
    if not 0 <= settings.dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, but is {settings.dropout_p}")
    if settings.weight_offset != 0 and not has_weight:
        raise ValueError(f"weight_offset={settings.weight_offset} is added to the weight, but there is no weight")
    if settings.gate_activation not in GATE_ACTIVATIONS:
        raise ValueError(f"gate_activation must be 'silu' or 'sigmoid', but is {settings.gate_activation!r}")
    for name, dtype in float_dtypes(settings).items():
        if dtype not in FLOATS:
            raise TypeError(f"{name} must be torch.float16, bfloat16, float32 or float64, but is {dtype!r}")
    if isinstance(settings, RowSettings) and settings.quantize is not None:
        check_quantization(settings.quantize)
        if settings.out_dtype is not None:
            raise ValueError(f"out_dtype={settings.out_dtype} has no meaning with quantize, which gives y its dtype")


def check_quantized_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in RANGES:
        raise TypeError(f"y can be quantised to torch.float8_e4m3fn, float8_e5m2 or int8, but not to {dtype!r}")


def check_quantization(quantize: object) -> None:
    if not isinstance(quantize, Quantization):
        raise TypeError(f"quantize must be a Quantization, such as Quantization(torch.int8), but is {quantize!r}")
    check_quantized_dtype(quantize.dtype)
    block, scale = quantize.block, quantize.scale
    if block is not None:
        if isinstance(block, bool) or not isinstance(block, (int, numbers.Integral)):
            raise TypeError(f"block must be a number of columns, but is {block!r}")
        if block < 1:
            raise ValueError(f"block must be at least 1, but is {block}")
        if scale is not None:
            raise ValueError(f"a static scale serves every element, so it cannot go with block={block}")
    if isinstance(scale, Tensor):
        check_static_scale(scale)
    elif scale is not None:
        if not isinstance(scale, (int, float, numbers.Real)):
            raise TypeError(f"a static scale must be a Tensor or a number, not {type(scale).__name__}")
        if not 2.0**-126 <= scale <= 2.0**126:
            raise ValueError(f"a static scale must be positive and within float32's range, but is {scale}")


def check_static_scale(scale: Tensor) -> None:
    """Its value is not read, since a GPU would have to be waited for."""
    if scale.dtype != torch.float32 or math.prod(scale.shape) != 1:
        raise RuntimeError(f"a static scale must be one float32, but is {scale.dtype} of shape {list(scale.shape)}")


def check_normalized_shape(input: Tensor, shape: Sequence[int], dim: int | None, center: bool) -> None:
    """`normalized_shape` matches the input at its end, or from `dim` on."""
    rank = len(input.shape)
    if len(shape) == 0:
        raise RuntimeError("Expected normalized_shape to be at least 1-dimensional, but got normalized_shape = []")
    if dim is not None and not -rank <= dim < rank:
        raise IndexError(f"dim={dim} is out of range for input of size {list(input.shape)}")
    first = rank - len(shape) if dim is None else dim % rank
    if first < 0 or tuple(input.shape[first : first + len(shape)]) != tuple(shape):
        where = "at its end" if dim is None else f"from dimension {dim}"
        kind = ValueError if first < 0 and not center else RuntimeError
        raise kind(
            f"Given normalized_shape={list(shape)}, expected input with that shape {where}, "
            f"but got input of size {list(input.shape)}"
        )


def check_shared_tensors(tensors: RowTensors | RowBackwardInputs, options: RowOptions) -> None:
    """The tensors that the forward and the backward both take."""
    input, first, last = tensors.input, options.first, options.last
    if not 0 <= first < last <= len(input.shape):
        raise IndexError(f"cannot normalise dimensions {first} to {last - 1} of size {list(input.shape)}")
    checks.floating("input", input, input)
    for name, tensor in ("weight", tensors.weight), ("bias", tensors.bias):
        checks.same_shape(name, tensor, input.shape[first:last], "normalized_shape")
        checks.floating(name, tensor, input)
    for name in (*PER_SAMPLE, "gate"):
        checks.broadcasts(name, getattr(tensors, name), input)
        checks.floating(name, getattr(tensors, name), input)


def check_call(tensors: RowTensors, options: RowOptions) -> None:
    """The tensors of a public function. Like torch's, a plain LayerNorm refuses to mix float64 with other types."""
    check_shared_tensors(tensors, options)
    checks.residual(tensors.residual, tensors.input)
    if tensors.static_scale is not None:
        check_static_scale(tensors.static_scale)
        checks.same_device("the static scale", tensors.static_scale, tensors.input)
    if options.center and options.sum_dtype is None:
        checks.same_precision("weight", tensors.weight, tensors.input)
        checks.same_precision("bias", tensors.bias, tensors.input)
