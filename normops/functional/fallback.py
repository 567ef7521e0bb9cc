"""The common calls on a device that has no kernels, at the cost of torch's own functions.

dispatch/ reaches the same operators, but its checks cost several times a small norm. Here torch's operator checks the
arguments. Each function returns None for a call that it does not handle or that torch rejects, and has then changed
nothing: dispatch/ runs that call, or raises an error that names the argument.

`torch.nn.functional`'s wrappers cost as much as the conditions here. So they are called only where a mode or a subclass
must see them, or where one of their checks may fail.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from .._compat import tracing_state
from ..backends.choice import runs_on_torch
from ..families.activations import ACTIVATIONS, activate
from ..families.formulas import in_format
from ..families.groups.formula import with_contiguous_gradient
from ..families.groups.ops import has_adjacent_channels
from ..families.rows.declaration import RowSettings
from ..runtime.replay import Results

_Flat = tuple[Any, ...]  # the fields of a family's record of tensors, or of settings
_REJECTIONS = (RuntimeError, TypeError, ValueError, IndexError, ZeroDivisionError)
_NO_ROW_OPTIONS = tuple(RowSettings._field_defaults.values())  # the settings after center, normalized_shape and eps


def _matches_input(residual: object, input: Tensor) -> bool:
    return (
        type(residual) is Tensor
        and residual.dtype is input.dtype
        and residual.device == input.device
        and not (residual.is_nested or input.is_nested)
        and residual.shape == input.shape
    )


def try_layer_norm(input: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor | None:
    if not runs_on_torch("row", input):
        return None
    function = F.layer_norm if has_torch_function_variadic(weight, bias) else torch.layer_norm
    try:
        return function(input, (shape,) if type(shape) is int else shape, weight, bias, eps)  # type: ignore[arg-type]
    except _REJECTIONS:
        return None


def try_rms_norm(input: Tensor, shape: Any, weight: Tensor | None, eps: float | None) -> Tensor | None:
    if not runs_on_torch("row", input) or tracing_state():  # ONNX export by tracing has no RMSNorm
        return None
    function = F.rms_norm if has_torch_function_variadic(weight) else torch.rms_norm
    try:
        return function(input, (shape,) if type(shape) is int else shape, weight, eps).contiguous()  # type: ignore[arg-type]
    except _REJECTIONS:
        return None


def try_row_norm(tensors: _Flat, settings: _Flat) -> Results | None:
    """LayerNorm or RMSNorm, with no option but a residual."""
    input, residual, weight, bias, scale, shift, gate, _, input_scale, _ = tensors
    if not (scale is shift is gate is input_scale is None and settings[3:] == _NO_ROW_OPTIONS):
        return None
    if residual is not None:
        if not (runs_on_torch("row", input) and _matches_input(residual, input)):
            return None
        input = (input + residual).contiguous()
    center, shape, eps = settings[:3]
    y = try_layer_norm(input, shape, weight, bias, eps) if center else try_rms_norm(input, shape, weight, eps)
    return y if y is None or residual is None else (y, input)


def try_batch_norm(tensors: _Flat, settings: _Flat) -> Tensor | None:
    """BatchNorm on one rank, with a fixed momentum."""
    input, residual, weight, bias, mean, var, batches, _ = tensors
    training, momentum, eps, activation, negative_slope = settings
    if not runs_on_torch("channel", input) or not (residual is None or _matches_input(residual, input)):
        return None
    if activation is not None and (activation not in ACTIVATIONS or type(negative_slope) is not float):
        return None
    try:
        if training:
            if batches is not None and not (type(batches) is Tensor and batches.numel() == 1):
                return None
        elif torch.is_grad_enabled() and type(mean) is type(var) is Tensor:
            if input.requires_grad or getattr(weight, "requires_grad", False):
                # torch saves the buffers themselves, and a training step may update them before the backward.
                mean, var = mean.clone(), var.clone()
        if (
            has_torch_function_variadic(weight, bias, mean, var)
            or eps <= 0.0
            or (training and input.numel() == input.shape[1])
        ):
            y = F.batch_norm(input, mean, var, weight, bias, training, momentum, eps)
        else:  # torch reads its cuDNN switch itself, whatever the last argument is
            y = torch.batch_norm(input, weight, bias, mean, var, training, momentum, eps, True)
    except _REJECTIONS:
        return None
    if training and batches is not None:
        batches.add_(1)
    if residual is not None:
        y = y + residual
    return y if activation is None else activate(y, activation, negative_slope)


def try_group_norm(tensors: _Flat, settings: _Flat) -> Tensor | None:
    """GroupNorm or InstanceNorm, with no scale or shift."""
    input, weight, bias, scale, shift, mean, var = tensors
    instance, num_groups, eps, momentum, activation, negative_slope = settings
    if not (scale is shift is None and runs_on_torch("group", input)):
        return None
    if activation is not None and (activation not in ACTIVATIONS or type(negative_slope) is not float):
        return None
    try:
        if instance:
            shape = input.shape
            if shape.numel() <= shape[0] * shape[1]:  # torch's would make the running statistics NaN
                return None
            if has_torch_function_variadic(weight, bias, mean, var):
                y = F.instance_norm(input, mean, var, weight, bias, True, momentum, eps)
            else:
                y = torch.instance_norm(input, weight, bias, mean, var, True, momentum, eps, True)
            if shape[0] == 1:
                y = with_contiguous_gradient(y)
        elif has_torch_function_variadic(weight, bias) or input.numel() == num_groups:
            y = F.group_norm(input, num_groups, weight, bias, eps)
        else:
            y = torch.group_norm(input, num_groups, weight, bias, eps)
    except _REJECTIONS:
        return None
    if not input.is_contiguous():  # torch's result may not keep the memory format
        y = in_format(y, has_adjacent_channels(input))
    return y if activation is None else activate(y, activation, negative_slope)
