"""How a row module keeps its options: each as an attribute, and all together as the settings of its call.

No option is named here. One that `RowSettings` declares, and that a constructor takes, is checked, kept, shown and
passed on, eagerly and under TorchScript.
"""

import typing
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor, nn

from ..families.rows import formula
from ..families.rows.checks import check_settings
from ..families.rows.declaration import ADD_SETTINGS, FLOAT_SETTINGS, RowSettings, RowTensors, resolve_options
from .encoder_layer import check_not_scripted_in_encoder_layer, insist_on_being_called
from .opacus import CheckedUnderOpacus

_DEFAULTS = RowSettings._field_defaults
NORM_OPTIONS = tuple(name for name in _DEFAULTS if name not in ADD_SETTINGS)
ALL_OPTIONS = NORM_OPTIONS + ADD_SETTINGS
_OF_TORCH = ("normalized_shape", "eps")  # torch's constructor sets these


class KeepsRowSettings(CheckedUnderOpacus):
    """A base of the row modules, ahead of torch's class."""

    _option_names = NORM_OPTIONS

    def _set_options(self, arguments: Mapping[str, Any]) -> None:
        """Take the options from a constructor's arguments. It runs first, so that a bad one allocates nothing."""
        options = {name: arguments[name] for name in self._option_names}
        check_settings(RowSettings(True, [], None, **options), has_weight=arguments["elementwise_affine"])
        vars(self).update(options | {name: float(options[name]) for name in FLOAT_SETTINGS if name in options})

    def _gather_settings(self) -> None:
        """As plain tuples, whose types TorchScript can infer."""
        names = _OF_TORCH + self._option_names
        given: dict[str, Any] = {name: getattr(self, name, _DEFAULTS.get(name)) for name in names}
        given |= {name: float(given[name]) for name in ("eps", *FLOAT_SETTINGS) if type(given.get(name)) is int}
        settings = RowSettings(center=isinstance(self, nn.LayerNorm), **given)
        settings = settings._replace(normalized_shape=list(settings.sizes()))
        self._settings: tuple[Any, ...] = tuple(settings)
        self._evaluation_settings: tuple[Any, ...] = tuple(settings._replace(dropout_p=0.0))

    def _changed_options(self) -> list[str]:
        return [name for name in self._option_names if getattr(self, name, _DEFAULTS[name]) != _DEFAULTS[name]]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _OF_TORCH or name in self._option_names:
            self._gather_settings()
            if any(option in NORM_OPTIONS for option in self._changed_options()):
                insist_on_being_called(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The attributes decide, so that a pickle does not depend on the order of the settings."""
        super().__setstate__(state)
        self._gather_settings()

    def extra_repr(self) -> str:
        changed = [f"{name}={getattr(self, name)!r}" for name in self._changed_options()]
        return ", ".join([super().extra_repr(), *changed])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A static scale moves to the module's device, but stays float32. So it cannot be a buffer."""
        quantize = RowSettings(*self._settings).quantize
        # One on the meta device has no value, and no state_dict will bring one. It stays there, so that a call raises.
        if quantize is not None and isinstance(scale := quantize.scale, Tensor) and not scale.is_meta:
            device = fn(scale.new_empty(0)).device
            if device != scale.device:
                self.quantize = quantize._replace(scale=scale.detach().to(device))
        return super()._apply(fn, recurse)

    def __prepare_scriptable__(self) -> Self:
        if RowSettings(*self._settings).quantize is not None:
            raise NotImplementedError("TorchScript cannot compile a norm with quantize: use torch.export")
        if options := [name for name in self._changed_options() if name in NORM_OPTIONS]:
            check_not_scripted_in_encoder_layer(self, options)
        return self

    @typing.no_type_check  # TorchScript sees the attributes of the subclass
    def _scripted(self, tensors: RowTensors) -> tuple[Tensor, Tensor]:
        """y and h."""
        shape = list(self.normalized_shape)
        settings = RowSettings(*self._settings) if self.training else RowSettings(*self._evaluation_settings)
        options = resolve_options(tensors, settings, len(shape))
        if list(tensors.input.shape[options.first : options.last]) != shape:
            raise RuntimeError(f"normalized_shape={shape} does not match input of size {tensors.input.shape}")
        return formula.row_norm(tensors, options, True)
