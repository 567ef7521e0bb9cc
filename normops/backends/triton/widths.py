"""Which row widths share a compiled kernel.

The width is a run-time number, and a kernel serves all the widths that need the same pieces and masks. Between two
powers of two there are about a dozen such kernels, and a model that normalises over a varying length would go on
meeting new ones. So once a few irregular widths have been seen there, all new widths there get a *general* kernel,
which is tiled for the upper end and can mask down to the lower. There are two: with 16-byte loads, and without.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

_FEW = 4  # irregular widths between two powers of two, before the length is taken to vary
_SMALLEST_RANGE = 16


class Width(NamedTuple):
    """A row's width, as the tiling rules see it."""

    actual: int
    alignment: int  # the kernel may take the width to be a multiple of this
    general: bool

    @property
    def tiled_for(self) -> int:
        return _upper_end(self.actual) if self.general else self.actual


@dataclass
class _Seen:
    """The widths between two powers of two that were seen before the length was taken to vary."""

    widths: set[int] = field(default_factory=set)
    irregular: int = 0


_seen: defaultdict[int, _Seen] = defaultdict(_Seen)


def _upper_end(width: int) -> int:
    return max(_SMALLEST_RANGE, 1 << (width - 1).bit_length())


def classify(width: int, vector: int) -> Width:
    """A width keeps its first answer, so its results keep their bits. `vector` is the elements in a 16-byte load."""
    upper, alignment = _upper_end(width), math.gcd(width, vector)
    seen = _seen[upper]
    if width not in seen.widths:
        if seen.irregular >= _FEW:
            return Width(width, alignment if alignment == vector else 1, general=True)
        seen.widths.add(width)
        seen.irregular += width % max(8, upper // 32) != 0  # the widths of real models have few significant bits
    return Width(width, alignment, general=alignment < vector)


def forget() -> None:
    _seen.clear()
