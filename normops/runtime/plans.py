"""Turn a call of an op into a back end's plan, once."""

import functools
import math

from torch import Tensor

from .._compat import get_const_data_ptr
from ..backends import choice
from ..backends.buffers import Buffer
from ..backends.families import buffers_for
from ..backends.plan import Copy, Plan, RunTimeNumber
from ..families.family import AnyOp, Record
from ..families.layouts import Layout


def output_layouts(op: AnyOp, inputs: Record, options: Record, wanted: tuple[bool, ...]) -> list[Layout | None]:
    """Check a call, and give the layout of each output that is wanted."""
    names = op.outputs._fields
    if len(wanted) != len(names):
        raise ValueError(f"wanted needs one flag for each of {', '.join(names)}, but has {len(wanted)}")
    possible = list(op.describe(inputs, options, op.outputs(*wanted)))
    if impossible := [name for name, flag, layout in zip(names, wanted, possible) if flag and layout is None]:
        raise ValueError(f"{op.name} cannot give {', '.join(impossible)} from these arguments")
    return [layout if flag else None for flag, layout in zip(wanted, possible)]


def _buffer(slot: int, name: str, x: Tensor) -> Buffer:
    shape, strides = tuple(x.shape), x.stride()
    last_index = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(shape, strides))
    required_bytes, storage_bytes = (last_index + 1) * x.itemsize, x.untyped_storage().nbytes()
    if 0 not in shape and storage_bytes < required_bytes:
        raise RuntimeError(
            f"{name} needs {required_bytes} bytes of storage, but has {storage_bytes}: its storage has been freed "
            "or resized"
        )
    return Buffer(slot, shape, strides, x.dtype, x.device, math.gcd(get_const_data_ptr(x), 16))


def plan_for(op: AnyOp, inputs: Record, options: Record, backend: str, wanted: Record | list[bool]) -> Plan:
    named = enumerate(zip(inputs._fields, inputs))
    buffers = op.inputs(*[None if x is None else _buffer(slot, name, x) for slot, (name, x) in named])
    return build_plan(op, buffers, options, backend, tuple(map(bool, wanted)))


@functools.lru_cache(maxsize=1024)
def build_plan(op: AnyOp, inputs: Record, options: Record, backend: str, wanted: tuple[bool, ...]) -> Plan:
    """`inputs` is the op's record, with a Buffer in place of each tensor."""
    layouts = output_layouts(op, inputs, options, wanted)
    planner, buffers = choice.planner(backend), buffers_for(op, inputs)
    choice.require(backend, buffers.leading.device)
    plan = Plan(f"normops::{op.name}", list(inputs), buffers, written=frozenset(op.outputs._fields + op.updates))
    plan.read_only_slots = [slot for slot, name in enumerate(op.inputs._fields) if name not in op.updates]
    for name, layout in zip(op.outputs._fields, layouts):
        plan.add_output(name, layout)
    if buffers.is_empty():
        plan.launches += [Copy(buffer, None) for buffer in plan.outputs if buffer is not None]
        return plan
    values = {name: getattr(options, name) for name in op.run_time_numbers}
    numbers = {name: RunTimeNumber(x, index) for index, (name, x) in enumerate(values.items()) if x is not None}
    getattr(planner, op.planner)(plan, options._replace(**numbers))
    return plan
