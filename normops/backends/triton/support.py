"""What the Triton kernels support, and where they can run."""

from typing import get_args

import torch
import triton

from ...families.family import Feature
from . import launch

FEATURES: frozenset[Feature] = frozenset(get_args(Feature)) - {"unaligned_mask"}
_OLDEST = (7, 0)  # the compute capability from which the kernels compile


def device_types() -> tuple[str, ...]:
    return ("cpu", "cuda") if launch.INTERPRETED else ("cuda",)


def _too_old(device: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) >= _OLDEST:
        return None
    return f"the kernels need sm_{_OLDEST[0]}{_OLDEST[1]} or newer, and {device} is sm_{major}{minor}"


def unavailable(device: torch.device | None = None) -> str | None:
    """Why the kernels cannot run on this card or, with none given, on any."""
    if launch.INTERPRETED:
        return None
    if not torch.cuda.is_available():
        return "there is no CUDA device (TRITON_INTERPRET=1 runs the kernels on CPU tensors, slowly)"
    if torch.version.hip:
        return "the kernels are tiled for NVIDIA GPUs only"
    cards = [device] if device else [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if all(map(_too_old, cards)):
        return _too_old(cards[0])
    try:
        triton.runtime.driver.active.get_current_target()  # builds Triton's launcher, with a C compiler
    except Exception as error:
        return f"Triton cannot start ({error})"
    return None
