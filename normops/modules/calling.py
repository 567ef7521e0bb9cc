"""Standing in for a module's call: reading its state, and when torch.fx or a fused kernel may replace the call."""

import functools
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from .._compat import has_hooks, is_watched, replay_in_checkpoint, tracing_state

_STRIDED = torch.strided
CHANNELS_LAST_ORDERS = ((0, 2, 3, 1), (0, 2, 3, 4, 1))


def member(module: nn.Module, name: str) -> Tensor | None:
    """A parameter or buffer. nn.Module's own lookup fails first, and two of those cost a third of a small norm."""
    if not is_dynamo_compiling() and name not in (attributes := module.__dict__):
        if name in (tensors := attributes["_parameters"]) or name in (tensors := attributes["_buffers"]):
            return tensors[name]
    return getattr(module, name)


def forward_of(module: nn.Module) -> object:
    """The forward of the module's class. None for TorchScript's classes."""
    return getattr(type(module), "forward", None)


def is_observed(module: nn.Module) -> bool:
    """Return True if the module must be called, because a hook or a replaced method would observe the call."""
    if is_grad_enabled() and not is_dynamo_compiling():
        return replay_in_checkpoint(id(module), is_watched(module))
    return is_watched(module)


def is_plain_tensor(value: object) -> TypeGuard[Tensor]:
    """Whether a value is a strided tensor whose operators are torch's own, and are not being recorded by a tracer."""
    if type(value) is Tensor or type(value) is nn.Parameter:
        return value.layout is _STRIDED and not value.is_nested and not tracing_state()
    return False


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from the outermost in memory, as an elementwise result has them.

    None for the usual order, and empty if the strides leave it open.
    """
    if tensor.is_contiguous():
        return None
    if not is_dynamo_compiling():
        return sort_dims(tensor.shape, tensor.stride())
    # Strides may be symbols, which cannot be sorted. The usual orders have one dimension moved inwards.
    dims = list(range(tensor.dim()))
    for order in (0, *dims[2:], 1), (0, 2, 1, *dims[3:]), (1, 0, *dims[2:]):
        if len(order) == len(dims) and tensor.permute(order).is_contiguous():
            return order
    return ()


@functools.lru_cache(maxsize=1024)
def sort_dims(sizes: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    wide = [stride for size, stride in zip(sizes, strides) if size != 1]
    if 0 in wide or len(set(wide)) < len(wide):
        return ()
    if wide == sorted(wide, reverse=True):
        return None
    order = tuple(sorted(range(len(sizes)), key=lambda dim: (-strides[dim], sizes[dim] == 1)))
    return () if order in CHANNELS_LAST_ORDERS and strides[1] != 1 else order  # a slice of the channels is ambiguous


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return [order.index(dim) for dim in range(len(order))]


def in_order(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """The tensor, dense with its dimensions in this order in memory. None is the usual order."""
    return tensor.contiguous() if order is None else tensor.permute(order).contiguous().permute(inverse(order))


def is_fx_leaf(module: nn.Module, input: Any) -> bool:
    """Under torch.fx a submodule is one node, as torch's norms are, so the graph can still switch train and eval.

    A module with hooks is traced through: the tracer has run its hooks, and a node would run them again.
    """
    return input.tracer.root is not module and not has_hooks(module)


def fx_leaf(module: nn.Module, input: Any, **others: object) -> Any:
    """The module's node. It gets only the arguments that have an effect, so torch's module can serve a plain call."""
    kwargs = {name: value for name, value in others.items() if value is not None}
    if "activation" not in kwargs:
        kwargs.pop("negative_slope", None)
    return input.tracer.create_proxy("call_module", input.tracer.path_of_module(module), (input,), kwargs)
