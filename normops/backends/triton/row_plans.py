"""Plan LayerNorm and RMSNorm as launches of the Triton kernels."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from triton import JITFunction, cdiv

from ...families.layouts import compute_dtype
from ...families.rows.declaration import PER_SAMPLE, RowOptions, drop_below, keep_scale
from ...families.rows.quantization import RANGES
from ..buffers import Buffer, Matrix
from ..plan import Plan
from ..rows import READ, WRITTEN, RowBuffers, row_view
from . import launch, row_tiling, tiling, widths
from .kernels import row_backward as backward_kernels
from .kernels import row_forward as forward_kernels
from .launch import Argument, Constant, multiple
from .planning import TYPES, Config, Size, add_launch, divisor, record, size, traffic_of, with_tiling
from .tiling import Tiling

# These have no wide loads, and each element would need its own address arithmetic if their size were not compiled in.
_SMALL_ODD_PLANES = [side * side for side in range(3, 16, 2)]
_PARTIAL_ALIGNMENT = 8  # rows of partial sums are padded to this, so that one kernel adds them at any width
_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2, torch.int8: None}
_EXACT_SUMS = {torch.bfloat16: 2**16, torch.float16: 2**13}  # so many copies of a value add up exactly in float32
_CONVERTS_INT8, _CONVERTS_FLOAT8 = 72, 89  # the first architectures with an instruction for it


@dataclass(frozen=True)
class QuantizedType:
    largest: float
    mantissa_bits: int | None  # None for int8
    has_instruction: bool  # else the kernel rounds to it by arithmetic


@dataclass(frozen=True)
class RowConfig(Config):
    center: bool = False
    dropout: bool = False
    offset_weight: bool = False
    sigmoid_gate: bool = False
    interpreted: bool = launch.INTERPRETED  # the interpreter runs no PTX
    rough_mean: bool = False  # the mean is not corrected by that of the remainder
    quantized: QuantizedType | None = None
    block: Size = 0  # the columns that share a scale; 0 for a whole row
    reaches_add: bool = False  # the backward needs the gradient of h
    round_to: tl.dtype | None = None
    transposed: bool = False
    full_pieces: int = 0  # these need no mask on their columns
    sliced: bool = False  # a tile is narrower than a row
    thread_rows: Size = 1  # neighbouring rows that a thread holds
    reloads_parameters: bool = False  # no registers are left to hold the weight from row to row
    column_sums: "RowConfig | None" = None  # of the backward's programs that sum d_weight and d_bias over a few rows


class _Rows:
    """The geometry and the arguments that the row kernels share."""

    def __init__(self, plan: Plan[RowBuffers], options: RowOptions) -> None:
        self.plan, self.options = plan, options
        self.view = view = row_view(plan, options, can_transpose=True)
        per_row = PER_SAMPLE if view.rows_per_sample is None else ()
        # A thread holds as many bytes of a quantised y as elements of the input, so those do not shape the tile.
        stored = [name for name in WRITTEN if name != "quantized"]
        read, written = ([getattr(plan.buffers, name) for name in names] for names in (READ + per_row, stored))
        fused = options.dropout_p > 0 or any(name in view.matrices for name in ("gate", *PER_SAMPLE))
        self.traffic = traffic_of(read, written, fused)
        # Transposed, the width has no part in the loads.
        self.width = widths.classify(view.width, 1 if view.transposed else self.traffic.vector)
        self.thread_rows = math.gcd(view.split or 1, self.traffic.vector) if view.transposed else 1

    def _tensors(self, tile: Tiling, scratch: dict[str, Buffer | None]) -> Argument:
        # A kernel whose tile is exactly a row serves no other width, so it may as well know the usual row stride.
        exact = not self.width.general and self.view.width == tile.cols * tile.pieces
        known = _SMALL_ODD_PLANES if self.view.transposed else [self.view.width] if exact else []

        def stride(value: int) -> Any:  # a kernel's Matrix holds these in place of integers
            if value == 1 or value in known:
                return Constant(value)
            return multiple(value, value if self.view.transposed else math.gcd(value, self.width.alignment))

        matrices = {
            name: Matrix(self._pointer(matrix.data), stride(matrix.outer), stride(matrix.row), stride(matrix.col))
            for name, matrix in self.view.matrices.items()
        }
        return record(**vars(self.plan.buffers) | matrices | scratch)

    def _pointer(self, buffer: Buffer) -> Buffer:
        """A quantised tensor is bytes. Told of more alignment, the compiler would lay it out unlike the input."""
        if buffer.dtype not in RANGES:
            return buffer
        return dataclasses.replace(buffer, dtype=torch.uint8, alignment=self.traffic.vector)

    def _quantized_type(self) -> QuantizedType | None:
        if (dtype := self.options.quantize_dtype) is None:
            return None
        converts = launch.card(self.plan.device).arch >= (_CONVERTS_INT8 if dtype == torch.int8 else _CONVERTS_FLOAT8)
        return QuantizedType(RANGES[dtype][1], _MANTISSA_BITS[dtype], converts)

    def _rough_mean_will_do(self) -> bool:
        """y is quantised, and a constant row has an exact sum in float32, so that it still gives the bias."""
        h = self.plan.buffers.sum or self.plan.buffers.input
        return self.options.quantize_dtype is not None and self.view.width <= _EXACT_SUMS.get(h.dtype, 0)

    @property
    def reaches_add(self) -> bool:
        buffers = self.plan.buffers
        return bool(buffers.d_input or buffers.d_residual or buffers.d_input_scale)

    def _scalars(self, programs: int) -> Argument:
        view, options = self.view, self.options

        def runs_of(rows: int | None) -> Argument:
            return rows and divisor(rows, math.gcd(rows, self.thread_rows))

        return record(
            rows=multiple(view.rows, self.thread_rows),
            width=multiple(view.width, self.width.alignment),
            inverse_width=1 / view.width,
            split=runs_of(view.split),
            rows_per_sample=runs_of(view.rows_per_sample),
            programs=programs,
            keeps_mean=int(self.plan.buffers.mean is not None),
            keeps_rstd=int(self.plan.buffers.rstd is not None),
            partial_stride=multiple(self.partial_stride),
            eps=options.eps,
            weight_offset=options.weight_offset,
            residual_scale=Constant(1) if options.residual_scale == 1 else options.residual_scale,
            keep_scale=keep_scale(options.dropout_p),
            drop_below=drop_below(options.dropout_p),
        )

    @property
    def partial_stride(self) -> int:
        return cdiv(self.view.width, _PARTIAL_ALIGNMENT) * _PARTIAL_ALIGNMENT

    @property
    def compute(self) -> tl.dtype:
        return TYPES[compute_dtype(self.plan.buffers.input.dtype)]

    def make_placeholder(self, output: Buffer) -> Buffer:
        """Return an output as a pointer to the compute type, for a parameter that the launch does not access."""
        return dataclasses.replace(output, dtype=compute_dtype(self.plan.buffers.input.dtype))

    def slices(self, tile: Tiling) -> int:
        return cdiv(self.view.width, tile.cols * tile.pieces)

    def launch(
        self,
        kernel: JITFunction,
        tile: Tiling,
        grid: int,
        programs: int = 1,
        scratch: dict[str, Buffer | None] | None = None,
        column_tile: Tiling | None = None,
    ) -> None:
        options = self.options
        config = RowConfig(
            self.compute,
            paired=max(self.thread_rows, self.width.alignment) > 1,
            center=options.center,
            dropout=options.dropout_p > 0,
            offset_weight=options.weight_offset != 0,
            sigmoid_gate=options.gate_activation == "sigmoid" and "gate" in self.view.matrices,
            quantized=self._quantized_type(),
            rough_mean=kernel is forward_kernels.row_forward and self._rough_mean_will_do(),
            block=size(options.block),
            round_to=options.round_to and TYPES[options.round_to],
            transposed=self.view.transposed,
            full_pieces=row_tiling.full_pieces(tile, self.width),
        )
        if column_tile:
            column_config = with_tiling(dataclasses.replace(config, full_pieces=0), column_tile)
            config = dataclasses.replace(config, column_sums=column_config)
        if kernel is backward_kernels.row_backward:
            config = dataclasses.replace(
                config,
                reaches_add=self.reaches_add,
                sliced=self.slices(tile) > 1,
                thread_rows=size(self.thread_rows),
                reloads_parameters=row_tiling.reloads_parameters(tile, "input_scale" in self.view.matrices),
            )
        add_launch(self.plan, kernel, grid, tile, self._tensors(tile, scratch or {}), self._scalars(programs), config)


def row_forward(plan: Plan[RowBuffers], options: RowOptions) -> None:
    rows = _Rows(plan, options)
    tile = row_tiling.forward(rows.width, rows.view.transposed, rows.traffic, launch.card(plan.device), options.block)
    kernel = forward_kernels.row_forward if rows.slices(tile) == 1 else forward_kernels.wide_row_forward
    # Inference runs the kernel of training, with its statistics masked off. A kernel of its own could round otherwise.
    buffers = plan.buffers
    unused = buffers.output and rows.make_placeholder(buffers.output)
    statistics = {"mean": (buffers.mean or unused) if options.center else None, "rstd": buffers.rstd or unused}
    rows.launch(kernel, tile, cdiv(rows.view.rows, tile.rows), scratch=statistics)


def row_backward(plan: Plan[RowBuffers], options: RowOptions) -> None:
    rows, tensors, card = _Rows(plan, options), plan.buffers, launch.card(plan.device)
    view = rows.view
    tile = row_tiling.backward(rows.width, view.transposed, rows.thread_rows, options.center, rows.traffic, card)
    slices, samples = rows.slices(tile), view.rows // (view.rows_per_sample or view.rows)
    programs = tiling.programs(tile, cdiv(view.rows // samples, tile.rows), slices * samples, card)

    scratch: dict[str, Buffer | None] = {"projections": None, "grad_projections": None}
    if slices > 1 and rows.reaches_add:
        scratch["projections"] = plan.scratch(view.rows)
        scratch["grad_projections"] = plan.scratch(view.rows) if options.center else None
        first = row_tiling.projections(view.transposed, rows.thread_rows, rows.traffic)
        rows.launch(backward_kernels.row_projections, first, cdiv(view.rows, first.rows), scratch=scratch)

    # Each gradient is summed over runs of partial sums: (runs, length). The backward itself stores a run of one.
    runs = dict.fromkeys(["weight", "bias"], (1, samples * programs))
    column_tile, column_programs = None, 0
    if slices == 1 and not (view.transposed or view.rows_per_sample) and (tensors.d_weight or tensors.d_bias):
        column_tile = row_tiling.column_sums(tile, rows.traffic)
        if programs > 1 and view.rows <= max(row_tiling.FEW_ROWS, column_tile.rows):
            column_programs, runs = cdiv(view.width, column_tile.cols), dict.fromkeys(runs, (1, 1))
    runs |= dict.fromkeys(PER_SAMPLE if view.rows_per_sample else [], (samples, programs))
    # For a run of one, the same kernel never writes to the partial sums, so they need no memory of their own.
    partials = {
        name: plan.scratch(groups * count, rows.partial_stride) if count > 1 else rows.make_placeholder(total)
        for name, (groups, count) in runs.items()
        if (total := getattr(tensors, f"d_{name}")) is not None
    }
    scratch |= {f"{name}_partials": partials.get(name) for name in ("weight", "bias", *PER_SAMPLE)}
    grid = slices * samples * programs + column_programs
    rows.launch(backward_kernels.row_backward, tile, grid, programs, scratch, column_tile)

    last = row_tiling.add_partials(card.processors * tile.per_processor // slices)
    for groups, count in dict.fromkeys(runs[name] for name in partials):
        if count > 1:
            names = [name for name in partials if runs[name] == (groups, count)]
            gradients = record(
                partials=tuple(partials[name] for name in names),
                totals=tuple(getattr(tensors, f"d_{name}") for name in names),
            )
            scalars = record(count=count, width=view.width, partial_stride=multiple(rows.partial_stride))
            grid = len(names) * groups * cdiv(view.width, last.cols)
            add_launch(plan, backward_kernels.add_partials, grid, last, gradients, scalars, Config(rows.compute))
