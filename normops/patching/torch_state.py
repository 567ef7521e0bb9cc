"""What patching needs from torch: autocast's rules, the compiler's placeholder values, and copy-on-write."""

from types import FunctionType

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat import guarded_constant, has_autocast_rule, is_fake
from ..runtime.copy_on_write import clone_lazily
from ..runtime.subclasses import is_dtensor


class MISSING:
    """The value of an attribute that does not exist."""


def autocasts_to_float32(operator: str, device: str) -> bool:
    """Of the operators in a norm, those that autocast knows all run in float32."""
    name = {"pow": "pow.Tensor_Scalar", "sum": "sum.dim_IntList", "norm": "norm.ScalarOpt_dim"}.get(operator, operator)
    return has_autocast_rule(name, device)


def copy_on_write(tensor: Tensor) -> Tensor:
    """Return a clone that shares the memory of `tensor` until either is written to.

    A kernel saves it in place of a tensor that the original code does not save, and that the caller may thus modify
    before the backward. Dynamo cannot trace a lazy clone, but Inductor removes a plain one.
    """
    clone = None if is_dynamo_compiling() else clone_lazily(tensor)
    return tensor.clone() if clone is None else clone


def is_placeholder(tensor: Tensor) -> bool:
    """Whether a tensor subclass stands where a plain tensor will be when the module is called."""
    return is_fake(tensor) or is_dtensor(tensor)


def specialised(value: object) -> object:
    """The value with a constant, and a guard on it, for each number that torch.compile has made a symbol."""
    if isinstance(value, (tuple, list)):
        return tuple(specialised(item) for item in value)
    if type(value) is int or type(value) is float:
        return guarded_constant(value)
    # It makes an array of a NumPy number, which is no constant.
    return value if value is None or isinstance(value, (bool, str, torch.dtype, type, FunctionType)) else Ellipsis
