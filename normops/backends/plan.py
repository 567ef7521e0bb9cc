"""A plan is what one call does, worked out once: the tensors to allocate, and the steps to run on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from ..families.layouts import Layout, compute_dtype, dense
from .buffers import Buffer, FamilyBuffers

# A plain `Plan` is one of any family.
Buffers = TypeVar("Buffers", bound=FamilyBuffers, covariant=True)
Slots = Sequence[Tensor | None]  # the tensors of one run of a plan: the call's, and then the allocations


def on_device(device: torch.device) -> torch.cuda.device:
    """Make a GPU the current one. For the CPU, this does nothing."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


class RunTimeNumber(float):
    """An option's value, marked so that the fast path puts each call's own in its place. See `Op.run_time_numbers`."""

    __slots__ = ("index",)
    index: int

    def __new__(cls, value: float, index: int) -> Self:
        number = super().__new__(cls, value)
        number.index = index
        return number


Word = int | float | Buffer  # 8 bytes of a kernel's arguments: an int64, a double, or a buffer's address


class Packed(NamedTuple):
    """A step as C++ runs it: `function(words, stream, device)`."""

    function: int
    words: list[Word]
    owner: object = None  # keeps the addresses in the words valid: Triton unloads a kernel that Python collects


def tensor_in(slots: Slots, buffer: Buffer) -> Tensor:
    tensor = slots[buffer.slot]
    assert tensor is not None
    return tensor


class Launch(Protocol):
    def run(self, slots: Slots) -> None:
        """Run from Python, on the tensors in the plan's slots."""

    def pack(self) -> Packed | None:
        """The same step for C++, or None where only Python can run it."""


class Copy(NamedTuple):
    """Fill `target` from `source`, or with zeros."""

    target: Buffer
    source: Buffer | None

    def run(self, slots: Slots) -> None:
        if self.source is None:
            tensor_in(slots, self.target).zero_()
        else:
            tensor_in(slots, self.target).copy_(tensor_in(slots, self.source).detach())


@dataclass
class Plan(Generic[Buffers]):
    """Each buffer has a slot. The first slots hold the call's tensors, and the allocations follow."""

    name: str
    inputs: list[Buffer | None]
    buffers: Buffers  # what the kernels read and write; a staged tensor's stand-in takes its place here
    outputs: list[Buffer | None] = field(default_factory=list)
    allocations: list[Buffer] = field(default_factory=list)
    launches: list[Launch | Copy] = field(default_factory=list)
    write_backs: list[Copy] = field(default_factory=list)
    written: frozenset[str] = frozenset()  # the names in `buffers` of the outputs, and of the inputs that are updated
    read_only_slots: Sequence[int] = ()  # the slots of the other inputs

    @property
    def device(self) -> torch.device:
        return self.buffers.leading.device

    @property
    def steps(self) -> list[Launch | Copy]:
        return [*self.launches, *self.write_backs]

    def allocate(self, layout: Layout) -> Buffer:
        self.allocations.append(Buffer(len(self.inputs) + len(self.allocations), *layout, self.device))
        return self.allocations[-1]

    def add_output(self, name: str, layout: Layout | None) -> None:
        """Allocate the op's next output, unless it is not wanted."""
        if not hasattr(self.buffers, name):
            raise TypeError(f"{type(self.buffers).__name__} has no field for {self.name}'s output {name}")
        self.outputs.append(layout and self.allocate(layout))
        setattr(self.buffers, name, self.outputs[-1])

    def scratch(self, *shape: int) -> Buffer:
        """A dense buffer of the type that the arithmetic runs in."""
        return self.allocate(dense(shape, compute_dtype(self.buffers.leading.dtype)))

    def stage(self, name: str, order: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> None:
        """Give the kernels a dense stand-in for a tensor that they cannot address as it is."""
        original = getattr(self.buffers, name)
        stand_in = self.allocate(dense(original.shape, dtype or original.dtype, order))
        if original.slot < len(self.inputs):
            self.launches.append(Copy(stand_in, original))
        if name in self.written:
            self.write_backs.append(Copy(original, stand_in))
        setattr(self.buffers, name, stand_in)

    def run(self, inputs: Iterable[Tensor | None]) -> list[Tensor | None]:
        tensors = list(inputs)
        for buffer in self.allocations:
            tensors.append(torch.empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype, device=self.device))
        with on_device(self.device):
            for step in self.steps:
                step.run(tensors)
        return [None if buffer is None else tensors[buffer.slot] for buffer in self.outputs]
