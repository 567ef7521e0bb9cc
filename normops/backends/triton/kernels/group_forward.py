"""GroupNorm's forward: BatchNorm's reduce, then merge and apply, or apply alone where a tile holds whole groups."""

import triton
import triton.language as tl

from .activations import activate
from .arithmetic import add_pieces, add_products, correct_moments, divide, divide_by_count, inverse_root
from .channel_forward import move_running_stats, pool_partials
from .channel_tiles import load, place_of, pre_activation, tile
from .group_tiles import (
    coefficients,
    place_of_groups,
    saved_coefficients,
    spread,
    store_per_group,
    sum_groups,
    sum_over_batch,
    whole_groups,
)


@triton.jit
def _finalize_stats(mean, var, tensors, groups, mask, scalars, config: tl.constexpr):
    """Store the statistics of these groups, and give rstd."""
    rstd = inverse_root(var + tl.full((), scalars.eps, config.compute))
    store_per_group(tensors.stats, mean, rstd, groups, mask & (scalars.keeps_stats != 0), scalars)
    store_per_group(tensors.moments, mean, var, groups, mask, scalars)
    return rstd


@triton.jit
def merge_group_moments(tensors, scalars, config: tl.constexpr):
    """Merge. Each group of each sample is pooled as one of BatchNorm's channels, whose columns are folded."""
    groups = tl.program_id(0).to(scalars.columns.dtype) * config.cols + tl.arange(0, config.cols)[None, :]
    count, mean, squares = pool_partials(tensors, groups, scalars, config)
    _finalize_stats(mean, divide(squares, count), tensors, groups, groups < scalars.channels, scalars, config)


@triton.jit
def _moments(x, pieces, scalars, config: tl.constexpr):
    """The mean and the variance of each whole group in a tile."""
    reciprocal = tl.full((), scalars.inverse_count, config.compute)
    rough = divide_by_count(sum_groups(add_pieces(x), config), scalars.count, reciprocal)
    centered = ()
    for k in tl.static_range(config.pieces):
        centered += (x[k] - tl.where(pieces[k].mask, spread(rough, config), 0.0),)
    total, squares = sum_groups(add_pieces(centered), config), sum_groups(add_products(centered, centered), config)
    remainder, var = correct_moments(total, squares, scalars.count, reciprocal)
    return rough + remainder, var


@triton.jit
def group_forward(tensors, scalars, config: tl.constexpr):
    """Apply. It runs in reverse, so it starts on what the reduction left in L2."""
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    if config.resident:
        place = place_of_groups(program, 0, scalars, config)
    else:
        place = place_of(program, scalars, config)
    pieces = tile(place.index * config.pieces * config.rows, config.rows, place, scalars, config)
    x = [load(tensors.input, piece, config, last_use=True) for piece in pieces]
    if config.resident:
        mean, var = _moments(x, pieces, scalars, config)
        groups, mask = whole_groups(place, scalars, config)
        rstd = _finalize_stats(mean, var, tensors, groups, mask, scalars, config)
        applied = coefficients(spread(mean, config), spread(rstd, config), tensors, place, scalars, config)
    else:
        applied = saved_coefficients(tensors, place, scalars, config)
    for k in tl.static_range(config.pieces):
        z = pre_activation(x[k] - applied.mean, applied.gain, applied.bias, None, pieces[k], config)
        tl.store(tensors.output + pieces[k].offsets, activate(z, scalars, config), pieces[k].mask)


@triton.jit
def instance_running_stats(tensors, scalars, config: tl.constexpr):
    """Move InstanceNorm's running statistics towards the batch's mean of those of its samples."""
    channels = tl.program_id(0) * config.cols + tl.arange(0, config.cols)[None, :]
    means, variances = sum_over_batch(tensors.moments, None, channels, config.rows, scalars, config)
    count = tl.full(means.shape, scalars.count, config.compute)
    mean, var = divide(means, scalars.batch), divide(variances, scalars.batch)
    move_running_stats(count, mean, var, tensors, channels, scalars, config)
