"""The row ops: what each takes and gives. They trust nothing, since anyone may call them."""

import math

import torch
from torch import Tensor

from .. import checks
from ..family import Family, Op
from ..layouts import Layout, compute_dtype, dense, dense_like, formatted, is_same_shape
from .checks import check_quantized_dtype, check_settings, check_shared_tensors, check_static_scale, float_dtypes
from .declaration import (
    KERNEL_BLOCKS,
    PER_SAMPLE,
    RUN_TIME_NUMBERS,
    RowBackwardInputs,
    RowGradients,
    RowOptions,
    RowOutputs,
    RowQuantizedOutputs,
    RowSettings,
    RowTensors,
    kernels_can_quantize,
    sample_dims,
)


def _check_op(tensors: RowTensors | RowBackwardInputs, options: RowOptions) -> None:
    """What all the ops ask of their arguments. They are stricter than the public functions, which prepare for them."""
    input = tensors.input
    check_shared_tensors(tensors, options)
    checks.memory_format(input, options.channels_last)
    check_settings(options, tensors.weight is not None)
    for name, tensor in zip(tensors._fields, tensors):
        if name != "seed":
            checks.same_precision(name, tensor, input)
    for name, dtype in float_dtypes(options).items():
        if name != "round_to":
            checks.mixes_with_input(name, dtype, input)
    adds = options.residual_dtype is not None or options.dropout_p > 0 or tensors.input_scale is not None
    if adds and options.sum_dtype is None:
        raise ValueError("a residual, an input_scale or dropout needs a sum_dtype")
    if options.dropout_p > 0 or tensors.seed is not None:
        checks.exactly("seed", tensors.seed, (1,), torch.int64, input)
    checks.same_shape("gate", tensors.gate, input.shape, "input")
    per_sample = [getattr(tensors, name) for name in PER_SAMPLE]
    samples = [sample_dims(x.shape, input.shape, options) for x in per_sample if x is not None]
    if None in samples or len(set(samples)) > 1:
        raise RuntimeError("scale, shift and input_scale must all have one row for each sample, or for each row")


def _refuse_quantization(options: RowOptions, static_scale: Tensor | None = None) -> None:
    if options.quantize_dtype is not None or options.block != 0 or static_scale is not None:
        raise ValueError("only row_quantize takes a quantize_dtype, a block or a static_scale")


def _statistic(input: Tensor, options: RowOptions) -> Layout:
    """One number for each row."""
    rows = math.prod(input.shape[: options.first]) * math.prod(input.shape[options.last :])
    return dense((rows,), compute_dtype(input.dtype))


def _full_size(input: Tensor, dtype: torch.dtype | None, options: RowOptions) -> Layout | None:
    return None if dtype is None else formatted(input.shape, dtype, options.channels_last)


def _check_forward(tensors: RowTensors, options: RowOptions) -> None:
    input, residual = tensors.input, tensors.residual
    _check_op(tensors, options)
    checks.residual(residual, input)
    if (options.input_dtype, options.residual_dtype) != (input.dtype, None if residual is None else residual.dtype):
        raise RuntimeError("input_dtype and residual_dtype must be the dtypes of input and residual")


def _describe_forward(tensors: RowTensors, options: RowOptions, wanted: RowOutputs[bool]) -> RowOutputs[Layout]:
    input = tensors.input
    _check_forward(tensors, options)
    _refuse_quantization(options, tensors.static_scale)
    if not wanted.output or wanted.sum != (options.sum_dtype is not None):
        raise ValueError("row_forward always gives the output, and gives the sum when there is a sum_dtype")
    statistic = _statistic(input, options)
    return RowOutputs(
        output=_full_size(input, options.out_dtype, options),
        sum=_full_size(input, options.sum_dtype, options),
        mean=statistic if options.center else None,
        rstd=statistic,
    )


def _scales(input: Tensor, options: RowOptions) -> Layout:
    """One for each row, or for each block. The blocks are the slowest dimension in memory."""
    shape, first, last = tuple(input.shape), options.first, options.last
    if options.block == 0:
        return dense(shape[:first] + (1,) * (last - first) + shape[last:], torch.float32)
    blocks = (shape[first] + options.block - 1) // options.block
    return dense((*shape[:first], blocks), torch.float32, [first, *range(first)])


def _describe_quantize(
    tensors: RowTensors, options: RowOptions, wanted: RowQuantizedOutputs[bool]
) -> RowQuantizedOutputs[Layout]:
    input, static_scale = tensors.input, tensors.static_scale
    _check_forward(tensors, options)
    check_quantized_dtype(options.quantize_dtype)
    if static_scale is not None:
        check_static_scale(static_scale)
        checks.same_device("static_scale", static_scale, input)
    if not kernels_can_quantize(input, options) or options.out_dtype != torch.float32:
        raise ValueError(f"row_quantize takes a float32 y, and cuts only the last dimension into {KERNEL_BLOCKS}")
    if options.block != 0 and (static_scale is not None or options.block >= input.shape[-1]):
        raise ValueError("a block must be narrower than a row, and does not go with a static_scale")
    if wanted != (True, static_scale is None, options.sum_dtype is not None):
        raise ValueError("row_quantize gives the data, their scale unless it is static, and the sum if there is one")
    return RowQuantizedOutputs(
        quantized=_full_size(input, options.quantize_dtype, options),
        quantized_scale=_scales(input, options),
        sum=_full_size(input, options.sum_dtype, options),
    )


def _describe_backward(
    tensors: RowBackwardInputs, options: RowOptions, wanted: RowGradients[bool]
) -> RowGradients[Layout]:
    input = tensors.input
    _check_op(tensors, options)
    _refuse_quantization(options)
    statistic = _statistic(input, options)
    checks.exactly("d_output", tensors.d_output, input.shape, options.out_dtype, input)
    checks.exactly("rstd", tensors.rstd, statistic.shape, statistic.dtype, input)
    if tensors.d_sum is not None:
        checks.exactly("d_sum", tensors.d_sum, input.shape, input.dtype, input)
    if options.center or tensors.mean is not None:
        checks.exactly("mean", tensors.mean, statistic.shape, statistic.dtype, input)
    if wanted.d_input_scale or tensors.unscaled is not None:
        checks.exactly("unscaled", tensors.unscaled, input.shape, options.input_dtype, input)

    def of_modulation(x: Tensor | None) -> Layout | None:
        if x is not None and is_same_shape(x.shape, input.shape):
            return _full_size(input, x.dtype, options)
        return dense_like(x)

    return RowGradients(
        d_input=_full_size(input, options.input_dtype, options),
        d_residual=_full_size(input, options.residual_dtype, options),
        d_weight=dense_like(tensors.weight),
        d_bias=dense_like(tensors.bias),
        d_scale=of_modulation(tensors.scale),
        d_shift=of_modulation(tensors.shift),
        d_gate=of_modulation(tensors.gate),
        d_input_scale=of_modulation(tensors.input_scale),
    )


ROW_FORWARD: Op[RowTensors, RowOptions, RowOutputs[bool], RowOutputs[Tensor]] = Op(
    name="row_forward",
    inputs=RowTensors,
    options=RowOptions,
    outputs=RowOutputs,
    describe=_describe_forward,
    planner="row_forward",
    run_time_numbers=RUN_TIME_NUMBERS,
)

ROW_QUANTIZE: Op[RowTensors, RowOptions, RowQuantizedOutputs[bool], RowQuantizedOutputs[Tensor]] = Op(
    name="row_quantize",
    inputs=RowTensors,
    options=RowOptions,
    outputs=RowQuantizedOutputs,
    describe=_describe_quantize,
    planner="row_forward",
    run_time_numbers=RUN_TIME_NUMBERS,
)

ROW_BACKWARD: Op[RowBackwardInputs, RowOptions, RowGradients[bool], RowGradients[Tensor]] = Op(
    name="row_backward",
    inputs=RowBackwardInputs,
    options=RowOptions,
    outputs=RowGradients,
    describe=_describe_backward,
    planner="row_backward",
    run_time_numbers=RUN_TIME_NUMBERS,
)

ROWS = Family("RowNormBackward", RowTensors, RowSettings, results=("output", "sum"), backward=ROW_BACKWARD)
