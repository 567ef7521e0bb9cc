"""The rules that tile the BatchNorm kernels. Each thread takes 16 bytes of each piece."""

import math

from triton import cdiv

from ..channels import ChannelView
from .tiling import VECTOR_BYTES, WARP, Card, Tiling, Traffic, pipelined

_WARPS = 4
_LARGE_PLANE = 1024
_COLS = 64  # of a channels-last piece
MASK_PASS = Tiling(rows=512, cols=8, warps=_WARPS)  # a row is one byte of the mask


def folds(view: ChannelView, itemsize: int) -> bool:
    """Whether to see the planes as columns of [batch, channels * plane].

    Planes such as 7 x 7 and 14 x 14 start off the 16-byte grid, and as columns they get 16-byte loads back. A column's
    coefficients and sums are then shared by the batch alone, so that must not be too small.
    """
    alignment = math.gcd(view.inner * itemsize, VECTOR_BYTES)
    least_batch = 4 if view.inner >= _LARGE_PLANE and alignment < 8 else 8
    unaligned = view.inner > 1 and alignment < VECTOR_BYTES
    return unaligned and view.outer >= least_batch and view.channels * view.inner < 2**30


def repeats(view: ChannelView) -> int:
    """How many channels-last positions to see as one, so that 24 or 96 channels fill a piece's columns."""
    if view.channels in (8, 16, 32) or (view.channels % 8 == 0 and _fills(view.channels, _COLS)):
        return 1
    return math.gcd(view.outer, _COLS // math.gcd(view.channels, _COLS))


def _fills(columns: int, cols: int) -> bool:
    """Whether slices of `cols` pad the columns by at most an eighth."""
    return 8 * cdiv(columns, cols) * cols <= 9 * columns


def resident(view: ChannelView, traffic: Traffic) -> Tiling | None:
    """A tile that holds whole channels, if there is one: a single launch is twice as fast on small input."""
    positions = view.outer * view.inner
    small = positions * view.channels <= 2**22
    if view.inner > 1:
        # Without wide loads, a channel of 6272 elements is already faster in three launches.
        alignment = math.gcd(view.inner * traffic.itemsize, VECTOR_BYTES)
        tilings = [Tiling(512, 1, 4), Tiling(2048, 1, 4)] if small else []
        if alignment == VECTOR_BYTES or (alignment == 8 and small):
            warps = 4 * traffic.words
            tilings += [Tiling(1024, 1, warps, 4), Tiling(1024, 1, warps, 6), Tiling(2048, 1, 2 * warps, 4)]
        return next((tiling for tiling in tilings if positions <= tiling.elements), None)
    sizes = () if not small else (256, 1024) if traffic.fused else (256, 2048)
    return next((Tiling(n, 8 // traffic.words, max(4, n // 256)) for n in sizes if positions <= n), None)


def _columns(view: ChannelView, plane: int | None, vector: int) -> int:
    if view.inner > 1:
        return 1
    if plane and view.channels >= 8 * WARP * vector:
        # A thread that has a column to itself exchanges no sums, which a small batch could not pay for.
        return WARP * vector * (_WARPS if view.outer < 16 or (view.outer < 128 and view.channels >= 2**16) else 1)
    return next((cols for cols in (_COLS, 32, 16) if _fills(view.channels, cols)), 8)


def windows(plane: int | None, tiling: Tiling) -> int | None:
    """How many windows cover a channel, if its plane is folded and large."""
    return cdiv(plane + 7, tiling.cols) if plane and plane >= _LARGE_PLANE else None


def reduce(view: ChannelView, plane: int | None, traffic: Traffic, card: Card) -> Tiling:
    stages = 1 if plane and view.outer <= 16 else 3  # a loop of a few steps does not pay for a pipeline
    if plane and plane >= _LARGE_PLANE:
        tiling = Tiling(1, WARP * traffic.vector, 1, pieces=4, per_processor=8 if traffic.fused else 12)
        return pipelined(tiling, traffic, card, stages)
    cols = _columns(view, plane, traffic.vector)
    tiling = Tiling(_WARPS * WARP * traffic.vector // cols, cols, _WARPS, pieces=4, per_processor=2)
    return pipelined(tiling, traffic, card, stages)


def merge(partials: int) -> Tiling:
    """Channels-first input mostly leaves a few partial results for each channel; the rest leaves up to hundreds."""
    return Tiling(16, 16, 4) if partials <= 32 else Tiling(256, 4, 8)


def apply(view: ChannelView, plane: int | None, traffic: Traffic) -> Tiling:
    cols = _columns(view, plane, traffic.vector)
    vectors = 2 if view.inner > 1 or traffic.words > 1 else 4
    return Tiling(vectors * _WARPS * WARP * traffic.vector // cols, cols, _WARPS)
