"""LayerNorm and RMSNorm in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import untraced
from ..formulas import in_format, inverse_root, moments
from ..layouts import cast, compute_dtype, promote_types
from .declaration import RowOptions, RowTensors
from .quantization import Quantized, block_scales, row_scales, saturate


def add(tensors: RowTensors, options: RowOptions) -> Tensor:
    """h = input_scale * dropout(input) + residual_scale * residual, rounded once."""
    input, residual, dtype = tensors.input, tensors.residual, options.sum_dtype
    if dtype is None:
        return input
    plain = tensors.input_scale is None and options.dropout_p == 0 and options.residual_scale == 1
    if residual is not None and plain and residual.dtype == dtype:
        return cast(input + residual, dtype)
    return cast(unrounded_sum(tensors, options, dtype), dtype)


def first_term(tensors: RowTensors, options: RowOptions, dtype: torch.dtype) -> Tensor:
    """input_scale * dropout(input), in the compute type of a sum of `dtype`."""
    input, input_scale = tensors.input, tensors.input_scale
    term = cast(input, compute_dtype(promote_types(dtype, input.dtype)))
    if options.dropout_p > 0:
        term = F.dropout(term, options.dropout_p)
    return term if input_scale is None else term * cast(input_scale, term.dtype)


def unrounded_sum(tensors: RowTensors, options: RowOptions, dtype: torch.dtype) -> Tensor:
    """h in the compute type, before it is rounded to `dtype`."""
    h, residual = first_term(tensors, options, dtype), tensors.residual
    if residual is not None:
        h = h + options.residual_scale * cast(residual, promote_types(h.dtype, residual.dtype))
    return h


def normalise(h: Tensor, options: RowOptions) -> tuple[Tensor, Tensor | None, Tensor]:
    """n = (h - mean) * rstd, with the mean (None for RMSNorm) and rstd."""
    dims = list(range(options.first, options.last))
    h = cast(h, compute_dtype(h.dtype))
    if not options.center:
        rstd = inverse_root((h * h).mean(dims, keepdim=True) + options.eps)
        return h * rstd, None, rstd
    mean, var = moments(h, dims, one_pass=False)
    rstd = inverse_root(var + options.eps)
    return (h - mean) * rstd, mean, rstd


def stock_norm(h: Tensor, weight: Tensor | None, bias: Tensor | None, options: RowOptions) -> Tensor:
    """torch's own function, over any run of dimensions."""
    shape = list(h.shape[options.first : options.last])
    if not torch.jit.is_scripting():
        if torch.jit.is_tracing():  # ONNX takes only a constant here
            shape = list(untraced(h.size)[options.first : options.last])
    dims, ends = list(range(options.first, options.last)), list(range(h.dim() - options.last + options.first, h.dim()))
    moved = h if options.last == h.dim() else h.movedim(dims, ends)
    y = (
        F.layer_norm(moved, shape, weight, bias, options.eps)
        if options.center
        else F.rms_norm(moved, shape, weight, options.eps)
    )
    return y if options.last == h.dim() else y.movedim(ends, dims)


def affine(n: Tensor, weight: Tensor | None, bias: Tensor | None, options: RowOptions) -> Tensor:
    """y = round(n) * (weight_offset + weight) + bias."""
    round_to = options.round_to
    if round_to is not None:
        # float64 is rounded through float32, as in the kernels. torch's own cast differs between releases.
        rounded = cast(cast(n, torch.float32), round_to)
        n = n + (cast(rounded, n.dtype) - n).detach()  # the gradient is not rounded
    shape = list(n.shape[options.first : options.last]) + [1] * (n.dim() - options.last)
    if weight is not None:
        weight = cast(weight, promote_types(n.dtype, weight.dtype)).reshape(shape)
        n = n * (weight if options.weight_offset == 0 else options.weight_offset + weight)
    if bias is not None:
        n = n + bias.reshape(shape)
    return n


def modulate(y: Tensor, tensors: RowTensors, options: RowOptions) -> Tensor:
    """y = (y * (1 + scale) + shift) * gate_activation(gate)."""
    scale, shift, gate, activation = tensors.scale, tensors.shift, tensors.gate, options.gate_activation
    if scale is not None:
        y = y * (1 + cast(scale, y.dtype))
    if shift is not None:
        y = y + shift
    if gate is not None:
        gate = cast(gate, y.dtype)
        y = y * (gate.sigmoid() if activation is not None and activation == "sigmoid" else F.silu(gate))
    return y


def quantize(y: Tensor, tensors: RowTensors, options: RowOptions) -> Quantized:
    """data = y / scale, where the scale is static, or fits each row or each block into the dtype's range."""
    y, dtype, dim = y.float(), options.quantize_dtype, options.last - 1
    assert dtype is not None
    if tensors.static_scale is not None:
        scale, divisor = tensors.static_scale, tensors.static_scale.reshape(())
    elif options.block == 0:
        scale = divisor = row_scales(y, dtype, list(range(options.first, options.last)))
    else:
        scale = block_scales(y, dtype, dim, options.block)
        divisor = scale.repeat_interleave(options.block, dim).narrow(dim, 0, y.size(dim))
    return Quantized(in_format(saturate(y / divisor, dtype), options.channels_last), scale)


def _torch_takes(h: Tensor, weight: Tensor | None, bias: Tensor | None, center: bool) -> bool:
    """Whether torch's operator takes these dtypes as they are."""
    dtype = h.dtype if weight is None else weight.dtype
    mixes = center and h.device.type == "cpu" and dtype == compute_dtype(h.dtype)
    return (dtype == h.dtype or mixes) and (bias is None or bias.dtype == dtype)


def norm_of_sum(h: Tensor, tensors: RowTensors, options: RowOptions, stock: bool) -> Tensor:
    """Every step of the formula after the add, short of quantising."""
    weight, bias, wide = tensors.weight, tensors.bias, compute_dtype(h.dtype)
    modulated = tensors.scale is not None or tensors.shift is not None or tensors.gate is not None
    if not stock:
        y = affine(normalise(h, options)[0], weight, bias, options)
    elif options.round_to is not None or options.weight_offset != 0:
        y = affine(stock_norm(cast(h, wide), None, None, options), weight, bias, options)
    elif not modulated and options.out_dtype == h.dtype and _torch_takes(h, weight, bias, options.center):
        y = stock_norm(h, weight, bias, options)
    else:
        y = stock_norm(
            cast(h, wide),
            None if weight is None else cast(weight, wide),
            None if bias is None else cast(bias, wide),
            options,
        )
    y = modulate(y, tensors, options)
    return in_format(cast(y, options.out_dtype), options.channels_last)


def row_norm(tensors: RowTensors, options: RowOptions, stock: bool) -> tuple[Tensor, Tensor]:
    """y, before any quantisation, and h."""
    dtype = options.sum_dtype
    if not torch.jit.is_scripting():
        eager = not (stock or torch.compiler.is_compiling() or torch.jit.is_tracing())
        if eager and dtype is not None and dtype != compute_dtype(dtype):
            # The two gradients of h meet in the compute type, so that their sum is rounded once.
            wide = unrounded_sum(tensors, options, dtype)
            h = cast(wide, dtype)
            rounding = (h - wide).detach().nan_to_num(0.0, math.inf, -math.inf)  # an infinity stays one
            return norm_of_sum(wide + rounding, tensors, options, stock), h
    h = add(tensors, options)
    return norm_of_sum(h, tensors, options, stock), h
