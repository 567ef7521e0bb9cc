"""Read from a compiled kernel how C++ must launch it.

No version of Triton is assumed: the parameter list and the block size come from the kernel's own PTX. A kernel that
needs more than a plain launch is left to Triton's launcher, which is correct and costs the host more.
"""

import re
import warnings
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

_ENTRY = re.compile(r"\.entry\s+\S+?\s*\((?P<parameters>[^)]*)\)(?P<directives>[^{]*)")
_SCALAR_PARAMETER = re.compile(r"\s*\.param\s+\.[busf](?P<bits>\d+)(?P<pointer>\s+\.ptr\b)?[^\[]*")
_BLOCK_SIZE = re.compile(r"\.reqntid\s+(\d+)(?:, 1, 1)?\s*$", re.MULTILINE)
# Metadata that must be zero or empty, since Triton's launcher would allocate memory or set a launch attribute for it.
_LAUNCHER_METADATA = re.compile(r"scratch_size$|^launch_|^instrumentation_mode$")


class Convention(NamedTuple):
    function: int  # the driver's handle
    thread_count: int
    shared_bytes: int
    scratch_pointer_count: int  # Triton's own parameters, which follow the kernel's. They may be null


def _parse_convention(kernel: CompiledKernel, argument_bits: tuple[int, ...]) -> Convention:
    metadata, ptx = kernel.metadata._asdict(), kernel.asm["ptx"]
    if required := [name for name, value in metadata.items() if value and _LAUNCHER_METADATA.search(name)]:
        raise ValueError(f"the kernel needs {', '.join(required)}")
    if (entry := _ENTRY.search(ptx)) is None or (block_size := _BLOCK_SIZE.search(entry["directives"])) is None:
        raise ValueError("the PTX has no entry with a one-dimensional block size")
    parameters = [_SCALAR_PARAMETER.fullmatch(declaration) for declaration in entry["parameters"].split(",")]
    declared_bits = tuple(parameter and int(parameter["bits"]) for parameter in parameters)
    appended = parameters[len(argument_bits) :]
    if declared_bits[: len(argument_bits)] != argument_bits or not all(each and each["pointer"] for each in appended):
        raise ValueError(f"the PTX declares parameters of {declared_bits} bits for arguments of {argument_bits} bits")
    return Convention(
        function=int(kernel.function),
        thread_count=int(block_size[1]),
        shared_bytes=metadata["shared"],
        scratch_pointer_count=len(appended),
    )


_has_warned = False


def read_convention(kernel: CompiledKernel, argument_bits: tuple[int, ...]) -> Convention | None:
    """Return how to launch a loaded kernel whose run-time arguments have these sizes, or None if C++ cannot."""
    global _has_warned
    try:
        return _parse_convention(kernel, argument_bits)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if not _has_warned:
            _has_warned = True
            warnings.warn(
                f"normops: small GPU calls will be slower, because the C++ fast path cannot launch the kernels of"
                f" Triton {triton.__version__} ({type(error).__name__}: {error})",
                RuntimeWarning,
                stacklevel=2,
            )
        return None
