"""What all the families' planners need: a kernel's three arguments, and its launch as a step of a plan."""

import dataclasses
import functools
from collections import namedtuple
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
import triton.language as tl
from triton import JITFunction

from ..buffers import Buffer
from ..plan import Plan
from . import launch
from .launch import Argument, Constant, KernelLaunch, multiple
from .tiling import Tiling, Traffic

Size: TypeAlias = int | tl.constexpr
TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}


@dataclass(frozen=True)
class Config:
    """What a kernel is compiled for. `add_launch` fills in the tiling."""

    compute: tl.dtype
    paired: bool = False  # a thread loads neighbouring elements together
    rows: Size = 0
    cols: Size = 0
    pieces: Size = 1
    stages: int = 1


ConfigType = TypeVar("ConfigType", bound=Config)


def size(value: int) -> Size:
    """A member of a Config that a block's shape is made from. Triton 3.6 compiles a shape only from constexprs."""
    return value if launch.INTERPRETED else tl.constexpr(value)


@functools.cache
def _record_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("Record", fields)  # type: ignore[misc]


def record(**members: Argument) -> Argument:
    """A named tuple for a kernel. Triton 3.6 loses the constants of a nested tuple unless a constant follows it."""
    return _record_type((*members, "end"))(**members, end=Constant(0))


def divisor(value: int, vector: int = 1) -> Argument:
    """The numbers with which `quotient` divides by `value`, of which `vector` is a factor.

    Below 2**31, index // value is index // vector * multiplier >> shift.
    """
    vectors = value // vector
    shift = 31 + (vectors - 1).bit_length()
    multiplier = -(-(1 << shift) // vectors)
    return record(value=multiple(value, vector), vector=Constant(vector), multiplier=multiplier, shift=shift)


def traffic_of(read: Iterable[Buffer | None], written: Iterable[Buffer | None], fused: bool) -> Traffic:
    """Of a kernel that streams these tensors."""
    reads, writes = ([x.dtype.itemsize for x in buffers if x is not None] for buffers in (read, written))
    return Traffic(min(reads + writes), sum(reads), sum(writes), fused)


def with_tiling(config: ConfigType, tiling: Tiling) -> ConfigType:
    """Return `config` with the tile's shape and the pipeline's depth filled in."""
    paired = config.paired and not launch.INTERPRETED  # the interpreter runs no PTX
    return dataclasses.replace(
        config,
        rows=size(tiling.rows),
        cols=size(tiling.cols),
        pieces=size(tiling.pieces),
        stages=tiling.stages,
        paired=paired,
    )


def add_launch(
    plan: Plan, kernel: JITFunction, programs: int, tiling: Tiling, tensors: Argument, scalars: Argument, config: Config
) -> None:
    if not programs:
        return
    arguments = tensors, scalars, Constant(with_tiling(config, tiling))
    step = KernelLaunch(kernel, programs, tiling, arguments, plan.device)
    if tiling.stages > 1 and not step.fits():  # the rules only estimate what the compiler puts in shared memory
        add_launch(plan, kernel, programs, tiling._replace(stages=tiling.stages - 1), tensors, scalars, config)
    else:
        plan.launches.append(step)
