"""What a family declares. runtime/ derives the ops' schemas, the fast path's key and autograd from it.

A family's records are named tuples. Only the code that is generic over families takes them apart by position.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

SEED_LIMIT = 2**62  # a call that needs random numbers gets one integer below this, from torch's generator

# What a call may ask for that not every back end's kernels do. "unaligned_mask" is ReLU's mask, at no extra launch,
# where a plane does not start on one of its bytes.
Feature = Literal["dropout", "scale", "shift", "gate", "input_scale", "quantize", "groups", "unaligned_mask"]


class Record(Protocol):
    """Any named tuple."""

    @property
    def _fields(self) -> tuple[str, ...]: ...

    def __iter__(self) -> Iterator[Any]: ...

    def __hash__(self) -> int: ...

    def _replace(self, *arguments: Any, **changes: Any) -> Self: ...


RecordType = Any  # the class of a named tuple, for which typing has no name
Inputs = TypeVar("Inputs", bound=Record)
Options = TypeVar("Options", bound=Record)
Wanted = TypeVar("Wanted", bound=Record)
Outputs = TypeVar("Outputs", bound=Record)


@dataclass(frozen=True, eq=False)
class Op(Generic[Inputs, Options, Wanted, Outputs]):
    """`torch.ops.normops.<name>(*inputs, *options, backend, wanted)`, with no autograd of its own.

    `wanted` has a flag for each output. One that is not wanted is not computed.
    """

    name: str
    inputs: RecordType
    options: RecordType
    outputs: RecordType
    # Checks a call, and gives the layout of each output that it can have. It may read only the shape, dtype and device
    # of an input, since a plan's buffers stand in for the tensors.
    describe: Callable[[Inputs, Options, Wanted], Record]
    planner: str  # the function of each back end that plans it
    # The options that reach the kernels as they are, so that one plan serves all their values. A check or a planner
    # may compare such a number with 0 and with 1, but must derive nothing else from it.
    run_time_numbers: tuple[str, ...]
    required: str = "input"  # the one input that is never None
    updates: tuple[str, ...] = ()  # the inputs that it writes to
    # If given, Inductor passes tensors in whichever layout it has them, and this fits the options to that layout.
    follow_layout: Callable[[Inputs, Options], Options] | None = None

    @property
    def overload(self) -> Callable[..., tuple[Tensor, ...]]:
        return getattr(torch.ops.normops, self.name).default

    def __call__(self, inputs: Inputs, options: Options, backend: str, wanted: Wanted) -> Outputs:
        """Run the op. An output that is not wanted is None."""
        flags = [bool(flag) for flag in wanted]
        results = self.overload(*inputs, *options, backend, flags)
        return self.outputs(*[result if flag else None for result, flag in zip(results, flags)])


AnyOp = Op[Any, Any, Any, Any]


def positions(record: RecordType, names: Sequence[str]) -> tuple[int, ...]:
    """Where these fields are in a named tuple."""
    return tuple(record._fields.index(name) for name in names)


class Family:
    """How the records of a family fit together. The gradient of a tensor or a result `x` is the field `d_x`.

    Args:
        node_name: of the autograd node, in `grad_fn` and in profiles.
        tensors: the record of a call's tensors, which is also the inputs of its forward ops.
        settings: the record of a call's other arguments, as the caller gave them.
        results: the outputs of the forward that the caller may get. They are its first ones.
        backward: its inputs are the gradients of the results, and then the tensors that the forward saves.
        updated: the tensors that a forward may write to.
    """

    def __init__(
        self,
        node_name: str,
        tensors: RecordType,
        settings: RecordType,
        results: tuple[str, ...],
        backward: AnyOp,
        updated: tuple[str, ...] = (),
    ) -> None:
        self.node_name, self.tensors, self.results = node_name, tensors, results
        self.backward, self.updated = backward, updated
        incoming = tuple(f"d_{name}" for name in results)
        if backward.inputs._fields[: len(incoming)] != incoming:
            raise TypeError(f"the inputs of {backward.name} must start with {', '.join(incoming)}")
        self.saved_names: tuple[str, ...] = backward.inputs._fields[len(incoming) :]
        self.gradient_names = tuple(
            f"d_{name}" if f"d_{name}" in backward.outputs._fields else None for name in tensors._fields
        )
        self.number_positions = positions(settings, backward.run_time_numbers)

    def needs(self, flags: Sequence[bool]) -> Any:
        """The backward's record of outputs, from a flag for each tensor: whether it needs a gradient."""
        return self.backward.outputs(**{name: flag for name, flag in zip(self.gradient_names, flags) if name})

    def for_each_tensor(self, gradients: Record) -> list[Any]:
        """The backward's outputs in the order of the call's tensors, with None for a tensor that has no gradient."""
        return [getattr(gradients, name) if name else None for name in self.gradient_names]

    def saved_tensors(self, backward_inputs: Record) -> list[Any]:
        """The backward's inputs, less the gradients."""
        return [getattr(backward_inputs, name) for name in self.saved_names]

    def backward_inputs(self, grads: Sequence[Tensor | None], saved: Sequence[Tensor | None]) -> Record:
        """The backward's record of inputs. `grads` lacks those of the last results if the call did not give them."""
        return self.backward.inputs(*grads, *[None] * (len(self.results) - len(grads)), *saved)


class Repetition(NamedTuple):
    """How to make the first result of a call again, bit for bit, from what the call saved."""

    reads: tuple[str, ...]  # fields of the backward's inputs
    # Takes the backward's inputs, with only those fields. It holds no tensor, writes to none, and meets no rank.
    run: Callable[[Any], Tensor]


class Call(Protocol):
    """One call of a family's kernels, less its tensors: which ops to run, and what to keep between them.

    `Any` stands for the family's own records. `saved` and `share_gradients` only rearrange theirs, so that the fast
    path can give them a plan's buffers in place of tensors.
    """

    @property
    def options(self) -> Record: ...

    @property
    def backend(self) -> str: ...

    @property
    def needs(self) -> Record:
        """Which of the backward's outputs autograd may ask for."""

    def _replace(self, *arguments: Any, **changes: Any) -> Self: ...

    def family(self) -> Family: ...

    def seed_name(self) -> str | None:
        """The tensor that must be drawn afresh for each run, if any."""

    def forward_op(self) -> tuple[AnyOp, Record]:
        """The op, and the outputs to want from it."""

    def forward(self, tensors: Any) -> Record: ...

    def differentiable(self) -> list[bool]:
        """For each result that the caller gets, whether it has a gradient."""

    def saved(self, tensors: Any, outputs: Any) -> Record:
        """The backward op's inputs, with no gradients yet."""

    def repetition(self, tensors: Any, output: Tensor) -> Repetition | None:
        """How `recompute` may make `output`, the first result, again. None if the call saves too little for that."""

    def backward_wanted(self, inputs: Any, needs: Any) -> Record | None:
        """The outputs to want from the backward op. None if one run of it cannot serve these gradients."""

    def share_gradients(self, outputs: Any, needs: Any) -> Record:
        """The backward op's outputs, with those filled in that equal another."""

    def backward(self, inputs: Any, needs: Any) -> Record:
        """The gradients, from the op or from the formula."""
