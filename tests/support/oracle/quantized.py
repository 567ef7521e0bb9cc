"""Hold a quantised result to the bounded float64 value that it stands for."""

import torch
import torch.nn.functional as F
from error_bounds import SINGLE

TINY = torch.finfo(torch.float32).tiny


def values_of(dtype):
    """Every finite value of an 8-bit dtype, in order."""
    values = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()].unique()


def nearest(x, dtype, ties_up):
    """By a search of the dtype's values, so it saturates and owes nothing to torch's conversion."""
    values = values_of(dtype).to(x.device)
    return values[torch.bucketize(x.contiguous(), (values[1:] + values[:-1]) / 2, right=ties_up)]


def largest(sizes, dims, block):
    """Of each row, or of each block along the row's last dimension."""
    if block is None:
        return sizes.amax(list(dims), keepdim=True)
    moved = sizes.movedim(dims[-1], -1)
    return F.pad(moved, (0, -moved.size(-1) % block)).unflatten(-1, (-1, block)).amax(-1).movedim(-1, dims[-1])


def check_quantized(pair, y, quantize, dims):
    """The scale is that of a y within its bound, and each datum is the nearest to such a y over that very scale."""
    data, scale = pair.data, pair.scale
    assert (data.dtype, data.shape, scale.dtype) == (quantize.dtype, y.value.shape, torch.float32)
    error = y.error + y.value.abs() * 2 * SINGLE.relative + TINY  # rounding to float32, a reciprocal and a product
    if quantize.scale is not None:
        assert scale is quantize.scale or scale == torch.tensor(quantize.scale)
        divisor = scale.double().reshape(())
    else:
        top = values_of(quantize.dtype)[-1].item()
        low, high = (largest(y.value.abs() + side * error, dims, quantize.block) / top for side in (-1, 1))
        assert scale.shape == low.shape
        inside = (low.clamp(min=TINY) <= scale) & (scale <= high.clamp(min=TINY))
        assert inside.all(), f"a scale is {scale[~inside][0].item()!r} and not {high[~inside][0].item()!r}"
        divisor = scale.double()
        if quantize.block is not None:
            divisor = divisor.repeat_interleave(quantize.block, dims[-1]).narrow(dims[-1], 0, data.size(dims[-1]))
    low, high = (nearest((y.value + side * error) / divisor, quantize.dtype, side > 0) for side in (-1, 1))
    got = data.double()
    inside = (low <= got) & (got <= high)
    assert inside.all(), f"a datum is {got[~inside][0].item()} for {(y.value / divisor)[~inside][0].item()!r}"
