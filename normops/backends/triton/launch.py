"""Compile a kernel for the arguments of a plan, and launch it from Python or from C++.

The specialisation is explicit. An argument is a Buffer, an int, a float, a Multiple, a Constant, None, or a named
tuple of these. Triton's own launcher would also specialise on every integer that is 1 or a multiple of 16.
"""

import atexit
import functools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from .. import native
from ..buffers import Buffer
from ..plan import Packed, Slots, on_device
from .convention import read_convention
from .tiling import Card, Tiling

INTERPRETED = triton.knobs.runtime.interpret

# Held while a kernel is compiled or loaded. Two threads that missed the cache together would each load a binary, and
# Triton unloads the one that is not kept.
_COMPILING = threading.Lock()

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}


@dataclass(frozen=True)
class Constant:
    """A value that the kernel is compiled for."""

    value: object


@dataclass(frozen=True)
class Multiple:
    """A run-time integer that the compiler may take to be a multiple of `of`, which lets it widen loads."""

    value: int
    of: int


Argument = Buffer | int | float | Multiple | Constant | None | tuple["Argument", ...]
_Path = tuple[int, ...]  # of a leaf in nested tuples


def multiple(value: int, divisor_of: int | None = None) -> Multiple:
    """`value`, with as much of its divisibility (or of a divisor's) as a 16-byte load can use."""
    return Multiple(value, math.gcd(value if divisor_of is None else divisor_of, 8))


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(90, 2, 232448)  # the interpreter: few programs, so that each one loops
    properties: Any = torch.cuda.get_device_properties(device)
    arch = 10 * properties.major + properties.minor
    return Card(arch, properties.multi_processor_count, properties.shared_memory_per_block_optin)


def _mapped(function: Callable[[Argument], object], argument: Argument) -> Any:
    if isinstance(argument, tuple):
        members = [_mapped(function, member) for member in argument]
        return argument._make(members) if hasattr(argument, "_make") else tuple(members)
    return function(argument)


def _leaves(argument: Argument, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    if isinstance(argument, tuple):
        for index, member in enumerate(argument):
            yield from _leaves(member, (*path, index))
    else:
        yield path, argument


def _type(leaf: Argument) -> str:
    if isinstance(leaf, Buffer):
        return _POINTER_TYPES[leaf.dtype]
    if leaf is None or isinstance(leaf, Constant):
        return "constexpr"
    if isinstance(leaf, float):
        return "fp64"
    if not isinstance(leaf, (int, Multiple)):
        raise TypeError(f"a kernel cannot take {leaf!r}")
    # Half the 32-bit range is left for a loop counter to run past the end.
    return "i32" if (leaf.value if isinstance(leaf, Multiple) else leaf) < 2**30 else "i64"


@functools.cache
def _compile(
    kernel: triton.JITFunction,
    types: tuple[object, ...],
    constants: tuple[tuple[_Path, object], ...],
    divisors: tuple[tuple[_Path, int], ...],
    tiling: Tiling,
    arch: int,
    device: torch.device,
) -> CompiledKernel:
    """One compiled kernel for each device, since it is loaded into that device's context."""
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types)), dict(constants), attributes)
    options = {"num_warps": tiling.warps, "maxnreg": tiling.registers(arch), "enable_fp_fusion": True}
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    # This cache outlives Triton's module globals, which its finalizer needs to unload a binary. The driver frees it.
    atexit.register(setattr, compiled, "module", None)
    return compiled


class _Header(NamedTuple):
    """The Header of csrc/eager/driver.cpp."""

    function: int
    programs: int
    threads: int
    shared: int
    parameter_count: int


@dataclass
class KernelLaunch:
    kernel: triton.JITFunction
    programs: int
    tiling: Tiling
    arguments: tuple[Argument, ...]
    device: torch.device

    @functools.cached_property
    def compiled(self) -> CompiledKernel:
        constants, divisors = [], []
        for path, leaf in _leaves(self.arguments):
            if leaf is None or isinstance(leaf, Constant):
                constants.append((path, leaf and leaf.value))
            elif isinstance(leaf, (Buffer, Multiple)):
                divisors.append((path, leaf.alignment if isinstance(leaf, Buffer) else leaf.of))
        types, arch = _mapped(_type, self.arguments), card(self.device).arch
        with _COMPILING:
            return _compile(self.kernel, types, tuple(constants), tuple(divisors), self.tiling, arch, self.device)

    def fits(self) -> bool:
        return INTERPRETED or self.compiled.metadata.shared <= card(self.device).shared_memory

    def run(self, slots: Slots) -> None:
        def value(leaf: Argument) -> object:
            if isinstance(leaf, Buffer):
                return slots[leaf.slot]
            if isinstance(leaf, float):
                return float(leaf)  # Triton knows no subclass of it
            return leaf.value if isinstance(leaf, (Constant, Multiple)) else leaf

        arguments = _mapped(value, self.arguments)
        if INTERPRETED:
            from .interpreter import interpret  # it patches Triton's internals, on which no GPU run may depend

            interpret(self.kernel, self.programs, arguments)
        else:
            self._load()(*arguments)

    def _load(self) -> Callable[..., None]:
        """Load the binary into its device's context, and return Triton's launcher for it."""
        compiled = self.compiled
        with _COMPILING, on_device(self.device):
            return compiled[self.programs, 1, 1]

    def pack(self) -> Packed | None:
        if INTERPRETED:
            return None
        self._load()
        leaves = [leaf for _, leaf in _leaves(self.arguments) if _type(leaf) != "constexpr"]
        convention = read_convention(self.compiled, tuple(32 if _type(leaf) == "i32" else 64 for leaf in leaves))
        if convention is None:
            return None
        parameters = [leaf.value if isinstance(leaf, Multiple) else leaf for leaf in leaves]
        parameters += [0] * convention.scratch_pointer_count
        header = _Header(
            function=convention.function,
            programs=self.programs,
            threads=convention.thread_count,
            shared=convention.shared_bytes,
            parameter_count=len(parameters),
        )
        return Packed(native.address(native.HOST, "launch_cubin"), [*header, *parameters], owner=self.compiled)
