"""The state of a batch of blocks, whose threads all run at once."""

import functools
import re

import numpy as np

from .formats import UNSIGNED, reinterpret
from .shared_memory import SharedMemory

WARP_SIZE = 32
EVERYONE = slice(None)


def uniform(value):
    """A register that holds one integer in every thread."""
    return np.array([value % 2**64], np.uint64)


@functools.cache
def _literal(text):
    if text[:2].lower() in ("0f", "0d"):  # the bits of a float32 or a float64
        return np.array([int(text[2:], 16)], np.uint32 if text[1] in "fF" else np.uint64)
    return uniform(int(text.rstrip("U"), 0))


class Registers(dict):
    """Arrays by name, with an element for each thread or one for them all. They are replaced, never changed."""

    def __missing__(self, name):
        if name[0] in "-0123456789":
            return _literal(name)
        if name[0] == "!":
            return self[name[1:]] == 0
        if re.fullmatch(r"%[a-z]+\d+", name):  # never written: all ones, which is NaN in every float format
            return uniform(-1)
        raise NotImplementedError


class Threads:
    """The threads of some blocks of a launch, block after block. `active` indexes those that run an instruction."""

    def __init__(self, launch, blocks):
        self.per_block = launch.program.threads_per_block
        self.count = len(blocks) * self.per_block
        self.block_in_batch, index_in_block = np.divmod(np.arange(self.count), self.per_block)
        self.block_in_grid = np.asarray(blocks)[self.block_in_batch]
        self.stamps = (index_in_block // WARP_SIZE).astype(np.int32)  # see stamps.py
        self.active = EVERYONE

        self.global_memory = launch.memory
        self.shared_memory = SharedMemory(len(blocks), launch.shared_bytes)
        self.committed_groups = np.zeros(self.count, np.int32)  # of `cp.async` copies
        self.pending_copies = []

        self.registers = Registers(launch.parameters)
        self.registers["global_smem"] = uniform(0)  # Triton's name for the start of shared memory
        self.registers["%tid.x"] = index_in_block.astype(np.uint32)
        self.registers["%ntid.x"] = uniform(self.per_block)
        self.registers["%laneid"] = self.registers["%tid.x"] % WARP_SIZE
        coordinates = np.unravel_index(self.block_in_grid, launch.grid, order="F")
        for axis, size, coordinate in zip("xyz", launch.grid, coordinates, strict=True):
            self.registers[f"%ctaid.{axis}"] = coordinate.astype(np.uint32)
            self.registers[f"%nctaid.{axis}"] = uniform(size)

    def read(self, name, format):
        """An operand's numbers, in active and idle threads alike: arithmetic is quicker done in all than picked out."""
        return format.decode(self.registers[name])

    def write(self, name, bits):
        """Set a register in the active threads, from bits like those that `read` gives."""
        if self.active is EVERYONE or name not in self.registers:
            self.registers[name] = bits
        else:
            self.write_active(name, self.only_active(bits))

    def only_active(self, values):
        """An element for each active thread."""
        return (values.repeat(self.count) if len(values) == 1 else values)[self.active]

    def read_active(self, name, format):
        return self.only_active(self.read(name, format))

    def write_active(self, name, bits):
        """Set a register from an element for each active thread."""
        if self.active is not EVERYONE:
            old = self.registers.get(name, _literal("-1"))
            dtype = UNSIGNED[max(old.itemsize, bits.itemsize)] if bits.dtype != bool else bits.dtype
            merged = np.empty(self.count, dtype)
            merged[:] = reinterpret(old, dtype)
            merged[self.active] = reinterpret(bits, dtype)
            bits = merged
        self.registers[name] = bits
