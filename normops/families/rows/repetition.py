"""Make the output of a row norm again, from the tensors that its backward keeps.

The backward keeps h, and not its two terms. A plain norm of h could differ in the last bit, since a GPU tiles a call by
its dtypes and options, and the tiling decides the order of each row's sums. So the same call is repeated, with h as one
term and zeros as the other.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._compat import get_const_data_ptr
from ..family import Repetition
from ..layouts import Layout, dense_like
from .declaration import RowBackwardInputs, RowOptions, RowOutputs, RowTensors
from .ops import ROW_FORWARD

_READS = ("input", "weight", "bias", "scale", "shift", "gate")
_DROPS_NOTHING = 2.0**-60  # as a dropout_p, it keeps every element, and scales it by exactly one


def repetition(tensors: RowTensors, output: Tensor, options: RowOptions, backend: str) -> Repetition | None:
    """None if no call with h as a term would be tiled as this one was."""
    if options.sum_dtype is None:
        return Repetition(_READS, functools.partial(_normalise, options, backend))
    scale = tensors.input_scale
    streamed = [x for x in (tensors.input, tensors.residual, scale) if x is not None and x.shape == output.shape]
    if options.sum_dtype not in (options.input_dtype, options.residual_dtype):
        return None
    if not all(_is_laid_out_as(x, output) for x in streamed):
        return None
    return Repetition(_READS, functools.partial(_add_zeros_and_normalise, options, backend, dense_like(scale)))


def _is_laid_out_as(term: Tensor, result: Tensor) -> bool:
    """Whether the kernels would load both in the same way."""
    same_strides = term.stride() == result.stride() or (term.is_contiguous() and result.is_contiguous())
    return same_strides and get_const_data_ptr(term) % 16 == 0


def _tensors(saved: RowBackwardInputs) -> RowTensors:
    return RowTensors(**{name: getattr(saved, name) for name in _READS})


def _forward(tensors: RowTensors, options: RowOptions, backend: str) -> Tensor:
    wanted = RowOutputs(output=True, sum=options.sum_dtype is not None)
    output = ROW_FORWARD(tensors, options, backend, wanted).output
    assert output is not None
    return output


def _normalise(options: RowOptions, backend: str, saved: RowBackwardInputs) -> Tensor:
    return _forward(_tensors(saved), options, backend)


def _add_zeros_and_normalise(
    options: RowOptions, backend: str, input_scale: Layout | None, saved: RowBackwardInputs
) -> Tensor:
    h, tensors = saved.input, _tensors(saved)

    def filled(value: float, shape: Sequence[int], dtype: torch.dtype) -> Tensor:  # only one sample has memory
        return h.new_full(shape[options.first - h.dim() :], value, dtype=dtype).expand(shape)

    # Negative zeros leave even the sign of a zero in h as it is.
    if options.residual_dtype == h.dtype:
        tensors = tensors._replace(input=filled(-0.0, h.shape, options.input_dtype), residual=h)
    elif options.residual_dtype is not None:
        tensors = tensors._replace(residual=filled(-0.0, h.shape, options.residual_dtype))
    if input_scale is not None:
        tensors = tensors._replace(input_scale=filled(1.0, input_scale.shape, input_scale.dtype))
    if options.dropout_p > 0:
        tensors = tensors._replace(seed=h.new_zeros(1, dtype=torch.int64))
        options = options._replace(dropout_p=_DROPS_NOTHING)
    return _forward(tensors, options._replace(residual_scale=1.0), backend)
