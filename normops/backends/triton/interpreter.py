"""Run a kernel under TRITON_INTERPRET=1, with the rounding errors that it would have on a GPU."""

import dataclasses
import threading
from typing import Any
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter

from ..._compat import interpreter_patching_once

_LOCK = threading.Lock()  # the interpreter keeps its state in globals
_TRITON_CAST = interpreter.InterpreterBuilder.cast_impl
_TRITON_BINARY_OP = interpreter.InterpreterBuilder.binary_op


def _sum_in_a_tree(reduction: Any, tile: Any) -> Any:
    """numpy adds along any axis but the last serially, and so loses digits that a GPU keeps."""
    values = tile.handle.data
    while values.shape[reduction.axis] > 1:
        values = numpy.add(*numpy.split(values, 2, reduction.axis))
    return reduction.to_tensor(values if reduction.keep_dims else values.squeeze(reduction.axis), tile.dtype)


def _fused_multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    """The interpreter rounds the product, which a GPU does not."""
    return interpreter.TensorHandle(
        (x.data.astype(numpy.longdouble) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
    )


def _cast_to_nearest_even(builder: Any, source: Any, target: Any) -> Any:
    """The interpreter truncates to bfloat16, where a GPU rounds. It holds bfloat16 as uint16, which numpy has."""
    if target.scalar != tl.bfloat16 or not source.dtype.scalar.is_floating() or source.dtype.scalar == tl.bfloat16:
        return _TRITON_CAST(builder, source, target)
    rounded = torch.from_numpy(numpy.array(source.data)).to(torch.bfloat16)
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _apply_binary_op(builder: Any, lhs: Any, rhs: Any, op: Any) -> Any:
    """The interpreter gives a comparison its operands' dtype, and so broadcasts a scalar mask as numbers."""
    result = _TRITON_BINARY_OP(builder, lhs, rhs, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def interpret(kernel: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    builder = interpreter.interpreter_builder
    # numpy would warn of arithmetic in masked lanes, and autograd of the interpreter's copies into the tensors.
    with (
        _LOCK,
        numpy.errstate(all="ignore"),
        torch.inference_mode(),
        mock.patch.object(interpreter.ReduceOps, "sum", _sum_in_a_tree),
        mock.patch.object(interpreter.InterpreterBuilder, "create_fma", _fused_multiply_add),
        mock.patch.object(interpreter.InterpreterBuilder, "cast_impl", _cast_to_nearest_even),
        mock.patch.object(interpreter.InterpreterBuilder, "binary_op", _apply_binary_op),
        interpreter_patching_once(),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        kernel[(programs,)](*arguments)
