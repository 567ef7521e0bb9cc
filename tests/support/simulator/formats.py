"""PTX's types (`.u32`, `.bf16x2` and so on), and how numpy holds and computes each."""

import numpy as np
import torch

from . import rounding

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def reinterpret(bits, dtype):
    """A register's bits as another dtype. A narrower one takes the low bits; a wider one extends an integer's sign."""
    if bits.dtype == dtype:
        return bits
    if dtype.kind == "b":
        return bits != 0
    if bits.itemsize != dtype.itemsize:
        integers = bits.view(UNSIGNED[bits.itemsize]) if bits.dtype.kind == "f" else bits
        bits = integers.astype(UNSIGNED[dtype.itemsize])
    return bits.view(dtype)


class Format:
    """A type that numpy has too. `decode` gives the numbers in a register, and `encode` rounds numbers into one."""

    def __init__(self, dtype, is_float=False):
        self.dtype, self.is_float = np.dtype(dtype), is_float
        self.size, self.bits = self.dtype.itemsize, 8 * self.dtype.itemsize
        self.element = self  # of a pair

    def decode(self, bits):
        return reinterpret(bits, self.dtype)

    def encode(self, values):
        return values.astype(self.dtype, copy=False)


class Float16(Format):
    """Computed in float32, which has so many more digits that rounding a sum or a product twice does no harm."""

    def decode(self, bits):
        return super().decode(bits).astype(np.float32)


class BFloat16(Format):
    """The upper half of a float32, and computed as one."""

    def decode(self, bits):
        return (super().decode(bits).astype(np.uint32) << 16).view(np.float32)

    def encode(self, values):
        return rounding.to_bfloat16(values)


class Float8(Format):
    """Looked up in a table of its 256 values. Beyond the largest it saturates, as `cvt.satfinite` does."""

    def __init__(self, torch_dtype):
        super().__init__(np.uint8, is_float=True)
        self.values = torch.arange(256, dtype=torch.uint8).view(torch_dtype).float().numpy()
        magnitudes = self.values[:128][np.isfinite(self.values[:128])]
        self.midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2

    def decode(self, bits):
        return self.values[super().decode(bits)]

    def encode(self, values):
        ties_down, ties_up = (np.searchsorted(self.midpoints, np.abs(values), side) for side in ("left", "right"))
        bits = np.where(ties_down % 2 == 0, ties_down, ties_up) + 128 * np.signbit(values)
        return np.where(np.isnan(values), 0x7F, bits).astype(np.uint8)


class Pair(Format):
    """Two numbers in one register. They decode to two columns, the low half first."""

    def __init__(self, element):
        super().__init__(UNSIGNED[2 * element.size], element.is_float)
        self.element = element

    def decode(self, bits):
        return self.element.decode(super().decode(bits).view(self.element.dtype)).reshape(-1, 2)

    def encode(self, values):
        return self.element.encode(values.ravel()).view(self.dtype)


FORMATS = {
    "pred": Format(bool),
    **{f"{letter}{8 * size}": Format(f"u{size}") for letter in "bu" for size in UNSIGNED},
    **{f"s{8 * size}": Format(f"i{size}") for size in UNSIGNED},
    "e4m3": Float8(torch.float8_e4m3fn),
    "e5m2": Float8(torch.float8_e5m2),
    "bf16": BFloat16(np.uint16, is_float=True),
    "f16": Float16(np.float16, is_float=True),
    "f32": Format(np.float32, is_float=True),
    "f64": Format(np.float64, is_float=True),
}
FORMATS |= {f"{name}x2": Pair(FORMATS[name]) for name in ("e4m3", "e5m2", "bf16", "f16", "f32", "s16", "u16")}
PREDICATE, U32, S32, U64, S64, F64 = (FORMATS[name] for name in ("pred", "u32", "s32", "u64", "s64", "f64"))
