"""Norms of tensor subclasses that give torch's functions a meaning of their own, as quantised weights do.

What such a tensor stores need not be its value, and neither need its dtype or shape be. So it goes to torch's function
as it is: no kernel reads it, and nothing converts it on the way.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from .._compat import disables_torch_function, evaluated_while_compiling


@evaluated_while_compiling
def _overrides_torch(kind: type[Tensor]) -> bool:
    def owner(method: str) -> type:
        return next(base for base in kind.__mro__ if method in vars(base))

    if owner("__torch_function__") is not Tensor and not disables_torch_function(kind):
        return True
    # torch's own wrappers, such as DTensor and the compiler's tensors, know what to do with our ops.
    return owner("__torch_dispatch__").__module__.partition(".")[0] != "torch"


def has_own_meaning(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the class of any of these has its own `__torch_function__` or `__torch_dispatch__`."""
    return any(x is not None and type(x) not in (Tensor, Parameter) and _overrides_torch(type(x)) for x in tensors)


def widened(parameter: Tensor | None, x: Tensor) -> Tensor | None:
    """An ordinary parameter, at least as wide as x, since torch takes no narrower one."""
    if parameter is None or has_own_meaning([parameter]):
        return parameter
    return parameter.to(torch.promote_types(parameter.dtype, x.dtype))


def is_dtensor(x: Tensor) -> bool:
    if type(x) is Tensor or "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(x, DTensor)
