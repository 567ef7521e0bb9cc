"""Fill the argument structs in csrc/, which the CPU and the CUDA kernels share.

Nothing is matched by position or left to a default. A field with no value, a value with no field, a value of the
wrong type and a dtype that the library does not list all raise, before any kernel runs.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch

from ..families.layouts import FLOATS
from . import build, native
from .buffers import Buffer, Matrix
from .plan import Packed, Plan, Word


class LaunchShape(NamedTuple):
    """How a CUDA kernel is launched. The CPU kernels divide their work themselves, and get these defaults."""

    threads_x: int = 0
    threads_y: int = 0
    slices: int = 0  # blocks across a row, or across the channels
    programs: int = 0  # blocks for each slice
    packed: bool = False  # a thread moves 16 bytes at once


NO_SHAPE = LaunchShape()
_ELEMENT_TYPES = {
    "Matrix": FLOATS,
    "QuantizedMatrix": (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2),
    "Vector": FLOATS,
    "Int64Vector": (torch.int64,),
    "UInt8Vector": (torch.uint8,),
}


@functools.cache
def _code(library: str, enum: str, value: Hashable) -> int:
    """The library's number for a dtype or an activation: torch.bfloat16 is BFloat16, and "leaky_relu" is LeakyRelu."""
    codes = native.enumerators(library, enum)
    name = str(value).removeprefix("torch.").replace("_", "").lower()
    if name not in codes:
        raise TypeError(f"the {library} library has no code for {value}: its {enum} are {', '.join(codes)}")
    return codes[name]


def _field_words(library: str, field: native.Field, value: object) -> list[Word]:
    kind = field.kind
    if kind in ("Matrix", "QuantizedMatrix"):
        if value is None:
            return [0] * 5
        if isinstance(value, Matrix) and value.data.dtype in _ELEMENT_TYPES[kind]:
            return [value.data, _code(library, "dtypes", value.data.dtype), value.outer, value.row, value.col]
    elif kind in _ELEMENT_TYPES:
        if value is None:
            return [0, 0]
        if isinstance(value, Buffer) and value.dtype in _ELEMENT_TYPES[kind]:
            return [value, _code(library, "dtypes", value.dtype)]
    elif kind == "int64_t" and isinstance(value, int):
        return [int(value)]
    elif kind == "double" and isinstance(value, float):
        return [value]
    elif kind == "DType":
        return [_code(library, "dtypes", value)]
    elif kind == "Activation":
        return [_code(library, "activations", value)]
    raise TypeError(f"{kind} {field.name} of the {library} library cannot hold {value!r}")


def struct_words(library: str, family: str, values: Mapping[str, object]) -> list[Word]:
    """A family's argument struct, from a value for each of its fields."""
    fields = native.fields(library, family)
    if fields.keys() != values.keys():
        unfilled, unplaced = sorted(fields.keys() - values.keys()), sorted(values.keys() - fields.keys())
        raise TypeError(
            f"the {library} library's {family} arguments (csrc/abi.h) do not match Python's: "
            f"no value for {unfilled}, and no field for {unplaced}"
        )
    return [word for name, field in fields.items() for word in _field_words(library, field, values[name])]


def _library(part: str, family: str, values: Mapping[str, object]) -> str:
    """The library that holds a call's kernels. The CPU has one for each family and dtype of input."""
    if part == native.CUDA:
        return part
    input = values["input"]
    buffer = input.data if isinstance(input, Matrix) else input
    if not isinstance(buffer, Buffer) or buffer.dtype not in FLOATS:
        raise TypeError(f"the CPU kernels take float16, bfloat16, float32 or float64 input, not {input!r}")
    return build.cpu_library(family, buffer.dtype)


def add_launch(plan: Plan, part: str, family: str, kernel: str, values: Mapping[str, object]) -> None:
    """Add a launch of a kernel to the plan. `part` is native.HOST for the CPU's kernels, or native.CUDA."""
    library = _library(part, family, values)
    packed = Packed(native.address(library, f"{part}_{kernel}"), struct_words(library, family, values))
    plan.launches.append(native.NativeLaunch(packed, plan.device))
