"""Register an op with torch: a schema, a fake kernel for the compiler, and a real kernel that runs a plan."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import before_old_inductor_lowers
from ..backends.plan import Plan
from ..families.family import AnyOp, Record, positions
from . import plans, replay
from .strides import guard_constant_strides

_LIBRARY = torch.library.Library("normops", "DEF")
_SCHEMA_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    float | None: "float?",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def register(*ops: AnyOp) -> None:
    for op in ops:
        kernels = _Kernels(op)
        any_layout = [torch.Tag.flexible_layout] if op.follow_layout else []
        _LIBRARY.define(_schema(op), tags=(torch.Tag.pt2_compliant_tag, *any_layout))
        _LIBRARY.impl(op.name, kernels.real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"normops::{op.name}", kernels.fake, lib=_LIBRARY)


def _schema(op: AnyOp) -> str:
    tensors = [
        f"Tensor(a{index}!)? {name}" if name in op.updates else f"Tensor{'' if name == op.required else '?'} {name}"
        for index, name in enumerate(op.inputs._fields)
    ]
    scalars = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in op.options.__annotations__.items()]
    returns = ", ".join("Tensor" for _ in op.outputs._fields)
    return f"{op.name}({', '.join(tensors + scalars)}, str backend, bool[] wanted) -> ({returns})"


class _Arguments(NamedTuple):
    inputs: Record
    options: Record
    backend: str
    wanted: list[bool]


class _Kernels:
    """The dispatcher calls these with the schema's arguments in a row. An output that is not wanted is empty."""

    def __init__(self, op: AnyOp) -> None:
        self.op, self.tensor_count = op, len(op.inputs._fields)
        self.number_positions = positions(op.options, op.run_time_numbers)

    def _named(self, flat: tuple[Any, ...]) -> _Arguments:
        op = self.op
        *scalars, backend, wanted = flat[self.tensor_count :]
        inputs, options = op.inputs(*flat[: self.tensor_count]), op.options(*scalars)
        if getattr(inputs, op.required) is None:
            raise TypeError(f"{op.required} must be a Tensor, not None")
        return _Arguments(inputs, op.follow_layout(inputs, options) if op.follow_layout else options, backend, wanted)

    def _plan(self, arguments: _Arguments) -> Plan:
        return plans.plan_for(self.op, arguments.inputs, arguments.options, arguments.backend, arguments.wanted)

    def real(self, *flat: Any) -> replay.Results:
        key = flat[: self.tensor_count], flat[self.tensor_count :], self.number_positions, id(self)
        if (results := replay.recall(*key)) is not None:
            return results
        arguments = self._named(flat)
        plan = self._plan(arguments)
        if (results := replay.run_op(replay.Key(*key), plan)) is not None:
            return results
        like: Tensor = getattr(arguments.inputs, self.op.required)
        return tuple(like.new_empty(0) if result is None else result for result in plan.run(arguments.inputs))

    def fake(self, *flat: Any) -> tuple[Tensor, ...]:
        before_old_inductor_lowers(guard_constant_strides)  # Inductor runs the fake kernels before it lowers a graph
        op, arguments = self.op, self._named(flat)
        like: Tensor = getattr(arguments.inputs, op.required)
        return tuple(
            like.new_empty(0) if out is None else like.new_empty_strided(out.shape, out.strides, dtype=out.dtype)
            for out in plans.output_layouts(op, arguments.inputs, arguments.options, tuple(arguments.wanted))
        )
