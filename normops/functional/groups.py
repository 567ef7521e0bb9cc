"""GroupNorm and InstanceNorm."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from ..backends.choice import requested, without_kernels
from ..dispatch.groups import run_groups
from ..families.groups.declaration import GroupSettings, GroupTensors
from ..families.groups.ops import GROUPS
from ..runtime import replay as fast_path
from ..runtime.arguments import fx_node
from ..runtime.compiling import as_one_node, register_dispatcher
from .channels import batch_norm
from .fallback import try_group_norm

_NUMBERS = GROUPS.number_positions
register_dispatcher("groups", lambda tensors, settings: run_groups(GroupTensors(*tensors), GroupSettings(*settings)))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """Group normalisation, computed in float32 (float64 for float64 input)::

        n = (input - mean) / sqrt(var + eps)
        y = activation((n * weight + bias) * (1 + scale) + shift)

    `mean` and `var` are those of one sample's group of adjacent channels, over all its positions.

    Args:
        input: `[batch, channels, ...]`.
        num_groups: divides the number of channels.
        weight, bias: `[channels]`; each is optional.
        eps: added to the variance.
        scale, shift: broadcast to `[batch, channels, 1, ...]`; each is optional.
        activation: "relu", "relu6", "leaky_relu", "silu", "gelu" (erf), "hardswish" or None.
        negative_slope: of "leaky_relu".

    Returns:
        `y`, of the input's shape and memory format. It has the input's dtype, or what torch's autocast gives.

    Example:
        >>> normops.group_norm(torch.tensor([[1.0, 3.0, 10.0, 30.0]]), 2, activation="relu")
        tensor([[0.0000, 1.0000, 0.0000, 1.0000]])
    """
    tensors = (input, weight, bias, scale, shift, None, None)
    settings = (False, num_groups, eps, 0.0, activation, negative_slope)
    if not is_dynamo_compiling():
        if without_kernels and (result := try_group_norm(tensors, settings)) is not None:
            return result
        if (y := fast_path.replay(tensors, settings, _NUMBERS, requested.name)) is not None:
            return y  # type: ignore[return-value]
        if isinstance(input, Proxy):
            return fx_node(group_norm, input, locals())
    elif (y := as_one_node("groups", tensors, settings)) is not None:
        return y  # type: ignore[return-value]
    return run_groups(GroupTensors(*tensors), GroupSettings(*settings))


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """Instance normalisation: `activation((input - mean) / sqrt(var + eps) * weight + bias)`.

    With `use_input_stats`, `mean` and `var` are those of one channel of one sample, and the running statistics move
    towards their means over the batch (towards that of the unbiased variance). Otherwise they are the running ones.

    Args:
        input: `[batch, channels, ...]`.
        running_mean, running_var: `[channels]`, updated in place with `use_input_stats`, where both may be None.
        weight, bias: `[channels]`; each is optional.
        use_input_stats: whether to use each sample's own statistics.
        momentum: the fraction of the way that the running statistics move.
        eps: added to the variance.
        activation, negative_slope: as for `group_norm`.

    Returns:
        A tensor of the input's shape, dtype and memory format.

    Example:
        >>> normops.instance_norm(torch.tensor([[[9.0, 10.0, 11.0]]]), activation="leaky_relu", negative_slope=0.2)
        tensor([[[-0.2449,  0.0000,  1.2247]]])
    """
    if not is_dynamo_compiling() and isinstance(input, Proxy):
        return fx_node(instance_norm, input, locals())
    if not use_input_stats:
        return batch_norm(
            input,
            running_mean,
            running_var,
            weight,
            bias,
            eps=eps,
            activation=activation,
            negative_slope=negative_slope,
        )
    tensors = (input, weight, bias, None, None, running_mean, running_var)
    settings = (True, 0, eps, momentum, activation, negative_slope)
    if not is_dynamo_compiling():
        if without_kernels and (result := try_group_norm(tensors, settings)) is not None:
            return result
        if (y := fast_path.replay(tensors, settings, _NUMBERS, requested.name)) is not None:
            return y  # type: ignore[return-value]
    elif (y := as_one_node("groups", tensors, settings)) is not None:
        return y  # type: ignore[return-value]
    return run_groups(GroupTensors(*tensors), GroupSettings(*settings))
