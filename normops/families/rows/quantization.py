"""Quantised output: how a caller asks for it, what it gets, and the formula."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The least and the largest value of each dtype.
RANGES = {torch.float8_e4m3fn: (-448.0, 448.0), torch.float8_e5m2: (-57344.0, 57344.0), torch.int8: (-128.0, 127.0)}
SMALLEST_SCALE = 2.0**-126  # that of a row of zeros: the least normal float32, whose reciprocal is finite


class Quantization(NamedTuple):
    """The `quantize` option of the row norms, which then give `y` as the pair `Quantized(data, scale)`::

        scale = max(abs(y)) / (the dtype's largest value)     over each row, or each block of a row
        data = y / scale                                      rounded to nearest, and saturating

    Args:
        dtype: of `data`: `torch.float8_e4m3fn`, `torch.float8_e5m2` or `torch.int8`.
        block: how many neighbouring columns share a scale. By default a whole row does.
        scale: a static scale for every element: a positive number, or a float32 tensor that holds one.

    Example:
        >>> normops.rms_norm(torch.tensor([[3.0, 4.0]]), 2, quantize=normops.Quantization(torch.int8))
        Quantized(data=tensor([[ 95, 127]], dtype=torch.int8), scale=tensor([[0.0089]]))
    """

    dtype: torch.dtype
    block: int | None = None
    scale: Tensor | float | None = None


class Quantized(NamedTuple):
    """A quantised result: `data * scale` approximates `y`.

    Args:
        data: int8 or float8, of the input's shape.
        scale: float32 and positive. It is `[..., 1]` for rows, `[..., blocks]` for blocks, or the static scale.

    Example:
        >>> y = normops.rms_norm(torch.tensor([[3.0, 4.0]]), 2, quantize=normops.Quantization(torch.int8))
        >>> y.data * y.scale
        tensor([[0.8463, 1.1314]])
    """

    data: Tensor
    scale: Tensor


def _scale_of(largest: Tensor, dtype: torch.dtype) -> Tensor:
    return (largest / RANGES[dtype][1]).clamp(min=SMALLEST_SCALE)


def row_scales(y: Tensor, dtype: torch.dtype, dims: list[int]) -> Tensor:
    """One scale for each row, which lies along `dims`."""
    has_columns = all(y.size(dim) > 0 for dim in dims)
    return _scale_of(y.abs().amax(dims, keepdim=True) if has_columns else y.sum(dims, keepdim=True), dtype).contiguous()


def block_scales(y: Tensor, dtype: torch.dtype, dim: int, block: int) -> Tensor:
    """One scale for each block along `dim`. That dimension is the slowest in memory, as `torch._scaled_mm` asks."""
    blocks = (y.size(dim) + block - 1) // block
    padded = F.pad(y.abs().movedim(dim, -1), (0, blocks * block - y.size(dim)))
    largest = padded.unflatten(-1, (blocks, block)).amax(-1)
    return _scale_of(largest, dtype).movedim(-1, 0).contiguous().movedim(0, dim)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of `dtype`. NaN stays NaN, or is 0 in int8."""
    x = x.clamp(*RANGES[dtype])
    return (x if dtype.is_floating_point else x.nan_to_num().round()).to(dtype)
