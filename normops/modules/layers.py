"""What torch's own layers and functions do, where a channel norm's kernel can do it in their place.

A layer is known by its forward and not by its class, so that a subclass or a replaced method is not mistaken for it.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .calling import forward_of, is_observed

Key = TypeVar("Key")
Value = TypeVar("Value")
_TORCH = str(Path(torch.__file__).parent / "_")[:-1]  # with the separator at its end


class Activation(NamedTuple):
    """The arguments `activation` and `negative_slope` of a channel norm."""

    name: str | None
    negative_slope: float = 0.01


NO_ACTIVATION = Activation(None)


def is_original(function: object) -> bool:
    """Whether a function is torch's, and not one that a program has put in its place."""
    if isinstance(function, FunctionType):
        return function.__code__.co_filename.startswith(_TORCH)
    return isinstance(function, (BuiltinFunctionType, MethodDescriptorType))


def originals(table: Mapping[Key, Value]) -> dict[object, Value]:
    return {function: value for function, value in table.items() if is_original(function)}


_ACTIVATIONS = originals(
    {F.relu6: "relu6", F.leaky_relu: "leaky_relu", F.silu: "silu", F.gelu: "gelu", F.hardswish: "hardswish"}
    | dict.fromkeys([F.relu, F.relu_, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], "relu")
)
_DROPOUTS = originals({F.dropout: "dropout", F.dropout2d: "dropout2d", F.dropout3d: "dropout3d"})
_HARDTANH = originals({F.hardtanh: "hardtanh"})
_IDENTITY = originals({nn.Identity.forward: "identity"})
# The function of torch.nn.functional that each forward calls.
_CALLS = originals(
    {
        nn.ReLU.forward: "relu",
        nn.Hardtanh.forward: "hardtanh",
        nn.LeakyReLU.forward: "leaky_relu",
        nn.SiLU.forward: "silu",
        nn.GELU.forward: "gelu",
        nn.Hardswish.forward: "hardswish",
        nn.Dropout.forward: "dropout",
        nn.Dropout2d.forward: "dropout2d",
        nn.Dropout3d.forward: "dropout3d",
    }
)
_SETTINGS = {"leaky_relu": "negative_slope", "gelu": "approximate"}
_WITHOUT_SETTINGS = {name: Activation(name) for name in _ACTIVATIONS.values() if name not in _SETTINGS}
_PARAMETERS = {"leaky_relu": ("negative_slope", "inplace"), "dropout": ("p", "training", "inplace")}  # after the input
_NO_OPTIONS: dict[str, object] = {}


def options_of(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object] | None:
    """The arguments that follow the input, by name, if the function is an activation or a dropout."""
    name = (_ACTIVATIONS.get(function) or _DROPOUTS.get(function)) if _is_function(function) else None
    parameters = _PARAMETERS.get(name or "", ("inplace",))
    return None if name is None or len(args) > len(parameters) else dict(zip(parameters, args), **kwargs)


def as_activation(callee: object, options: Mapping[str, object] = _NO_OPTIONS) -> Activation | None:
    """The activation of a channel norm that can stand in for a module, or for a function with these options."""
    if not isinstance(callee, nn.Module):
        name = _ACTIVATIONS.get(callee) if _is_function(callee) else None
        if name is None or not all(key == "inplace" or key == _SETTINGS.get(name) for key in options):
            return None
        return _with_setting(name, options.get("negative_slope", 0.01), options.get("approximate", "none"))
    name = _CALLS.get(forward_of(callee))
    if name is None or is_observed(callee):
        return None
    if name == "hardtanh":
        return Activation("relu6") if (callee.min_val, callee.max_val) == (0, 6) and F.hardtanh in _HARDTANH else None
    if (name := _ACTIVATIONS.get(getattr(F, name))) is None:
        return None
    if name not in _SETTINGS:
        return _WITHOUT_SETTINGS[name]
    slope = callee.negative_slope if name == "leaky_relu" else 0.01
    return _with_setting(name, slope, callee.approximate if name == "gelu" else "none")


def split_activation(norm: nn.Module, names: Sequence[str]) -> tuple[Activation, Sequence[str]]:
    """Split the submodules that `norm` applies last into an activation for its kernel, and the remaining names."""
    for index, name in enumerate(names):
        child = norm.__dict__["_modules"][name]
        if forward_of(child) not in _IDENTITY or is_observed(child):  # the usual placeholder is tested first
            if activation := as_activation(child):
                return activation, names[index + 1 :]
            if not is_idle(child):
                return NO_ACTIVATION, names[index:]
    return NO_ACTIVATION, ()


def _with_setting(name: str, negative_slope: object, approximate: object) -> Activation | None:
    if approximate == "none" and (type(negative_slope) is float or type(negative_slope) is int):
        return Activation(name, negative_slope)
    return None


def is_idle(callee: object, options: Mapping[str, object] = _NO_OPTIONS, training: bool | None = None) -> bool:
    """Whether a module, or a function with these options, gives back its input, as a dropout does when it is off.

    `training` asks about that mode instead of the present one.
    """
    if not isinstance(callee, nn.Module):
        if callee is not F.dropout or callee not in _DROPOUTS:
            return False
        given = training is None or "training" not in options
        return _is_off(options.get("p", 0.5), options.get("training", True) if given else training)
    forward = forward_of(callee)
    if forward in _IDENTITY:
        return not is_observed(callee)
    name = _CALLS.get(forward)
    if name is None or getattr(F, name) not in _DROPOUTS:
        return False
    return _is_off(callee.p, callee.training if training is None else training) and not is_observed(callee)


def _is_off(probability: object, training: object) -> bool:
    if type(probability) is not int and type(probability) is not float:
        return False
    return probability == 0 or (training is False and 0 < probability <= 1)


def _is_function(callee: object) -> bool:
    return isinstance(callee, (FunctionType, BuiltinFunctionType, MethodDescriptorType))
