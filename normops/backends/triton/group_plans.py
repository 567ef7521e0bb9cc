"""Plan GroupNorm and InstanceNorm as launches of the Triton kernels."""

import dataclasses
import math
from dataclasses import dataclass

from triton import JITFunction, cdiv, next_power_of_2

from ...families.groups.declaration import GroupOptions
from ...families.layouts import compute_dtype
from ..buffers import Buffer
from ..groups import GroupBuffers, group_view
from ..plan import Plan
from . import group_tiling, launch
from .channel_plans import ChannelConfig
from .group_tiling import Sample
from .kernels import group_backward as backward_kernels
from .kernels import group_forward as forward_kernels
from .kernels.channel_forward import channel_moments
from .launch import Argument, multiple
from .planning import TYPES, Config, Size, add_launch, divisor, record, size, traffic_of
from .tiling import Tiling

_APPLIED = "input weight bias scale shift stats"  # the tensors from which a kernel works out the pre-activation


@dataclass(frozen=True)
class GroupConfig(ChannelConfig):
    span: Size = 1  # the columns that a group takes, in a tile of whole groups
    padded: bool = False  # a group has not exactly that many channels
    merges_groups: bool = False  # the backward's merge has results for each sample, and not only for the batch
    parameter_cols: Size = 1


class _Groups:
    """The geometry and the launches that GroupNorm's forward and backward share."""

    def __init__(self, plan: Plan[GroupBuffers], options: GroupOptions) -> None:
        self.plan, self.options, self.card = plan, options, launch.card(plan.device)
        self.view = view = group_view(plan, options)
        self.group_size = view.channels // view.groups
        self.count = self.group_size * view.plane  # the values in a group
        self.sample = Sample(view.plane, view.channels, planar=view.plane > 1 and not view.channels_last)
        self.traffic = traffic_of([plan.buffers.input, plan.buffers.d_output], [], options.activation is not None)
        self.compute = TYPES[compute_dtype(plan.buffers.input.dtype)]
        self.resident = group_tiling.resident(self.sample, view.batch, self.group_size, self.traffic)

    def tensors(self, names: str, **scratch: Buffer | None) -> Argument:
        """A kernel is given only the tensors that it uses. BatchNorm's steps also ask for three that it never has."""
        given = {name: getattr(self.plan.buffers, name) for name in names.split()}
        return record(**given | scratch, residual=None, mask=None, seen=None)

    def _column_scalars(self, sample: Sample, channels: int) -> dict[str, Argument]:
        """Which channel each column of a sample belongs to."""
        repeats = sample.columns // channels
        return {
            "batch": self.view.batch,
            "channels": multiple(channels),
            "columns": multiple(sample.columns),
            "repeats": repeats,
            "repeated": divisor(channels, math.gcd(channels, 8)) if repeats > 1 else None,
            **dict.fromkeys(["plane", "windows", "channel_columns"]),
        }

    def _group_scalars(self) -> dict[str, Argument]:
        strides = {name: matrix.row for name, matrix in self.view.modulation.items()}
        return {
            "groups": self.view.groups,
            "group_size": divisor(self.group_size, math.gcd(self.group_size, 8)),
            "scale_stride": multiple(strides["scale"]) if "scale" in strides else None,
            "shift_stride": multiple(strides["shift"]) if "shift" in strides else None,
        }

    def whole_groups(self, tile: Tiling) -> tuple[int, int]:
        """The columns that each group takes in this tile, and the slices of whole groups that a sample then has."""
        span = min(next_power_of_2(self.group_size), tile.cols)
        return span, cdiv(self.view.groups, tile.cols // span)

    def _activation(self, kernel: JITFunction) -> str | None:
        """The moments come before it, so calls that differ in it share their kernel."""
        return None if kernel is channel_moments else self.options.activation

    def _stream(
        self,
        kernel: JITFunction,
        sample: Sample,
        tile: Tiling,
        programs: int,
        tensors: Argument,
        scalars: dict[str, Argument],
    ) -> None:
        """Launch a kernel that reads the input."""
        span = self.whole_groups(tile)[0] if self.resident else 1
        padded = self.resident is not None and span != self.group_size
        adjacent = sample.positions if sample.planar else self.group_size if padded else sample.columns
        config = GroupConfig(
            self.compute,
            paired=adjacent % 2 == 0,
            planar=sample.planar,
            per_sample=True,
            resident=self.resident is not None,
            activation=self._activation(kernel),
            span=size(span),
            padded=padded,
        )
        positions = multiple(sample.positions) if sample.planar else sample.positions
        numbers = record(**scalars, positions=positions, negative_slope=self.options.negative_slope)
        add_launch(self.plan, kernel, programs, tile, tensors, numbers, config)

    def _slice_scalars(self, sample: Sample, tile: Tiling) -> tuple[int, dict[str, Argument]]:
        sample_slices = cdiv(sample.columns, tile.cols)
        slices = self.view.batch * sample_slices
        return slices, {"slices": divisor(slices), "sample_slices": divisor(sample_slices)}

    def reduce(self, kernel: JITFunction, names: str, rows: int, by_channel: Sample) -> Buffer:
        """Launch a reduction, and give its partial results: [programs, rows, batch * channels]."""
        sample, channels = group_tiling.with_full_pieces(by_channel), by_channel.columns
        tile = group_tiling.reduce(sample, self.traffic, self.card, self._activation(kernel))
        slices, scalars = self._slice_scalars(sample, tile)
        programs = group_tiling.programs(tile, cdiv(sample.positions, tile.rows * tile.pieces), slices, self.card)
        partials = self.plan.scratch(programs * sample.columns // channels, rows, self.view.batch * channels)
        scalars |= self._column_scalars(sample, channels) | {"stride": divisor(programs * tile.rows, min(8, tile.rows))}
        scalars |= {} if kernel is channel_moments else self._group_scalars()
        self._stream(kernel, sample, tile, programs * slices, self.tensors(names, partials=partials), scalars)
        return partials

    def apply(self, kernel: JITFunction, tensors: Argument) -> None:
        sample = group_tiling.with_full_pieces(self.sample)
        tile = group_tiling.apply(sample, self.traffic)
        slices, scalars = self._slice_scalars(sample, tile)
        scalars |= self._column_scalars(sample, self.view.channels) | self._group_scalars()
        self._stream(kernel, sample, tile, cdiv(sample.positions, tile.rows * tile.pieces) * slices, tensors, scalars)

    def apply_resident(self, kernel: JITFunction, tile: Tiling, programs: int, tensors: Argument) -> None:
        """Launch `programs` programs on each slice of whole groups."""
        _, slices = self.whole_groups(tile)
        scalars = self._column_scalars(self.sample, self.view.channels) | self._group_scalars()
        scalars |= {"sample_slices": divisor(slices), "stride": programs if programs < self.view.batch else None}
        scalars |= {"count": self.count, "inverse_count": 1 / self.count, "eps": self.options.eps}
        scalars |= {"keeps_stats": int(self.plan.buffers.stats is not None)}
        self._stream(kernel, self.sample, tile, programs * slices, tensors, scalars)

    def merge_moments(self, partials: Buffer, moments: Buffer | None) -> None:
        programs, _, columns = partials.shape
        all_groups = self.view.batch * self.view.groups
        group_columns = columns // all_groups
        scalars = record(
            batch=self.view.batch,
            groups=self.view.groups,
            channels=all_groups,
            columns=columns,
            channel_columns=divisor(group_columns),
            plane=divisor(group_columns),
            partials=programs * group_columns,
            eps=self.options.eps,
            keeps_stats=1,
        )
        tile, kernel = group_tiling.merge_moments(programs * group_columns), forward_kernels.merge_group_moments
        tensors = self.tensors("stats", partials=partials, moments=moments)
        add_launch(self.plan, kernel, cdiv(all_groups, tile.cols), tile, tensors, scalars, Config(self.compute))

    def _batch_scalars(self, programs: int, batch: int) -> dict[str, Argument]:
        """For a sum over the programs and the samples of [programs, 2, batch * channels]."""
        scalars = self._column_scalars(self.sample, self.view.channels)
        return scalars | {"batch": batch, "samples": divisor(batch), "terms": programs * batch, "count": self.count}

    def move_running_stats(self, moments: Buffer) -> None:
        tile, kernel = group_tiling.RUNNING_STATS, forward_kernels.instance_running_stats
        tensors = self.tensors("running_mean running_var", moments=moments)
        scalars = record(**self._batch_scalars(1, self.view.batch), momentum=self.options.momentum)
        add_launch(self.plan, kernel, cdiv(self.view.channels, tile.cols), tile, tensors, scalars, Config(self.compute))

    def merge_sums(self, partials: Buffer, tensors: Argument, merges_groups: bool) -> None:
        buffers, (programs, _, columns) = self.plan.buffers, partials.shape
        batch, parameter_cols = columns // self.view.channels, group_tiling.PARAMETER_COLS
        if merges_groups:
            tile = group_tiling.merge_sums(programs, self.group_size)
        else:
            tile = group_tiling.merge_batch(programs * batch)
        span, slices = self.whole_groups(tile)
        parameter_programs = cdiv(self.view.channels, parameter_cols) if buffers.d_weight or buffers.d_bias else 0
        scalars = self._batch_scalars(programs, batch) | {"parameter_programs": parameter_programs}
        scalars |= self._group_scalars() | {"sample_slices": divisor(slices), "partials": programs}
        config = GroupConfig(
            self.compute,
            span=size(span),
            padded=span != self.group_size,
            merges_groups=merges_groups,
            parameter_cols=size(parameter_cols),
        )
        grid = parameter_programs + batch * slices * merges_groups
        add_launch(self.plan, backward_kernels.merge_group_sums, grid, tile, tensors, record(**scalars), config)


def group_forward(plan: Plan[GroupBuffers], options: GroupOptions) -> None:
    kernels, buffers = _Groups(plan, options), plan.buffers
    view = kernels.view
    moments = buffers.running_mean and plan.scratch(2, view.batch, view.groups)  # each sample's mean and variance
    if kernels.resident:
        # Inference runs the kernel of training, with its statistics masked off. One of its own could round otherwise.
        assert buffers.output is not None
        stats = buffers.stats or dataclasses.replace(buffers.output, dtype=compute_dtype(buffers.input.dtype))
        tensors = kernels.tensors(f"{_APPLIED} output", stats=stats, moments=moments)
        kernels.apply_resident(forward_kernels.group_forward, kernels.resident, view.batch, tensors)
    else:
        buffers.stats = buffers.stats or plan.scratch(2, view.batch, view.groups)
        # The planes of a group follow one another, so the reduction takes them as one.
        sample = Sample(kernels.count, view.groups, planar=True) if kernels.sample.planar else kernels.sample
        kernels.merge_moments(kernels.reduce(channel_moments, "input", 3, sample), moments)
        kernels.apply(forward_kernels.group_forward, kernels.tensors(f"{_APPLIED} output"))
    if moments:
        kernels.move_running_stats(moments)


def group_backward(plan: Plan[GroupBuffers], options: GroupOptions) -> None:
    kernels, buffers = _Groups(plan, options), plan.buffers
    view, parameters = kernels.view, buffers.d_weight or buffers.d_bias
    if tile := kernels.resident:
        _, slices = kernels.whole_groups(tile)
        programs = group_tiling.backward_programs(tile, view.batch, slices, kernels.card) if parameters else view.batch
        partials = plan.scratch(programs, 2, view.channels) if parameters and programs > 1 else None
        names = f"{_APPLIED} d_output d_input d_scale d_shift {'' if partials else 'd_weight d_bias'}"
        kernel = backward_kernels.resident_group_backward
        kernels.apply_resident(kernel, tile, programs, kernels.tensors(names, partials=partials))
        if partials:
            kernels.merge_sums(partials, kernels.tensors("d_weight d_bias", partials=partials, scale=None), False)
        return
    partials = kernels.reduce(backward_kernels.group_sums, f"{_APPLIED} d_output", 2, kernels.sample)
    means = buffers.d_input and plan.scratch(2, view.batch, view.groups)
    names = "weight bias scale stats d_weight d_bias d_scale d_shift"
    tensors = kernels.tensors(names, partials=partials, means=means, shift=None)
    kernels.merge_sums(partials, tensors, bool(means or buffers.d_scale or buffers.d_shift))
    if means:
        kernels.apply(backward_kernels.group_backward, kernels.tensors(f"{_APPLIED} d_output d_input", means=means))
