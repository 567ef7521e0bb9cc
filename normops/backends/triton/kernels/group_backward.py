"""GroupNorm's backward: reduce, merge and apply, or one kernel where a tile holds whole groups.

With g the gradient before the activation, sums over a channel's plane, and means over a group:

    d_shift = sum(g)
    d_scale = weight * sum(g * normed) + bias * sum(g)
    d_bias = the batch's total of (1 + scale) * sum(g)
    d_weight = the batch's total of (1 + scale) * sum(g * normed)
    gain = rstd * weight * (1 + scale)
    d_input = gain * g - mean(gain * g) - normed * mean(gain * g * normed)
"""

import triton
import triton.language as tl

from .arithmetic import add_pieces, add_products, as_offset, divide, sum_pair
from .channel_backward import gradients, store_sums, sum_gradients
from .channel_tiles import Place, per_channel, place_of, store_per_channel, tile
from .group_tiles import (
    coefficients,
    load_partials,
    load_per_group,
    modulated,
    per_group,
    place_of_groups,
    saved_coefficients,
    spread,
    store_per_group,
    sum_groups,
    sum_over_batch,
    whole_groups,
)


@triton.jit
def _store_modulation_gradients(sum_grads, sum_products, tensors, place, scalars, config: tl.constexpr):
    """d_shift and d_scale, from each column's sum(g) and sum(g * normed)."""
    offsets, mask = as_offset(place.sample) * scalars.channels + place.cols, place.cols < scalars.channels
    if tensors.d_shift is not None:
        tl.store(tensors.d_shift + offsets, sum_grads, mask)
    if tensors.d_scale is not None:
        d_scale = sum_products * per_channel(tensors.weight, 0, place.cols, 1, scalars, config)
        if tensors.bias is not None:
            d_scale += sum_grads * per_channel(tensors.bias, 0, place.cols, 0, scalars, config)
        tl.store(tensors.d_scale + offsets, d_scale, mask)


@triton.jit
def _group_means(sum_grads, sum_products, scalars, config: tl.constexpr):
    """The formula's two means for each whole group, from partial sums of gain * g and of gain * g * normed."""
    sum_grads, sum_products = sum_groups(sum_grads, config), sum_groups(sum_products, config)
    return divide(sum_grads, scalars.count), divide(sum_products, scalars.count)


@triton.jit
def _store_d_input(grads, centered, applied, mean_grads, mean_products, tensors, pieces):
    for k in tl.static_range(len(pieces)):
        d_input = applied.gain * grads[k] - mean_grads - centered[k] * applied.rstd * mean_products
        tl.store(tensors.d_input + pieces[k].offsets, d_input, pieces[k].mask)


@triton.jit
def _store_parameter_gradients(d_bias, d_weight, tensors, channels, scalars):
    store_per_channel(tensors.d_bias, 0, channels, d_bias, channels < scalars.channels, scalars)
    store_per_channel(tensors.d_weight, 0, channels, d_weight, channels < scalars.channels, scalars)


@triton.jit
def group_sums(tensors, scalars, config: tl.constexpr):
    """Reduce: each program's sums of g and of g * normed."""
    place = place_of(tl.program_id(0), scalars, config)
    applied = saved_coefficients(tensors, place, scalars, config)
    sum_grads, sum_products = sum_gradients(applied, tensors, place, scalars, config)
    store_sums(sum_grads, sum_products * applied.rstd, tensors, place, scalars, config)


@triton.jit
def _channel_sums(partials, place, scalars, config: tl.constexpr):
    """Each column's sums of g and of g * normed, over all the programs of its sample."""
    sum_grads = tl.zeros((config.rows, config.cols), config.compute)
    sum_products = tl.zeros((config.rows, config.cols), config.compute)
    for first in range(0, scalars.partials, config.rows):
        program = first + tl.arange(0, config.rows)[:, None]
        mask = (program < scalars.partials) & (place.cols < scalars.channels)
        more_grads, more_products = load_partials(partials, program, place.sample, place.cols, mask, scalars)
        sum_grads += more_grads
        sum_products += more_products
    return sum_pair(sum_grads, sum_products, 0)


@triton.jit
def _merge_groups(program, tensors, scalars, config: tl.constexpr):
    """For some whole groups of one sample: d_scale, d_shift and the formula's two means."""
    sum_grads = tl.zeros((1, config.cols), config.compute)
    sum_products = tl.zeros((1, config.cols), config.compute)
    for first_member in range(0, scalars.group_size.value, config.span):
        part = place_of_groups(program, first_member, scalars, config)
        more_grads, more_products = _channel_sums(tensors.partials, part, scalars, config)
        _store_modulation_gradients(more_grads, more_products, tensors, part, scalars, config)
        gain = saved_coefficients(tensors, part, scalars, config).gain
        sum_grads += gain * more_grads
        sum_products += gain * more_products
    mean_grads, mean_products = _group_means(sum_grads, sum_products, scalars, config)
    groups, mask = whole_groups(place_of_groups(program, 0, scalars, config), scalars, config)
    store_per_group(tensors.means, mean_grads, mean_products, groups, mask, scalars)


@triton.jit
def merge_group_sums(tensors, scalars, config: tl.constexpr):
    """Merge. The first programs add the partial sums of each channel over the batch, and the rest those of each group.

    Neither kind needs the other's results, so one launch does for both.
    """
    program = tl.program_id(0)
    if program < scalars.parameter_programs:
        if tensors.d_weight is not None or tensors.d_bias is not None:
            channels = program * config.parameter_cols + tl.arange(0, config.parameter_cols)[None, :]
            rows: tl.constexpr = config.rows * config.cols // config.parameter_cols
            d_bias, d_weight = sum_over_batch(tensors.partials, tensors.scale, channels, rows, scalars, config)
            _store_parameter_gradients(d_bias, d_weight, tensors, channels, scalars)
    elif config.merges_groups:
        _merge_groups(program - scalars.parameter_programs, tensors, scalars, config)


@triton.jit
def group_backward(tensors, scalars, config: tl.constexpr):
    """Apply. It runs in reverse, so it starts on what the reduction left in L2."""
    place = place_of(tl.num_programs(0) - 1 - tl.program_id(0), scalars, config)
    pieces = tile(place.index * config.pieces * config.rows, config.rows, place, scalars, config)
    applied = saved_coefficients(tensors, place, scalars, config)
    grads, centered = gradients(applied, tensors, pieces, place, scalars, config)
    mean_grads, mean_products = per_group(tensors.means, place, scalars)
    _store_d_input(grads, centered, applied, mean_grads, mean_products, tensors, pieces)


@triton.jit
def _store_totals(d_bias, d_weight, tensors, place, scalars):
    """A program's sums over its samples, of which `place` has the first. They are partial unless it took them all."""
    if tensors.partials is None:
        _store_parameter_gradients(d_bias, d_weight, tensors, place.cols, scalars)
    else:
        partials = tensors.partials + as_offset(place.sample) * 2 * scalars.channels
        store_per_channel(partials, 0, place.cols, d_bias, place.cols < scalars.channels, scalars)
        store_per_channel(partials, 1, place.cols, d_weight, place.cols < scalars.channels, scalars)


@triton.jit
def _whole_backward(tensors, place, scalars, config: tl.constexpr):
    """Store the gradients of some whole groups of one sample, and give their terms of d_bias and d_weight."""
    pieces = tile(0, config.rows, place, scalars, config)
    groups, mask = whole_groups(place, scalars, config)
    mean, rstd = load_per_group(tensors.stats, groups, mask, scalars)
    applied = coefficients(spread(mean, config), spread(rstd, config), tensors, place, scalars, config)
    grads, centered = gradients(applied, tensors, pieces, place, scalars, config)
    lane_grads, lane_products = add_pieces(grads), add_products(grads, centered) * applied.rstd
    sum_grads, sum_products = sum_pair(lane_grads, lane_products, 0)
    _store_modulation_gradients(sum_grads, sum_products, tensors, place, scalars, config)
    d_bias = modulated(sum_grads, tensors, place, scalars, config)
    d_weight = modulated(sum_products, tensors, place, scalars, config)
    if scalars.stride is None:  # the program's only sample. Stored now, these leave their registers to d_input
        _store_totals(d_bias, d_weight, tensors, place, scalars)
    if tensors.d_input is not None:
        lane_grads, lane_products = applied.gain * lane_grads, applied.gain * lane_products
        mean_grads, mean_products = _group_means(lane_grads, lane_products, scalars, config)
        mean_grads, mean_products = spread(mean_grads, config), spread(mean_products, config)
        _store_d_input(grads, centered, applied, mean_grads, mean_products, tensors, pieces)
    return d_bias, d_weight


@triton.jit
def resident_group_backward(tensors, scalars, config: tl.constexpr):
    """A tile holds whole groups. A program takes those of one sample or, in turn, of every `scalars.stride`-th."""
    first = place_of_groups(tl.program_id(0), 0, scalars, config)
    if scalars.stride is None:
        _whole_backward(tensors, first, scalars, config)
    else:
        d_bias = tl.zeros((1, config.cols), config.compute)
        d_weight = tl.zeros((1, config.cols), config.compute)
        for sample in range(first.sample, scalars.batch, scalars.stride):
            place = Place(0, tl.cast(sample, scalars.batch.dtype), first.first_col, first.end_col, first.cols)
            more_bias, more_weight = _whole_backward(tensors, place, scalars, config)
            d_bias += more_bias
            d_weight += more_weight
        _store_totals(d_bias, d_weight, tensors, first, scalars)
