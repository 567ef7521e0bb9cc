"""What GroupNorm adds to the tiles of channel_tiles.py, and the steps that its forward and backward share.

A program works on one sample. Where it has *whole groups*, each takes `config.span` columns of the tile, which is the
group's size rounded up to a power of two. With three channels to a group, the tile's columns hold these channels:

    0 1 2 - | 3 4 5 - | 6 7 8 - | ...
"""

import triton
import triton.language as tl

from .arithmetic import as_offset, quotient, sum_pair
from .channel_tiles import Coefficients, Place, channels_of, per_channel


@triton.jit
def place_of_groups(program, first_member, scalars, config: tl.constexpr):
    """The place of a program that has whole groups. Each span starts at its group's `first_member`-th channel."""
    sample = quotient(program, scalars.sample_slices)
    slice, lanes = program - sample * scalars.sample_slices.value, tl.arange(0, config.cols)[None, :]
    if config.padded:
        first_col = slice * (config.cols // config.span) * scalars.group_size.value
        members = first_member + lanes % config.span
        cols = first_col + lanes // config.span * scalars.group_size.value + members
        cols += tl.where(members < scalars.group_size.value, 0, scalars.columns)  # padding lies past the last column
        vector: tl.constexpr = scalars.group_size.vector  # the compiler loses track of these runs, and its wide loads
        cols = tl.max_contiguous(tl.multiple_of(cols, (1, vector)), (1, vector))
    else:
        first_col = slice * config.cols
        cols = first_col + lanes
    return Place(0, sample, first_col, scalars.columns, cols)


@triton.jit
def sum_groups(x, config: tl.constexpr):
    """The sum of each whole group in a block, as [1, groups, 1]. A thread first adds the neighbours that it holds."""
    spans = tl.reshape(x, (x.shape[0], config.cols // config.span, config.span))
    if config.planar:
        return tl.sum(tl.sum(spans, 0, keep_dims=True), 2, keep_dims=True)
    else:
        return tl.sum(tl.sum(spans, 2, keep_dims=True), 0, keep_dims=True)


@triton.jit
def spread(x, config: tl.constexpr):
    """A value for each whole group, repeated for its elements in a piece.

    It is reshaped at a piece's full size. As one row it would get a layout in which each thread holds every row, and
    the compiler would move the whole kernel into that.
    """
    spans = tl.broadcast_to(x, (config.rows, config.cols // config.span, config.span))
    return tl.reshape(spans, (config.rows, config.cols))


@triton.jit
def whole_groups(place, scalars, config: tl.constexpr):
    """For each whole group: its index among the groups of all samples, and whether there is such a group."""
    groups = quotient(place.first_col, scalars.group_size) + tl.arange(0, config.cols // config.span)[None, :, None]
    return as_offset(place.sample) * scalars.groups + groups, groups < scalars.groups


@triton.jit
def store_per_group(pointer, first, second, groups, mask, scalars):
    """Fill both rows of a [2, batch, groups] tensor."""
    if pointer is not None:
        tl.store(pointer + groups, first, mask)
        tl.store(pointer + as_offset(scalars.batch) * scalars.groups + groups, second, mask)


@triton.jit
def load_per_group(pointer, groups, mask, scalars):
    second = pointer + as_offset(scalars.batch) * scalars.groups
    return tl.load(pointer + groups, mask, 0.0), tl.load(second + groups, mask, 0.0)


@triton.jit
def per_group(pointer, place, scalars):
    """For each column, its group's values in both rows of a [2, batch, groups] tensor."""
    groups, mask = quotient(channels_of(place.cols, scalars), scalars.group_size), place.cols < scalars.columns
    return load_per_group(pointer + as_offset(place.sample) * scalars.groups, groups, mask, scalars)


@triton.jit
def _of_sample(pointer, sample_stride, place, scalars, config: tl.constexpr):
    """For each column, its channel's scale or shift."""
    return per_channel(pointer + as_offset(place.sample) * sample_stride, 0, place.cols, 0, scalars, config)


@triton.jit
def modulated(x, tensors, place, scalars, config: tl.constexpr):
    """A value for each column, times 1 + scale."""
    if tensors.scale is not None:
        x *= 1 + _of_sample(tensors.scale, scalars.scale_stride, place, scalars, config)
    return x


@triton.jit
def coefficients(mean, rstd, tensors, place, scalars, config: tl.constexpr):
    """Weight, bias, scale and shift, folded into one gain and one bias for each column."""
    weight = modulated(per_channel(tensors.weight, 0, place.cols, 1, scalars, config), tensors, place, scalars, config)
    bias = modulated(per_channel(tensors.bias, 0, place.cols, 0, scalars, config), tensors, place, scalars, config)
    if tensors.shift is not None:
        bias += _of_sample(tensors.shift, scalars.shift_stride, place, scalars, config)
    return Coefficients(mean, rstd, rstd * weight, bias)


@triton.jit
def saved_coefficients(tensors, place, scalars, config: tl.constexpr):
    mean, rstd = per_group(tensors.stats, place, scalars)
    return coefficients(mean, rstd, tensors, place, scalars, config)


@triton.jit
def load_partials(partials, program, sample, channels, mask, scalars):
    """Both rows of a [programs, 2, batch, channels] tensor."""
    first = partials + (as_offset(program) * 2 * scalars.batch + sample) * scalars.channels + channels
    return tl.load(first, mask, 0.0), tl.load(first + as_offset(scalars.batch) * scalars.channels, mask, 0.0)


@triton.jit
def sum_over_batch(partials, scale, channels, rows: tl.constexpr, scalars, config: tl.constexpr):
    """Each channel's sums of both rows of `partials` over the programs and the samples, each term times 1 + scale."""
    first_sum = tl.zeros((rows, channels.numel), config.compute)
    second_sum = tl.zeros((rows, channels.numel), config.compute)
    for start in range(0, scalars.terms, rows):
        term = tl.cast(start, scalars.terms.dtype) + tl.arange(0, rows)[:, None]
        program, mask = quotient(term, scalars.samples), (term < scalars.terms) & (channels < scalars.channels)
        sample = term - program * scalars.batch
        first, second = load_partials(partials, program, sample, channels, mask, scalars)
        if scale is not None:
            factor = 1 + tl.load(scale + as_offset(sample) * scalars.scale_stride + channels, mask, 0.0).to(first.dtype)
            first, second = first * factor, second * factor
        first_sum += first
        second_sum += second
    return sum_pair(first_sum, second_sum, 0)
