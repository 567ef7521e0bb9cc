"""The backward of LayerNorm and RMSNorm, with every option of the formula.

    d_h = rstd * (d_normed - mean(d_normed) - normed * mean(d_normed * normed)) + d_sum

The two means are a row's *projections*. Where a tile holds whole rows, `row_backward` takes them itself. Otherwise
`row_projections` runs first, and each program of `row_backward` takes one slice of the columns.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .activations import sigmoid
from .arithmetic import add_pieces, add_products, sum_pair
from .row_tiles import dropout, load, load_vector, load_weight, rounded, store, tile, tile_rows


class Parameters(NamedTuple):
    """A piece's weight, bias and per-sample input_scale, or the sums that become their gradients."""

    weight: tl.tensor
    bias: tl.tensor
    input_scale: tl.tensor


@triton.jit
def _statistics(tensors, rows, end, config: tl.constexpr):
    mean = tl.load(tensors.mean + rows, rows < end, 0.0) if config.center else 0.0
    return mean, tl.load(tensors.rstd + rows, rows < end, 0.0)


@triton.jit
def _normed(mean, rstd, input, piece, split, config: tl.constexpr):
    """The normalised piece, zero where it is masked."""
    h = load(input, piece, split, config)
    if config.center:
        h -= tl.where(piece.col_mask, mean, 0.0)
    return h * rstd


@triton.jit
def _parameters(tensors, piece, scalars, config: tl.constexpr):
    weight = load_weight(tensors.weight, piece, scalars.weight_offset, config)
    input_scale = load_vector(None, piece, 1, config)
    if scalars.rows_per_sample is not None and tensors.input_scale is not None:
        input_scale = load(tensors.input_scale, piece, scalars.rows_per_sample, config)
    return Parameters(weight, load_vector(tensors.bias, piece, 0, config), input_scale)


@triton.jit
def _sample_factor(scale, piece, scalars, config: tl.constexpr):
    factor = 1.0
    if scalars.rows_per_sample is not None and scale is not None:
        factor = 1 + load(scale, piece, scalars.rows_per_sample, config)
    return factor


@triton.jit
def _sample_parameters(tensors, piece, scalars, config: tl.constexpr):
    """With a per-sample scale and shift folded into the weight and bias."""
    own = _parameters(tensors, piece, scalars, config)
    factor = _sample_factor(tensors.scale, piece, scalars, config)
    weight, bias = own.weight * factor, own.bias * factor
    if scalars.rows_per_sample is not None and tensors.shift is not None:
        bias += load(tensors.shift, piece, scalars.rows_per_sample, config)
    return Parameters(weight, bias, own.input_scale)


@triton.jit
def _through_modulation(grad, normed, affine, tensors, piece, scalars, config: tl.constexpr, stores: tl.constexpr):
    """From d_output back through the gate, and through a scale and shift that differ from row to row."""
    per_row: tl.constexpr = scalars.rows_per_sample is None
    y = rounded(normed, config) * affine.weight + affine.bias
    factor = 1.0
    if per_row and tensors.scale is not None:
        factor = 1 + load(tensors.scale, piece, scalars.split, config)
    if tensors.gate is not None:
        gate = load(tensors.gate, piece, scalars.split, config)
        opening = sigmoid(gate)
        if stores and tensors.d_gate is not None:
            gated = y * factor
            if per_row and tensors.shift is not None:
                gated += load(tensors.shift, piece, scalars.split, config)
            slope = 1 - opening if config.sigmoid_gate else 1 + gate * (1 - opening)  # over the sigmoid
            store(tensors.d_gate, piece, scalars.split, grad * gated * opening * slope)
        grad *= opening if config.sigmoid_gate else gate * opening
    if stores and per_row:
        store(tensors.d_shift, piece, scalars.split, grad)
        store(tensors.d_scale, piece, scalars.split, grad * y)
    return grad * factor


@triton.jit
def _gradients(mean, rstd, parameters, tensors, pieces, scalars, config: tl.constexpr, stores: tl.constexpr):
    """For each piece: normed, the gradient of `normed * weight + bias`, and d_normed."""
    normed = [_normed(mean, rstd, tensors.input, piece, scalars.split, config) for piece in pieces]
    d_output = [load(tensors.d_output, piece, scalars.split, config) for piece in pieces]
    d_affine, d_normed = (), ()
    for k in tl.static_range(config.pieces):
        grad = _through_modulation(d_output[k], normed[k], parameters[k], tensors, pieces[k], scalars, config, stores)
        d_affine += (grad,)
        d_normed += (grad * parameters[k].weight,)
    return normed, d_affine, d_normed


@triton.jit
def row_projections(tensors, scalars, config: tl.constexpr):
    """The first half of a wide backward: each row's sums of d_normed * normed and of d_normed."""
    rows = tile_rows(tl.program_id(0).to(scalars.rows.dtype) * config.rows, config)
    mean, rstd = _statistics(tensors, rows, scalars.rows, config)
    sum_products = tl.zeros((config.rows, config.cols), config.compute)
    sum_grads = tl.zeros((config.rows, config.cols), config.compute)
    for first_col in range(0, scalars.width, config.pieces * config.cols):
        pieces = tile(rows, scalars.rows, first_col, scalars, config)
        parameters = [_sample_parameters(tensors, piece, scalars, config) for piece in pieces]
        normed, _, d_normed = _gradients(mean, rstd, parameters, tensors, pieces, scalars, config, False)
        sum_products += add_products(d_normed, normed)
        sum_grads += add_pieces(d_normed)
    tl.store(tensors.projections + rows, tl.sum(sum_products, 1, keep_dims=True), rows < scalars.rows)
    if config.center:
        tl.store(tensors.grad_projections + rows, tl.sum(sum_grads, 1, keep_dims=True), rows < scalars.rows)


@triton.jit
def _through_add(d_h, input_scale, tensors, piece, scalars, config: tl.constexpr):
    """Store the gradients of the add's two terms. Gives the terms of input_scale's, if it has one."""
    store(tensors.d_residual, piece, scalars.split, d_h * tl.full((), scalars.residual_scale, config.compute))
    grad = dropout(d_h, tensors.seed, piece, scalars, config)
    terms = grad
    if tensors.d_input_scale is not None:
        terms = grad * load(tensors.unscaled, piece, scalars.split, config)
    if scalars.rows_per_sample is None and tensors.input_scale is not None:
        input_scale = load(tensors.input_scale, piece, scalars.split, config)
        store(tensors.d_input_scale, piece, scalars.split, terms)
    store(tensors.d_input, piece, scalars.split, grad * input_scale)
    return terms


@triton.jit
def _store_input_gradients(d_normed, normed, rstd, parameters, tensors, pieces, scalars, config: tl.constexpr):
    """d_h, and from it the gradients of the add. Gives each piece's terms of input_scale's gradient."""
    sum_grads = 0.0
    if tensors.projections is not None:
        sum_products = tl.load(tensors.projections + pieces[0].rows, pieces[0].row_mask, 0.0)
        if config.center:
            sum_grads = tl.load(tensors.grad_projections + pieces[0].rows, pieces[0].row_mask, 0.0)
    elif config.center:
        sum_products, sum_grads = sum_pair(add_products(d_normed, normed), add_pieces(d_normed), 1)
    else:
        sum_products = tl.sum(add_products(d_normed, normed), 1, keep_dims=True)
    inverse_width = tl.full((), scalars.inverse_width, config.compute)
    mean_products, mean_grads = sum_products * inverse_width, sum_grads * inverse_width
    terms = ()
    for k in tl.static_range(config.pieces):
        d_h = rstd * (d_normed[k] - mean_grads - normed[k] * mean_products)
        if tensors.d_sum is not None:
            d_h += load(tensors.d_sum, pieces[k], scalars.split, config)
        terms += (_through_add(d_h, parameters[k].input_scale, tensors, pieces[k], scalars, config),)
    return terms


@triton.jit
def _add_own_rows(x, config: tl.constexpr):
    """Add up the neighbouring rows that one thread holds, so that their sum takes one register."""
    if config.thread_rows > 1:
        x = tl.sum(tl.reshape(x, (config.rows // config.thread_rows, config.thread_rows, config.cols)), 1)
    return x


@triton.jit
def _backward_step(sums, parameters, tensors, rows, end, first_col, scalars, config: tl.constexpr):
    """Store the gradients of one tile, and add its terms to the parameters' sums."""
    pieces = tile(rows, end, first_col, scalars, config)
    mean, rstd = _statistics(tensors, rows, end, config)
    normed, d_affine, d_normed = _gradients(mean, rstd, parameters, tensors, pieces, scalars, config, True)
    updated = ()
    for k in tl.static_range(config.pieces):
        weight_sum = sums[k].weight + _add_own_rows(d_affine[k] * rounded(normed[k], config), config)
        updated += ((weight_sum, sums[k].bias + _add_own_rows(d_affine[k], config)),)
    if config.reaches_add:
        terms = _store_input_gradients(d_normed, normed, rstd, parameters, tensors, pieces, scalars, config)
    complete = ()
    for k in tl.static_range(config.pieces):
        input_scale_sum = sums[k].input_scale
        if tensors.input_scale_partials is not None:
            input_scale_sum += _add_own_rows(terms[k], config)
        complete += (updated[k] + (input_scale_sum,),)
    return [Parameters(*fields) for fields in complete]


@triton.jit
def _store_partial(partials, total, index, piece, value, alone, scalars):
    """Store a program's part of a sum over rows. A program that has all the rows stores the total itself."""
    if partials is not None:
        cols = piece.cols[None, :]
        if alone:
            tl.store(total + index.to(tl.int64) * scalars.width + cols, value, piece.col_mask)
        else:
            tl.store(partials + index.to(tl.int64) * scalars.partial_stride + cols, value, piece.col_mask)


@triton.jit
def _store_parameter_gradients(sums, tensors, index, piece, alone, scalars, config: tl.constexpr):
    d_weight, d_bias = tl.sum(sums.weight, 0, keep_dims=True), tl.sum(sums.bias, 0, keep_dims=True)
    factor = _sample_factor(tensors.scale, piece, scalars, config)
    _store_partial(tensors.weight_partials, tensors.d_weight, index, piece, d_weight * factor, alone, scalars)
    _store_partial(tensors.bias_partials, tensors.d_bias, index, piece, d_bias * factor, alone, scalars)
    if scalars.rows_per_sample is not None:
        own, whole_sample = _parameters(tensors, piece, scalars, config), scalars.programs == 1
        d_scale = d_weight * own.weight + d_bias * own.bias
        if tensors.d_scale is not None:
            _store_partial(tensors.scale_partials, tensors.d_scale.data, index, piece, d_scale, whole_sample, scalars)
        if tensors.d_shift is not None:
            _store_partial(tensors.shift_partials, tensors.d_shift.data, index, piece, d_bias, whole_sample, scalars)
        if tensors.d_input_scale is not None:
            total, value = tensors.d_input_scale.data, tl.sum(sums.input_scale, 0, keep_dims=True)
            _store_partial(tensors.input_scale_partials, total, index, piece, value, whole_sample, scalars)


@triton.jit
def _sum_columns(first_col, tensors, scalars, config: tl.constexpr):
    """Store d_weight and d_bias for `config.cols` columns. They do not depend on the projections."""
    weight_sum = tl.zeros((config.rows, config.cols), config.compute)
    bias_sum = tl.zeros((config.rows, config.cols), config.compute)
    for first_row in range(0, scalars.rows, config.rows):
        rows = tile_rows(first_row, config)
        pieces = tile(rows, scalars.rows, first_col, scalars, config)
        mean, rstd = _statistics(tensors, rows, scalars.rows, config)
        parameters = [_parameters(tensors, piece, scalars, config) for piece in pieces]
        normed, d_affine, _ = _gradients(mean, rstd, parameters, tensors, pieces, scalars, config, False)
        weight_sum += d_affine[0] * rounded(normed[0], config)
        bias_sum += d_affine[0]
    cols = first_col + tl.arange(0, config.cols)
    if tensors.d_weight is not None:
        tl.store(tensors.d_weight + cols, tl.sum(weight_sum, 0), cols < scalars.width)
    if tensors.d_bias is not None:
        tl.store(tensors.d_bias + cols, tl.sum(bias_sum, 0), cols < scalars.width)


@triton.jit
def _backward_rows(tensors, scalars, config: tl.constexpr):
    """`scalars.programs` programs stride over the rows of each sample and slice of columns, and keep their sums."""
    tile_width: tl.constexpr = config.pieces * config.cols
    slices = tl.cdiv(scalars.width, tile_width) if config.sliced else 1
    index = (tl.program_id(0) // slices).to(scalars.rows.dtype)
    first_col = tl.program_id(0) % slices * tile_width
    if scalars.rows_per_sample is None:
        begin, end = 0, scalars.rows
    else:
        begin = index // scalars.programs * scalars.rows_per_sample.value
        end = begin + scalars.rows_per_sample.value
    first_row = begin + tl.zeros((1, 1), scalars.rows.dtype)
    parameter_rows = first_row if config.transposed else tl.broadcast_to(first_row, (config.rows, 1))
    sample = tile(parameter_rows, end, first_col, scalars, config)
    parameters = [_sample_parameters(tensors, piece, scalars, config) for piece in sample]
    zeros = tl.zeros((config.rows // config.thread_rows, config.cols), config.compute)
    sums = [Parameters(zeros, zeros, zeros) for piece in sample]
    tiles = tl.cdiv(end - begin, config.rows)
    for step in tl.range(index % scalars.programs, tiles, scalars.programs, num_stages=config.stages):
        if config.reloads_parameters:
            parameters = [_sample_parameters(tensors, piece, scalars, config) for piece in sample]
        # From the end: after row_projections those rows are still in L2.
        rows = tile_rows(begin + (tiles - 1 - step) * config.rows, config)
        sums = _backward_step(sums, parameters, tensors, rows, end, first_col, scalars, config)

    if config.column_sums is None or tl.num_programs(0) == scalars.programs:
        pieces = tile(first_row, end, first_col, scalars, config)
        alone = tl.num_programs(0) == slices
        for k in tl.static_range(config.pieces):
            _store_parameter_gradients(sums[k], tensors, index, pieces[k], alone, scalars, config)


@triton.jit
def row_backward(tensors, scalars, config: tl.constexpr):
    """Over a few rows, further programs sum the parameters' gradients by columns, which saves a second launch."""
    if config.column_sums is None:
        _backward_rows(tensors, scalars, config)
    elif tl.program_id(0) < scalars.programs:
        _backward_rows(tensors, scalars, config)
    else:
        column_config: tl.constexpr = config.column_sums
        _sum_columns((tl.program_id(0) - scalars.programs) * column_config.cols, tensors, scalars, column_config)


@triton.jit
def _add_partials(partials, total, group, cols, scalars, config: tl.constexpr):
    sums = tl.zeros((config.rows, config.cols), config.compute)
    for first in range(0, scalars.count, config.rows):
        index = first + tl.arange(0, config.rows)[:, None]
        address = partials + (group * scalars.count + index) * scalars.partial_stride + cols
        sums += tl.load(address, (index < scalars.count) & (cols < scalars.partial_stride), 0.0)
    tl.store(total + group * scalars.width + cols, tl.sum(sums, 0, keep_dims=True), cols < scalars.width)


@triton.jit
def add_partials(tensors, scalars, config: tl.constexpr):
    """Add each run of `scalars.count` partial sums of several gradients. The order is fixed, so the bits repeat."""
    gradients: tl.constexpr = len(tensors.totals)
    slices = tl.cdiv(scalars.width, config.cols)
    group = (tl.program_id(0) // slices // gradients).to(tl.int64)
    cols = tl.program_id(0) % slices * config.cols + tl.arange(0, config.cols)[None, :]
    for k in tl.static_range(gradients):
        if tl.program_id(0) // slices % gradients == k:
            _add_partials(tensors.partials[k], tensors.totals[k], group, cols, scalars, config)
