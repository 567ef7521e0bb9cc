"""BatchNorm."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from ..backends.choice import requested, without_kernels
from ..dispatch.channels import run_channels
from ..families.channels.declaration import ChannelSettings, ChannelTensors
from ..families.channels.ops import CHANNELS
from ..families.collectives import Group
from ..runtime import replay as fast_path
from ..runtime.arguments import fx_node
from ..runtime.compiling import as_one_node, register_dispatcher
from .fallback import try_batch_norm

_NUMBERS = CHANNELS.number_positions
register_dispatcher(
    "channels", lambda tensors, settings: run_channels(ChannelTensors(*tensors), ChannelSettings(*settings), None)
)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    process_group: Group | None = None,
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """Batch normalisation: `activation((input - mean) / sqrt(var + eps) * weight + bias + residual)`.

    In training, `mean` and `var` are those of each channel over the batch, and the running statistics move towards
    them (towards the unbiased variance). Otherwise they are the running statistics.

    Args:
        input: `[batch, channels, ...]`.
        running_mean, running_var: `[channels]`, updated in place in training, where both may be None.
        weight, bias: `[channels]`; each is optional.
        training: whether to use the batch's statistics.
        momentum: the fraction of the way that the running statistics move.
        eps: added to the variance.
        residual: of the input's shape.
        activation: "relu", "relu6", "leaky_relu", "silu", "gelu" (erf), "hardswish" or None.
        negative_slope: of "leaky_relu".
        process_group: in training, the ranks whose inputs make up the batch.
        num_batches_tracked: a counter that training adds one to. With it, `momentum=None` is a cumulative average.

    Returns:
        A tensor of the input's shape, dtype and memory format.

    Example:
        >>> normops.batch_norm(torch.tensor([[9.0], [10.0], [11.0]]), None, None, training=True, activation="relu").T
        tensor([[0.0000, 0.0000, 1.2247]])
    """
    tensors = (input, residual, weight, bias, running_mean, running_var, num_batches_tracked, None)
    settings = (training, momentum, eps, activation, negative_slope)
    if not is_dynamo_compiling():
        if process_group is None:
            if without_kernels and (result := try_batch_norm(tensors, settings)) is not None:
                return result
            if (y := fast_path.replay(tensors, settings, _NUMBERS, requested.name)) is not None:
                return y  # type: ignore[return-value]
        if isinstance(input, Proxy):
            return fx_node(batch_norm, input, locals())
    elif process_group is None and (y := as_one_node("channels", tensors, settings)) is not None:
        return y  # type: ignore[return-value]
    return run_channels(ChannelTensors(*tensors), ChannelSettings(*settings), process_group)
