"""The audit of one forward for one kind of call, from start to end. It is a pure function, and touches no tensor."""

import math
from collections.abc import Iterator, KeysView, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import NamedTuple

import numpy as np
import torch

from ..forms import Form
from ..report import Unproved
from .algebra import Axis, Formula
from .interpreter import Interpreter
from .matching import match
from .objects import Applied, Fact, Instance, NeedsAttribute, Setting, Surroundings, TensorType
from .tensors import Call, CutIntoGroups, Dim, Run, Symbol, axes_of


class Absence(NamedTuple):
    """The audit holds while a class defines none of these names."""

    defined: KeysView[str]  # a live view of the class's dictionary
    names: frozenset[str]


@dataclass(frozen=True, eq=False)
class Verdict:
    """The forward computes `norm`, if there is one, and then applies `children` in turn. Otherwise it is refused."""

    norm: Form | None = None
    children: tuple[str, ...] = ()
    refusal: str | None = None
    facts: tuple[Fact, ...] = ()
    absent: tuple[Absence, ...] = ()
    calls_new_module: bool = False
    attributes: frozenset[str] = frozenset()  # those of the module that the forward reads
    inspects_tensors: bool = True  # if False, it holds for vectors of any dtype and size
    progress: int = 0  # how far a refused audit got; the furthest gives the most telling reason


def audit(kind: type, function: FunctionType, settings: Mapping[str, Setting], call: Call) -> Verdict:
    """Raises NeedsAttribute if the forward reads an attribute that is not among `settings`."""
    refusals = []
    guesses = list(_guesses(settings, call))
    for dim, channels in guesses:
        run = Run(call, channels)
        interpreter = Interpreter(run, Surroundings(run, Instance(kind, settings)))
        try:
            return _follow(interpreter, function, dim)
        except NeedsAttribute:
            raise
        except CutIntoGroups as cut:
            if len(channels) == 1:
                groups = Axis("group", (channels[0].size or 0) // cut.size)
                guesses.append((dim, (groups, Axis("member", cut.size))))
        except Unproved as refusal:
            refusals.append(Verdict(refusal=str(refusal), progress=interpreter.steps))
        except Exception as error:  # the interpreter applies Python's own operators, which fail as the forward would
            reason = f"it cannot be followed ({type(error).__name__})"
            refusals.append(Verdict(refusal=reason, progress=interpreter.steps))
    return max(refusals, key=lambda verdict: verdict.progress)


def _guesses(settings: Mapping[str, Setting], call: Call) -> Iterator[tuple[int, Dim]]:
    """Which dimension may be the normalised one, and its size. The form of a norm checks that size at each call."""
    tensors = [math.prod(tensor.shape) for tensor in _tensors(settings)]
    widths: list[int | None] = [width for width in tensors if width > 1]
    for width in dict.fromkeys([*widths, None] if widths else [None, *integers(settings)]):
        for dim in dict.fromkeys([call.rank - 1, min(1, call.rank - 1), *range(call.rank)]):
            yield dim, (Axis(dim, width),)


def _tensors(settings: Mapping[str, Setting]) -> list[TensorType]:
    return [each.value for each in settings.values() if isinstance(each.value, TensorType)]


def integers(settings: Mapping[str, Setting]) -> list[int]:
    """The settings that could be a width."""
    values = [each.value for each in settings.values() if each.kind is not torch.Tensor]
    items = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
    return [int(item) for item in items if isinstance(item, (int, np.integer)) and item > 1]


def _follow(interpreter: Interpreter, function: FunctionType, dim: int) -> Verdict:
    run, surroundings, call = interpreter.run, interpreter.surroundings, interpreter.run.call
    dims = tuple(run.channels if at == dim else (Axis(at),) for at in range(call.rank))
    order = axes_of([dims[at] for at in call.order or range(call.rank)])
    input, gate = (
        Symbol(run, Formula.atom("argument", name, order), dims, dtype, order, origin=f"argument {name}")
        for name, dtype in (("input", call.dtype), ("gate", call.gate_dtype or call.dtype))
    )
    given = list(zip(call.keys, [input, gate if call.gate_dtype else None]))
    args = [surroundings.module, *(tensor for key, tensor in given if not isinstance(key, str))]
    result = interpreter.call(function, args, {key: tensor for key, tensor in given if isinstance(key, str)})

    if surroundings.applied not in (None, result):
        raise Unproved("it does more with its submodules than apply them in turn")
    result, children = (result.input, result.children) if isinstance(result, Applied) else (result, ())
    if not isinstance(result, Symbol):
        raise Unproved("its result is not one tensor")
    if result is input and len(run.effects) == bool(children):
        if run.channels[0].size is not None:  # only the form of a norm checks the input's size at each call
            raise Unproved("it branches on a size, a tensor or another object")
        norm = None
    else:
        norm = match(
            input, result, {input.dtype, gate.dtype, *(each.dtype for each in _tensors(surroundings.module.settings))}
        )
    absent = tuple(Absence(vars(kind).keys(), frozenset(names)) for kind, names in surroundings.absent.items())
    facts, attributes = tuple(surroundings.facts.values()), frozenset(surroundings.attributes)
    return Verdict(norm, children, None, facts, absent, run.calls_new_module, attributes, run.inspects_tensors)
