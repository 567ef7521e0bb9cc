"""Drop-ins for torch.nn's BatchNorms."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import Proxy

from .. import functional
from .._compat import BatchNormBase, has_function_mode
from ..families.channels import formula
from ..families.channels.declaration import ChannelOptions, ChannelTensors
from ..families.collectives import Group
from .calling import forward_of, fx_leaf, is_fx_leaf, member
from .layers import NO_ACTIVATION, split_activation
from .opacus import CheckedUnderOpacus


def ranks_of(module: Any) -> Group | None:
    """The process group that a SyncBatchNorm trains over. None outside a distributed run."""
    return (module.process_group or dist.group.WORLD) if dist.is_available() and dist.is_initialized() else None


def batch_forward(
    module: Any, input: Tensor, residual: Tensor | None, activation: str | None, negative_slope: float = 0.01
) -> Tensor:
    """What a BatchNorm module does with its state."""
    mean, var, batches, group = member(module, "running_mean"), member(module, "running_var"), None, None
    training, momentum = module.training, module.momentum
    if training:
        if module.track_running_stats:
            batches = member(module, "num_batches_tracked")
        else:
            mean = var = None
        if isinstance(module, nn.SyncBatchNorm):
            group = ranks_of(module)
    return functional.batch_norm(
        input,
        mean,
        var,
        member(module, "weight"),
        member(module, "bias"),
        training or (mean is None and var is None),
        0.0 if momentum is None and batches is None else momentum,
        module.eps,
        residual=residual,
        activation=activation,
        negative_slope=negative_slope,
        process_group=group,
        num_batches_tracked=batches,
    )


class BatchNorm(CheckedUnderOpacus, BatchNormBase):
    """`forward(input, residual=None, activation=None, ...)` gives `activation(batch_norm(input) + residual)`.

    The activation is an argument, not state, so that nothing is lost when a tool swaps the module for torch's.
    """

    __constants__ = [*BatchNormBase.__constants__, "_is_synchronised"]  # noqa: RUF012
    _is_synchronised = False

    def forward(
        self, input: Tensor, residual: Tensor | None = None, activation: str | None = None, negative_slope: float = 0.01
    ) -> Tensor:
        """`y = activation((input - mean) / sqrt(var + eps) * weight + bias + residual)`.

        In training, `mean` and `var` are the batch's, and the running statistics move towards them.

        Args:
            input: `[batch, channels, ...]`.
            residual: of the input's shape, or None.
            activation: "relu", "relu6", "leaky_relu", "silu", "gelu" (erf), "hardswish" or None.
            negative_slope: of "leaky_relu".

        Returns:
            `y`, of the input's shape, dtype and memory format.

        Example:
            >>> normops.BatchNorm1d(1)(torch.tensor([[9.0], [10.0], [11.0]]), activation="relu").detach().T
            tensor([[0.0000, 0.0000, 1.2247]])
        """
        if not torch.jit.is_scripting():
            if not isinstance(input, Proxy):
                self._check_input_dim(input)
            elif is_fx_leaf(self, input):
                return fx_leaf(self, input, residual=residual, activation=activation, negative_slope=negative_slope)
            return batch_forward(self, input, residual, activation, negative_slope)
        if self._is_synchronised and self.training:
            raise RuntimeError("TorchScript cannot synchronise a batch: call a scripted SyncBatchNorm in eval mode")
        self._check_input_dim(input)
        tracks = self.track_running_stats or not self.training
        mean, var = self.running_mean if tracks else None, self.running_var if tracks else None
        tensors = ChannelTensors(
            input, residual, self.weight, self.bias, mean, var, self.num_batches_tracked if tracks else None, None
        )
        options = ChannelOptions(
            self.training or mean is None, self.momentum, self.eps, activation, None, False, False, negative_slope
        )
        return formula.stock_batch_norm(tensors, options)


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on `normops.batch_norm`: `forward(input, residual=None, activation=None, ...)`."""


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on `normops.batch_norm`: `forward(input, residual=None, activation=None, ...)`."""


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on `normops.batch_norm`: `forward(input, residual=None, activation=None, ...)`."""


class SyncBatchNorm(BatchNorm, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` with one collective each way, on GPU or CPU tensors. Ranks may be uneven or empty."""

    _is_synchronised = True

    def __prepare_scriptable__(self) -> "SyncBatchNorm":
        if self.training:
            raise RuntimeError("TorchScript cannot synchronise a batch: script a SyncBatchNorm in eval mode")
        return self

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Group | None = None) -> nn.Module:
        """Make every BatchNorm in `module` a SyncBatchNorm, in place, keeping its state and hooks.

        A subclass with a forward of its own, such as timm's BatchNormAct2d, keeps its activation once
        `normops.patch` has recognised it. Otherwise this raises TypeError, and converts nothing.
        """
        changes: list[tuple[Any, tuple[str, ...]]] = []
        for name, norm in module.named_modules():
            if not isinstance(norm, BatchNormBase):
                continue
            if isinstance(norm, nn.modules.lazy.LazyModuleMixin):
                raise TypeError(f"{name or 'the module'} is lazy: run the model once before converting it")
            if (children := _applied_after_norm(norm)) is None:
                raise TypeError(
                    f"{name or 'the module'} is a {type(norm).__name__}, whose own forward would be lost; "
                    "call normops.patch(model) first, and see its report if this persists"
                )
            changes.append((norm, children))
        for norm, children in changes:
            if recipe := vars(norm).get("_normops_recipe"):
                recipe.uninstall(norm)
            norm.__class__, norm.process_group = SyncBatchNormThenChildren if children else cls, process_group
            if children:
                norm._applied_children = children
        return module


def _applied_after_norm(norm: Any) -> tuple[str, ...] | None:
    """The submodules that a BatchNorm's forward applies in turn to its result. None if it may do anything else."""
    if forward_of(norm) in (BatchNormBase.forward, nn.SyncBatchNorm.forward, BatchNorm.forward):
        return ()
    if isinstance(norm, SyncBatchNormThenChildren):
        return norm._applied_children
    recipe = vars(norm).get("_normops_recipe")  # set by `patch`
    return recipe.find_children_after_norm(norm) if hasattr(recipe, "find_children_after_norm") else None


class SyncBatchNormThenChildren(SyncBatchNorm):
    """What a norm-with-activation layer becomes."""

    _applied_children: tuple[str, ...]

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        """The BatchNorm, and then each of the submodules that the original layer applied to its result."""
        self._check_input_dim(input)
        names = self._applied_children
        activation, remaining = (NO_ACTIVATION, names) if has_function_mode() else split_activation(self, names)
        y = batch_forward(self, input, None, activation.name, activation.negative_slope)
        for name in remaining:
            y = getattr(self, name)(y)
        return y
