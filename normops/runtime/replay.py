"""The eager fast path: hand a call's plans to C++, which replays them with no Python in either direction.

csrc/eager/ keys a call on everything that a plan depends on, so it needs no knowledge of norms.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import choice, native
from ..backends.plan import Plan
from ..families.family import SEED_LIMIT, Call, Record
from . import plans

Results = Tensor | tuple[Tensor, ...]
_Tensors = Sequence[Tensor | None]
_Numbers = Sequence[float | None]


class Key(NamedTuple):
    """What C++ recognises a call by. Of a tensor it takes the layout, and not the address."""

    tensors: Any  # a record, or a plain tuple of its fields
    settings: Any  # likewise
    number_positions: tuple[int, ...]  # the settings that are run-time numbers, whose values are not in the key
    served_by: str | int | None  # the back end that the user named, or the identity of an op


def _nothing_yet(*key: object) -> None:
    return None


# Takes the fields of a Key. Gives the call's results, or None if it has not been seen. It becomes the C++ function
# once a call is remembered, so that importing normops builds nothing.
recall: Callable[..., Results | None] = _nothing_yet
# What the public functions call. It is `recall` itself unless they are diverted, so that they check for nothing.
replay = recall

_diversions: list[Callable[..., Results | None]] = []
_CHANGING_REPLAY = threading.Lock()


def _update_replay() -> None:
    global replay
    with _CHANGING_REPLAY:
        replay = _diversions[-1] if _diversions else recall


@contextlib.contextmanager
def diverted(function: Callable[..., Results | None]) -> Iterator[None]:
    """Make the public functions call this in place of `recall`, on every thread."""
    with _CHANGING_REPLAY:
        _diversions.append(function)
    try:
        _update_replay()
        yield
    finally:
        with _CHANGING_REPLAY:
            _diversions.remove(function)
        _update_replay()


class _Backward(NamedTuple):
    """What the C++ node asks of Python: a plan for gradients of a new layout, or the whole backward.

    It passes the run-time numbers of the forward that it belongs to, which need not be those of `call`.
    """

    call: Call

    def call_with(self, numbers: _Numbers) -> Call:
        names = self.call.family().backward.run_time_numbers
        options = self.call.options
        changed = {name: x for name, x in zip(names, numbers) if x is not None and x != getattr(options, name)}
        return self.call._replace(options=options._replace(**changed)) if changed else self.call

    def run(self, grads: _Tensors, saved: _Tensors, needs: Sequence[bool], numbers: _Numbers) -> list[Tensor | None]:
        call, family = self.call_with(numbers), self.call.family()
        return family.for_each_tensor(call.backward(family.backward_inputs(grads, saved), family.needs(needs)))

    def plan(
        self, grads: _Tensors, saved: _Tensors, flags: Sequence[bool], numbers: _Numbers
    ) -> tuple[native.LoweredPlan, list[int], int] | None:
        """The members of BackwardPlan in csrc/eager/call.h, or None if only Python can run this backward."""
        call, family = self.call_with(numbers), self.call.family()
        op, inputs, needs = family.backward, family.backward_inputs(grads, saved), family.needs(flags)
        if (wanted := call.backward_wanted(inputs, needs)) is None:
            return None
        plan = plans.plan_for(op, inputs, call.options, call.backend, wanted)
        if (lowered := native.lower(plan)) is None:
            return None
        gradients = call.share_gradients(op.outputs(*plan.outputs), needs)
        return lowered, native.slots(family.for_each_tensor(gradients)), len(family.results)


class _Autograd(NamedTuple):
    """How C++ joins the results of a call to autograd's graph."""

    differentiable: list[bool]  # for each result
    node_name: str = ""  # empty for a registered op, which has no autograd
    saved_slots: Sequence[int] = ()
    backward: _Backward | None = None
    seed_slot: int | None = None  # the input that each run draws afresh


def can_replay(key: Key) -> bool:
    extension = native.extension()
    return extension is not None and extension.can_replay(*key)


def _remember_and_replay(key: Key, plan: Plan, autograd: _Autograd) -> Results | None:
    """None if a step needs Python, or if another thread has evicted the call already. Then nothing has run."""
    global recall
    extension, lowered = native.extension(), native.lower(plan)
    if extension is None or lowered is None:
        return None
    if autograd.seed_slot is not None:
        lowered.draw(autograd.seed_slot, SEED_LIMIT)
    if recall is not extension.replay:
        recall = extension.replay
        _update_replay()
    extension.remember(
        *key, lowered, autograd.node_name, autograd.differentiable, autograd.saved_slots, autograd.backward
    )
    return recall(*key)


def run_op(key: Key, plan: Plan) -> Results | None:
    """Teach C++ this call of a registered op, and run it there. None if that cannot be; then nothing has run."""
    return _remember_and_replay(key, plan, _Autograd([False] * len(plan.outputs))) if can_replay(key) else None


def remembered_call(key: Key) -> Call | None:
    """The call of a public function that C++ knows by this key, with the key's own run-time numbers."""
    extension = native.extension()
    if extension is None or not isinstance(backward := extension.remembered_with(*key), _Backward):
        return None
    numbers = [key.settings[at] for at in key.number_positions]
    return backward.call_with([number if isinstance(number, float) else None for number in numbers])


def run_call(call: Call, tensors: Record, settings: Record) -> Results | None:
    """Run a call of a public function in C++, teaching it first if need be. None if that cannot be."""
    family = call.family()
    key = Key(tensors, settings, family.number_positions, choice.requested.name)
    if (results := recall(*key)) is not None:  # its tensors were prepared in Python, so the caller's key missed
        return results
    if not can_replay(key):
        return None
    seed_slot = None
    if (seed_name := call.seed_name()) is not None:
        stand_in = tensors.input.new_empty(1, dtype=torch.int64)  # type: ignore[attr-defined]
        tensors, seed_slot = tensors._replace(**{seed_name: stand_in}), tensors._fields.index(seed_name)
    op, wanted = call.forward_op()
    plan = plans.plan_for(op, tensors, call.options, call.backend, wanted)
    saved = family.saved_tensors(call.saved(op.inputs(*plan.inputs), op.outputs(*plan.outputs)))
    autograd = _Autograd(call.differentiable(), family.node_name, native.slots(saved), _Backward(call), seed_slot)
    return _remember_and_replay(key, plan, autograd)
