"""Plan BatchNorm as launches of the Triton kernels."""

import dataclasses
import math
from dataclasses import dataclass

from triton import JITFunction, cdiv

from ...families.channels.declaration import ChannelOptions
from ...families.layouts import compute_dtype, formatted
from ..buffers import Buffer
from ..channels import ChannelBuffers, ChannelView, channel_view, mask_is_aligned
from ..plan import Plan
from ..steps import backward_in_steps, backward_reduces, forward_in_steps
from . import channel_tiling, launch, tiling
from .kernels import channel_backward as backward_kernels
from .kernels import channel_forward as forward_kernels
from .kernels import relu_masks
from .launch import Argument, multiple
from .planning import TYPES, Config, add_launch, divisor, record, traffic_of
from .tiling import Tiling

_KERNELS = {
    "channel_moments": forward_kernels.channel_moments,
    "merge_moments": forward_kernels.merge_moments,
    "channel_forward": forward_kernels.channel_forward,
    "channel_sums": backward_kernels.channel_sums,
    "merge_sums": backward_kernels.merge_sums,
    "channel_backward": backward_kernels.channel_backward,
}


@dataclass(frozen=True)
class ChannelConfig(Config):
    planar: bool = False  # positions, not columns, are adjacent in memory
    per_sample: bool = False  # each sample is tiled by itself, as GroupNorm needs
    resident: bool = False  # a tile holds whole channels, or whole groups
    training: bool = False
    activation: str | None = None


class _Channels:
    """The geometry and the launches that BatchNorm's forward and backward share."""

    def __init__(self, plan: Plan[ChannelBuffers], options: ChannelOptions, may_be_resident: bool) -> None:
        self.plan, self.options, self.card = plan, options, launch.card(plan.device)
        view, tensors = channel_view(plan, options), plan.buffers
        read = [tensors.input, tensors.d_output, tensors.residual]
        fused = tensors.residual is not None or tensors.mask is not None or options.activation is not None
        self.traffic = traffic_of(read, [], fused)
        self.compute = TYPES[compute_dtype(tensors.leading.dtype)]
        self.resident = channel_tiling.resident(view, self.traffic) if may_be_resident else None
        if self.resident and tensors.mask is not None and view.inner == 1 and self.resident.cols < 8:
            self.resident = self.resident._replace(cols=8)  # a byte of the mask belongs to one program
        self.channels = view.channels
        self.plane: int | None = None  # the columns of a channel, if its planes are folded
        if self.resident is None and channel_tiling.folds(view, self.traffic.itemsize):
            self.plane, view = view.inner, ChannelView(view.outer, view.channels * view.inner, 1)
        elif self.resident is None and view.inner == 1:
            repeats = channel_tiling.repeats(view)
            view = ChannelView(view.outer // repeats, view.channels * repeats, 1)
        self.view, self.positions = view, view.outer * view.inner

    def _tensors(self, kernel: str, partials: Buffer | None) -> Argument:
        """A kernel is given only the tensors that it uses, so that calls which differ in others share it."""
        statistics, totals = "stats running_mean running_var batches seen", "d_weight d_bias own_means"
        reading = "d_output input residual weight bias stats mask"
        finalizes = self.resident or not self.options.training
        names = {
            "channel_moments": "input",
            "merge_moments": f"{statistics} own_moments",
            "channel_forward": f"input residual weight bias output mask {statistics if finalizes else 'stats'}",
            "channel_sums": reading,
            "merge_sums": f"stats {totals}",
            "channel_backward": f"{reading} d_input d_residual {totals if self.resident else 'means'}",
        }
        return record(**{name: getattr(self.plan.buffers, name) for name in names[kernel].split()}, partials=partials)

    def _channel_scalars(self, columns: int) -> dict[str, Argument]:
        regrouped = columns > self.channels
        return {
            "channels": multiple(self.channels),
            "columns": multiple(columns),
            "channel_columns": divisor(columns // self.channels) if regrouped else None,
            "plane": divisor(columns // self.channels) if regrouped and self.plane else None,
            "repeated": divisor(self.channels, math.gcd(self.channels, 8)) if regrouped and not self.plane else None,
            "eps": self.options.eps,
            "momentum": self.options.momentum or 0.0,
        }

    def _slices(self, tile: Tiling, windows: int | None) -> int:
        return self.channels * windows if windows else cdiv(self.view.channels, tile.cols)

    def _stream(
        self, kernel: str, tile: Tiling, programs: int, partials: Buffer | None = None, windows: int | None = None
    ) -> None:
        """Launch `programs` programs on each slice of the columns, or on each of a channel's `windows`."""
        view, slices = self.view, self._slices(tile, windows)
        scalars = self._channel_scalars(view.channels) | {
            "positions": multiple(self.positions, view.inner),
            "inverse_positions": 1 / max(1, self.positions),
            "slices": divisor(slices),
            "negative_slope": self.options.negative_slope,
            "windows": windows and divisor(windows),
            "stride": divisor(programs * tile.rows, min(8, tile.rows)) if partials else None,
        }
        if view.inner > 1:
            scalars |= {
                "channels": self.channels,
                "columns": self.channels,
                "inner": divisor(view.inner, math.gcd(view.inner, 8)),
                "sample_gap": multiple((view.channels - 1) * view.inner, view.inner),
            }
        paired = (view.inner if view.inner > 1 else view.channels) % 2 == 0
        config = ChannelConfig(self.compute, paired, planar=view.inner > 1, resident=self.resident is not None)
        if kernel != "channel_moments":
            config = dataclasses.replace(config, training=self.options.training, activation=self.options.activation)
        tensors = self._tensors(kernel, partials)
        add_launch(self.plan, _KERNELS[kernel], programs * slices, tile, tensors, record(**scalars), config)

    def reduce(self, kernel: str, rows: int) -> Buffer:
        tile = channel_tiling.reduce(self.view, self.plane, self.traffic, self.card)
        windows = channel_tiling.windows(self.plane, tile)
        tiles = cdiv(self.positions, tile.rows * tile.pieces)
        programs = tiling.programs(tile, tiles, self._slices(tile, windows), self.card)
        partials = self.plan.scratch(programs * (windows or 1), rows, self.channels if windows else self.view.channels)
        self._stream(kernel, tile, programs, partials, windows)
        return partials

    def merge(self, kernel: str, partials: Buffer) -> None:
        programs, _, columns = partials.shape  # windows, and other ranks, leave one column for each channel
        count = programs * columns // self.channels
        tile, scalars = channel_tiling.merge(count), record(**self._channel_scalars(columns), partials=count)
        grid, tensors = cdiv(self.channels, tile.cols), self._tensors(kernel, partials)
        add_launch(self.plan, _KERNELS[kernel], grid, tile, tensors, scalars, Config(self.compute))

    def apply(self, kernel: str) -> None:
        tile = self.resident or channel_tiling.apply(self.view, self.plane, self.traffic)
        self._stream(kernel, tile, cdiv(self.positions, tile.rows * tile.pieces))


def _unaligned_mask(plan: Plan[ChannelBuffers], options: ChannelOptions) -> Buffer | None:
    """Take the call's mask from it, if its bytes do not each belong to one program. It then needs a pass of its own."""
    mask = plan.buffers.mask
    if mask is None or mask_is_aligned(plan.buffers.leading.shape, options.channels_last):
        return None
    plan.buffers.mask = None
    return mask


def _mask_pass(plan: Plan[ChannelBuffers], kernel: JITFunction, mask: Buffer, **tensors: Buffer | None) -> None:
    tile, like = channel_tiling.MASK_PASS, plan.buffers.leading
    scalars, config = record(elements=multiple(math.prod(like.shape))), Config(TYPES[compute_dtype(like.dtype)])
    add_launch(plan, kernel, cdiv(mask.shape[0], tile.rows), tile, record(mask=mask, **tensors), scalars, config)


def channel_forward(plan: Plan[ChannelBuffers], options: ChannelOptions) -> None:
    tensors, mask = plan.buffers, _unaligned_mask(plan, options)
    kernels = _Channels(plan, options, options.training and tensors.moments is None and tensors.own_moments is None)
    if kernels.resident:
        kernels.apply("channel_forward")
    else:
        forward_in_steps(plan, options, kernels)
    if mask:
        _mask_pass(plan, relu_masks.store_mask, mask, output=tensors.output)


def channel_backward(plan: Plan[ChannelBuffers], options: ChannelOptions) -> None:
    tensors = plan.buffers
    if mask := _unaligned_mask(plan, options):
        channel_view(plan, options)  # makes d_output dense
        assert tensors.d_output is not None
        shape, dtype = tensors.d_output.shape, tensors.d_output.dtype
        if tensors.d_residual is not None and tensors.d_residual.dtype == dtype:
            d_masked, tensors.d_residual = tensors.d_residual, None
        else:
            d_masked = plan.allocate(formatted(shape, dtype, options.channels_last))
        _mask_pass(plan, relu_masks.apply_mask, mask, d_output=tensors.d_output, d_masked=d_masked)
        tensors.d_output, options = d_masked, options._replace(activation=None)
    kernels = _Channels(plan, options, backward_reduces(plan, options))
    if kernels.resident:
        kernels.apply("channel_backward")
    else:
        backward_in_steps(plan, options, kernels)
