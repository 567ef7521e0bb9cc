"""BatchNorm's forward: reduce, merge and apply, or apply alone where a tile holds whole channels."""

import triton
import triton.language as tl

from .activations import activate
from .arithmetic import center, count_visits, divide, inverse_root, pool, quotient, welford
from .channel_tiles import (
    channels_of,
    column_of,
    in_window,
    load,
    partials_at,
    partials_of,
    per_channel,
    place_of,
    pre_activation,
    store_per_channel,
    store_relu_bits,
    tile,
)


@triton.jit
def _store_stats(stats, mean, rstd, count, channels, mask, scalars):
    store_per_channel(stats, 0, channels, mean, mask, scalars)
    store_per_channel(stats, 1, channels, rstd, mask, scalars)
    store_per_channel(stats, 2, channels, count, mask, scalars)


@triton.jit
def move_running_stats(count, mean, var, tensors, channels, scalars, config: tl.constexpr):
    """Towards the mean and the unbiased variance of `count` values, whose biased variance is `var`."""
    mask = channels < scalars.channels
    step = tl.full((), scalars.momentum, config.compute)
    if tensors.seen is not None:
        step = divide(tl.full((), 1, config.compute), tl.load(tensors.seen) + 1)
    old_mean = tl.load(tensors.running_mean + channels, mask, 0.0).to(config.compute)
    old_var = tl.load(tensors.running_var + channels, mask, 0.0).to(config.compute)
    tl.debug_barrier()  # several threads may hold a channel: all read before one writes
    # Bessel's correction is added as a small term, so that its own rounding does not count.
    new_var = tl.fma(step, var, (1 - step) * old_var + step * var / tl.maximum(count - 1, 1.0))
    tl.store(tensors.running_mean + channels, (1 - step) * old_mean + step * mean, mask & (count > 0))
    tl.store(tensors.running_var + channels, new_var, mask & (count > 0))


@triton.jit
def _finalize_stats(count, mean, var, tensors, channels, scalars, config: tl.constexpr):
    """Store the batch's statistics, move the running ones, and give rstd."""
    mask = channels < scalars.channels
    rstd = inverse_root(var + tl.full((), scalars.eps, config.compute))
    _store_stats(tensors.stats, mean, rstd, count, channels, mask, scalars)
    if tensors.running_mean is not None:
        move_running_stats(count, mean, var, tensors, channels, scalars, config)
    if tensors.batches is not None:
        if tl.program_id(0) == 0:
            tl.atomic_add(tensors.batches, 1, sem="relaxed")
    return rstd


@triton.jit
def channel_moments(tensors, scalars, config: tl.constexpr):
    """Reduce: a few programs stride over each slice of columns, and store their moments."""
    place = place_of(tl.program_id(0), scalars, config)
    start, stride = place.index * config.rows, scalars.stride.value
    whole = quotient(scalars.positions - start - 1, scalars.stride)  # the pieces before the last
    mean = tl.zeros((config.rows, config.cols), config.compute)
    squares = tl.zeros((config.rows, config.cols), config.compute)
    for step in tl.range(0, whole // config.pieces + 1, num_stages=config.stages):
        pieces = tile(start + step * config.pieces * stride, stride, place, scalars, config)
        x = [load(tensors.input, piece, config) for piece in pieces]
        mean, squares = welford(x, [piece.mask for piece in pieces], step, mean, squares)
    left = scalars.positions - start - whole * stride
    count, total = count_visits(tl.arange(0, config.rows)[:, None], whole, left, config.compute)
    mean, squares = pool(count, total, mean, squares, 0)
    if scalars.windows is not None:
        own, own_count = in_window(place, scalars)
        count, total = tl.where(own, total, 0.0), total * own_count
        mean, squares = pool(count, total, tl.where(own, mean, 0.0), tl.where(own, squares, 0.0), 1)
    address, mask, row_stride = partials_of(tensors.partials, 3, place, scalars, config)
    if scalars.channel_columns is None or scalars.windows is not None:
        tl.store(address, total, mask)
    else:  # every column has the same count, and a regrouped tensor has many
        tl.store(tensors.partials + place.index.to(tl.int64) * 3 * row_stride, total, place.first_col == 0)
    tl.store(address + row_stride, mean, mask)
    tl.store(address + row_stride + row_stride, squares, mask)


@triton.jit
def pool_partials(tensors, channels, scalars, config: tl.constexpr):
    """Each channel's count, mean and sum of centred squares, from its partial moments."""
    count = tl.zeros((config.rows, config.cols), config.compute)
    mean, squares = tl.zeros_like(count), tl.zeros_like(count)
    for first in range(0, scalars.partials, config.rows):
        start, cols, mask = partials_at(first, channels, 3, scalars, config)
        more = tl.load(tensors.partials + start + (cols if scalars.channel_columns is None else 0 * cols), mask, 0.0)
        means = tensors.partials + start + scalars.columns + cols
        delta = tl.load(means, mask, 0.0) - mean
        fraction = divide(more, tl.maximum(count + more, 1.0))
        squares += tl.load(means + scalars.columns, mask, 0.0) + delta * fraction * count * delta
        mean += delta * fraction
        count += more
    total = tl.sum(count, 0, keep_dims=True)
    mean, squares = pool(count, total, mean, squares, 0)
    return total, mean, squares


@triton.jit
def merge_moments(tensors, scalars, config: tl.constexpr):
    """Merge: pool the partial moments of each channel, be they programs' or ranks'."""
    channels = tl.program_id(0) * config.cols + tl.arange(0, config.cols)[None, :]
    total, mean, squares = pool_partials(tensors, channels, scalars, config)
    if tensors.own_moments is None:
        _finalize_stats(total, mean, divide(squares, tl.maximum(total, 1.0)), tensors, channels, scalars, config)
    else:
        store_per_channel(tensors.own_moments, 0, channels, total, channels < scalars.channels, scalars)
        store_per_channel(tensors.own_moments, 1, channels, mean, channels < scalars.channels, scalars)
        store_per_channel(tensors.own_moments, 2, channels, squares, channels < scalars.channels, scalars)


@triton.jit
def channel_forward(tensors, scalars, config: tl.constexpr):
    """Apply. It runs in reverse, so it starts on what the reduction left in L2."""
    place = place_of(tl.num_programs(0) - 1 - tl.program_id(0), scalars, config)
    cols = place.cols
    pieces = tile(place.index * config.pieces * config.rows, config.rows, place, scalars, config)
    x = [load(tensors.input, piece, config, last_use=True) for piece in pieces]
    if config.resident:
        _, mean, var = center(x, [piece.mask for piece in pieces], scalars.positions, scalars.inverse_positions, 0)
        count = tl.full(mean.shape, scalars.positions, config.compute)
        rstd = _finalize_stats(count, mean, var, tensors, cols, scalars, config)
    elif config.training:
        mean = per_channel(tensors.stats, 0, cols, 0, scalars, config)
        rstd = per_channel(tensors.stats, 1, cols, 0, scalars, config)
    else:
        mean = per_channel(tensors.running_mean, 0, cols, 0, scalars, config)
        var = per_channel(tensors.running_var, 0, cols, 0, scalars, config)
        rstd = inverse_root(var + tl.full((), scalars.eps, config.compute))
        channels = channels_of(cols, scalars)
        leads = (place.index == 0) & (cols == column_of(channels, 0, scalars)) & (cols < scalars.columns)
        _store_stats(tensors.stats, mean, rstd, tl.zeros_like(mean), channels, leads, scalars)
    gain = rstd * per_channel(tensors.weight, 0, cols, 1, scalars, config)
    bias = per_channel(tensors.bias, 0, cols, 0, scalars, config)
    for k in tl.static_range(config.pieces):
        z = pre_activation(x[k] - mean, gain, bias, tensors.residual, pieces[k], config)
        tl.store(tensors.output + pieces[k].offsets, activate(z, scalars, config), pieces[k].mask)
        if tensors.mask is not None:
            store_relu_bits(tensors.mask, z, pieces[k], place, scalars, config)
