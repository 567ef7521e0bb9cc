"""Plan the row norms on the CPU."""

from ...families.rows.declaration import RowOptions
from .. import native
from ..plan import Plan
from ..rows import RowBuffers, RowView, launch_rows, row_view


def _row_view(plan: Plan[RowBuffers], options: RowOptions) -> RowView:
    """The kernel for channels-first input has the weight options only. Other calls are staged as rows."""
    buffers = plan.buffers
    plain = options.sum_dtype is None and not (buffers.scale or buffers.shift or buffers.gate or buffers.d_sum)
    return row_view(plan, options, can_transpose=plain)


def row_forward(plan: Plan[RowBuffers], options: RowOptions) -> None:
    view = _row_view(plan, options)
    launch_rows(plan, native.HOST, "transposed_forward" if view.transposed else "row_forward", view, options)


def row_backward(plan: Plan[RowBuffers], options: RowOptions) -> None:
    view = _row_view(plan, options)
    launch_rows(plan, native.HOST, "transposed_backward" if view.transposed else "row_backward", view, options)
