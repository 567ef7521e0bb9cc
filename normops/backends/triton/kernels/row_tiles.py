"""The tiles of the row kernels, and the steps that their forward and backward share.

A matrix among the `tensors` is a pointer with three strides (views.Matrix).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arithmetic import quotient, widen


class Piece(NamedTuple):
    """Which elements a piece holds, and which of those exist."""

    rows: tl.tensor  # [R, 1]
    cols: tl.tensor  # [C]
    row_mask: tl.tensor
    col_mask: tl.tensor
    first_col: tl.tensor


@triton.jit
def tile_rows(first_row, config: tl.constexpr):
    return first_row + tl.arange(0, config.rows)[:, None]


@triton.jit
def tile(rows, end, first_col, scalars, config: tl.constexpr):
    """The pieces of these rows, side by side. The first `config.full_pieces` are known to lie inside the row."""
    pieces = ()
    for k in tl.static_range(config.pieces):
        start = tl.cast(first_col, scalars.width.dtype) + k * config.cols
        cols = start + tl.arange(0, config.cols)
        col_mask = tl.full(cols.shape, True, tl.int1) if k < config.full_pieces else cols < scalars.width
        pieces += ((rows, cols, rows < end, col_mask, start),)
    return [Piece(*fields) for fields in pieces]


@triton.constexpr_function
def _is_one(stride):
    """Whether the kernel is compiled for a stride of 1."""
    return isinstance(stride, int) and stride == 1


@triton.jit
def address(matrix, piece, split):
    if split is None:
        start = piece.rows.to(tl.int64) * matrix.row
    else:
        run = quotient(piece.rows, split)
        start = run.to(tl.int64) * matrix.outer + (piece.rows - run * split.value).to(tl.int64) * matrix.row
        if _is_one(matrix.row) and split.vector == 1:
            # The rows are adjacent, in runs of odd length. Without this, neighbouring threads would take neighbouring
            # columns. It widens no load, since these offsets have no alignment.
            start = tl.max_contiguous(start, (2, 1))
    # The pieces of a tile then share all but the last term.
    first_piece = matrix.data + start + tl.arange(0, piece.cols.numel).to(tl.int64) * matrix.col
    return first_piece + piece.first_col.to(tl.int64) * matrix.col


@triton.jit
def load(matrix, piece, split, config: tl.constexpr):
    return widen(tl.load(address(matrix, piece, split), piece.row_mask & piece.col_mask, 0.0), config)


@triton.jit
def store(matrix, piece, split, value):
    if matrix is not None:
        tl.store(address(matrix, piece, split), value, piece.row_mask & piece.col_mask)


@triton.jit
def load_vector(pointer, piece, absent: tl.constexpr, config: tl.constexpr):
    """A value for each column, in a shape that the compiler lays out like the piece's, with no conversion."""
    if pointer is None:
        return tl.full((1, config.cols), absent, config.compute)
    elif config.transposed:
        return tl.load(pointer + piece.cols, piece.col_mask, 0.0).to(config.compute)[None, :]
    else:
        # As in `address`, the pieces share all but the last term, which saves two registers for each.
        first_piece = pointer + tl.arange(0, config.cols) + tl.zeros(piece.rows.shape, tl.int32)
        return widen(tl.load(first_piece + piece.first_col.to(tl.int64), piece.col_mask, 0.0), config)


@triton.jit
def load_weight(weight, piece, weight_offset, config: tl.constexpr):
    values = load_vector(weight, piece, 1, config)
    if config.offset_weight:
        values += tl.full((), weight_offset, config.compute)
    return values


@triton.jit
def rounded(normed, config: tl.constexpr):
    if config.round_to is not None:
        normed = normed.to(tl.float32).to(config.round_to).to(config.compute)
    return normed


@triton.jit
def dropout(x, seed, piece, scalars, config: tl.constexpr):
    """Philox, keyed by the seed, counts (column // 4, row): the mask does not depend on the tiling."""
    if config.dropout:
        rows = piece.rows.to(tl.int64)
        quads = (piece.first_col // 4).to(tl.int32) + tl.arange(0, config.cols // 4)[None, :]
        quads, low = tl.broadcast(quads, rows.to(tl.int32))
        high = tl.broadcast_to((rows >> 32).to(tl.int32), quads.shape)
        r0, r1, r2, r3 = tl.philox(tl.load(seed), quads, low, high, tl.zeros_like(quads))
        draws = tl.reshape(tl.join(tl.join(r0, r2), tl.join(r1, r3)), x.shape)
        kept = (draws >> 8).to(tl.int32) >= scalars.drop_below
        x = tl.where(kept, x * tl.full((), scalars.keep_scale, config.compute), 0.0)
    return x
