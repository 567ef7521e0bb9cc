"""What the CPU kernels fuse, and where they run."""

from typing import get_args

from ...families.family import Feature
from .. import build

FEATURES: frozenset[Feature] = frozenset(get_args(Feature))


def device_types() -> tuple[str, ...]:
    return ("cpu",)


def unavailable() -> str | None:
    """Why there can be no CPU kernels at all. Asking builds none: each library waits for a call that needs it."""
    try:
        build.compiler(build.HOST)
    except build.BuildError as error:
        return None if any(map(build.find, build.cpu_libraries())) else str(error)
    return None
