"""Which back end serves a call."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Protocol, cast

import torch
from torch import Tensor

from .._compat import evaluated_while_compiling
from ..families.family import Feature
from ..families.layouts import FLOATS
from . import build, native

REFERENCE = "reference"  # the formula in plain PyTorch, which has no kernels
NAMES = ("triton", "cuda", "cpu", REFERENCE)
_PREFERENCE = {"cuda": ("triton", "cuda"), "cpu": ("cpu",)}
_PLANNERS = {"triton": ".triton.plans", "cuda": ".cuda", "cpu": ".cpu"}


class _Requested(threading.local):
    def __init__(self) -> None:  # not a class attribute, which Dynamo in torch 2.11 would read in place of the thread's
        self.name = os.environ.get("NORMOPS_BACKEND", "").strip().lower() or None


requested = _Requested()

# The dtypes that calls have found to have no kernels, by `Tensor.get_device()` and then by family. That index is -1 for
# the CPU, and is quicker to read than a device. The dict is empty on most machines.
without_kernels: dict[int, dict[str, set[torch.dtype]]] = {}


def runs_on_torch(family: str, input: object) -> bool:
    """Whether an eager call of `family` ("row", "channel" or "group") is known to fall back to torch's operators.

    It is False until one such call has been dispatched. A hot path tests `without_kernels` first.
    """
    return (
        type(input) is Tensor
        and (dtypes := without_kernels.get(input.get_device())) is not None
        and input.dtype in dtypes[family]
        and requested.name is None
    )


def record_no_kernels(device: torch.device, family: str | None = None, dtype: torch.dtype | None = None) -> None:
    """Record that `device` has no kernels for one `family` and `dtype`, or by default for any."""
    if (index := -1 if device.type == "cpu" else device.index) is None:
        return
    for name, dtypes in without_kernels.setdefault(index, {"row": set(), "channel": set(), "group": set()}).items():
        if family in (None, name):
            dtypes.update(FLOATS if dtype is None else [dtype])


class KernelBackend(Protocol):
    """The module of a kernel back end. It also has the function that each op names as its `planner`."""

    FEATURES: frozenset[Feature]  # what its kernels support, beyond what all do

    def device_types(self) -> tuple[str, ...]: ...

    def unavailable(self, device: torch.device | None = None) -> str | None:
        """Why it cannot run here. Only a back end for GPUs is given a device."""


def planner(name: str) -> KernelBackend:
    if name not in _PLANNERS:
        raise ValueError(f"the ops run on one of {', '.join(_PLANNERS)}, not on {name!r}")
    return cast(KernelBackend, importlib.import_module(_PLANNERS[name], __package__))


def has_kernels(name: str) -> bool:
    return name in _PLANNERS


@evaluated_while_compiling
def supports(name: str, feature: Feature) -> bool:
    """Whether a back end does this itself. The reference does everything."""
    return not has_kernels(name) or feature in planner(name).FEATURES


@functools.cache
def unavailable(name: str, device: torch.device | None = None) -> str | None:
    """Why a back end cannot run here, or on one device if that is given. None if it can.

    The first such question builds the `cuda` back end. The CPU's kernels are built by `choose`.
    """
    if name not in NAMES:
        raise ValueError(f"unknown back end {name!r}: use_backend and NORMOPS_BACKEND take {', '.join(NAMES)}")
    if name == REFERENCE:
        return None
    try:
        module = planner(name)
    except ImportError as error:
        return f"it cannot be imported ({error})"
    if device is None:
        return module.unavailable()
    if device.type not in module.device_types():
        return f"it serves {' and '.join(module.device_types())} tensors"
    return unavailable(name) or (module.unavailable(device) if device.type == "cuda" else None)  # cards differ


def require(name: str, device: torch.device | None = None) -> None:
    """Raise unless the back end can run, and on this device if one is given."""
    if reason := unavailable(name):
        raise RuntimeError(f"the {name} back end is unavailable: {reason}")
    if reason := unavailable(name, device):
        raise RuntimeError(f"the {name} back end cannot serve a tensor on {device}: {reason}")


@functools.cache
def default(device: torch.device) -> str:
    """The best back end that can run on a device."""
    candidates = _PREFERENCE.get(device.type, ())
    for name in candidates:
        if unavailable(name, device) is None:
            return name
    if candidates:
        reasons = "; ".join(f"{name}: {unavailable(name, device)}" for name in candidates)
        print(f"normops: {device} tensors run on torch's own operators ({reasons})", file=sys.stderr)
        record_no_kernels(device)
    return REFERENCE


@functools.cache
def _warn_of_missing_kernels(library: str) -> None:
    print(f"normops: torch's own operators stand in for {library} ({native.unavailable(library)})", file=sys.stderr)


@evaluated_while_compiling
def choose(name: str | None, device: torch.device, family: str | None = None, *dtypes: torch.dtype | None) -> str:
    """The back end that was asked for, if it can serve, or else the default.

    A call also gives its family ("row", for one), and the dtypes that its forward and backward kernels get as `input`.
    The CPU kernels for those are built now, so that the call can go to torch's operators if that fails.
    """
    if name is not None:
        require(name, device)
    chosen = name or default(device)
    if chosen != "cpu" or family is None:
        return chosen
    for dtype in (dtype for dtype in dtypes if dtype in FLOATS):
        library = build.cpu_library(family, dtype)
        if reason := native.unavailable(library):
            if name is not None:
                raise RuntimeError(f"the {name} back end is unavailable: {reason}")
            _warn_of_missing_kernels(library)
            record_no_kernels(device, family, dtype)
            return REFERENCE
    return chosen


@evaluated_while_compiling
def _require_named(name: str) -> bool:
    require(name)
    return True


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run this thread's calls on one back end: "triton", "cuda", "cpu" or "reference". None restores the default.

    A backward runs on the back end of its forward.

    Args:
        name: of the back end. Entering the block raises RuntimeError if it is unavailable.

    Example:
        >>> with normops.use_backend("reference"):
        ...     normops.rms_norm(torch.tensor([3.0, 4.0]), 2)
        tensor([0.8485, 1.1314])
    """
    if name is not None:
        name = name.strip().lower()
        _require_named(name)
    previous, requested.name = requested.name, name
    try:
        if torch.compiler.is_dynamo_compiling():
            yield
        else:
            # Activation checkpointing repeats forwards during backward(). On this thread, they see the same choice.
            with torch.autograd.set_multithreading_enabled(False):
                yield
    finally:
        requested.name = previous
