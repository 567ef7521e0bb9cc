"""The forward of LayerNorm and RMSNorm, with every option of the formula."""

import triton
import triton.language as tl

from .activations import sigmoid
from .arithmetic import (
    add_pieces,
    add_products,
    center,
    count_visits,
    divide,
    divide_by_count,
    inverse_root,
    pool,
    welford,
    widen,
)
from .row_quantization import largest_sizes, row_scale, store_quantized
from .row_tiles import dropout, load, load_vector, load_weight, rounded, store, tile, tile_rows


@triton.jit
def _modulation(matrix, piece, scalars, config: tl.constexpr):
    """A scale, a shift or an input_scale, which has a row for each row or for each sample."""
    return load(matrix, piece, scalars.split if scalars.rows_per_sample is None else scalars.rows_per_sample, config)


@triton.jit
def _add(tensors, piece, scalars, config: tl.constexpr):
    """h = input_scale * dropout(input) + residual_scale * residual, rounded once."""
    h = dropout(load(tensors.input, piece, scalars.split, config), tensors.seed, piece, scalars, config)
    if tensors.input_scale is not None:
        h *= _modulation(tensors.input_scale, piece, scalars, config)
    if tensors.residual is not None:
        h += tl.full((), scalars.residual_scale, config.compute) * load(tensors.residual, piece, scalars.split, config)
    if tensors.sum is not None:
        h = h.to(tensors.sum.data.dtype.element_ty)
    return h


@triton.jit
def _add_and_store(tensors, pieces, scalars, config: tl.constexpr):
    """Every load comes before the first store, which the compiler would not move a load past."""
    sums = [_add(tensors, piece, scalars, config) for piece in pieces]
    for k in tl.static_range(config.pieces):
        store(tensors.sum, pieces[k], scalars.split, sums[k])
    return [widen(h, config) for h in sums]


@triton.jit
def _load_h(tensors, piece, scalars, config: tl.constexpr):
    return load(tensors.input if tensors.sum is None else tensors.sum, piece, scalars.split, config)


@triton.jit
def _finish(normed, tensors, piece, scalars, config: tl.constexpr):
    """y = ((round(normed) * weight + bias) * (1 + scale) + shift) * gate_activation(gate)."""
    y = rounded(normed, config) * load_weight(tensors.weight, piece, scalars.weight_offset, config)
    if tensors.bias is not None:
        y += load_vector(tensors.bias, piece, 0, config)
    if tensors.scale is not None:
        y *= 1 + _modulation(tensors.scale, piece, scalars, config)
    if tensors.shift is not None:
        y += _modulation(tensors.shift, piece, scalars, config)
    if tensors.gate is not None:
        gate = load(tensors.gate, piece, scalars.split, config)
        y *= sigmoid(gate) if config.sigmoid_gate else gate * sigmoid(gate)
    if tensors.output is not None:
        y = y.to(tensors.output.data.dtype.element_ty)
    elif config.center and not config.rough_mean:
        y = tl.where(piece.col_mask, y, 0.0)  # the padding must not set a scale
    return y


@triton.jit
def _finish_pieces(centered, rstd, tensors, pieces, scalars, config: tl.constexpr):
    y = ()
    for k in tl.static_range(config.pieces):
        y += (_finish(centered[k] * rstd, tensors, pieces[k], scalars, config),)
    return y


@triton.jit
def _store_y(y, reciprocal, tensors, pieces, scalars, config: tl.constexpr):
    if tensors.quantized is not None:
        store_quantized(y, reciprocal, tensors, pieces, scalars, config)
    for k in tl.static_range(config.pieces):
        store(tensors.output, pieces[k], scalars.split, y[k])


@triton.jit
def _store_statistics(mean, rstd, tensors, rows, scalars):
    if tensors.mean is not None:
        tl.store(tensors.mean + rows, mean, (rows < scalars.rows) & (scalars.keeps_mean != 0))
    if tensors.rstd is not None:
        tl.store(tensors.rstd + rows, rstd, (rows < scalars.rows) & (scalars.keeps_rstd != 0))


@triton.jit
def _center_roughly(h, pieces, scalars, config: tl.constexpr):
    """`center` with no correction of the mean, for a y whose 8 bits would not show it."""
    reciprocal = tl.full((), scalars.inverse_width, config.compute)
    mean = divide_by_count(tl.sum(add_pieces(h), 1, keep_dims=True), scalars.width, reciprocal)
    centered = ()
    for k in tl.static_range(config.pieces):
        centered += (h[k] - tl.where(pieces[k].col_mask, mean, 0.0),)
    return centered, mean, tl.sum(add_products(centered, centered), 1, keep_dims=True) * reciprocal


@triton.jit
def row_forward(tensors, scalars, config: tl.constexpr):
    """Whole rows in registers: one read, one write."""
    rows = tile_rows(tl.program_id(0).to(scalars.rows.dtype) * config.rows, config)
    pieces = tile(rows, scalars.rows, 0, scalars, config)
    h = _add_and_store(tensors, pieces, scalars, config)
    if config.center and config.rough_mean:
        h, mean, var = _center_roughly(h, pieces, scalars, config)
    elif config.center:
        h, mean, var = center(h, [piece.col_mask for piece in pieces], scalars.width, scalars.inverse_width, 1)
    else:
        squares = tl.sum(add_products(h, h), 1, keep_dims=True)
        mean, var = 0.0, squares * tl.full((), scalars.inverse_width, config.compute)
    rstd = inverse_root(var + tl.full((), scalars.eps, config.compute))
    _store_y(_finish_pieces(h, rstd, tensors, pieces, scalars, config), None, tensors, pieces, scalars, config)
    _store_statistics(mean, rstd, tensors, rows, scalars)


@triton.jit
def _gather_moments(mean, squares, step, tensors, pieces, scalars, config: tl.constexpr):
    h = _add_and_store(tensors, pieces, scalars, config)
    if config.center:
        mean, squares = welford(h, [piece.col_mask for piece in pieces], step, mean, squares)
    else:
        squares += add_products(h, h)
    return mean, squares


@triton.jit
def _reread_y(mean, rstd, tensors, pieces, scalars, config: tl.constexpr):
    centered = [_load_h(tensors, piece, scalars, config) - mean for piece in pieces]
    return _finish_pieces(centered, rstd, tensors, pieces, scalars, config)


@triton.jit
def wide_row_forward(tensors, scalars, config: tl.constexpr):
    """Rows that no tile holds are read twice. The second pass runs backwards, so it starts on what L2 still has.

    To quantise a row by its own scale takes one more pass.
    """
    rows = tile_rows(tl.program_id(0).to(scalars.rows.dtype) * config.rows, config)
    tile_width: tl.constexpr = config.pieces * config.cols
    steps = tl.cdiv(scalars.width, tile_width)
    lane_mean = tl.zeros((config.rows, config.cols), config.compute)
    lane_squares = tl.zeros((config.rows, config.cols), config.compute)
    for step in range(steps):
        pieces = tile(rows, scalars.rows, step * tile_width, scalars, config)
        lane_mean, lane_squares = _gather_moments(lane_mean, lane_squares, step, tensors, pieces, scalars, config)
    if config.center:
        lanes, whole = tl.arange(0, config.cols)[None, :], scalars.width // config.cols
        count, total = count_visits(lanes, whole, scalars.width % config.cols, config.compute)
        mean, squares = pool(count, total, lane_mean, lane_squares, 1)
    else:
        mean, squares = 0.0, tl.sum(lane_squares, 1, keep_dims=True)
    rstd = inverse_root(divide(squares, scalars.width) + tl.full((), scalars.eps, config.compute))
    _store_statistics(mean, rstd, tensors, rows, scalars)
    tl.debug_barrier()  # h is read back, perhaps by other threads than wrote it
    reciprocal = 1.0
    if tensors.quantized_scale is not None and config.block == 0:
        sizes = tl.zeros((config.rows, config.cols), config.compute)
        for step in range(steps):
            pieces = tile(rows, scalars.rows, (steps - 1 - step) * tile_width, scalars, config)
            sizes = largest_sizes(_reread_y(mean, rstd, tensors, pieces, scalars, config) + (sizes,))
        reciprocal = row_scale(sizes, tensors, rows, scalars, config)
    for step in range(steps):
        pieces = tile(rows, scalars.rows, (steps - 1 - step) * tile_width, scalars, config)
        _store_y(_reread_y(mean, rstd, tensors, pieces, scalars, config), reciprocal, tensors, pieces, scalars, config)
