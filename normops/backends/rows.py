"""A row norm as the kernels see it: its buffers, their view as rows, and the arguments of a native kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..families.family import Feature
from ..families.rows.declaration import PER_SAMPLE, RowOptions, drop_below, features, keep_scale, sample_dims
from .arguments import NO_SHAPE, LaunchShape, add_launch
from .buffers import Buffer, Matrix
from .plan import Plan
from .views import collapse, make_dense, present

READ = ("input", "residual", "gate", "d_output", "d_sum", "unscaled")  # the tensors of the input's size
WRITTEN = ("output", "quantized", "sum", "d_input", "d_residual", "d_gate")
_MODULATION = (*PER_SAMPLE, *[f"d_{name}" for name in PER_SAMPLE])
_VECTORS = ("weight", "bias", "mean", "rstd")
# The options that the kernels learn of through the buffers, the view or a derived value. Any other needs a field.
_ROW_OPTIONS_IMPLIED = frozenset(
    {"first", "last", "input_dtype", "out_dtype", "residual_dtype", "sum_dtype", "dropout_p", "channels_last"}
    | {"gate_activation", "quantize_dtype"}
)


@dataclass
class RowBuffers:
    """The inputs and outputs of the row ops, and their scratch. One that a call lacks is None."""

    input: Buffer
    residual: Buffer | None = None
    weight: Buffer | None = None
    bias: Buffer | None = None
    scale: Buffer | None = None
    shift: Buffer | None = None
    gate: Buffer | None = None
    seed: Buffer | None = None
    input_scale: Buffer | None = None
    static_scale: Buffer | None = None
    unscaled: Buffer | None = None
    output: Buffer | None = None
    quantized: Buffer | None = None
    quantized_scale: Buffer | None = None
    sum: Buffer | None = None
    mean: Buffer | None = None
    rstd: Buffer | None = None
    d_output: Buffer | None = None
    d_sum: Buffer | None = None
    d_input: Buffer | None = None
    d_residual: Buffer | None = None
    d_weight: Buffer | None = None
    d_bias: Buffer | None = None
    d_scale: Buffer | None = None
    d_shift: Buffer | None = None
    d_gate: Buffer | None = None
    d_input_scale: Buffer | None = None
    partials: Buffer | None = None  # each program's part of the parameters' gradients
    projections: Buffer | None = None  # the sums along each row that is too wide for one program

    @property
    def leading(self) -> Buffer:
        """The buffer that gives the call its shape, dtype and device."""
        return self.input

    def is_empty(self) -> bool:
        """Whether there is nothing to compute, so that every output is zeros."""
        return 0 in self.input.shape


class RowView(NamedTuple):
    """Each full-size tensor as `rows` rows of `width` elements.

    Rows come in runs of `split`, or all in one run if that is None. Within a run they are `Matrix.row` elements apart,
    and the runs are `Matrix.outer` apart. The queries of a packed [tokens, 3, heads, width] tensor have split = heads:

        memory   | q0 q1 q2 | k0 k1 k2 | v0 v1 v2 | q0 q1 q2 | k0 ...
        row      |<>|
        outer    |<------------------------------>|
    """

    rows: int
    width: int
    split: int | None
    rows_per_sample: int | None  # rows that share a row of scale, shift and input_scale; None if each has its own
    transposed: bool  # neighbouring rows, not neighbouring columns, are adjacent in memory
    matrices: dict[str, Matrix]

    def mixes_dtypes(self) -> bool:
        return len({matrix.data.dtype for matrix in self.matrices.values()}) > 1


def row_view(plan: Plan[RowBuffers], options: RowOptions, can_transpose: bool) -> RowView:
    """Find the split of the batch dimensions that suits the most tensors, and stage the others."""
    make_dense(plan, _VECTORS)
    shape = plan.buffers.input.shape
    across = list(range(options.first, options.last))
    batch = [dim for dim in range(len(shape)) if dim not in across]
    rows, width = math.prod(shape[dim] for dim in batch), math.prod(shape[dim] for dim in across)
    can_transpose = can_transpose and options.quantize_dtype is None
    transposed = can_transpose and width > 1 and math.prod(shape[options.last :]) > 1 and not options.channels_last
    order = None if transposed else batch + across

    names, modulation, rows_per_sample = present(plan, READ + WRITTEN), present(plan, _MODULATION), None
    samples = sample_dims(getattr(plan.buffers, modulation[0]).shape, shape, options) if modulation else len(batch)
    if samples == len(batch):
        names += modulation
    else:
        rows_per_sample = math.prod(shape[dim] for dim in batch[samples:])

    def matrix(name: str, cut: int) -> Matrix | None:
        buffer = getattr(plan.buffers, name)
        pad = len(shape) - len(buffer.shape)
        own, strides = (1,) * pad + buffer.shape, (0,) * pad + buffer.strides
        outer = collapse(own, strides, batch[:cut], 0)
        row = collapse(own, strides, batch[cut:], width if name in names else 0)
        col = collapse(own, strides, across, 1)
        if outer is None or row is None or col is None or (row if transposed and name in names else col) != 1:
            return None
        return Matrix(buffer, outer, row, col)

    def staged_matrix(name: str, cut: int, order: Sequence[int] | None) -> Matrix:
        if matrix(name, cut) is None:
            pad = len(shape) - len(getattr(plan.buffers, name).shape)
            plan.stage(name, order and [dim - pad for dim in order if dim >= pad])
        found = matrix(name, cut)
        assert found is not None
        return found

    # The batch dimensions before the cut number the runs, and those from it on number the rows of a run.
    tried: dict[int, dict[str, Matrix | None]] = {}
    for cut in [options.first] if transposed else range(max(1, len(batch))):
        tried[cut] = {name: matrix(name, cut) for name in names}
        if all(tried[cut].values()):
            break
    else:
        cut = max(tried, key=lambda cut: sum(map(bool, tried[cut].values())))
    matrices = {name: found or staged_matrix(name, cut, order) for name, found in tried[cut].items()}
    if rows_per_sample is not None:
        matrices |= {name: staged_matrix(name, samples or 0, batch + across) for name in modulation}
    split = math.prod(shape[dim] for dim in batch[cut:]) if cut or transposed else None
    return RowView(rows, width, split, rows_per_sample, transposed, matrices)


def launch_rows(
    plan: Plan[RowBuffers], part: str, kernel: str, view: RowView, options: RowOptions, shape: LaunchShape = NO_SHAPE
) -> None:
    """Add a launch of one of a library's row kernels to the plan."""
    values = {
        **vars(plan.buffers),
        **view.matrices,
        **{name: value for name, value in zip(options._fields, options) if name not in _ROW_OPTIONS_IMPLIED},
        **shape._asdict(),
        "rows": view.rows,
        "width": view.width,
        "split": view.split or 0,
        "rows_per_sample": view.rows_per_sample or 0,
        "mixed": view.mixes_dtypes(),
        "dropout": options.dropout_p > 0,
        "sigmoid_gate": options.gate_activation == "sigmoid",
        "keep_scale": keep_scale(options.dropout_p),
        "drop_below": drop_below(options.dropout_p),
    }
    add_launch(plan, part, "row", kernel, values)


def refuse_unfused(plan: Plan[RowBuffers], options: RowOptions, backend: str, fused: frozenset[Feature]) -> None:
    """The public functions compose what a back end does not fuse. A direct call of its op cannot."""
    if missing := [feature for feature in features(plan.buffers, options) if feature not in fused]:  # type: ignore[arg-type]
        raise NotImplementedError(f"the {backend} back end's ops do not fuse {', '.join(missing)}")
