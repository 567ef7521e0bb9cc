"""The two places for a norm in a residual block."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .calling import in_order, is_observed, is_plain_tensor, memory_order
from .rows import AddNorm


def add_then_norm(norm: Any, left: Any, right: Any) -> tuple[Tensor, Tensor] | None:
    """`(norm(left + right), left + right)` in one pass, with the strides that the two steps give. None if it cannot be.

    A norm offers this by a method `_norm_of_sum`, which may decline too.
    """
    norm_of_sum = getattr(type(norm), "_norm_of_sum", None)
    if norm_of_sum is None or not is_plain_tensor(left) or not is_plain_tensor(right) or is_observed(norm):
        return None
    order = memory_order(left)  # the sum is laid out as its first term is
    if left.shape != right.shape:  # as with a position embedding
        if order is not None or memory_order(right) is not None or not (left.dim() and right.dim()):
            return None
        left, right = torch.broadcast_tensors(left, right)
    if not (left.is_cpu and right.is_cpu) and left.device != right.device:
        return None
    if left.dtype != right.dtype:  # the norm's result takes the dtype of its first argument, which must be the sum's
        left, right = (right, left) if right.dtype == torch.float32 else (left, right)
        if left.dtype != torch.float32 or right.dtype not in (torch.float16, torch.bfloat16):
            return None
    if order == () or not left.is_floating_point() or (both := norm_of_sum(norm, left, right, order)) is None:
        return None
    return both[0], in_order(both[1], order)


def _scripted_as(simple: Callable[..., Any]) -> Callable[[Any], Any]:
    """TorchScript cannot compile *args, so let it find the source of a version that has none."""

    def decorate(forward: Any) -> Any:
        forward.__signature__, forward.__wrapped__ = inspect.signature(forward), simple
        return forward

    return decorate


class _Block(nn.Module):
    def __init__(self, norm: nn.Module, sublayer: nn.Module) -> None:
        super().__init__()
        self.norm, self.sublayer = norm, sublayer


class PreNorm(_Block):
    """`x + sublayer(norm(x), *args, **kwargs)`.

    If the sublayer returns a tuple, its first item is added, and the others are passed on.
    """

    def __init__(self, norm: nn.Module, sublayer: nn.Module) -> None:
        if isinstance(norm, AddNorm):
            raise TypeError(
                f"PreNorm has no residual to give its {type(norm).__name__}: use LayerNorm or RMSNorm, "
                "or hand the residual from block to block"
            )
        super().__init__(norm, sublayer)

    def _simple(self, x: Tensor) -> Tensor:
        return x + self.sublayer(self.norm(x))

    @_scripted_as(_simple)
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`x + sublayer(norm(x), *args, **kwargs)`.

        Args:
            x: the residual stream.
            args, kwargs: passed on to the sublayer.

        Returns:
            A tensor of the shape of `x`, followed by the sublayer's other results if it gives a tuple.

        Example:
            >>> normops.PreNorm(normops.RMSNorm(2), torch.nn.Identity())(torch.tensor([3.0, 4.0])).detach()
            tensor([3.8485, 5.1314])
        """
        update = self.sublayer(self.norm(x), *args, **kwargs)
        return (x + update[0], *update[1:]) if isinstance(update, tuple) else x + update


class PostNorm(_Block):
    """`norm(x + sublayer(x, *args, **kwargs))`, with the add fused into a normops norm.

    An `AddLayerNorm` or `AddRMSNorm` applies its dropout to the sublayer's result, and its residual scale to `x`.
    If the sublayer returns a tuple, its first item is added, and the others are passed on.
    """

    __constants__ = ("_adds",)

    def __init__(self, norm: nn.Module, sublayer: nn.Module) -> None:
        super().__init__(norm, sublayer)
        self._adds = isinstance(norm, AddNorm)

    def _simple(self, x: Tensor) -> Tensor:
        if self._adds:
            return self.norm(self.sublayer(x), x)[0]
        else:  # TorchScript compiles only the branch that is taken
            return self.norm(x + self.sublayer(x))

    @_scripted_as(_simple)
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """`norm(x + sublayer(x, *args, **kwargs))`.

        Args:
            x: the residual stream.
            args, kwargs: passed on to the sublayer.

        Returns:
            A tensor of the shape of `x`, followed by the sublayer's other results if it gives a tuple.

        Example:
            >>> normops.PostNorm(normops.RMSNorm(2), torch.nn.Identity())(torch.tensor([3.0, 4.0])).detach()
            tensor([0.8485, 1.1314])
        """
        result = self.sublayer(x, *args, **kwargs)
        update = result[0] if isinstance(result, tuple) else result
        both = self.norm(update, x) if isinstance(self.norm, AddNorm) else add_then_norm(self.norm, x, update)
        y = self.norm(x + update) if both is None else both[0]
        return (y, *result[1:]) if isinstance(result, tuple) else y
