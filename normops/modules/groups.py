"""Drop-ins for torch.nn's GroupNorm and InstanceNorms.

The activation is an argument, not state, so that nothing is lost when a tool swaps the module for torch's.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .. import functional
from .._compat import InstanceNormBase, untraced
from ..families.activations import activate
from ..families.formulas import modulate_channels
from .calling import fx_leaf, is_fx_leaf, member
from .opacus import CheckedUnderOpacus


class GroupNorm(CheckedUnderOpacus, nn.GroupNorm):
    """`torch.nn.GroupNorm` on `normops.group_norm`."""

    def forward(
        self,
        input: Tensor,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        activation: str | None = None,
        negative_slope: float = 0.01,
    ) -> Tensor:
        """`y = activation((n * weight + bias) * (1 + scale) + shift)`.

        `n` is the input less the mean of its sample's group of channels, over `sqrt(var + eps)`.

        Args:
            input: `[batch, channels, ...]`.
            scale, shift: broadcast to `[batch, channels, 1, ...]`; each is optional.
            activation: "relu", "relu6", "leaky_relu", "silu", "gelu" (erf), "hardswish" or None.
            negative_slope: of "leaky_relu".

        Returns:
            `y`, of the input's shape and memory format.

        Example:
            >>> normops.GroupNorm(2, 4)(torch.tensor([[1.0, 3.0, 10.0, 30.0]]), activation="relu").detach()
            tensor([[0.0000, 1.0000, 0.0000, 1.0000]])
        """
        if not torch.jit.is_scripting():
            if isinstance(input, Proxy) and is_fx_leaf(self, input):
                return fx_leaf(
                    self, input, scale=scale, shift=shift, activation=activation, negative_slope=negative_slope
                )
            return functional.group_norm(
                input,
                self.num_groups,
                member(self, "weight"),
                member(self, "bias"),
                self.eps,
                scale=scale,
                shift=shift,
                activation=activation,
                negative_slope=negative_slope,
            )
        n = F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
        return activate(modulate_channels(n, scale, shift).to(n.dtype), activation, negative_slope)


def _check_features(module: InstanceNormBase, features: int) -> None:
    if features == module.num_features:
        return
    if module.affine:
        raise ValueError(f"expected input's channels to match num_features ({module.num_features}), but got {features}")
    warnings.warn(
        f"input has {features} channels, which does not match num_features ({module.num_features})", stacklevel=2
    )


def instance_forward(module: InstanceNormBase, input: Tensor, activation: str | None, negative_slope: float) -> Tensor:
    """What an InstanceNorm module does with its state. The input may lack the batch dimension."""
    unbatched = False
    if not isinstance(input, Proxy):
        module._check_input_dim(input)
        unbatched = input.dim() == module._get_no_batch_dim()
        input = input.unsqueeze(0) if unbatched else input
        if torch.jit.is_tracing() or input.size(1) != module.num_features:
            untraced(lambda: _check_features(module, input.size(1)))
    y = functional.instance_norm(
        input,
        member(module, "running_mean"),
        member(module, "running_var"),
        member(module, "weight"),
        member(module, "bias"),
        module.training or not module.track_running_stats,
        0.0 if module.momentum is None else module.momentum,
        module.eps,
        activation=activation,
        negative_slope=negative_slope,
    )
    return y.squeeze(0) if unbatched else y


class InstanceNorm(CheckedUnderOpacus, InstanceNormBase):
    """`forward(input, activation=None, negative_slope=0.01)` gives `activation(instance_norm(input))`."""

    def forward(self, input: Tensor, activation: str | None = None, negative_slope: float = 0.01) -> Tensor:
        """`y = activation((input - mean) / sqrt(var + eps) * weight + bias)`.

        `mean` and `var` are those of one channel of one sample. A module that tracks running statistics uses those
        instead in evaluation.

        Args:
            input: `[batch, channels, ...]` or `[channels, ...]`.
            activation: "relu", "relu6", "leaky_relu", "silu", "gelu" (erf), "hardswish" or None.
            negative_slope: of "leaky_relu".

        Returns:
            `y`, of the input's shape, dtype and memory format.

        Example:
            >>> normops.InstanceNorm1d(1)(torch.tensor([[9.0, 10.0, 11.0]]), activation="relu")
            tensor([[0.0000, 0.0000, 1.2247]])
        """
        if not torch.jit.is_scripting():
            if isinstance(input, Proxy) and is_fx_leaf(self, input):
                return fx_leaf(self, input, activation=activation, negative_slope=negative_slope)
            return instance_forward(self, input, activation, negative_slope)
        self._check_input_dim(input)
        unbatched = input.dim() == self._get_no_batch_dim()
        n = self._handle_no_batch_input(input) if unbatched else self._apply_instance_norm(input)
        return activate(n, activation, negative_slope)


class InstanceNorm1d(InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on `normops.instance_norm`: `forward(input, activation=None, negative_slope=0.01)`."""


class InstanceNorm2d(InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on `normops.instance_norm`: `forward(input, activation=None, negative_slope=0.01)`."""


class InstanceNorm3d(InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on `normops.instance_norm`: `forward(input, activation=None, negative_slope=0.01)`."""
