"""Tensors as a plan knows them."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch


@dataclass(frozen=True, slots=True)
class Buffer:
    """A tensor as a plan knows it: everything that a kernel may be specialised on, but not its address."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    alignment: int = 16  # the largest power of two, up to 16, that divides the address


class Matrix(NamedTuple):
    """Element (r, c) lies at `r // split * outer + r % split * row + c * col`."""

    data: Buffer
    outer: int
    row: int
    col: int


class FamilyBuffers(Protocol):
    """The tensors that a family's kernels read and write, by name."""

    @property
    def leading(self) -> Buffer:
        """The buffer that gives the call its shape, dtype and device."""

    def is_empty(self) -> bool:
        """Whether there is nothing to compute, so that every output is zeros."""
