"""A quick test that a module and its input are still as they were when a verdict was given.

Looking the verdict up takes longer than a small norm does. So the comparisons are written out as one Python expression,
in the way that `dataclasses` writes its methods. It only ever saves the look-up: if it says no, that follows.
"""

import functools
import keyword
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import any_autocast, tracing_state
from ...modules.calling import is_plain_tensor, sort_dims
from ..forms import State
from ..torch_state import MISSING
from .objects import Setting, TensorType
from .tensors import Call, Keys
from .verdicts import Verdict

Shortcut = Callable[[nn.Module, object, object, Keys, torch.dtype | None], tuple[Verdict, State] | None]
_TABLES = ("__dict__", "_parameters", "_buffers", "_modules")  # in the order in which attributes are found
# The constants are in a closure, so that similar modules share one code object, which stays in the CPU's cache.
_TEMPLATE = """
def build({constants}):
    def shortcut(module, function, input, keys, gate_dtype):
        __dict__ = module.__dict__
        try:
            _parameters, _buffers, _modules = __dict__["_parameters"], __dict__["_buffers"], __dict__["_modules"]
            if {tests}:
                return constant_0, {{{state}}}
        except (AttributeError, KeyError, RuntimeError, ValueError):  # an attribute is missing, or holds arrays now
            return None
    return shortcut
"""


class _Constants(dict[str, object]):
    def name_for(self, value: object) -> str:
        self[name := f"constant_{len(self)}"] = value
        return name


@functools.lru_cache(maxsize=1024)
def _compile_builder(source: str) -> Callable[..., Shortcut]:
    namespace: dict[str, Any] = {each.__name__: each for each in (torch, sort_dims, is_plain_tensor)}
    namespace |= {"any_autocast": any_autocast, "tracing_state": tracing_state}
    exec(source, namespace)
    return namespace["build"]


def shortcut_to(
    verdict: Verdict, module: nn.Module, function: object, call: Call, settings: Mapping[str, Setting]
) -> Shortcut:
    """`call` and `settings` are what the verdict was looked up with."""
    names = _Constants(constant_0=verdict)
    if verdict.refusal is None:
        settings = {name: setting for name, setting in settings.items() if name in verdict.attributes}
    tests = [f"type(module) is {names.name_for(type(module))}", f"function is {names.name_for(function)}"]
    tests += _call_tests(call)
    for index, (name, setting) in enumerate(settings.items()):
        tests += _attribute_tests(module, name, setting, f"value_{index}", names)
        if isinstance(tensor := setting.value, TensorType) and (verdict.inspects_tensors or not tensor.shape):
            tests.append(f"value_{index}.dtype is {tensor.dtype}")
            tests.append(f"value_{index}.shape == {names.name_for(tensor.shape)}")
    for owner, name, value in verdict.facts:
        is_name, holder = name.isidentifier() and not keyword.iskeyword(name), names.name_for(owner)
        read = f"{holder}.{name}" if is_name else f"getattr({holder}, {name!r})"
        tests.append(f"{read} is {names.name_for(value)}")
    tests += [f"{names.name_for(each.defined)}.isdisjoint({names.name_for(each.names)})" for each in verdict.absent]
    state = [f"{name!r}: value_{index}" for index, name in enumerate(settings) if settings[name].kind is Tensor]
    source = _TEMPLATE.format(constants=", ".join(names), tests=" and ".join(tests), state=", ".join(state))
    return _compile_builder(source)(**names)


def _call_tests(call: Call) -> Iterator[str]:
    yield f"keys == {call.keys} and gate_dtype is {call.gate_dtype}"
    if call.order is None:
        yield f"is_plain_tensor(input) and input.dim() == {call.rank} and input.is_contiguous() is {call.contiguous}"
    else:  # the test of the order implies the rest, or raises RuntimeError for a tensor that has no strides
        yield "type(input) is torch.Tensor and not tracing_state()"
    yield f"input.is_{call.device} and input.dtype is {call.dtype}"
    if not call.contiguous:
        yield f"sort_dims(input.shape, input.stride()) == {call.order}"
    yield f"any_autocast() is {call.autocast is not None}"
    if call.autocast is not None:
        yield f"torch.is_autocast_enabled({call.device!r}) is {call.autocast}"


def _attribute_tests(module: nn.Module, name: str, setting: Setting, variable: str, names: _Constants) -> Iterator[str]:
    """The tests also put the attribute in `variable`."""
    for table in _TABLES:
        if name not in (attributes := getattr(module, table)):
            if table == "__dict__" or setting.kind is MISSING:  # nn.Module keeps the other three disjoint
                yield f"{name!r} not in {table}"
            continue
        if setting.kind is nn.Module:  # the verdict holds for a submodule of any class
            yield f"{table}[{name!r}] is not None"
        else:
            yield f"type({variable} := {table}[{name!r}]) is {names.name_for(type(attributes[name]))}"
        break
    value = setting.value
    if setting.kind not in (MISSING, object, nn.Module, Tensor):
        value = list(value) if setting.kind is list and isinstance(value, tuple) else value
        yield f"{variable} == {names.name_for(value)}"
