"""Make the output of a BatchNorm again, from the tensors that its backward keeps.

Every kernel applies `(input - mean) * (rstd * weight) + bias`. So evaluation gives the same bits from the saved mean, a
variance of one, and that product as its weight. It reads the input once, and needs no other rank.
"""

import functools

from torch import Tensor

from ..family import Repetition
from .declaration import ChannelBackwardInputs, ChannelOptions, ChannelOutputs, ChannelTensors
from .ops import CHANNEL_FORWARD


def repetition(saved: ChannelBackwardInputs, options: ChannelOptions, backend: str) -> Repetition | None:
    """None unless the input and any residual are among what is `saved`."""
    if saved.input is None or (saved.residual is None and options.residual_dtype is not None):
        return None
    return Repetition(("input", "residual", "weight", "bias", "stats"), functools.partial(_apply, options, backend))


def _apply(options: ChannelOptions, backend: str, saved: ChannelBackwardInputs) -> Tensor:
    assert saved.input is not None and saved.stats is not None
    mean, rstd, _count = saved.stats.unbind()
    gain = rstd if saved.weight is None else rstd * saved.weight.reshape(-1)
    tensors = ChannelTensors(saved.input, saved.residual, gain, saved.bias, mean, running_var=mean.new_ones(len(mean)))
    options = options._replace(training=False, eps=0.0)
    output = CHANNEL_FORWARD(tensors, options, backend, ChannelOutputs(output=True)).output
    assert output is not None
    return output
