"""Make Opacus treat the modules as it treats torch's, which it looks up by exact class."""

import sys
from typing import Any

from torch import is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from .._compat import BatchNormBase

# Opacus sets this attribute on each trainable module whose class it does not know.
_GRAD_SAMPLER = "ft_compute_sample_grad"


class CheckedUnderOpacus(nn.Module):
    """A base of the norm modules. It raises an error wherever Opacus would silently give a wrong result."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _GRAD_SAMPLER:
            if isinstance(self, BatchNormBase):
                raise NotImplementedError(
                    f"Opacus cannot train normops.{type(self).__name__}: BatchNorm mixes the samples of a batch, "
                    "which voids the privacy bound. Use GroupNorm instead"
                )
            if _reject_extra_arguments not in self._forward_pre_hooks.values():
                self.register_forward_pre_hook(_reject_extra_arguments, with_kwargs=True)
        elif not is_dynamo_compiling() and "opacus.validators" in sys.modules:
            _register_validator(type(self))
        super().__setattr__(name, value)


def _register_validator(cls: type) -> None:
    validator = sys.modules["opacus.validators"].ModuleValidator
    for table in validator.VALIDATORS, validator.FIXERS:
        if base := next((base for base in cls.__mro__ if base in table), None):
            table[cls] = table[base]


def _reject_extra_arguments(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Opacus computes per-sample gradients by calling the module again, with its first argument alone."""
    is_sampled = _GRAD_SAMPLER in vars(module) and module.training and is_grad_enabled()
    if is_sampled and any(argument is not None for argument in (*args[1:], *kwargs.values())):
        raise NotImplementedError(
            f"Opacus would compute wrong per-sample gradients for normops.{type(module).__name__}, since it ignores "
            "all arguments but the first positional one: apply the other steps outside the module"
        )
