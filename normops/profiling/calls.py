"""Watch the fused model's forward: which norms reach a kernel, what is fused into them, and why the others do not.

A hook on a norm would stop its chain from fusing. So the operators are watched instead, and Python's stack tells
which norm each belongs to.
"""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import NamedTuple

from torch import Tensor, nn

from .._compat import OperatorCall
from ..backends import choice
from ..patching.norm_steps import NormStep
from ..runtime.route import Route, Situation, choose_route

# The arguments of a kernel that are steps beyond the norm, and what to call each.
_FUSED_STEPS = {"residual": "add", "scale": "scale", "shift": "shift", "gate": "gate", "quantize_dtype": "quantize"}
_NOT_CALLED = "the layer around it reads its weights and does not call it"


def is_kernel_forward(operator: str) -> bool:
    return re.match(r"normops::[a-z]+_(forward|quantize)", operator) is not None


def _fused_steps(call: OperatorCall) -> str:
    """Such as "add + relu", or "" for a norm on its own."""
    steps = [step for name, step in _FUSED_STEPS.items() if call.arguments.get(name) is not None]
    return " + ".join([*steps, *filter(None, [str(call.arguments.get("activation") or "")])])


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _why_routed(situation: Situation, input: Tensor) -> str | None:
    """Why a call of one of normops' functions went past the kernels. None if it did not."""
    route = choose_route(situation)
    if route is Route.SUBCLASS:
        return "one of its tensors is of a class that redefines torch's functions"
    if route is Route.FORMULA and situation.formula_requested:
        return "the reference back end was asked for"
    if route not in (Route.TORCH, Route.FORMULA):
        return None
    if choice.choose(choice.requested.name, input.device) == choice.REFERENCE:
        return _describe_missing_backend(input)
    return f"no kernel serves the call, with its {_describe(input)}"


def _describe_missing_backend(input: Tensor) -> str:
    return f"no back end has kernels for {input.device}; `normops info` says why"


def _describe(input: Tensor) -> str:
    return f"{str(input.dtype).removeprefix('torch.')} input on {input.device}"


class _Caller(NamedTuple):
    norm: str
    input: Tensor | None
    is_ours: bool  # the function is normops', and not the class's own
    situation: Situation | None  # the facts that routed the call, if it has come to one of normops' functions


class Watcher:
    """Give `see` each operator that the forward runs. Norms go by their names in the model."""

    def __init__(self, norms: Mapping[str, nn.Module], left_alone: Mapping[str, str]) -> None:
        self._names, self._left_alone = {id(norm): name for name, norm in norms.items()}, left_alone
        self._reasons: dict[str, str] = {}
        # By norm, how many calls of a kernel had each set of fused steps.
        self.kernels: dict[str, Counter[str]] = defaultdict(Counter)
        self.kernels_outside_norms: Counter[str] = Counter()

    def see(self, call: OperatorCall) -> None:
        caller = self._caller()
        if is_kernel_forward(call.name):
            (self.kernels_outside_norms if caller is None else self.kernels[caller.norm])[_fused_steps(call)] += 1
        elif caller is None or caller.input is None or caller.norm in self._reasons:
            return
        elif caller.situation is not None:
            if reason := _why_routed(caller.situation, caller.input):
                self._reasons[caller.norm] = reason
        elif choice.requested.name is None and choice.default(caller.input.device) == choice.REFERENCE:
            self._reasons[caller.norm] = _describe_missing_backend(caller.input)
        elif not caller.is_ours:
            self._reasons[caller.norm] = (
                f"its own forward ran: normops has no equal of it for {_describe(caller.input)}"
            )

    def _caller(self) -> _Caller | None:
        """The innermost running function that was given a norm as an argument, or its step in a fused chain."""
        situation = None
        for frame in _frames():
            variables, code, package = frame.f_locals, frame.f_code, frame.f_globals.get("__package__") or ""
            if package == "normops.dispatch":
                situation = situation or next((x for x in variables.values() if isinstance(x, Situation)), None)
            elif package != __package__:
                arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
                modules = [x.module if isinstance(x, NormStep) else x for x in arguments]
                for norm in (self._names[id(x)] for x in modules if id(x) in self._names):
                    input = next((x for x in arguments if isinstance(x, Tensor)), None)
                    return _Caller(norm, input, package.startswith("normops."), situation)
        return None

    def why_not(self, norm: str) -> str:
        """Why some call of this norm did not reach a kernel."""
        return self._left_alone.get(norm) or self._reasons.get(norm, _NOT_CALLED)
