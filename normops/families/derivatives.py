"""Gradients from the reference formula, for the backward passes that a kernel cannot serve."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .._compat import is_batched_gradient, is_transformed


def needs_formula(grads: Sequence[Tensor | None]) -> bool:
    """Whether this backward is itself being differentiated or batched."""
    if torch.compiler.is_compiling():
        return False
    batched = any(grad is not None and is_batched_gradient(grad) for grad in grads)
    return torch.is_grad_enabled() or batched or is_transformed(grads)


def pull_back(
    formula: Callable[..., Tensor], tensors: Mapping[str, Tensor | None], needed: Sequence[str], grad: Tensor
) -> dict[str, Tensor]:
    """`d_<name>` for each needed tensor of `formula(**tensors)`. Under create_graph these are differentiable."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the derivatives partial: one tensor may be a function of another, or be passed twice.
        aliases = {name: x.view_as(x) for name, x in tensors.items() if name in needed and x is not None}
        if not aliases:
            return {}
        result = formula(**{**tensors, **aliases})
        found = torch.autograd.grad(result, list(aliases.values()), grad, create_graph=create_graph)
    return {f"d_{name}": gradient for name, gradient in zip(aliases, found)}
