"""Dtypes and memory layouts, as every family sees them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat import guard_or_false

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that the arithmetic runs in."""
    if dtype in [torch.float16, torch.bfloat16]:
        return torch.float32
    return promote_types(dtype, torch.float32) if dtype != torch.float64 else dtype


def promote_types(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """`torch.promote_types`, which an export records as a node even if the dtypes are equal."""
    return first if first == second else torch.promote_types(first, second)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`. An export records that even if x has the dtype, and then rejects input of any other dtype."""
    return x if x.dtype == dtype else x.to(dtype)


def is_same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes are known to be equal. A size that depends on data is known to equal only itself."""
    return len(first) == len(second) and all(guard_or_false(a == b) for a, b in zip(first, second))


def is_dense(x: Tensor, order: Sequence[int] | None = None) -> bool:
    """Whether x is known to have the strides that `dense` gives for this `order`."""
    return all(
        guard_or_false(size == 1) or guard_or_false(stride == expected)
        for size, stride, expected in zip(x.shape, x.stride(), dense(x.shape, x.dtype, order).strides)
    )


def is_contiguous(x: Tensor) -> bool:
    """`x.is_contiguous()`, which cannot be traced for a strided tensor with a size that depends on data."""
    if not torch.jit.is_scripting():
        if torch.compiler.is_compiling() and not guard_or_false(x.numel() == 0):
            return is_dense(x)
    return x.is_contiguous()


def is_channels_last(x: Tensor) -> bool:
    """Whether an image or a volume lies in memory as [batch, ..., channels], with or without gaps."""
    if (x.dim() != 4 and x.dim() != 5) or is_contiguous(x):
        return False
    if guard_or_false(x.stride(1) == 0):
        return False
    faster = x.stride(1)
    for dim in [3, 2, 0] if x.dim() == 4 else [4, 3, 2, 0]:
        if not guard_or_false(x.size(dim) == 1):
            if guard_or_false(x.stride(dim) < faster):
                return False
            faster = x.stride(dim)
    return True


class Layout(NamedTuple):
    """What it takes to allocate a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Layout:
    """A layout with no gaps. `order` lists the dimensions from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        size = shape[dim]
        strides[dim] = step
        step = step * ((size or 1) if type(size) is int else torch.sym_max(size, 1))  # type: ignore[assignment]
    return Layout(tuple(shape), tuple(strides), dtype)


def dense_like(x: Tensor | None) -> Layout | None:
    return None if x is None else dense(x.shape, x.dtype)


def format_order(rank: int, channels_last: bool) -> list[int] | None:
    """The `order` of a memory format."""
    return [0, *range(2, rank), 1] if channels_last else None


def formatted(shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> Layout:
    """A dense layout, contiguous or channels-last."""
    return dense(shape, dtype, format_order(len(shape), channels_last))
