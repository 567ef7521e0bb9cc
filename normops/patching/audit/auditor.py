"""Give each call of a module the verdict for the module as it is now.

A verdict is remembered under everything that the audit read from the module and its arguments. What it read from
elsewhere is checked at each call. So any change leads to a new audit, which takes about a millisecond.
"""

from collections.abc import Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._compat import any_autocast, evaluated_while_compiling, has_global_hooks, replay_in_checkpoint
from ...modules.calling import is_plain_tensor, memory_order
from ..forms import State
from ..torch_state import MISSING, is_placeholder, specialised
from .objects import SCALARS, SEQUENCES, NeedsAttribute, Setting, TensorType
from .shortcut import Shortcut, shortcut_to
from .tensors import Call, Keys
from .verdicts import Verdict, audit, integers

_MOST_VERDICTS = 512  # for each forward; an attribute that follows a schedule would add one at each step
_MOST_MODULES = 2**14
_LONGEST_SETTING = 8  # a longer list is a log, and would need an audit each time that it grew
_UNKNOWN_INPUT = Verdict(refusal="its input is not a plain tensor")
_WATCHED = Verdict(refusal="a global hook would see the module that it builds")
_SOME_WIDTH = 64

Key = Sequence[object]  # the kind and the value of each attribute, in turn; flat, since it is made at each look-up
_latest: dict[int, Shortcut | None] = {}  # by a module's id; a shortcut says no to any other module that differs


def describe(module: nn.Module, names: tuple[str, ...]) -> tuple[Key, State]:
    """The key for these attributes, and those of them that are tensors."""
    own, parameters, buffers = module.__dict__, module._parameters, module._buffers
    key: list[object] = []
    state = {}
    for name in names:
        value: object
        if name in own:
            value = own[name]
        elif name in parameters:
            value = parameters[name]
        else:
            value = buffers[name] if name in buffers else module._modules.get(name, MISSING)
        kind = type(value)
        if isinstance(value, Tensor):
            state[name] = value
            key += (Tensor, (value.dtype, value.shape)) if kind in (nn.Parameter, Tensor) else (object, Ellipsis)
        elif _is_scalar(value) or kind is FunctionType or kind is BuiltinFunctionType:
            key += kind, value
        elif isinstance(value, (tuple, list)) and kind in SEQUENCES and _is_short_and_flat(value):
            key += kind, tuple(value)
        elif isinstance(value, nn.Module) and name not in own:
            key += nn.Module, None
        else:
            key += MISSING if value is MISSING else object, Ellipsis
    return key, state


def _is_short_and_flat(values: Sequence[object]) -> bool:
    return len(values) <= _LONGEST_SETTING and all(map(_is_scalar, values))


def _is_scalar(value: object) -> bool:
    return type(value) in SCALARS or isinstance(value, np.number)


class Auditor:
    """The verdicts on one forward of one class."""

    def __init__(self, kind: type, function: FunctionType) -> None:
        self.kind, self.function = kind, function
        self.names: tuple[str, ...] = ()  # the attributes that the forward has been seen to read
        self.verdicts: dict[tuple[object, ...], Verdict] = {}
        self.shortcuts: dict[Verdict, Shortcut] = {}
        self.latest_shortcut: Shortcut | None = None

    def verdict(self, module: nn.Module, call: Call) -> tuple[Verdict, State]:
        self.learn(*module._parameters, *module._buffers)  # they tell the width
        names = self.names
        key, state = describe(module, names)
        verdict = self.verdicts.get((call, *key))
        if verdict is None or not _holds(verdict):
            if (verdict := self.audit(names, key, call)) is None:
                return self.verdict(module, call)
        if verdict not in self.shortcuts:
            self.shortcuts[verdict] = shortcut_to(verdict, module, self.function, call, _settings(names, key))
        _latest[id(module)] = self.latest_shortcut = self.shortcuts.get(verdict)
        return verdict, state

    def learn(self, *names: str) -> None:
        self.names = tuple(dict.fromkeys([*self.names, *names]))

    def audit(self, names: tuple[str, ...], key: Key, call: Call) -> Verdict | None:
        """None if the forward reads an attribute that is not in `names`. It is in `self.names` then."""
        try:
            verdict = audit(self.kind, self.function, _settings(names, key), call)
        except NeedsAttribute as needed:
            self.learn(needed.name)
            return None
        if max(len(self.verdicts), len(self.shortcuts)) >= _MOST_VERDICTS:
            self.verdicts, self.shortcuts = {}, {}
        self.verdicts[(call, *key)] = verdict
        return verdict

    def typical_verdict(self, module: nn.Module, **attributes: object) -> Verdict:
        """The verdict for float32 input of some usual rank, with a gate if it needs one."""
        refused = []
        for gated in False, True:
            for verdict in self._typical_verdicts(module, gated, attributes):
                if verdict.refusal is None:
                    return verdict
                refused.append(verdict)
        return max(refused, key=lambda verdict: verdict.progress)

    def takes_gate(self, module: nn.Module) -> bool:
        return any(verdict.norm is not None for verdict in self._typical_verdicts(module, True, {}))

    def _typical_verdicts(self, module: nn.Module, gated: bool, attributes: Mapping[str, object]) -> Iterator[Verdict]:
        self.learn(*module._parameters, *module._buffers)
        for rank in 4, 3, 2, 5:
            call = Call(
                torch.float32,
                rank,
                True,
                None,
                "cpu",
                None,
                (0, 1) if gated else (0,),
                torch.float32 if gated else None,
            )
            verdict = None
            while verdict is None:
                names = self.names
                key = _typical_key(module, names, attributes)
                verdict = self.verdicts.get((call, *key))
                verdict = verdict if verdict and _holds(verdict) else self.audit(names, key, call)
            yield verdict


def _holds(verdict: Verdict) -> bool:
    for owner, name, value in verdict.facts:
        if getattr(owner, name, MISSING) is not value:
            return False
    for defined, names in verdict.absent:
        if not defined.isdisjoint(names):
            return False
    return True


def _settings(names: tuple[str, ...], key: Key) -> dict[str, Setting]:
    return {name: _setting(kind, value) for name, kind, value in zip(names, key[::2], key[1::2])}


def _setting(kind: object, value: object) -> Setting:
    return Setting(kind, TensorType(*value) if kind is Tensor and isinstance(value, tuple) else value)


def _typical_key(module: nn.Module, names: tuple[str, ...], attributes: Mapping[str, object]) -> Key:
    """Sharding and offloading leave placeholders, or empty tensors, where the weights will be at the time of a call."""
    key, state = describe(module, names)
    settings = _settings(names, key) | {name: Setting(type(value), value) for name, value in attributes.items()}
    width = max(integers(settings), default=_SOME_WIDTH)
    for name, value in state.items():
        if settings[name].kind is Tensor or is_placeholder(value):
            shape = value.shape if value.numel() else torch.Size(getattr(value, "ds_shape", [width]))
            dtype = torch.float32 if value.is_floating_point() else value.dtype
            settings[name] = Setting(Tensor, TensorType(dtype, shape))
    return [part for name in names for part in settings[name]]


_auditors: dict[tuple[type, FunctionType], Auditor] = {}


def auditor_of(kind: type, function: FunctionType) -> Auditor:
    if (auditor := _auditors.get((kind, function))) is None:
        auditor = _auditors[kind, function] = Auditor(kind, function)
    return auditor


def verdict_on(
    module: nn.Module, function: FunctionType, input: object, keys: Keys = (0,), gate_dtype: torch.dtype | None = None
) -> tuple[Verdict, State]:
    """What `function`, the module's forward, does with this input."""
    shortcut = None if is_dynamo_compiling() else _latest.get(id(module))
    found = None if shortcut is None else shortcut(module, function, input, keys, gate_dtype)
    verdict, state = found or _looked_up(module, function, input, keys, gate_dtype)
    if verdict.calls_new_module:
        is_observed = has_global_hooks()
        if is_observed if is_dynamo_compiling() else replay_in_checkpoint(id(module), is_observed):
            return _WATCHED, state
    return verdict, state


def _looked_up(
    module: nn.Module, function: FunctionType, input: object, keys: Keys, gate_dtype: torch.dtype | None
) -> tuple[Verdict, State]:
    if not is_plain_tensor(input):
        return _UNKNOWN_INPUT, {}
    order, device = memory_order(input), input.device.type
    if order == () or device not in ("cpu", "cuda") or input.dim() == 0:
        return _UNKNOWN_INPUT, {}
    autocast = torch.is_autocast_enabled(device) if any_autocast() else None
    call = Call(input.dtype, input.dim(), input.is_contiguous(), order, device, autocast, keys, gate_dtype)
    if is_dynamo_compiling():
        return _traced_verdict(module, function, call)
    if len(_latest) >= _MOST_MODULES:
        _latest.clear()
    auditor = auditor_of(type(module), function)
    if (shortcut := auditor.latest_shortcut) and (found := shortcut(module, function, input, keys, gate_dtype)):
        _latest[id(module)] = shortcut  # modules that share one keep it in the CPU's cache
        return found
    return auditor.verdict(module, call)


# torch.compile cannot trace the audit, so it runs it for real. It traces the reading of what the verdict rests on,
# which makes those reads guards of the graph. It reaches a verdict by name, so that alike modules share their guards.

# A Call as a plain tuple. Dynamo would hand over a named one empty.
CallFields = tuple[torch.dtype, int, bool, tuple[int, ...] | None, str, bool | None, Keys, torch.dtype | None]


class _VerdictsByName:
    """Holds them as attributes. Dynamo copies a dictionary when it first meets it, and would miss the later ones."""

    def add(self, verdict: Verdict) -> str:
        setattr(self, name := f"verdict_{id(verdict)}", verdict)
        return name

    def get(self, name: str) -> Verdict:
        return getattr(self, name)


_compiled_verdicts = _VerdictsByName()


def _traced_verdict(module: nn.Module, function: FunctionType, call: Call) -> tuple[Verdict, State]:
    while True:
        names = tuple(_known_names(type(module), function).split())
        key, state = describe(module, names)
        if name := _verdict_name(type(module), function, names, tuple(map(specialised, key)), (*call,)):
            verdict = _compiled_verdicts.get(name)
            missing = [each for each, kind in zip(names, key[::2]) if kind is MISSING]
            for owner, attribute, value in verdict.facts:
                # torch 2.16 guards a function only at the source where it first reads it, so read `owner` first.
                is_scalar = type(getattr(owner, attribute, MISSING)) in SCALARS
                # torch 2.11 guards a plain attribute of a class only if it is read through an instance.
                is_inherited = is_scalar and isinstance(owner, type) and isinstance(module, owner)
                reader = module if is_inherited and attribute in missing else owner
                if not _same(getattr(reader, attribute, MISSING), value):
                    return _UNKNOWN_INPUT, state
            return verdict, state


def _same(left: object, right: object) -> bool:
    return left == right if type(right) in SCALARS or type(right) is tuple else left is right


@evaluated_while_compiling
def _known_names(kind: type, function: FunctionType) -> str:
    return " ".join(auditor_of(kind, function).names)


@evaluated_while_compiling
def _verdict_name(kind: type, function: FunctionType, names: tuple[str, ...], key: Key, call: CallFields) -> str:
    """Empty if more attributes are needed."""
    verdict = auditor_of(kind, function).audit(names, key, Call(*call))
    return "" if verdict is None else _compiled_verdicts.add(verdict)
