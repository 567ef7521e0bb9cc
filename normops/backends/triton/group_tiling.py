"""The rules that tile the GroupNorm kernels. Each sample is tiled by itself, as positions by columns.

Channels-last, a sample is a small BatchNorm, and takes the tiles of channel_tiling.py.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from ..channels import ChannelView
from . import channel_tiling, tiling
from .tiling import VECTOR_BYTES, WARP, Card, Tiling, Traffic, pipelined

_WARPS = 4
_PIECES = 4
_SMALL = 2**22  # elements. Up to here a call waits for its launches, and not for memory
_RESIDENT_POSITIONS = (1, 16, 64, 256, 1024, 4096, 16384)
_RESIDENT_ELEMENTS = 16384  # 32 for each thread of 16 warps, which leaves a thread 128 registers
PARAMETER_COLS = 8  # of the tile that adds over the batch: one sector of float32
RUNNING_STATS = Tiling(16, 32, _WARPS)


class Sample(NamedTuple):
    """One sample: dense [columns, positions] if it is planar, and else [positions, columns]."""

    positions: int
    columns: int
    planar: bool

    def as_channels(self) -> ChannelView:
        """A sample that is not planar, as BatchNorm would see it."""
        return ChannelView(self.positions, self.columns, 1)


def with_full_pieces(sample: Sample) -> Sample:
    """The same memory, with a few channels-last positions seen as one if that fills a piece's columns."""
    repeats = 1 if sample.planar else channel_tiling.repeats(sample.as_channels())
    return Sample(sample.positions // repeats, sample.columns * repeats, sample.planar)


def resident(sample: Sample, batch: int, group_size: int, traffic: Traffic) -> Tiling | None:
    """A tile that holds whole groups, if there is one that beats three launches."""
    span, most = next_power_of_2(group_size), _RESIDENT_ELEMENTS // traffic.words
    positions = next((size for size in _RESIDENT_POSITIONS if sample.positions <= size), 2 * most)
    small = batch * sample.positions * sample.columns <= _SMALL
    # Neighbouring groups fill up a small tile, and give channels-last positions a whole load or a whole sector.
    run = 1 if sample.planar else traffic.vector * (1 if small else 2)
    wanted = max(min(4096 // traffic.words // positions, 1024 // traffic.words), run)
    cols = max(span, min(wanted, span * next_power_of_2(sample.columns // group_size)))
    pieces = min(_PIECES, max(1, positions // 8))
    if positions * cols > most * pieces // _PIECES:
        return None
    # On small planes the partial results of three launches would be as large as the input.
    if not small and sample.positions >= 64:
        unaligned = not sample.planar and group_size != span and group_size * traffic.itemsize % VECTOR_BYTES
        padding = positions * span / (sample.positions * group_size)
        if unaligned or padding > (4 / 3 if sample.positions >= 256 else 2):
            return None
    if positions * cols == most and positions >= 64 and not sample.planar:
        pieces *= 2  # a thread exchanges the sums of eight columns, so fewer threads cost less
    rows = positions // pieces
    return Tiling(rows, cols, max(1, rows * cols * traffic.words // (8 * WARP)), pieces)


def _planar(sample: Sample, traffic: Traffic) -> Tiling:
    """A thread stays in one column. At four columns a warp does too, so that its sums take no barrier."""
    tilings = [Tiling(_WARPS * WARP * traffic.vector // cols, cols, _WARPS, _PIECES) for cols in (4, 1, 16, 64)]

    def covered(tile: Tiling) -> int:
        tiles = cdiv(sample.positions, tile.rows * tile.pieces) * cdiv(sample.columns, tile.cols)
        return max(8 * tiles * tile.elements, 9 * sample.positions * sample.columns)  # an eighth of padding is free

    return min(tilings, key=covered)


def reduce(sample: Sample, traffic: Traffic, card: Card, activation: str | None) -> Tiling:
    """More than two programs fit on an SM, for what `programs` adds, unless GELU or narrow loads need the registers."""
    adjacent = sample.positions if sample.planar else sample.columns
    crowded = activation == "gelu" or adjacent % traffic.vector != 0
    if sample.planar:
        tile = _planar(sample, traffic)
        if sample.positions <= 2 * tile.rows * tile.pieces:  # too short a loop for a pipeline
            return tile._replace(per_processor=2 if crowded else 4)
    else:
        tile = channel_tiling.reduce(sample.as_channels(), None, traffic, card)
        if sample.positions <= 256 and sample.columns % (2 * tile.cols) == 0:  # a longer loop before the sums meet
            tile = tile._replace(rows=tile.rows // 2, cols=2 * tile.cols)
    return pipelined(tile._replace(per_processor=2 if crowded else 3), traffic, card)


def programs(tile: Tiling, tiles: int, slices: int, card: Card) -> int:
    """How many programs share each slice: two for each SM, or more if rounding down loses a quarter of that."""
    count = tiling.programs(tile._replace(per_processor=2), tiles, slices, card)
    return count if 2 * count * slices >= 3 * card.processors else tiling.programs(tile, tiles, slices, card)


def apply(sample: Sample, traffic: Traffic) -> Tiling:
    return _planar(sample, traffic) if sample.planar else channel_tiling.apply(sample.as_channels(), None, traffic)


def merge_moments(partials: int) -> Tiling:
    """A group's partial results take a few steps at most, even if one group has all that the card's programs left."""
    return Tiling(128, 4, 4) if partials <= 128 else Tiling(512, 1, 4) if partials <= 1024 else Tiling(4096, 1, 16)


def merge_sums(partials: int, group_size: int) -> Tiling:
    """A row is one program's partial sums, and the columns hold whole groups, or part of a very large one."""
    if partials <= 8:
        return Tiling(8, 128, 4)
    cols = min(128, max(16, next_power_of_2(group_size)))
    return Tiling(4096 // cols, cols, 8)


def merge_batch(partials: int) -> Tiling:
    """The same kernel, where it only adds over the batch."""
    return Tiling(128, PARAMETER_COLS, 4) if partials <= 256 else Tiling(1024, PARAMETER_COLS, 16)


def backward_programs(tile: Tiling, batch: int, slices: int, card: Card) -> int:
    """How many programs share the samples of a slice of whole groups, when d_weight or d_bias is summed over them.

    One program needs no second launch, which pays for a few small tiles. Otherwise each sample has its own, unless
    samples are so small that adding all their partial sums would take long beside reading them.
    """
    if batch * max(tile.elements, 2048) <= 8192:
        return 1
    if tile.rows * tile.pieces <= 16 or slices * tile.elements < 8192:
        return tiling.programs(tile._replace(per_processor=16), batch, slices, card)
    return batch
