"""Keep `nn.TransformerEncoderLayer` from reading a norm's weights without calling it.

In inference it hands the weights to one fused operator, which knows none of a norm's options. It does not do so if
any of its submodules has a hook, so a norm with options holds one that does nothing. TorchScript drops that test.
"""

import traceback
from collections import OrderedDict
from typing import Any

from torch import nn

_KEY = -1  # torch numbers hooks from zero


def _do_nothing(module: nn.Module, args: object) -> None:
    return None


class _HooksWithPlaceholder(OrderedDict[int, Any]):
    """The placeholder counts towards `len`. It does not slow a call, and TorchScript does not try to compile it."""

    def __bool__(self) -> bool:
        return len(self) > (_KEY in self)

    def values(self) -> Any:
        return [hook for key, hook in self.items() if key != _KEY]


def check_not_scripted_in_encoder_layer(module: nn.Module, options: list[str]) -> None:
    """Call this from `__prepare_scriptable__`. The module's parent is known only to torch's recursive caller."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("torch.jit"):
            for value in frame.f_locals.values():
                if isinstance(value, nn.TransformerEncoderLayer) and module in (value.norm1, value.norm2):
                    raise NotImplementedError(
                        f"in inference, a scripted nn.TransformerEncoderLayer would ignore {', '.join(options)} of "
                        f"its {type(module).__name__}: use torch.export"
                    )


def insist_on_being_called(module: nn.Module) -> None:
    if module._forward_pre_hooks:  # the handles of its hooks refer to this very dictionary
        module._forward_pre_hooks[_KEY] = _do_nothing
    else:
        vars(module)["_forward_pre_hooks"] = _HooksWithPlaceholder({_KEY: _do_nothing})
