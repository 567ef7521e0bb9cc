"""The tiles of the BatchNorm kernels, and the steps that their forward and backward share.

The tensor is dense [outer, columns, inner]. A piece is positions (outer and inner, flattened) by columns, and a tile's
pieces have the same columns. A column is a channel, except where the planner regroups the tensor for wider loads:

- *folded*, the planes become columns: [batch, channels * plane, 1], and column c belongs to channel c // plane;
- *repeated*, a few channels-last positions become one: column c belongs to channel c % channels.

A reduction leaves a partial result for each column. Large folded planes would leave too many, so there a program takes
a *window* on one channel: columns that start on the 16-byte grid, of which it drops those of the neighbouring channels.

GroupNorm's kernels take these steps `per_sample`: each sample is a tensor of its own, with an outer or an inner of 1.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arithmetic import as_offset, quotient, widen


class Piece(NamedTuple):
    """Where a piece's elements lie, and which of them exist."""

    offsets: tl.tensor  # [R, C]
    mask: tl.tensor
    first_position: tl.tensor  # of its tile
    skipped: tl.tensor  # positions from there to the piece


class Place(NamedTuple):
    """The part of the tensor that a program works on."""

    index: tl.tensor  # among the programs that have these columns
    sample: tl.tensor  # 0 unless the kernel works per sample
    first_col: tl.tensor
    end_col: tl.tensor  # no column from here on is loaded
    cols: tl.tensor  # [1, C]


class Coefficients(NamedTuple):
    """What the forward applies to each column: (x - mean) * gain + bias."""

    mean: tl.tensor
    rstd: tl.tensor
    gain: tl.tensor  # rstd * weight
    bias: tl.tensor


@triton.jit
def _window_of(program, scalars):
    """A program's channel, and which of that channel's windows it has."""
    window = program - quotient(program, scalars.slices) * scalars.slices.value
    channel = quotient(window, scalars.windows)
    return channel, window - channel * scalars.windows.value


@triton.jit
def place_of(program, scalars, config: tl.constexpr):
    index, sample = quotient(program, scalars.slices), 0
    if scalars.windows is None:
        slice = program - index * scalars.slices.value
        if config.per_sample:
            sample = quotient(slice, scalars.sample_slices)
            slice -= sample * scalars.sample_slices.value
        first_col, end_col = slice * config.cols, scalars.columns
    else:
        channel, window = _window_of(program, scalars)
        first_col = channel * scalars.plane.value // 8 * 8 + window * config.cols
        end_col = tl.minimum(tl.cdiv((channel + 1) * scalars.plane.value, 8) * 8, scalars.columns)
    cols = first_col + tl.arange(0, config.cols)[None, :]
    return Place(index.to(scalars.positions.dtype), sample, first_col, end_col, cols)


@triton.jit
def partials_of(partials, rows: tl.constexpr, place, scalars, config: tl.constexpr):
    """Where a reduction stores its first partial result, the mask for that, and the distance to its next one."""
    if config.per_sample:  # [programs * repeats, rows, batch * channels]
        program, row_stride = place.index.to(tl.int64), as_offset(scalars.batch) * scalars.channels
        if scalars.repeated is not None:
            program = program * scalars.repeats + quotient(place.cols, scalars.repeated)
        start = partials + program * rows * row_stride + as_offset(place.sample) * scalars.channels
        return start + channels_of(place.cols, scalars), place.cols < scalars.columns, row_stride
    elif scalars.windows is None:
        start = partials + place.index.to(tl.int64) * rows * scalars.columns
        return start + place.cols, place.cols < scalars.columns, scalars.columns
    else:
        channel, window = _window_of(tl.program_id(0), scalars)
        start = partials + (place.index.to(tl.int64) * scalars.windows.value + window) * rows * scalars.channels
        return start + channel + tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1), scalars.channels


@triton.jit
def in_window(place, scalars):
    """Which of a window's columns belong to its channel, and how many do."""
    channel, _ = _window_of(tl.program_id(0), scalars)
    first, end = channel * scalars.plane.value, (channel + 1) * scalars.plane.value
    count = tl.minimum(end, place.first_col + place.cols.numel) - tl.maximum(first, place.first_col)
    return (place.cols >= first) & (place.cols < end), tl.maximum(count, 0)


@triton.jit
def _locate(first_position, skipped, lanes, cols, place, scalars, config: tl.constexpr):
    """The offsets and the mask of the positions `first_position + skipped + lanes`.

    Only `first_position` changes from tile to tile, so the other terms are kept apart, to be computed once.
    """
    if config.planar and config.per_sample:
        plane_start = (as_offset(place.sample) * scalars.columns + cols) * scalars.positions
        offsets = plane_start + (skipped + lanes) + tl.cast(first_position, tl.int64)
        return offsets, (skipped + lanes < scalars.positions - first_position) & (cols < place.end_col)
    elif config.planar:
        positions = first_position + (skipped + lanes)
        sample = quotient(positions, scalars.inner)
        plane_start = cols.to(tl.int64) * scalars.inner.value + as_offset(sample) * as_offset(scalars.sample_gap)
        offsets = plane_start + as_offset(positions)
        return offsets, positions < scalars.positions
    else:
        first_row = tl.cast(first_position, tl.int64)
        if config.per_sample:
            first_row += as_offset(place.sample) * scalars.positions
        offsets = (skipped + lanes).to(tl.int64) * scalars.columns + cols + first_row * scalars.columns
        distance = tl.where(cols < place.end_col, skipped + lanes, scalars.positions)
        return offsets, distance < scalars.positions - first_position


@triton.jit
def tile(first_position, stride, place, scalars, config: tl.constexpr):
    """The pieces that start at `first_position`, and at each `stride` after it."""
    pieces, lanes = (), tl.arange(0, config.rows)[:, None]
    for k in tl.static_range(config.pieces):
        skipped = tl.cast(k * stride, scalars.positions.dtype)
        offsets, mask = _locate(first_position, skipped, lanes, place.cols, place, scalars, config)
        pieces += ((offsets, mask, first_position, skipped),)
    return [Piece(*fields) for fields in pieces]


@triton.jit
def load(pointer, piece, config: tl.constexpr, last_use: tl.constexpr = False):
    values = tl.load(pointer + piece.offsets, piece.mask, 0.0, eviction_policy="evict_first" if last_use else "")
    return widen(values, config)


@triton.jit
def channels_of(cols, scalars):
    if scalars.plane is not None:
        return quotient(cols, scalars.plane)
    elif scalars.repeated is not None:
        return cols - quotient(cols, scalars.repeated) * scalars.repeated.value
    else:
        return cols


@triton.jit
def column_of(channels, index, scalars):
    """Each channel's `index`-th column."""
    if scalars.plane is not None:
        return channels * scalars.plane.value + index
    else:
        return index * scalars.channels + channels


@triton.jit
def per_channel(pointer, row, cols, absent, scalars, config: tl.constexpr):
    """For each column, its channel's value in one row of a [rows, channels] tensor."""
    if pointer is None:
        return tl.full(cols.shape, absent, config.compute)
    else:
        address = pointer + row * scalars.channels + channels_of(cols, scalars)
        return tl.load(address, cols < scalars.columns, 0.0).to(config.compute)


@triton.jit
def store_per_channel(pointer, row, channels, value, mask, scalars):
    if pointer is not None:
        tl.store(pointer + row * scalars.channels + channels, value, mask)


@triton.jit
def partials_at(first, channels, rows: tl.constexpr, scalars, config: tl.constexpr):
    """In [programs, rows, columns]: where a block of each channel's partial results lies, as the offset of each one's
    program and its column, and which of them exist."""
    index = first + tl.arange(0, config.rows)[:, None]
    if scalars.channel_columns is None:
        program, cols = index, channels
    else:
        program = quotient(index, scalars.channel_columns)
        cols = column_of(channels, index - program * scalars.channel_columns.value, scalars)
    mask = (index < scalars.partials) & (channels < scalars.channels)
    return program.to(tl.int64) * rows * scalars.columns, cols, mask


@triton.jit
def _mask_bytes(pointer, piece, place, scalars, config: tl.constexpr):
    """The addresses and mask of a piece's ReLU bits, eight neighbours in memory to a byte."""
    if config.planar:
        positions, cols = 8 * tl.arange(0, config.rows // 8), tl.arange(0, config.cols)
    else:
        positions, cols = tl.arange(0, config.rows), 8 * tl.arange(0, config.cols // 8)
    lanes, cols = positions[:, None], place.first_col + cols[None, :]
    offsets, mask = _locate(piece.first_position, piece.skipped, lanes, cols, place, scalars, config)
    return pointer + (offsets >> 3), mask


@triton.jit
def store_relu_bits(pointer, z, piece, place, scalars, config: tl.constexpr):
    octets = tl.reshape(z, (config.rows * config.cols // 8, 8))
    packed = tl.sum(tl.where(octets <= 0, 0, 1 << tl.arange(0, 8)[None, :]), 1)
    address, mask = _mask_bytes(pointer, piece, place, scalars, config)
    tl.store(address, tl.reshape(packed, address.shape).to(tl.uint8), mask)


@triton.jit
def load_relu_bits(pointer, piece, place, scalars, config: tl.constexpr):
    """Whether ReLU let each element through."""
    if config.resident:  # a load for each element: beside a reduction, the other way can get a ruinous layout
        packed = tl.load(pointer + (piece.offsets >> 3), piece.mask, 0).to(tl.int32)
    else:
        address, mask = _mask_bytes(pointer, piece, place, scalars, config)
        packed = tl.reshape(tl.load(address, mask, 0), (config.rows * config.cols // 8,)).to(tl.int32)
        for _ in tl.static_range(3):  # unlike a broadcast, this keeps the eight copies in one thread
            packed = tl.interleave(packed, packed)
        packed = tl.reshape(packed, piece.offsets.shape)
    lanes = tl.arange(0, config.rows)[:, None] if config.planar else tl.arange(0, config.cols)[None, :]
    return packed & (1 << lanes % 8) != 0


@triton.jit
def pre_activation(centered, gain, bias, residual, piece, config: tl.constexpr):
    z = centered * gain + bias
    if residual is not None:
        z += load(residual, piece, config)
    return z
