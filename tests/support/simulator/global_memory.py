"""The storages of a launch's tensors. An access is checked for its bounds at once, and for races after the launch."""

import ctypes
from typing import NamedTuple

import numpy as np

from .fault import Fault
from .stamps import PER_BARRIER

_WIDEST_ACCESS = 32


class Access(NamedTuple):
    """What one instruction did to one storage. The arrays have an element for each thread."""

    addresses: np.ndarray
    size: int
    blocks: np.ndarray
    stamps: np.ndarray
    writes: bool


class Storage(NamedTuple):
    start: int
    end: int
    accesses: list[Access]


class GlobalMemory:
    """An address is the tensor's own, so a kernel's stores land in the tensors."""

    def __init__(self, tensors):
        storages = [tensor.untyped_storage() for tensor in tensors]
        spans = {(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages}
        self.storages = [Storage(start, end, []) for start, end in sorted(spans) if start < end]
        # One array spans them all. What lies between them is not ours, and `_locate` lets nothing touch it.
        self.base = min((storage.start for storage in self.storages), default=0) // _WIDEST_ACCESS * _WIDEST_ACCESS
        length = max((storage.end for storage in self.storages), default=0) - self.base
        self.bytes = np.frombuffer((ctypes.c_uint8 * length).from_address(self.base), np.uint8)

    def _split(self, addresses, size):
        """Each storage that is accessed, with an index of the addresses in it."""
        lowest, highest = int(addresses.min()), int(addresses.max())
        for storage in self.storages:
            if storage.start <= lowest and highest <= storage.end - size:
                return [(storage, slice(None))]
        parts = [(one, (one.start <= addresses) & (addresses <= one.end - size)) for one in self.storages]
        if not np.any([inside for _, inside in parts], axis=0).all():
            raise Fault("a global access is out of bounds")
        return [(storage, inside) for storage, inside in parts if inside.any()]

    def _locate(self, addresses, size):
        """Memory as items of `size` bytes, the index of each address in it, and what `_split` gives."""
        parts = self._split(addresses, size)
        if (addresses & (size - 1)).any():
            raise Fault("a global access is misaligned")
        items = self.bytes[: self.bytes.size // size * size].view(f"V{size}")
        return items, (addresses - self.base) // size, parts

    def _record(self, addresses, size, blocks, stamps, writes):
        items, places, parts = self._locate(addresses, size)
        for storage, inside in parts:
            storage.accesses.append(Access(addresses[inside], size, blocks[inside], stamps[inside], writes))
        return items, places

    def load(self, addresses, blocks, stamps, size):
        """A row of `size` bytes from each address."""
        items, places = self._record(addresses, size, blocks, stamps, writes=False)
        return items[places].view(np.uint8).reshape(-1, size)

    def store(self, addresses, blocks, stamps, values):
        """Write a row of bytes to each address."""
        items, places = self._record(addresses, values.shape[1], blocks, stamps, writes=True)
        items[places] = values.view(items.dtype)[:, 0]

    def atomic_cells(self, addresses, dtype):
        """A view of the one element at each address. Atomic accesses do not race, so they are not recorded."""
        items, places, _ = self._locate(addresses, dtype.itemsize)
        return [items[place : place + 1].view(dtype) for place in places]

    def check_races(self):
        """Two warps may touch one address, one of them writing, only in one block and with a barrier between."""
        for storage in self.storages:
            if any(access.writes for access in storage.accesses):
                _check_races(storage.accesses)


def _check_races(accesses):
    """Cut one storage's accesses into cells as small as the narrowest of them, and compare those of each cell."""
    cell_size = min(access.size for access in accesses)

    def for_each_cell(values_of):
        return np.concatenate([values_of(access, access.size // cell_size).ravel() for access in accesses])

    cells = for_each_cell(lambda access, count: access.addresses[:, None] // cell_size + np.arange(count))
    if np.diff(np.sort(cells)).all():  # the usual case: nothing is touched twice
        return
    blocks = for_each_cell(lambda access, count: access.blocks.repeat(count))
    stamps = for_each_cell(lambda access, count: access.stamps.repeat(count))
    writes = for_each_cell(lambda access, count: np.full(access.addresses.size * count, access.writes))
    order = np.lexsort((stamps, cells))
    cells, blocks, stamps, writes = cells[order], blocks[order], stamps[order], writes[order]

    new_cell = np.diff(cells, prepend=-1) != 0
    new_cell_or_barrier = new_cell | (np.diff(stamps // PER_BARRIER, prepend=-1) != 0)
    for rival, names, starts in ("block", blocks, new_cell), ("warp", stamps, new_cell_or_barrier):
        groups = np.cumsum(starts)  # nothing orders the accesses of different rivals within a group
        if _mixed(groups[writes], names[writes]).size:
            raise Fault(f"two {rival}s write one global address, with nothing to order them")
        if np.isin(_mixed(groups, names), groups[writes]).any():
            raise Fault(f"a {rival} reads a global address that another writes, with nothing to order them")


def _mixed(groups, names):
    """Those of the sorted `groups` that hold more than one name."""
    return groups[1:][(groups[1:] == groups[:-1]) & (names[1:] != names[:-1])]
