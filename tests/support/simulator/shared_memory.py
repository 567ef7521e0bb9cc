"""The shared memory of a batch of blocks. It remembers who last wrote and read each part, and checks each access."""

import numpy as np

from .fault import Fault
from .stamps import SEVERAL_WARPS, unordered

_WIDEST_ACCESS = 16
_NOBODY, _IN_FLIGHT = -1, -2  # in place of a stamp


class SharedMemory:
    """Each method takes the `places` that `locate` gave, and the stamp of the thread that accesses each."""

    def __init__(self, blocks, bytes_per_block):
        self.bytes_per_block = bytes_per_block
        self.stride = -(-bytes_per_block // _WIDEST_ACCESS) * _WIDEST_ACCESS
        self.bytes = np.zeros(blocks * self.stride, np.uint8)
        self.cell_size = _WIDEST_ACCESS  # the bytes that share a stamp: those of the narrowest access so far
        self.writers, self.readers = np.full((2, self.bytes.size // self.cell_size), _NOBODY, np.int32)

    def locate(self, blocks, addresses, size):
        """The place of each access, in the batch's memory seen as rows of `size` bytes."""
        if addresses.min() < 0 or addresses.max() > self.bytes_per_block - size:
            raise Fault("a shared access is out of bounds")
        if (addresses & (size - 1)).any():
            raise Fault("a shared access is misaligned")
        return (blocks * self.stride + addresses) // size

    def _rows(self, size):
        """The data, the writers and the readers, with a row for each `size` bytes."""
        if size < self.cell_size:
            self.writers, self.readers = (x.repeat(self.cell_size // size) for x in (self.writers, self.readers))
            self.cell_size = size
        cells = size // self.cell_size
        return self.bytes.reshape(-1, size), self.writers.reshape(-1, cells), self.readers.reshape(-1, cells)

    def load(self, places, stamps, size):
        """A row of `size` bytes from each place."""
        (data, writers, readers), stamps = self._rows(size), stamps[:, None]
        writer = writers.take(places, axis=0)
        if (lowest := writer.min()) == _IN_FLIGHT:
            raise Fault("shared memory is read before the wait for the cp.async that fills it")
        if lowest == _NOBODY:
            raise Fault("shared memory is read before anything has written it")
        if unordered(writer, stamps).any():
            raise Fault("a warp reads shared memory that another wrote, with no barrier between")
        earlier = readers.take(places, axis=0)
        readers[places] = stamps
        several = unordered(earlier, stamps) | (readers.take(places, axis=0) != stamps)
        if several.any():
            rows, cells = several.nonzero()
            readers[places[rows], cells] |= SEVERAL_WARPS
        return data.take(places, axis=0)

    def store(self, places, stamps, values):
        """Write a row of bytes to each place. Warps may race to write the same bytes, as Triton's often do."""
        (data, writers, readers), stamps = self._rows(values.shape[1]), stamps[:, None]
        self._check_unread(readers, places, stamps)
        self._check_agreement(data, writers, places, stamps, values)  # with earlier instructions
        data[places], writers[places] = values, stamps
        self._check_agreement(data, writers, places, stamps, values)  # with the other warps that run this one

    def reserve(self, places, stamps, size):
        """Start an asynchronous copy. It may write at any time, until `store` ends it."""
        _, writers, readers = self._rows(size)
        self._check_unread(readers, places, stamps[:, None])
        writers[places] = _IN_FLIGHT

    def _check_unread(self, readers, places, stamps):
        if unordered(readers.take(places, axis=0), stamps).any():
            raise Fault("a warp overwrites shared memory that another read, with no barrier between")

    def _check_agreement(self, data, writers, places, stamps, values):
        rivals = unordered(writers.take(places, axis=0), stamps)
        if rivals.any() and (rivals.repeat(self.cell_size, axis=1) & (data.take(places, axis=0) != values)).any():
            raise Fault("two warps write different values to one shared address, with no barrier between")
