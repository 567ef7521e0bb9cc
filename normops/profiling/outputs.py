"""What a model returns, which may be any nest of tensors: how two results differ, and a backward from one."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


def tensors_in(value: object, depth: int = 6) -> list[Tensor]:
    """Another kind of object, such as a key-value cache, is opened only if nothing beside it holds a tensor."""
    if isinstance(value, Tensor):
        return list(value.unbind()) if value.is_nested else [value]
    if depth == 0:
        return []
    if isinstance(value, (Mapping, list, tuple)):
        items = list(value.values() if isinstance(value, Mapping) else value)
    else:
        items = list(getattr(value, "__dict__", {}).values())
        if dataclasses.is_dataclass(value):
            items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    plain = [
        item for item in items if isinstance(item, (Tensor, Mapping, list, tuple)) or dataclasses.is_dataclass(item)
    ]
    found = [tensor for item in plain for tensor in tensors_in(item, depth - 1)]
    others = [item for item in items if not any(item is each for each in plain)] if not found else []
    return found or [tensor for item in others for tensor in tensors_in(item, depth - 1)]


class Difference(NamedTuple):
    largest: float | None  # None if there is no tensor to compare
    largest_value: float | None  # the largest finite magnitude in the stock result, for scale


def difference(stock: object, fused: object) -> Difference:
    """A NaN or an infinity on both sides is no difference. On one side it is infinite, as are unequal shapes."""
    stock_tensors, fused_tensors = tensors_in(stock), tensors_in(fused)
    if not stock_tensors and not fused_tensors:
        return Difference(None, None)
    if [x.shape for x in stock_tensors] != [x.shape for x in fused_tensors]:
        return Difference(math.inf, None)
    largest = largest_value = 0.0
    for pair in zip(stock_tensors, fused_tensors):
        a, b = (x.detach().to_dense() for x in pair)
        if a.numel():
            if not a.is_complex() and a.dtype != torch.float64:
                a, b = a.float(), b.float()
            gaps = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
            largest = max(largest, gaps.max().item())
            largest_value = max(largest_value, a.abs().nan_to_num(0, 0).max().item())
    return Difference(largest, largest_value)


class Backward:
    """Runs a backward from a result's `loss` if it has one, and else from all its tensors, with random gradients.

    The gradients are made once, so that they are neither timed nor counted as memory. Those of `sum()` would not do:
    they are one number, expanded, which changes what the kernels read.
    """

    def __init__(self) -> None:
        self._gradients: dict[object, Tensor] = {}

    def __call__(self, result: object) -> bool:
        """Whether there was anything to differentiate."""
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
        roots = [x for x in tensors_in(loss if isinstance(loss, Tensor) else result) if x.requires_grad]
        if roots:
            with torch.autocast(roots[0].device.type, enabled=False):
                torch.autograd.backward(roots, [self._gradient(x) for x in roots])
        return bool(roots)

    def _gradient(self, x: Tensor) -> Tensor:
        if (key := (x.shape, x.dtype, x.device)) not in self._gradients:
            self._gradients[key] = torch.randn_like(x) / x.numel() ** 0.5 if x.dim() else torch.ones_like(x)
        return self._gradients[key]
