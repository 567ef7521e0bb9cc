"""Read the arguments of a call as its caller gave them, eagerly or under a tracer."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import SupportsIndex

import torch
from torch import Tensor
from torch.fx import Proxy

from .._compat import guarded_constant, has_function_mode, is_exporting, is_transformed, statically_true
from ..backends.choice import record_no_kernels
from ..families.family import Record


def fx_node(function: Callable[..., object], input: Proxy, arguments: Mapping[str, object]) -> Proxy:
    """Under torch.fx, a call of a public function is one node. `arguments` holds at least the function's, by name."""
    keywords = {name: arguments[name] for name in inspect.signature(function).parameters if name != "input"}
    return input.tracer.create_proxy("call_function", function, (input,), keywords)


def check_types(tensors: Record) -> None:
    for name, x in zip(tensors._fields, tensors):
        if not isinstance(x, Tensor) and (x is not None or name == "input"):
            raise TypeError(f"{name} must be a Tensor, not {type(x).__name__}")


def as_float(value: float) -> float:
    """A Python float. Under torch.compile it is a constant of the graph, as an op's schema requires."""
    return guarded_constant(float(value)) if torch.compiler.is_dynamo_compiling() else float(value)


def as_size(value: SupportsIndex) -> int:
    """An int or a SymInt. Dynamo sees a NumPy integer as an array, which it reads reliably only within a shape."""
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if torch.compiler.is_dynamo_compiling():
        return guarded_constant(torch.empty((value,), device="meta").size(0))  # type: ignore[arg-type]
    return operator.index(value)


def beyond_kernels(input: Tensor, tensors: Record, empty_is_fine: bool = False) -> bool:
    """Whether the call is one that no kernel serves, whichever back end is named."""
    if is_exporting() or input.is_meta or input.layout != torch.strided or has_function_mode():
        return True
    if input.device.type not in ("cpu", "cuda"):
        if not torch.compiler.is_compiling() and type(input) is Tensor:  # a fake tensor's device need not exist
            record_no_kernels(input.device)
        return True
    return is_transformed(tensors) or (not empty_is_fine and statically_true(input.numel() == 0))


def gradients_needed(tensors: Iterable[Tensor | None]) -> list[bool]:
    enabled = torch.is_grad_enabled()
    return [enabled and x is not None and x.requires_grad for x in tensors]
