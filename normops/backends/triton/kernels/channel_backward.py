"""BatchNorm's backward: reduce, merge and apply, or apply alone where a tile holds whole channels.

With g the gradient before the activation:

    d_input = rstd * weight * (g - mean(g) - normed * mean(g * normed))
    d_residual = g
"""

import triton
import triton.language as tl

from .activations import through_activation
from .arithmetic import add_pieces, add_products, divide, sum_pair
from .channel_tiles import (
    Coefficients,
    in_window,
    load,
    load_relu_bits,
    partials_at,
    partials_of,
    per_channel,
    place_of,
    pre_activation,
    store_per_channel,
    tile,
)


@triton.jit
def _coefficients(tensors, cols, scalars, config: tl.constexpr):
    mean = per_channel(tensors.stats, 0, cols, 0, scalars, config)
    rstd = per_channel(tensors.stats, 1, cols, 0, scalars, config)
    gain = rstd * per_channel(tensors.weight, 0, cols, 1, scalars, config)
    return Coefficients(mean, rstd, gain, per_channel(tensors.bias, 0, cols, 0, scalars, config))


@triton.jit
def gradients(applied, tensors, pieces, place, scalars, config: tl.constexpr):
    """For each piece: g, and the centred input."""
    grads, centered = (), ()
    for k in tl.static_range(config.pieces):
        grad = load(tensors.d_output, pieces[k], config)
        x = load(tensors.input, pieces[k], config) - applied.mean
        if tensors.mask is not None:
            grad = tl.where(load_relu_bits(tensors.mask, pieces[k], place, scalars, config), grad, 0.0)
        elif config.activation is not None:
            z = pre_activation(x, applied.gain, applied.bias, tensors.residual, pieces[k], config)
            grad = through_activation(grad, z, scalars, config)
        grads += (grad,)
        centered += (x,)
    return grads, centered


@triton.jit
def _finalize_sums(sum_grads, sum_products, tensors, channels, scalars):
    """From the sums of g and of g * centered: store the parameters' gradients, and give the formula's two means."""
    mask = channels < scalars.channels
    sum_products *= tl.load(tensors.stats + scalars.channels + channels, mask, 0.0)
    store_per_channel(tensors.d_bias, 0, channels, sum_grads, mask, scalars)
    store_per_channel(tensors.d_weight, 0, channels, sum_products, mask, scalars)
    count = tl.maximum(tl.load(tensors.stats + 2 * scalars.channels + channels, mask, 0.0), 1.0)
    mean_grads, mean_products = divide(sum_grads, count), divide(sum_products, count)
    store_per_channel(tensors.own_means, 0, channels, mean_grads, mask, scalars)
    store_per_channel(tensors.own_means, 1, channels, mean_products, mask, scalars)
    return mean_grads, mean_products


@triton.jit
def sum_gradients(applied, tensors, place, scalars, config: tl.constexpr):
    """Stride over a program's columns, and give each one's sums of g and of g * centered."""
    start, stride = place.index * config.rows, scalars.stride.value
    sum_grads = tl.zeros((config.rows, config.cols), config.compute)
    sum_products = tl.zeros((config.rows, config.cols), config.compute)
    for first in tl.range(start, scalars.positions, config.pieces * stride, num_stages=config.stages):
        pieces = tile(first, stride, place, scalars, config)
        grads, centered = gradients(applied, tensors, pieces, place, scalars, config)
        sum_grads += add_pieces(grads)
        sum_products += add_products(grads, centered)
    return sum_pair(sum_grads, sum_products, 0)


@triton.jit
def store_sums(sum_grads, sum_products, tensors, place, scalars, config: tl.constexpr):
    address, mask, row_stride = partials_of(tensors.partials, 2, place, scalars, config)
    tl.store(address, sum_grads, mask)
    tl.store(address + row_stride, sum_products, mask)


@triton.jit
def channel_sums(tensors, scalars, config: tl.constexpr):
    """Reduce: each program's sums of g and of g * centered."""
    place = place_of(tl.program_id(0), scalars, config)
    applied = _coefficients(tensors, place.cols, scalars, config)
    sum_grads, sum_products = sum_gradients(applied, tensors, place, scalars, config)
    if scalars.windows is not None:
        own, _ = in_window(place, scalars)
        sum_grads, sum_products = sum_pair(tl.where(own, sum_grads, 0.0), tl.where(own, sum_products, 0.0), 1)
    store_sums(sum_grads, sum_products, tensors, place, scalars, config)


@triton.jit
def merge_sums(tensors, scalars, config: tl.constexpr):
    """Merge: add the partial sums of each channel."""
    channels = tl.program_id(0) * config.cols + tl.arange(0, config.cols)[None, :]
    sum_grads = tl.zeros((config.rows, config.cols), config.compute)
    sum_products = tl.zeros((config.rows, config.cols), config.compute)
    for first in range(0, scalars.partials, config.rows):
        start, cols, mask = partials_at(first, channels, 2, scalars, config)
        sum_grads += tl.load(tensors.partials + start + cols, mask, 0.0)
        sum_products += tl.load(tensors.partials + start + scalars.columns + cols, mask, 0.0)
    sum_grads, sum_products = sum_pair(sum_grads, sum_products, 0)
    _finalize_sums(sum_grads, sum_products, tensors, channels, scalars)


@triton.jit
def channel_backward(tensors, scalars, config: tl.constexpr):
    """Apply. It runs in reverse, so it starts on what the reduction left in L2."""
    place = place_of(tl.num_programs(0) - 1 - tl.program_id(0), scalars, config)
    pieces = tile(place.index * config.pieces * config.rows, config.rows, place, scalars, config)
    applied = _coefficients(tensors, place.cols, scalars, config)
    grads, centered = gradients(applied, tensors, pieces, place, scalars, config)
    if config.resident:
        sum_grads, sum_products = sum_pair(add_pieces(grads), add_products(grads, centered), 0)
        mean_grads, mean_products = _finalize_sums(sum_grads, sum_products, tensors, place.cols, scalars)
    else:
        mean_grads = per_channel(tensors.means, 0, place.cols, 0, scalars, config)
        mean_products = per_channel(tensors.means, 1, place.cols, 0, scalars, config)
    for k in tl.static_range(config.pieces):
        grad = grads[k]
        if tensors.d_residual is not None:
            tl.store(tensors.d_residual + pieces[k].offsets, grad, pieces[k].mask)
        if tensors.d_input is not None:
            if config.training:
                grad -= mean_grads + centered[k] * (applied.rstd * mean_products)
            tl.store(tensors.d_input + pieces[k].offsets, grad * applied.gain, pieces[k].mask)
