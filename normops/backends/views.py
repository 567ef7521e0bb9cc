"""The steps that the families share in seeing an input as their kernels do. A tensor is copied only if it must be."""

from collections.abc import Sequence

from ..families.layouts import dense, format_order
from .plan import Plan


def collapse(shape: Sequence[int], strides: Sequence[int], dims: Sequence[int], default: int) -> int | None:
    """The one stride that walks `dims` in order: `default` if they hold one element, None if there is none."""
    stride: int | None = None
    for dim in dims:
        if shape[dim] > 1:
            if stride is not None and stride != strides[dim] * shape[dim]:
                return None
            stride = strides[dim]
    return default if stride is None else stride


def present(plan: Plan, names: Sequence[str]) -> list[str]:
    return [name for name in names if getattr(plan.buffers, name, None) is not None]


def make_dense(plan: Plan, names: Sequence[str]) -> None:
    """Stage those of these tensors that are not contiguous."""
    for name in present(plan, names):
        buffer = getattr(plan.buffers, name)
        if collapse(buffer.shape, buffer.strides, range(len(buffer.shape)), 1) != 1:
            plan.stage(name)


def make_formatted(plan: Plan, names: Sequence[str], channels_last: bool) -> None:
    """Stage those of these full-size tensors that are not dense in the memory format of the results."""
    leading = plan.buffers.leading
    order = format_order(len(leading.shape), channels_last)
    wanted = dense(leading.shape, leading.dtype, order).strides
    for name in present(plan, names):
        if any(size > 1 and a != b for size, a, b in zip(leading.shape, getattr(plan.buffers, name).strides, wanted)):
            plan.stage(name, order)
