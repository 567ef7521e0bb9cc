"""Load the libraries that are built from csrc/, and call their kernels. csrc/abi.h defines the calling convention."""

import ctypes
import functools
import importlib.util
import struct
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from . import build
from .buffers import Buffer
from .build import CUDA, HOST
from .plan import Copy, Packed, Plan, RunTimeNumber, Slots, Word, tensor_in

__all__ = ["CUDA", "HOST"]

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
_INT64, _DOUBLE = struct.Struct("q"), struct.Struct("d")
_LOADING = threading.Lock()
_loaded: dict[str, ctypes.CDLL | str] = {}


def _path(name: str) -> Path:
    """Where a library is, once it has been built if need be. Raises BuildError if it cannot be."""
    if found := build.find(name):
        return found
    # A call that needs CPU kernels needs the fast path next, so the two are compiled side by side.
    wanted = [name] if name in (HOST, CUDA) or HOST in _loaded or build.find(HOST) else [HOST, name]
    outcome = build.build_all(wanted)[name]
    if isinstance(outcome, Path):
        return outcome
    if partial := build.find(name, any_card=True):  # it serves some of the cards, and the others go without
        return partial
    raise outcome


def _open(name: str) -> ctypes.CDLL | str:
    try:
        return ctypes.CDLL(str(_path(name)))
    except build.BuildError as error:
        return str(error)
    except OSError as error:
        return f"its library does not load; delete the file to rebuild it ({error})"


def _load(name: str) -> ctypes.CDLL | str:
    """One of the libraries that build.py lists, built if need be, or the reason that there is none."""
    if name not in _loaded:
        with _LOADING:
            if name not in _loaded:
                _loaded[name] = _open(name)
    return _loaded[name]


def unavailable(name: str) -> str | None:
    return loaded if isinstance(loaded := _load(name), str) else None


def library(name: str) -> ctypes.CDLL:
    if isinstance(loaded := _load(name), str):
        raise RuntimeError(f"the {name} library is unavailable: {loaded}")
    return loaded


class LoweredPlan(Protocol):
    """The Plan of csrc/eager/plan.h."""

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> None: ...

    def mark_read_only(self, slot: int) -> None: ...

    def draw(self, slot: int, limit: int) -> None: ...

    def copy(self, target: int, source: int) -> None: ...

    def launch(
        self, kernel: int, words: list[int], addresses: list[tuple[int, int]], numbers: list[tuple[int, int]]
    ) -> None: ...


class Extension(Protocol):
    """The module of csrc/eager/bindings.cpp. runtime/replay.py says what a key is."""

    capacity: int

    def Plan(self, name: str, inputs: int, outputs: list[int], owner: object) -> LoweredPlan: ...

    def can_replay(self, *key: object) -> bool: ...

    def replay(self, *key: object) -> Tensor | tuple[Tensor, ...] | None: ...

    def remember(self, *key_and_call: object) -> None: ...

    def remembered_with(self, *key: object) -> object: ...

    def remembered(self) -> int: ...

    def forget(self) -> None: ...


@functools.cache
def extension() -> Extension | None:
    """The host library as a Python module, or None."""
    if not (reason := unavailable(HOST)):
        try:
            return _import_extension()
        except ImportError as error:
            reason = f"its library cannot be imported: {error}"
    print(f"normops: small calls will be slower, without the C++ fast path ({reason})", file=sys.stderr)
    return None


def _import_extension() -> Extension:
    spec = importlib.util.spec_from_file_location("normops_host", library(HOST)._name)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return cast(Extension, module)


def slots(buffers: Iterable[Buffer | None]) -> list[int]:
    """As C++ takes them, with -1 for a tensor that is absent."""
    return [-1 if buffer is None else buffer.slot for buffer in buffers]


def lower(plan: Plan) -> LoweredPlan | None:
    """The plan as an object of the extension, or None if there is none or a step needs Python.

    The object keeps alive the compiled kernels whose handles it launches.
    """
    if (module := extension()) is None:
        return None
    owners: list[object] = []
    lowered = module.Plan(plan.name, len(plan.inputs), slots(plan.outputs), owners)
    for slot in plan.read_only_slots:
        lowered.mark_read_only(slot)
    for buffer in plan.allocations:
        lowered.allocate(buffer.shape, buffer.strides, buffer.dtype)
    for step in plan.steps:
        if isinstance(step, Copy):
            lowered.copy(*slots([step.target, step.source]))
        elif packed := step.pack():
            addresses = [(at, word.slot) for at, word in enumerate(packed.words) if type(word) is Buffer]
            numbers = [(at, word.index) for at, word in enumerate(packed.words) if type(word) is RunTimeNumber]
            lowered.launch(packed.function, _as_integers(packed.words), addresses, numbers)
            owners.append(packed.owner)
        else:
            return None
    return lowered


def _as_integers(words: Iterable[Word]) -> list[int]:
    """A float becomes the integer with the same bits. An address is zero, until a run fills it in."""
    return [
        word if isinstance(word, int) else 0 if isinstance(word, Buffer) else _INT64.unpack(_DOUBLE.pack(word))[0]
        for word in words
    ]


@functools.cache
def address(library_name: str, name: str) -> int:
    return ctypes.cast(library(library_name)[f"normops_{name}"], ctypes.c_void_p).value or 0


class Field(NamedTuple):
    """A member of an argument struct."""

    kind: str  # its C++ type
    name: str


def _listing(library_name: str, name: str) -> list[str]:
    text = ctypes.c_char_p.in_dll(library(library_name), f"normops_{name}").value or b""
    return [item for item in text.decode().split(";") if item]


@functools.cache
def fields(library_name: str, family: str) -> dict[str, Field]:
    """The members of a family's argument struct, in order and by name, as the library itself lists them."""
    members = [Field(*member.split()) for member in _listing(library_name, f"{family}_fields")]
    return {member.name: member for member in members}


@functools.cache
def enumerators(library_name: str, enum: str) -> dict[str, int]:
    """The code of each member of "dtypes" or "activations", by its name in lower case."""
    return {name.lower(): code for code, name in enumerate(_listing(library_name, enum))}


@dataclass
class NativeLaunch:
    packed: Packed
    device: torch.device

    def run(self, slots: Slots) -> None:
        words = self.packed.words
        values = _as_integers(tensor_in(slots, word).data_ptr() if isinstance(word, Buffer) else word for word in words)
        stream = torch.cuda.current_stream(self.device).cuda_stream if self.device.type == "cuda" else None
        arguments = (ctypes.c_int64 * len(values))(*values)
        if error := _KERNEL(self.packed.function)(arguments, stream, self.device.index or 0):
            raise RuntimeError(f"normops: {error.decode()}")

    def pack(self) -> Packed:
        return self.packed
