"""What a tiling is, and the rules that the kernel families share.

The families' own rules are in row_tiling.py, channel_tiling.py and group_tiling.py. They have three aims:

- few instructions for each byte, which bench/instructions.py counts;
- no spills, which the compiler reports;
- as many bytes in flight as the best tilings of plain 16-bit kernels had on an H100 and an H200.

bench/sweep.py times the rules against their neighbours on a card.
"""

from typing import NamedTuple

from triton import cdiv

VECTOR_BYTES = 16  # the most that a thread loads with one instruction
WARP = 32
REGISTERS = 65536  # of an SM


class Card(NamedTuple):
    arch: int
    processors: int
    shared_memory: int  # bytes that one program may use


class Tiling(NamedTuple):
    """A program holds `pieces` blocks of `rows` by `cols` elements."""

    rows: int
    cols: int
    warps: int
    pieces: int = 1
    stages: int = 1  # depth of the software pipeline
    per_processor: int = 0  # programs on each SM, for a persistent kernel
    register_limit: int | None = None

    @property
    def elements(self) -> int:
        return self.rows * self.cols * self.pieces

    @property
    def thread_elements(self) -> int:
        return self.elements // (WARP * self.warps)

    def registers_for(self, resident: int) -> int:
        """The most that a thread may use, if this many programs are to fit on an SM."""
        return min(255, REGISTERS // (WARP * self.warps * resident) // 8 * 8)

    def registers(self, arch: int) -> int | None:
        """The most that a thread may use. A persistent kernel's programs must all be resident."""
        most = self.registers_for(self.per_processor or 1)
        if self.per_processor:
            return most
        # From sm_100 on, ptxas spills to fit more programs unless it is given a limit.
        return min(most, self.register_limit) if self.register_limit else most if arch >= 100 else None


class Traffic(NamedTuple):
    """How heavy a call is, per element."""

    itemsize: int  # of the narrowest tensor that the kernel streams
    read: int  # bytes that it reads, and that a pipelined loop buffers
    written: int  # bytes that it writes
    fused: bool  # whether options keep more values live than the plain norm does

    @property
    def vector(self) -> int:
        """The elements in one load."""
        return VECTOR_BYTES // self.itemsize

    @property
    def words(self) -> int:
        """The registers that one value takes."""
        return 2 if self.itemsize == 8 else 1


def pipelined(tiling: Tiling, traffic: Traffic, card: Card, wanted: int = 3) -> Tiling:
    """Three stages gain up to 20%. All but one buffer a tile in shared memory, and reductions need some of it too."""
    room = card.shared_memory // tiling.per_processor - 2048 * tiling.warps
    return tiling._replace(stages=min(wanted, 1 + room // (tiling.elements * traffic.read)))


def programs(tiling: Tiling, tiles: int, groups: int, card: Card) -> int:
    """How many persistent programs share the `tiles` of each of `groups` independent parts, to fill the card once."""
    most = max(1, card.processors * tiling.per_processor // groups)
    return cdiv(tiles, cdiv(tiles, most))  # the fewest that finish in as few steps
