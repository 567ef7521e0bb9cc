"""The strides that torch gives the result of a channel norm. A patched model's code must see the same ones.

normops keeps the input's memory format. torch's `instance_norm` does not, and its `group_norm` does only for some
ranks, devices and releases. So the input is first copied wherever torch copies it, unless nothing can see the result's
strides, since only a channels-last convolution gets it.
"""

import torch
from torch import Tensor, nn

from .._compat import evaluated_while_compiling
from ..modules.calling import CHANNELS_LAST_ORDERS, forward_of, is_observed, is_plain_tensor, member, memory_order
from ..modules.layers import originals

CONVOLUTIONS = originals(
    {kind.forward: kind for kind in (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)}
)
_keeps_channels_last: dict[tuple[torch.device, int], bool] = {}  # by device and rank


def has_odd_strides(x: object) -> bool:
    """Whether torch's BatchNorm and the kernels might disagree on whether an image or a volume is channels-last."""
    if type(x) is not Tensor or x.layout is not torch.strided or x.is_contiguous() or x.dim() not in (4, 5):
        return False
    return memory_order(x) not in (None, *CHANNELS_LAST_ORDERS)


def counts_as_channels_last(x: Tensor) -> bool:
    """Whether torch's operators take the tensor for channels-last: ATen's `suggest_memory_format`.

    From the channels to the columns, rows and samples, each stride must step over all of the dimension before it.
    """
    sizes, strides = x.shape, x.stride()
    if len(sizes) not in (4, 5) or strides[1] == 0 or sizes[0] == 0:
        return False
    extent = strides[1] * sizes[1]
    for dim in range(len(sizes) - 1, 1, -1):
        if strides[dim] < extent:
            return False
        extent = strides[dim] * sizes[dim]
    return strides[0] >= extent > strides[1]


@evaluated_while_compiling
def _group_norm_keeps_channels_last(device: torch.device, rank: int) -> bool:
    """On a GPU, torch 2.11 to 2.14 do not, and later sources have kernels that do. So the installed torch is asked."""
    if (device, rank) not in _keeps_channels_last:
        x = torch.zeros([2] * rank, dtype=torch.float32, device=device).movedim(-1, 1)
        _keeps_channels_last[device, rank] = not torch.group_norm(x, 1).is_contiguous()
    return _keeps_channels_last[device, rank]


def torch_keeps_format(input: Tensor, is_instance_norm: bool) -> bool:
    """Whether torch's result is contiguous for contiguous input, or channels-last for channels-last input."""
    if input.is_contiguous():
        return True
    if is_instance_norm or not counts_as_channels_last(input):
        return False
    return input.is_cpu or _group_norm_keeps_channels_last(input.device, input.dim())


def in_torch_format(input: Tensor, is_instance_norm: bool) -> Tensor:
    """The input, laid out so that the result of normops has the strides of torch's."""
    return input if torch_keeps_format(input, is_instance_norm) else input.contiguous()


def hides_format(callee: object) -> bool:
    """Whether this is a convolution with channels-last weights, and nothing else would see its input.

    Each of ATen's convolutions runs channels-last if its input or its weight is so, or else never. The strides of the
    result are then the same for an input in either format.
    """
    if not isinstance(callee, nn.Module) or type(callee) is not CONVOLUTIONS.get(forward_of(callee)):
        return False
    weight = member(callee, "weight")
    return is_plain_tensor(weight) and counts_as_channels_last(weight) and not is_observed(callee)
