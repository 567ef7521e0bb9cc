"""The rules that tile the row kernels.

A row's sums cost each thread some dozens of instructions, however few elements it holds. So a row is cut into up to
eight pieces, each thread takes 16 bytes of each piece, and few threads share a row. No rule looks at the row count, so
a new count compiles nothing and changes no row's result.

Channels-first input is *transposed*: a thread's 16 bytes are then neighbouring rows of one column.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from .tiling import REGISTERS, WARP, Card, Tiling, Traffic, pipelined
from .widths import Width

HOLDS_PARAMETERS = 10240  # in a wider backward, no registers are left to hold the weight from row to row
FEW_ROWS = 64  # up to this row count, the backward's own launch sums the parameters' gradients
_MOST_THREADS = 512  # with 128 registers each
_TRANSPOSED_ROWS = 2  # vectors of neighbouring rows, at least: one 32-byte memory sector


class Cut(NamedTuple):
    """A row as `pieces` runs of `cols` columns."""

    cols: int
    pieces: int


def _cut(width: int, most_pieces: int, least_cols: int, enough: int = 4) -> Cut:
    """As many pieces as are allowed, which leaves the least padding and the fewest threads to a row."""
    cols = max(least_cols, next_power_of_2(cdiv(width, most_pieces)))
    pieces = cdiv(width, cols)
    # Half as many have the same padding. Take those if they are `enough`, or if that lengthens the shortest runs.
    if pieces == 2 * enough or (pieces % 2 == 0 and cols == least_cols):
        return Cut(2 * cols, pieces // 2)
    return Cut(cols, pieces)


def full_pieces(tiling: Tiling, width: Width) -> int:
    """How many pieces need no mask on their columns."""
    tile_width = tiling.cols * tiling.pieces
    if tile_width < width.actual:
        return tiling.pieces if not width.general and width.actual % tile_width == 0 else 0
    return min(tiling.pieces // 2 if width.general else tiling.pieces, width.actual // tiling.cols)


def _whole_rows(cut: Cut, vector: int, least_vectors: int = 3) -> Tiling:
    """Fill four warps or more with rows. A thread takes several rows if one has fewer than `least_vectors` pieces."""
    warps = min(_MOST_THREADS // WARP, max(4, cut.cols // (vector * WARP)))
    rows = max(1, warps * WARP * vector // cut.cols) * next_power_of_2(cdiv(least_vectors, cut.pieces))
    return Tiling(rows, cut.cols, warps, cut.pieces)


def _transposed_rows(cut: Cut, vector: int, threads: int) -> Tiling:
    """Many rows put a column's threads in different warps, where a sum costs less than by shuffles."""
    row_vectors = min(16, max(_TRANSPOSED_ROWS, threads // cut.cols))
    return Tiling(row_vectors * vector, cut.cols, max(1, row_vectors * cut.cols // WARP), cut.pieces)


def _unaligned(width: Width, traffic: Traffic, tile: int, per_thread: int) -> Tiling:
    """Without wide loads, neighbouring threads must take neighbouring columns, and pieces gain nothing."""
    cols = width.tiled_for
    tile = max(cols, tile // traffic.words)
    return Tiling(tile // cols, cols, min(16, max(4, tile * traffic.words // (WARP * per_thread))))


def _transposed_forward(width: Width, traffic: Traffic) -> Tiling:
    """Each of a thread's rows has sums of its own, so it needs still more pieces to pay for them."""
    cut = _cut(width.tiled_for, 8 if traffic.fused or traffic.read > 2 else 12, least_cols=4, enough=8)
    if cut.cols * _TRANSPOSED_ROWS > _MOST_THREADS // (2 if traffic.fused else 1):
        return Tiling(4 * traffic.vector, 64, 8, pieces=4, register_limit=128)
    limit = 128 if cut.pieces <= 9 and cut.cols > 16 else None  # the others would spill
    return _transposed_rows(cut, traffic.vector, threads=128)._replace(register_limit=limit)


def forward(width: Width, transposed: bool, traffic: Traffic, card: Card, block: int = 0) -> Tiling:
    """A tile narrower than the row means `wide_row_forward`. A piece holds whole `block`s of quantised columns."""
    if transposed:
        return _transposed_forward(width, traffic)
    vector, aligned = traffic.vector, width.alignment == traffic.vector
    plain = traffic.read == traffic.written == traffic.itemsize and not traffic.fused
    widest = 32768 if plain and aligned and traffic.itemsize == 2 else 16384 // traffic.words
    if width.tiled_for > widest:
        return Tiling(1, 256 * vector, 8, pieces=2 if traffic.fused else 4, register_limit=128)
    if not aligned:
        return _unaligned(width, traffic, 2048, 16 if traffic.fused else 32)._replace(register_limit=128)
    cut = _cut(width.tiled_for, 8, 2 * vector)
    tiling = _whole_rows(cut if cut.cols >= block else Cut(block, cdiv(width.tiled_for, block)), vector)
    # Left alone, ptxas either spills to fit one more program on the SM, or takes so many registers that few fit.
    spare = 32 if plain else 48
    if card.arch >= 100:
        spare += spare // 2
    elif plain and tiling.rows > 1:  # with 32, the ptxas of Triton 3.9 spills at widths such as 2048 and 3072
        spare = 40
    limit = max(64, tiling.thread_elements + spare) if traffic.read == traffic.itemsize else 128
    resident = max(1, REGISTERS // (min(128, limit) * traffic.words * tiling.warps * WARP))
    return tiling._replace(register_limit=tiling.registers_for(resident))


def _transposed_backward(width: Width, thread_rows: int, traffic: Traffic) -> Tiling:
    """A thread's `thread_rows` neighbouring rows share the weight and the sums, which leaves room for more pieces."""
    cut = _cut(width.tiled_for, 8 if thread_rows == traffic.vector and not traffic.fused else 4, least_cols=4)
    tiling = _transposed_rows(cut, traffic.vector, threads=256)
    if tiling.warps > 8:
        tiling = projections(True, thread_rows, traffic)._replace(register_limit=None)
    return tiling._replace(per_processor=8 // tiling.warps)


def _row_backward(width: Width, center: bool, traffic: Traffic, card: Card) -> Tiling:
    """For each element, a thread keeps the weight, `normed`, `d_normed`, and one sum (RMSNorm) or two (LayerNorm)."""
    vector, aligned = traffic.vector, width.alignment == traffic.vector
    plain = not traffic.fused and traffic.read == 2 * traffic.itemsize
    roomy = card.arch < 100  # from sm_100 on, ptxas needs a few more registers
    most_pieces = 5 if plain and (roomy or not center) else 4
    widest = 8192 // traffic.words
    if most_pieces == 5 and aligned and traffic.itemsize == 2 and not width.general:
        # One more piece fits if it needs no mask.
        widest = (10240 if center else 14336) + (2048 if width.actual % 2048 == 0 and roomy else 0)
    if width.tiled_for > widest:
        return Tiling(2, 1024 // traffic.words, 8 if traffic.fused else 4, per_processor=2)
    if not aligned:
        tiling = _unaligned(width, traffic, 2048 if traffic.fused else 4096, 16 if traffic.fused else 32)
    elif width.tiled_for == 16384:
        tiling = Tiling(1, 16384, 16)
    elif width.tiled_for > HOLDS_PARAMETERS:
        tiling = Tiling(1, 2048, 8, cdiv(width.tiled_for, 2048))
    elif traffic.fused and (traffic.read > 3 * traffic.itemsize or not roomy):
        tiling = _whole_rows(_cut(width.tiled_for, 3, 2 * vector), vector, least_vectors=2)
        tiling = tiling._replace(warps=min(8, tiling.warps))  # 16 warps would have 128 registers each, and spill
    else:
        tiling = _whole_rows(_cut(width.tiled_for, most_pieces, 2 * vector), vector)
    light = tiling.thread_elements * traffic.words <= 16 and not traffic.fused  # then 128 registers are enough
    return tiling._replace(per_processor=max(1, (16 if light else 8) // tiling.warps))


def backward(width: Width, transposed: bool, thread_rows: int, center: bool, traffic: Traffic, card: Card) -> Tiling:
    """A tile narrower than the row means two kernels: `row_projections` first."""
    if transposed:
        return pipelined(_transposed_backward(width, thread_rows, traffic), traffic, card)
    return pipelined(_row_backward(width, center, traffic, card), traffic, card)


def column_sums(tiling: Tiling, traffic: Traffic) -> Tiling:
    """The tile in which a backward with this `tiling` sums d_weight and d_bias over a few rows.

    It is at least 64 bytes wide, and at most 64 programs cover a row, so that they fit beside those of the rows.
    """
    cols = max(4 * traffic.vector, next_power_of_2(tiling.cols * tiling.pieces) // 64)
    vectors = 2 if traffic.fused else 4
    return Tiling(max(1, vectors * tiling.warps * WARP * traffic.vector // cols), cols, tiling.warps)


def reloads_parameters(tiling: Tiling, has_input_scale: bool) -> bool:
    """Whether the backward lacks the registers to hold the parameters. An input_scale and its sum take two more."""
    return tiling.rows == 1 and tiling.elements > (4096 if has_input_scale else HOLDS_PARAMETERS)


def projections(transposed: bool, thread_rows: int, traffic: Traffic) -> Tiling:
    pieces = 2 if traffic.fused or (transposed and thread_rows == 1) else 4
    if transposed:
        return Tiling(4 * traffic.vector, 64, 8, pieces, register_limit=128)
    return Tiling(1, 128 * traffic.vector, 4, pieces, register_limit=128)


def add_partials(most: int) -> Tiling:
    """One step takes the `most` partial sums that a backward leaves: the kernel is all latency."""
    rows = 32 if most <= 32 else 256 if most <= 256 else 512
    return Tiling(rows, max(16, 4096 // rows), 8)
