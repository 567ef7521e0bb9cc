"""The checks that the families share. They run before memory is touched, and raise torch's exception types.

They read only a tensor's shape, dtype and device. An optional tensor that is None passes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat import guard_or_false
from .layouts import FLOATS


def floating_dtype(name: str, dtype: torch.dtype, error: type[Exception] = RuntimeError) -> None:
    if dtype not in FLOATS:
        raise error(f"{name} must be float16, bfloat16, float32 or float64, but is {dtype}")


def floating(name: str, tensor: Tensor | None, input: Tensor) -> None:
    """The tensor is of a floating type, and on the input's device."""
    if tensor is not None:
        floating_dtype(name, tensor.dtype, NotImplementedError if tensor is input else RuntimeError)
        same_device(name, tensor, input)


def same_device(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.device != input.device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} is on {tensor.device} "
            f"and input is on {input.device}"
        )


def _differs(shape: Sequence[int], expected: Sequence[int]) -> bool:
    """Sizes that depend on data pass while tracing. They are checked when the graph runs."""
    return len(shape) != len(expected) or any(guard_or_false(a != b) for a, b in zip(shape, expected))


def same_shape(name: str, tensor: Tensor | None, shape: Sequence[int], of: str) -> None:
    if tensor is not None and _differs(tensor.shape, shape):
        raise RuntimeError(
            f"Expected {name} to be of same shape as {of}, but got {name} of shape {list(tensor.shape)} "
            f"and {of} = {list(shape)}"
        )


def mixes_with_input(name: str, dtype: torch.dtype, input: Tensor) -> None:
    """16-bit and 32-bit types mix; float64 goes with float64 alone."""
    if (dtype == torch.float64) != (input.dtype == torch.float64):
        raise RuntimeError(f"{name} is {dtype} and input is {input.dtype}: float64 mixes with no other type")


def same_precision(name: str, tensor: Tensor | None, input: Tensor) -> None:
    if tensor is not None:
        mixes_with_input(name, tensor.dtype, input)


def can_broadcast(shape: Sequence[int], full: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(full))
    return len(shape) <= len(full) and not any(guard_or_false(a != b) and guard_or_false(a != 1) for a, b in pairs)


def broadcasts(name: str, tensor: Tensor | None, input: Tensor) -> None:
    if tensor is not None and not can_broadcast(tuple(tensor.shape), tuple(input.shape)):
        raise RuntimeError(
            f"{name} of shape {list(tensor.shape)} does not broadcast to input of shape {list(input.shape)}"
        )


def both_or_neither(running_mean: Tensor | None, running_var: Tensor | None) -> None:
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")


def residual(tensor: Tensor | None, input: Tensor) -> None:
    same_shape("residual", tensor, input.shape, "input")
    floating("residual", tensor, input)


def exactly(name: str, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, input: Tensor) -> None:
    """A tensor that one op hands to another is there, with this shape and dtype."""
    if tensor is None or _differs(tensor.shape, shape) or tensor.dtype != dtype:
        found = "None" if tensor is None else f"{tensor.dtype} of shape {list(tensor.shape)}"
        raise RuntimeError(f"{name} must be {dtype} of shape {list(shape)}, but is {found}")
    same_device(name, tensor, input)


def memory_format(input: Tensor, channels_last: bool) -> None:
    if channels_last and len(input.shape) < 3:
        raise ValueError(f"channels_last needs at least 3 dimensions, but input has shape {list(input.shape)}")
