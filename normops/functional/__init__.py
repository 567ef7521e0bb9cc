"""The public functions. Positional arguments, defaults and results are those of `torch.nn.functional`.

Each tries the eager fast path first, with its arguments in two plain tuples, since named ones are slow to make.
They list the fields of the family's records of tensors and of settings, in order.
"""

from .channels import batch_norm
from .groups import group_norm, instance_norm
from .rows import add_layer_norm, add_rms_norm, layer_norm, rms_norm

__all__ = ["add_layer_norm", "add_rms_norm", "batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]
