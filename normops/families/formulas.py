"""The steps that the families' formulas share.

Each family's formula.py is its maths in plain PyTorch: the specification, and the back end for whatever the kernels do
not serve. Its `stock` form has torch's own operator as the normalising step. That is faster than the formula, and
exports as one node, but it shares torch's rounding errors. Everything but the synchronised statistics compiles under
TorchScript.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._compat import is_exporting, is_transformed, statically_true
from .layouts import cast, promote_types


def moments(x: Tensor, dims: list[int], one_pass: bool) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, exact for a constant: by Welford's method, or about a corrected mean."""
    if not torch.jit.is_scripting():
        if torch.compiler.is_compiling():  # Inductor computes a short var_mean about an uncorrected mean
            one_pass = not statically_true(math.prod([x.size(dim) for dim in dims]) <= 1024)
            if not is_transformed([x]) and not is_exporting():
                return _Moments.apply(x, dims, one_pass)
    return _moments(x, dims, one_pass)


class _Moments(torch.autograd.Function):
    """Compiled, the derivative of each step of `_moments` would keep a third statistic, and redo the clamp."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dims: list[int], one_pass: bool) -> tuple[Tensor, Tensor]:
        mean, var = _moments(x, dims, one_pass)
        ctx.save_for_backward(x, mean)
        ctx.dims = dims
        return mean, var

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor, None, None]:
        x, mean = ctx.saved_tensors
        count = math.prod([x.size(dim) for dim in ctx.dims])
        return d_mean / count + (x - mean) * (2 * d_var / count), None, None


def _moments(x: Tensor, dims: list[int], one_pass: bool) -> tuple[Tensor, Tensor]:
    if one_pass:
        var, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
        return mean, var
    rough = x.detach().mean(dims, keepdim=True)
    centred = x - rough
    remainder = centred.mean(dims, keepdim=True)
    return rough + remainder, ((centred * centred).mean(dims, keepdim=True) - remainder * remainder).clamp(min=0)


def inverse_root(x: Tensor) -> Tensor:
    """Not `rsqrt`, whose derivative cubes the result, and underflows for a row that holds 1e15."""
    return x.sqrt().reciprocal()


def in_format(x: Tensor, channels_last: bool) -> Tensor:
    """x, dense in the memory format of a result. (Unlike `contiguous(memory_format=...)`, this passes vmap.)"""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x.contiguous()


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel of x, in a shape that broadcasts to it."""
    return values.reshape([x.size(1)] + [1] * (x.dim() - 2))


def modulate_channels(n: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """n * (1 + scale) + shift."""
    if scale is not None:
        n = n * (1 + cast(scale, promote_types(n.dtype, scale.dtype)))
    return n if shift is None else n + shift


def move_towards(running: Tensor, value: Tensor, step: Tensor | float) -> None:
    """Move a running statistic this fraction of the way to `value`, with one rounding to its own dtype."""
    moved = (1 - step) * cast(running.reshape(-1), value.dtype) + step * value.detach()
    running.copy_(moved.view(running.shape))
