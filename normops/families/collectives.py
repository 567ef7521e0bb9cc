"""The two collectives of a synchronised BatchNorm. Each is the other's derivative, up to a slice."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    Group = dist.ProcessGroup
else:  # a build of torch with no distributed support has no such class
    Group = getattr(dist, "ProcessGroup", object)


def gather(local: Tensor, group: Group) -> Tensor:
    """Every rank's tensor, stacked in rank order."""
    ranks = dist.get_world_size(group)
    everyone = local.new_empty(ranks * local.numel())
    _ALL_GATHER(everyone, local.reshape(-1), group=group)
    return everyone.view(ranks, *local.shape)


def total(local: Tensor, group: Group) -> Tensor:
    """The sum over the ranks, written into `local`."""
    dist.all_reduce(local, group=group)
    return local


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Group) -> Tensor:
        ctx.group = group
        # The second copy is for Dynamo in torch 2.11, which loses the gradient of a result that was written in place.
        return total(local.clone(memory_format=torch.contiguous_format), group).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(grad, ctx.group), None


def differentiable_gather(local: Tensor, group: Group) -> Tensor:
    """`gather` with derivatives of every order: the sum of stacks that are zero outside each rank's slot."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    return _Total.apply(torch.stack([local if r == rank else torch.zeros_like(local) for r in range(ranks)]), group)


# Newer releases of torch rename the function, and warn at the old name.
_ALL_GATHER: Any = getattr(dist, "all_gather_single", getattr(dist, "all_gather_into_tensor", None))
